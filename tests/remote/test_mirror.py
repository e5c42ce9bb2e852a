"""The copy of a run's --pull paths, and its way back to a new TPU."""

import asyncio
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest

from tests.remote.support import find, listing, running, write
from tests.support.helpers import eventually
from tpu_tui.ops.records.mirror import Mirror, mirror_folder, preemption_cost, read_mirror
from tpu_tui.ops.records.plan import RunPolicy
from tpu_tui.ops.records.runs import Run, RunAttempt, Runs
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.deployer import Part
from tpu_tui.ops.workers.mirror import Mirrorer, settle
from tpu_tui.ops.workers.results import fetch_results
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.store import DeployStore
from tpu_tui.remote.deploys.tree import select
from tpu_tui.remote.transfer.mirror import Store
from tpu_tui.settings import load_settings

SAMPLE = Path(__file__).parent / "samples/mirror-1"
# Saves in place with no temporary name, removes old steps file by file, and never stops logging.
CARELESS = """
import itertools, os, shutil, threading, time

def chatter():
    with open("out/metrics", "a", buffering=1) as log:
        for line in itertools.count():
            log.write(f"{line}\\n")
            with open("out/heartbeat", "w") as file:
                file.write(str(line))
            time.sleep(0.005)

os.makedirs("out/ckpt", exist_ok=True)
threading.Thread(target=chatter).start()
while True:
    step = int(time.time() / 0.9) + 1
    time.sleep(max(step * 0.9 - time.time(), 0))
    old = os.listdir("out/ckpt")
    os.mkdir(f"out/ckpt/{step}")
    for part in "abc":
        with open(f"out/ckpt/{step}/{part}", "w") as file:
            file.write(f"{step} {part} {os.environ['TPU_WORKER_ID']}")
        time.sleep(0.01)
    for name in old:
        shutil.rmtree(f"out/ckpt/{name}")
    with open("lateness", "a") as file:
        print(time.time() - step * 0.9, file=file)
"""


class Scene:
    """A run that only waits, so that the test can write its files for it."""

    def __init__(self, sim, bench, project, to):
        self.sim, self.bench, self.project, self.to = sim, bench, project, to
        self.told = []

    async def begin(self, run="exec sleep 600", pull=("out",), setup=""):
        self.tpu = find()
        assert (await self.bench.deploy(self.tpu, Recipe(source=self.project, setup=setup, run=run))).ok
        settings = load_settings()
        self.run = Runs(settings).get(DeployStore(settings, self.tpu.ref).last().run)
        self.run.watch_by("job", RunPolicy(pull=pull, to=str(self.to)))
        self.run.update(replace(self.run.status, starts=(self.run.status.attempts[-1].start,)))

    def folder(self, worker=0):
        return self.sim.worker_home(self.tpu.name, worker) / "project"

    async def mirrorer(self, **settings):
        session = Session(load_settings(**{"mirror_interval": 1} | settings))
        return Mirrorer(session, self.run, [await self.bench.pod(self.tpu)], self.told.append)

    async def copy(self, **settings):
        return await (await self.mirrorer(**settings)).copy()

    def copied(self, worker=0):
        store = Store(mirror_folder(self.run))
        items = store.read().workers[worker].items
        return {item.name: (store.files / item.digest).read_text() for item in items if item.kind == "file"}

    @property
    def downloaded(self):
        return sum(read_mirror(self.run).downloads.values())

    def replace_tpu(self):
        kind = self.tpu.accelerator_type
        self.sim.remove_node("pod")
        self.sim.add_node("pod", type=kind)
        self.tpu = find()
        self.run.update(replace(self.run.status, starts=()))

    async def start_again(self, start_only=False):
        joint = self.bench.joint_deploy([Part(self.tpu)])
        [result] = await joint.of_run(self.run, start_only=start_only, watched=True)
        if result.ok:
            status = self.run.status.with_attempt(result.start, 0)
            self.run.update(replace(status, starts=(*status.starts, result.start)))
        return result

    async def recover(self):
        self.replace_tpu()
        result = await self.start_again()
        assert result.ok, result.error


@pytest.fixture
def single(ssh_sim):
    ssh_sim.add_node("pod", type="v4-8")


