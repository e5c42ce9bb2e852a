"""Reading logs in time order, from their end, and after their TPU has gone."""

import asyncio
import random
import re
import shutil
from datetime import datetime
from pathlib import Path
from time import time

import pytest

from tests.remote.support import find, notes, printed, running, status_when, workbench
from tests.support.helpers import eventually, run_cli
from tests.support.scenes import session
from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.workers.log_copies import RunLogs, copy_logs, find_logged
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.lines import WHOLE, Extent, Piece
from tpu_tui.remote.logs.merge import Merger
from tpu_tui.remote.worker import logs, times

# The workers take turns, and each waits until its line has been given a time.
TURNS = """
    for turn in 0 1 2 3 4 5; do
        [ $((turn % 2)) = $TPU_WORKER_ID ] || continue
        until [ $turn = 0 ] || [ -e {shared}/$((turn - 1)) ]; do sleep 0.02; done
        echo turn $turn
        until [ $(cat ~/.tpu-tui/runs/*/times-1 | wc -c) -gt $((turn / 2 * 16)) ]; do sleep 0.02; done
        sleep 0.02  # files are stamped by a coarse clock
        touch {shared}/$turn
    done
"""
IN_TURN = [f"turn {turn}" for turn in range(6)]


async def run_to_end(bench, tpu, project, command):
    assert (await bench.deploy(tpu, Recipe(source=project, run=command))).ok
    await status_when(bench, tpu, "finished 2/2")


async def read(pattern="pod", previous=False, extent=WHOLE):
    [tpu], log = find_logged(session(), pattern), LogBuffer(keep_file=False)
    async with workbench() as bench:
        runs = RunLogs(session(), bench, tpu)
        await (runs.previous(log, extent) if previous else runs.latest(log, extent))
    return log


def is_copy(log):
    return "This is a copy" in " ".join(notes(log))


async def test_lines_merge_in_time_order_when_opened_late_and_from_a_copy(
    ssh_sim, pair, bench, project, tmp_path
):
    began = time()
    await run_to_end(bench, pair, project, TURNS.format(shared=tmp_path))
    assert printed(await read()) == IN_TURN
    assert printed(await read(extent=Extent(2))) == IN_TURN[2:]
    await copy_logs(bench, pair, follow=False)
    ssh_sim.remove_node("pod")
    assert printed(await read()) == IN_TURN

    result = await asyncio.to_thread(run_cli, "logs", "pod", "--tail", "1", "--timestamps", "--follow")
    rows = re.findall(r"^\[(\d)\] (\S+Z) (.*)$", result.stdout, re.MULTILINE)
    assert [(worker, text) for worker, _, text in rows] == [("0", "turn 4"), ("1", "turn 5")]
    assert all(began < datetime.fromisoformat(stamp).timestamp() < time() for _, stamp, _ in rows)
    assert "This is a copy" in result.stderr
    assert "pod is gone" in result.stderr
    assert result.returncode == 0


async def test_the_latest_and_previous_runs_through_a_preemption_and_a_change_of_zone(
    ssh_sim, pair, bench, project
):
    async def both():
        found = [await read(), await read(previous=True)]
        return [(printed(log, 0), is_copy(log)) for log in found]

    await run_to_end(bench, pair, project, "echo one")
    with pytest.raises(TpuTuiError, match="No run before the latest"):
        await read(previous=True)
    await run_to_end(bench, pair, project, "echo two")
    assert await both() == [(["two"], False), (["one"], False)]
    await copy_logs(bench, pair, follow=False)
    ssh_sim.preempt("pod")
    assert await both() == [(["two"], True), (["one"], True)]

    ssh_sim.remove_node("pod")
    ssh_sim.add_node("pod", "europe-west4-a", "v3-32")
    assert await both() == [(["two"], True), (["one"], True)]
    moved = find()
    assert (await bench.deploy(moved, Recipe(source=project, run="echo three"))).ok
    await status_when(bench, moved, "finished 4/4")
    await copy_logs(bench, moved, follow=False)
    assert await both() == [(["three"], False), (["two"], True)]

    ssh_sim.add_node("pod", pair.zone, "v4-16")
    with pytest.raises(TpuTuiError, match="No run before the latest"):  # those are a namesake's now
        await read("europe-west4-a/pod", previous=True)


