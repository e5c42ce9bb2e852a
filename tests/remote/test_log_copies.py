"""Logs copied home: exactly once, within the cap, and readable when the TPU is gone."""

import asyncio
import os
import pickle
import random
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.remote.support import notes, printed, running, status_when, workbench
from tests.support.helpers import eventually
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Ref, Tpu, Worker
from tpu_tui.ops.workers.log_copies import CopyReader, copy_logs
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.copies import OLD_SECONDS, CopyWriter, all_scopes_folder, run_copies, tpu_folder
from tpu_tui.remote.logs.lines import Piece
from tpu_tui.settings import Settings, load_settings

SAMPLE = Path(__file__).parent / "samples" / "log-copy-1"


def at_home(ref, since=0, settings=None):
    log = LogBuffer(10**7, 10**9, keep_file=False)
    CopyReader(settings or load_settings(), ref, since).finish(log)
    return log


def counted(last, first=1):
    return [str(number) for number in range(first, last + 1)]


def disk_size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


async def run_to_end(bench, tpu, project, command, summary="finished 2/2"):
    assert not (await bench.deploy(tpu, Recipe(source=project, run=command))).failed
    await status_when(bench, tpu, summary)


async def test_every_run_comes_home_once_and_privately(pair, bench, project):
    await run_to_end(bench, pair, project, "echo one $TPU_WORKER_ID")
    await run_to_end(bench, pair, project, "printf 'two\\nno end'; exit 3", "failed 2/2")
    await copy_logs(bench, pair, follow=False)
    await copy_logs(bench, pair, follow=False)
    log = at_home(pair.ref)
    assert printed(log, 1) == ["one 1", "two", "no end"]
    assert notes(log).count("exited with code 3") == 2
    second_began = run_copies(load_settings())[-1].run.began
    assert printed(at_home(pair.ref, second_began), 0) == ["two", "no end"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in all_scopes_folder().rglob("*")} == {0o600, 0o700}


async def test_two_copiers_follow_run_after_run_through_dropped_links(openssh, pod, bench, project):
    log, reader = LogBuffer(10**6, keep_file=False), CopyReader(load_settings(), pod.ref, time.time())
    command = """[ $TPU_WORKER_ID -lt 2 ] || exit 0
        for n in 0 1 2; do until [ -e ~/go$n ]; do sleep 0.05; done; seq ${n}001 ${n}999; done"""

    def has(line):
        reader.read(log)
        return line in printed(log, 0) and line in printed(log, 1)

    async with (
        workbench() as other,
        running(copy_logs(bench, pod, follow=True)),
        running(copy_logs(other, pod, follow=True)),
    ):
        await bench.deploy(pod, Recipe(source=project, run=command))
        for turn in range(3):
            for worker in (0, 1):
                (openssh.home(worker) / f"go{turn}").touch()
            if turn == 1:
                openssh.drop_connections()
            await eventually(lambda turn=turn: has(str(turn * 1000 + 999)))
        await bench.deploy(pod, Recipe(source=project, run="echo again"))
        await eventually(lambda: has("again"))
    expected = [line for line in counted(2999) if not line.endswith("000")]
    assert printed(log, 0) == printed(log, 1) == [*expected, "again"]


async def test_a_huge_backlog_is_skipped_and_a_quiet_worker_keeps_its_lines(pair, project):
    async with workbench(max_log_mb=0.1) as bench:
        command = "if [ $TPU_WORKER_ID = 0 ]; then truncate -s 20G /dev/stdout; seq 100000; else seq 3; fi"
        await run_to_end(bench, pair, project, command)
        async with asyncio.timeout(30):
            await copy_logs(bench, pair, follow=False)
    log = at_home(pair.ref)
    kept = printed(log, 0)
    assert len(kept) > 10_000
    assert kept == counted(100_000, 100_001 - len(kept))
    assert printed(log, 1) == counted(3)
    assert sum("bytes dropped here" in note for note in notes(log)) == 1
    assert disk_size(all_scopes_folder()) <= 100_000


async def test_a_run_that_empties_its_log_loses_nothing_at_home(pair, bench, project, tmp_path, log):
    command = f"seq 100; until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo oops >/dev/stderr; echo end"
    await bench.deploy(pair, Recipe(source=project, run=command))
    async with running(bench.follow(pair, log, forever=False)) as following:
        await eventually(lambda: len(printed(log)) == 200)
        await copy_logs(bench, pair, follow=False)
        (tmp_path / "go").touch()
        await following
    await copy_logs(bench, pair, follow=False)
    await copy_logs(bench, pair, follow=False)
    assert printed(at_home(pair.ref), 1) == printed(log, 1) == [*counted(100), "oops", "end"]