@pytest.fixture
def one(single, ssh_sim, bench, project, tmp_path):
    return Scene(ssh_sim, bench, project, tmp_path / "results")


@pytest.fixture
def two(pair, ssh_sim, bench, project, tmp_path):
    return Scene(ssh_sim, bench, project, tmp_path / "results")


async def test_each_worker_gets_its_own_files_back_as_they_were(two):
    write(two.project, {"out/step-0/weights": "shipped", "out/config": "code"})
    await two.begin(setup="echo made > out/by-setup; echo spent > out/spent")
    for worker in (0, 1):
        out = write(two.folder(worker) / "out", {"step-1/weights": f"of {worker}", "same": "x" * 1000})
        shutil.rmtree(out / "step-0")
        (out / "spent").unlink()
        (out / "empty").mkdir()
        (out / "latest").symlink_to(out / "step-1")
        (out / "same").chmod(0o750)
    before = [listing(two.folder(worker) / "out") for worker in (0, 1)]
    saved_at = (two.folder() / "out/same").stat().st_mtime_ns
    assert await two.copy()
    assert two.downloaded == len("of 0of 1made\n") + 1000
    await two.recover()
    assert [listing(two.folder(worker) / "out") for worker in (0, 1)] == before
    out = two.folder() / "out"
    assert sorted(os.listdir(out)) == ["by-setup", "config", "empty", "latest", "same", "step-1"]
    assert (out / "latest").readlink() == out / "step-1"
    assert ((out / "same").stat().st_mode & 0o777, (out / "same").stat().st_mtime_ns) == (0o750, saved_at)

    await fetch_results(two.bench, two.tpu, ["out"], two.to, folder="project", run=two.run.id, only_new=True)
    assert listing(two.to / "worker-1/out") == {"step-1/weights": "of 1", "same": "x" * 1000}


async def test_only_what_changed_is_sent_and_what_was_deleted_goes(one):
    await one.begin()
    out = write(one.folder() / "out", {"1/a": "a" * 100, "tmp/b": "b" * 200, "log": "l" * 400, "same": "old"})
    await one.copy()
    before, stamp = one.downloaded, (out / "same").stat().st_mtime_ns
    shutil.rmtree(out / "1")
    (out / "tmp").rename(out / "2")
    with (out / "log").open("a") as log:
        log.write("more")
    (out / "same").write_text("new")
    os.utime(out / "same", ns=(stamp, stamp))
    await one.copy()
    assert one.copied() == {"out/2/b": "b" * 200, "out/log": "l" * 400 + "more", "out/same": "new"}
    assert one.downloaded - before == len("morenew")
    assert sum(path.stat().st_size for path in mirror_folder(one.run).glob("files/*")) == 607


@pytest.mark.slow
async def test_a_careless_busy_program_is_copied_between_saves_on_all_workers_at_once(two):
    write(two.project, {"train.py": CARELESS})
    await two.begin("exec python3 train.py")
    await eventually(lambda: all(any(two.folder(worker).glob("out/ckpt/*/c")) for worker in (0, 1)))
    mirrorer, steps = await two.mirrorer(), set()

    def lateness():
        return [list(map(float, (two.folder(worker) / "lateness").read_text().split())) for worker in (0, 1)]

    async with asyncio.timeout(300):
        while len(steps) < 2:
            await mirrorer.copy()
            if not read_mirror(two.run).taken:
                continue
            copies = [two.copied(worker) for worker in (0, 1)]
            step = max(name.split("/")[2] for copy in copies for name in copy if "ckpt" in name)
            for copy in copies:
                assert copy.pop("out/metrics").startswith("0\n1\n")
                del copy["out/heartbeat"]
            if copies != [
                {f"out/ckpt/{step}/{part}": f"{step} {part} {n}" for part in "abc"} for n in (0, 1)
            ]:
                saves = max(map(len, lateness()))  # only a save that load has held up may pass for finished
                await eventually(lambda saves=saves: min(map(len, lateness())) > saves)
                assert max(map(max, lateness())) > 0.25, copies
            steps.add(step)