async def test_a_copy_that_ends_in_mid_run_says_so_and_is_no_success(ssh_sim, pair, bench, project, log):
    assert (await bench.deploy(pair, Recipe(source=project, run="echo going; sleep 600"))).ok
    async with running(bench.follow(pair, log)):
        await eventually(lambda: len(printed(log)) == 2)
    await copy_logs(bench, pair, follow=False)
    ssh_sim.preempt("pod")
    result = await asyncio.to_thread(run_cli, "logs", "pod", "--follow", code=1)
    assert sorted(result.stdout.splitlines()) == ["[0] going", "[1] going"]
    assert result.stderr.endswith("The run was still going on workers 0-1 where this copy ends.\n")


async def test_a_copy_stands_in_for_workers_that_do_not_answer(openssh, pod, bench, project):
    assert (await bench.deploy(pod, Recipe(source=project, run="echo last words"))).ok
    await status_when(bench, pod, "finished 8/8")
    await copy_logs(bench, pod, follow=False)
    openssh.stop()
    log = await read()
    assert printed(log) == ["last words"] * 8
    assert is_copy(log)


async def test_a_run_of_the_first_release_opens_with_no_times(ssh_sim, pair):
    shutil.copytree(Path(__file__).parent / "samples/worker", ssh_sim.worker_home("pod", 1) / ".tpu-tui")
    [text] = next(ssh_sim.worker_home("pod", 1).glob(".tpu-tui/runs/*/log")).read_text().splitlines()
    lines = (await read(extent=Extent(5))).window.since(0)
    assert [(line.worker, line.text, line.at) for line in lines if not line.note] == [(1, text, 0)]


async def test_a_reader_of_the_end_opens_there_and_skips_to_it_after_falling_far_behind(
    ssh_sim, pair, bench, project, log
):
    await run_to_end(bench, pair, project, "truncate -s 20G /dev/stdout; seq 1000")
    async with running(bench.follow(pair, log, workers="0", extent=Extent(3, 1000))):
        await eventually(lambda: printed(log) == ["998", "999", "1000"])
        assert log.has_older
        with next(ssh_sim.worker_home("pod", 0).glob(".tpu-tui/runs/*/log")).open("r+b") as file:
            file.seek(40 << 30)
            file.write(b"\na\nb\nc\n")
        await eventually(lambda: printed(log)[-3:] == ["a", "b", "c"])
    assert "skipped here" in notes(log)[-1]


@pytest.mark.parametrize("seed", range(20))
def test_pieces_that_arrive_in_any_order_are_merged_by_time(seed):
    chance, log = random.Random(seed), LogBuffer(keep_file=False)
    unread = {worker: [] for worker in range(4)}
    for moment in range(1, 200):
        unread[chance.choice([0, 0, 0, 1, 2])].append(moment)
    sizes = {worker: 4 * len(moments) for worker, moments in unread.items()}
    merger = Merger(log, "pod", unread)
    while unread:
        worker = chance.choice([worker for worker in unread if merger.wants(worker)])
        count, asked = chance.randint(1, 9), merger.position(worker)
        moments, unread[worker] = unread[worker][:count], unread[worker][count:]
        data = "".join(f"{moment:03}\n" for moment in moments).encode()
        marks = [(asked.offset + 4 * number, moment) for number, moment in enumerate(moments, 1)]
        piece = Piece("1-a", asked.offset, data, marks, sizes[worker], "running")
        merger.add(worker, asked, piece, more=not piece.last)
        if piece.last:
            del unread[worker]
        while merger.deliver():
            pass
    assert printed(log) == [f"{moment:03}" for moment in range(1, 200)]


@pytest.mark.parametrize("seed", range(5))
def test_a_tail_is_the_last_lines_whatever_their_lengths(seed, monkeypatch):
    monkeypatch.setattr(logs, "_BLOCK", 7)
    chance = random.Random(seed)
    for _ in range(200):
        text, count = bytes(chance.choices(b"ab\n", k=chance.randrange(40))), chance.randrange(12)
        start = logs.tail_start(lambda at, size, text=text: text[at : at + size], len(text), count, 100)
        assert text[start:].splitlines() == (text.splitlines()[-count:] if count else [])


def test_the_first_format_of_times_opens_even_if_its_last_mark_is_torn(tmp_path):
    path = tmp_path / "times-1"
    path.write_bytes(
        bytes.fromhex("0000000000000005 3ff0000000000000 0000000000000009 4000000000000000 0000")
    )
    assert times.covering(str(path), 0, 12, 7.0) == [(5, 1.0), (9, 2.0), (12, 7.0)]
    times.append(str(path), [(9, 5.0), (11, 3.0)])
    assert times.covering(str(path), 5, 10, 7.0) == [(9, 2.0), (10, 3.0)]