@pytest.mark.slow
def test_a_disk_that_fills_in_mid_write_is_an_error_and_copying_resumes_exactly():
    settings, tpu = Settings(project="p"), tpu_named("t")
    writer, whole = CopyWriter(settings, tpu), "".join(f"{line}\n" for line in counted(9000)).encode()
    fill_and_add = (  # the limit is a whole process's
        "import pickle, resource, sys; writer, piece = pickle.load(sys.stdin.buffer);"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (20_001, 20_001)); writer.add(0, piece)"
    )
    sent = pickle.dumps((writer, piece(whole, 0, len(whole))))
    ended = subprocess.run([sys.executable, "-c", fill_and_add], input=sent, capture_output=True)
    assert b"TpuTuiError: Cannot write" in ended.stderr
    assert writer.copied(0, "00000001-a") == 20_001
    writer.add(0, piece(whole, 0, len(whole)))
    assert printed(at_home(tpu.ref, settings=settings)) == counted(9000)


async def test_a_last_copy_raises_if_it_cannot_write_or_reach_a_worker(ssh_sim, pair, bench, project):
    await run_to_end(bench, pair, project, "seq 5")
    all_scopes_folder().write_text("in the way")
    with pytest.raises(TpuTuiError, match="Cannot write"):
        await copy_logs(bench, pair, follow=False)
    all_scopes_folder().unlink()
    await copy_logs(bench, pair, follow=False)
    ssh_sim.preempt("pod")
    with pytest.raises(TpuTuiError):
        await copy_logs(bench, pair, follow=False)
    assert printed(at_home(pair.ref), 1) == counted(5)


def tpu_named(name, workers=1):
    return Tpu("p", "us-central2-b", name, id="1", workers=tuple(map(Worker, range(workers))))


def piece(whole, start, end, run="00000001-a", age=0):
    return Piece(run, start, whole[start:end], [(end, float(end))], len(whole), "running", age=age)


@pytest.mark.parametrize("seed", range(4))
def test_writers_that_overlap_and_die_in_mid_write_leave_each_byte_once(seed):
    chance, settings, tpu = random.Random(seed), Settings(project="p", max_log_mb=0.2), tpu_named("t")
    whole = "".join(f"{line}\n" for line in counted(20_000)).encode()
    while (copied := CopyWriter(settings, tpu).copied(0, "00000001-a") or 0) < len(whole):
        start = max(0, copied - chance.choice([0, 0, 700]))
        end = min(len(whole), start + chance.randint(1, 20_000))
        CopyWriter(settings, tpu).add(0, piece(whole, start, end))
        if chance.random() < 0.4:  # as kill -9 or a full disk leaves them
            for ending in ("log", "times-1"):
                last = max(all_scopes_folder().rglob(f"*.{ending}"))
                os.truncate(last, chance.randint(0, last.stat().st_size))
    assert printed(at_home(tpu.ref, settings=settings)) == counted(20_000)


def test_the_cap_keeps_the_newest_lines_of_this_run_and_the_last():
    settings, tpu = Settings(project="p", max_log_mb=0.1), tpu_named("t")
    writer, whole = CopyWriter(settings, tpu), "".join(f"{line}\n" for line in counted(40_000)).encode()
    for run, age in (("1-a", 300), ("2-b", 200), ("3-c", 100)):
        for start in range(0, len(whole), 5000):
            writer.add(0, piece(whole, start, min(len(whole), start + 5000), run, age))
            assert disk_size(all_scopes_folder()) <= 100_000
    assert [copy.run.run_id for copy in run_copies(settings)][-2:] == ["b", "c"]
    log = at_home(tpu.ref, settings=settings)
    assert printed(log).count("35000") == 2
    assert sum("dropped here" in note for note in notes(log)) >= 2


def test_old_tpus_share_a_cap_and_the_least_recent_go_first():
    settings, whole = Settings(project="p", max_log_mb=0.01), b"x\n" * 4000
    for number in range(9):
        tpu = tpu_named(f"t{number}")
        CopyWriter(settings, tpu).add(0, piece(whole, 0, len(whole)))
        if number < 8:
            os.utime(tpu_folder(settings, tpu.ref) / "lock", (0, time.time() - OLD_SECONDS - 100 + number))
    CopyWriter(settings, tpu_named("new")).forget_old_tpus()
    assert sorted(copy.run.ref.name for copy in run_copies(settings)) == ["t3", "t4", "t5", "t6", "t7", "t8"]


def test_the_first_format_opens():
    settings, ref = Settings(project="p"), Ref("us-central2-b", "t")
    shutil.copytree(SAMPLE, tpu_folder(settings, ref))
    lines = at_home(ref, settings=settings).window.since(0)
    assert [(line.worker, line.text, line.at) for line in lines] == [
        (None, "Run 0a1b2c3d4e5f on t", 0),
        (1, "first", 1_800_000_001),
        (0, "second", 1_800_000_002),
        (1, "third", 1_800_000_003),
        (1, "exited with code 2", 1_800_000_004),
    ]