async def test_a_step_that_is_removed_during_the_download_arrives_whole_and_a_cut_copy_changes_nothing(one):
    await one.begin()
    out = write(one.folder() / "out", {"1/a": "first"})
    await one.copy()
    second = {"out/2/a": "a" * 30_000_000, "out/2/b": "b" * 30_000_000}
    write(one.folder(), second)
    shutil.rmtree(out / "1")
    async with running(one.copy()):
        await eventually(lambda: one.downloaded > 5)
    assert one.copied() in ({"out/1/a": "first"}, second)
    third = {"out/3/a": "c" * 30_000_000, "out/3/b": "d" * 30_000_001}
    (out / "2").rename(out / "3")
    write(one.folder(), third)
    before = one.downloaded
    async with running(one.copy()) as copying:
        await eventually(lambda: one.downloaded > before)
        shutil.rmtree(out / "3")
        assert await copying
    assert one.copied() == third
    assert len(list(mirror_folder(one.run).glob("files/*"))) == 2


async def test_a_good_copy_is_not_replaced_from_a_run_that_was_cut_off_nor_from_a_new_tpu(one):
    await one.begin()
    write(one.folder(), {"out/1/a": "whole"})
    mirrorer = await one.mirrorer()
    await mirrorer.copy()
    write(one.folder(), {"out/2/a": "to"})
    await one.bench.kill(one.tpu)
    assert not await mirrorer.copy()
    status = one.run.status
    one.replace_tpu()
    one.run.update(status)
    await (await one.bench.pod(one.tpu)).links[0].connect(30)
    assert not await one.copy()
    assert (one.copied(), one.told) == ({"out/1/a": "whole"}, [])


async def test_a_restart_on_the_same_tpu_is_not_rolled_back(one):
    await one.begin()
    write(one.folder(), {"out/step": "1"})
    await one.copy()
    for step, start_only in (("2", True), ("3", False)):
        write(one.folder(), {"out/step": step})
        assert (await one.start_again(start_only)).ok
        assert listing(one.folder() / "out") == {"step": step}


async def test_a_disk_that_outlives_the_tpu_is_not_rolled_back(one, tmp_path):
    disk = write(tmp_path / "disk", {"1": "old"})
    await one.begin(pull=("out", str(disk)))
    write(one.folder(), {"out/step": "1"})
    await one.copy()
    (disk / "1").unlink()
    write(disk, {"2": "newer than the copy"})
    later = (
        Store(mirror_folder(one.run)).read().workers[0].taken_ns + 1
    )  # files are stamped by a coarser clock
    os.utime(disk / "2", ns=(later, later))
    await one.recover()
    assert (listing(disk), listing(one.folder() / "out")) == ({"2": "newer than the copy"}, {"step": "1"})
    shutil.rmtree(disk)  # this time it has not
    await one.recover()
    assert listing(disk) == {"1": "old"}


async def test_globs_and_a_link_to_another_folder_come_back_where_they_were(one):
    await one.begin(pull=("runs/*/last.pt", "~/logs", "out"))
    home = write(one.folder().parent, {"project/runs/a/last.pt": "a", "logs/x": "x", "scratch/y": "y"})
    (home / "project/out").symlink_to("../scratch")
    await one.copy()
    await one.recover()
    home = one.folder().parent
    assert [(home / name).read_text() for name in ("project/runs/a/last.pt", "logs/x", "scratch/y")] == [
        *"axy"
    ]
    assert (home / "project/out").readlink() == Path("../scratch")


async def test_past_the_limit_it_pauses_keeps_the_last_copy_and_says_so_once(one):
    await one.begin()
    write(one.folder(), {"out/a": "a" * 600})
    await one.copy(max_mirror_gb=1e-6)
    write(one.folder(), {"out/a": "b" * 600})
    for _ in range(2):
        await one.copy(max_mirror_gb=1e-6)
    assert (one.copied(), read_mirror(one.run).paused) == ({"out/a": "a" * 600}, "over max_mirror_gb")
    [told] = one.told
    assert "The last copy stays" in told and "--checkpoints" in told
    await one.copy()
    assert (one.copied(), read_mirror(one.run).paused) == ({"out/a": "b" * 600}, "")


def test_the_limit_is_for_a_day():
    mirror = Mirror().charged(5, 1000).charged(7, 50_000)
    assert [mirror.downloaded_today(now) for now in (86_000, 91_000, 140_000, 141_000)] == [12, 7, 0, 0]


async def test_with_too_little_room_here_it_pauses(one, monkeypatch):
    await one.begin()
    write(one.folder(), {"out/a": "a" * 600})
    usage = shutil.disk_usage(".")._replace(total=10**12, free=10**9 + 500)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    await one.copy()
    assert (read_mirror(one.run).paused, one.downloaded) == ("too little room here", 0)
    assert "There is no copy" in one.told[0]


async def test_a_damaged_copy_stops_the_start_and_says_how_to_go_on(one):
    await one.begin()
    write(one.folder(), {"out/a": "good"})
    await one.copy()
    next(mirror_folder(one.run).glob("files/*")).write_text("evil")
    one.replace_tpu()
    result = await one.start_again()
    assert not result.started and "could not be put back" in result.error.message
    assert str(mirror_folder(one.run)) in result.error.hint
    assert not (one.folder() / "out/a").exists()


async def test_the_last_copy_becomes_the_results_once_and_is_not_taken_for_code(two):
    two.to = write(two.project, {"saved/out/mine": "the user's"}) / "saved"
    await two.begin()
    for worker in (0, 1):
        write(two.folder(worker), {"out/a": f"of {worker}"})
    await two.copy()
    await settle(two.run, read_mirror(two.run).taken + 120, final=False)
    said = two.run.status.remarks
    assert (said[0], two.run.status.brought) == ("The results are its last copy, which was 2m old.", ("out",))
    await settle(two.run, 0, final=True)
    assert two.run.status.remarks == said
    mine = f"out.before-{two.run.id}/mine"
    assert listing(two.to) == {"out/a": "of 0", "worker-1/out/a": "of 1", mine: "the user's"}
    assert not mirror_folder(two.run).exists()
    assert not [path for path in select(Recipe(source=two.project), load_settings()).sizes if "saved" in path]


async def test_a_copy_of_format_1_is_put_back(one):
    await one.begin()
    shutil.copytree(SAMPLE, one.run.folder, dirs_exist_ok=True)
    record = read_mirror(Run(one.run.folder))
    assert (record.size, record.paused) == (8, "over max_mirror_gb")
    await one.recover()
    assert listing(one.folder() / "out") == {"step-1/weights": "weights\n"}
    assert (one.folder() / "out/latest").readlink() == Path("step-1")


async def test_a_preemption_costs_the_work_since_the_last_save_and_not_since_the_last_log_line(one):
    await one.begin()
    out = write(one.folder() / "out", {"ckpt": "c" * 1000, "status": "s", "log": "l" * 5000})
    await one.copy()
    hour_ago = time.time() - 3630
    os.utime(out / "ckpt", (hour_ago, hour_ago))
    write(out, {"log": "l" * 5001})
    await one.copy()
    taken = read_mirror(one.run).taken
    attempts = (
        RunAttempt("a", "", "old", taken - 9000, taken + 121),
        RunAttempt("b", "", "new", taken + 400),
    )
    one.run.update(replace(one.run.status, attempts=attempts))
    assert preemption_cost(one.run) == "It cost about 1h 2m of work: out is back as it was 2m before."
    restarted = (
        attempts[0],
        replace(attempts[1], ended=taken + 450),
        RunAttempt("c", "", "new", taken + 500),
    )
    one.run.update(replace(one.run.status, attempts=restarted))
    assert preemption_cost(one.run) == ""


async def test_a_large_save_is_waited_out_though_it_only_grows_for_longer_than_a_log_must(one):
    grow = "for n in $(seq 1 30); do dd of=out/big bs=1048576 count=0 seek=$((n * 70)); sleep 0.1; done"
    await one.begin(f"mkdir out; {grow}; echo whole > out/big; exec sleep 600")
    await eventually((one.folder() / "out/big").exists)
    await one.copy(max_mirror_gb=0.001)
    assert (one.copied(), one.told) == ({"out/big": "whole\n"}, [])
