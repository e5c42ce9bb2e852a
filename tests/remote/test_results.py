"""A result is what this run wrote, and it overwrites nothing."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.remote.support import listing, workbench, write
from tests.support.helpers import need
from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.ops.workers.results import Fetched, fetch_results, written_by
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.transfer.paths import checked_destination


@pytest.fixture
def homes(ssh_sim, pair):
    return [ssh_sim.worker_home("pod", worker) for worker in range(2)]


@pytest.fixture
def to(tmp_path):
    return tmp_path / "results"


@pytest.fixture
def fetch(pair, bench, to):
    def fetch(run, *paths, to=to, folder="", **options):
        return fetch_results(bench, pair, paths or ["out"], to, folder=folder, run=run, **options)

    return fetch


def begin(homes, run):
    """Mark a run's start, at a later tick of the disk's clock than all that is there."""
    for home in homes:
        mark = write(home, {f".tpu-tui/began/{run}": ""}) / f".tpu-tui/began/{run}"
        first = mark.stat().st_mtime_ns
        while mark.stat().st_mtime_ns == first:
            mark.touch()


def fresh(home, files):
    shutil.rmtree(home / "out", ignore_errors=True)
    write(home, files)


async def test_results_come_from_every_worker_and_are_not_sent_twice(homes, fetch, to):
    write(homes[0], {"out/model": "zero"})
    write(homes[1], {"out/model": "one", "only": "here"})
    (homes[0] / "out/code").symlink_to("..")
    (homes[0] / "out/latest").symlink_to("model")
    fetched = await fetch("a", "out", "only", "none", "no*")
    assert (fetched.missing, fetched.empty) == (("none", "no*"), ())
    assert [note[:28] for note in fetched.notes] == ["Left out out/code: a link to"]
    inode = (to / "out/model").stat().st_ino
    write(homes[1], {"out/model": "later", "out/more": "more"})
    await fetch("a", "out", "only")
    assert listing(to) == {
        "out/model": "zero", "out/latest": "zero",
        "worker-1/out/model": "later", "worker-1/out/more": "more", "worker-1/only": "here",
    }  # fmt: skip
    assert (to / "out/model").stat().st_ino == inode


async def test_what_others_left_is_set_aside_and_a_run_gets_its_own_back(homes, fetch, to):
    write(to, {"out/model": "mine", "worker-7/out/model": "from an old pod", "other": "mine"})
    write(homes[0], {"out/model": "a", "out/a": "a"})
    write(homes[1], {"out/model": "a1"})
    assert f"What was at {to}/out is now at out.before-a." in (await fetch("a")).notes
    mine = {"out.before-a/model": "mine", "worker-7/out.before-a/model": "from an old pod", "other": "mine"}

    fresh(homes[0], {"out/model": "b"})
    fresh(homes[1], {})
    await fetch("b")
    assert listing(to) == mine | {
        "out/model": "b", "out.run-a/model": "a", "out.run-a/a": "a", "worker-1/out.run-a/model": "a1"
    }  # fmt: skip

    fresh(homes[0], {"out/model": "a, settled"})
    write(homes[1], {"out/model": "a1"})
    await fetch("a")
    assert listing(to) == mine | {
        "out/model": "a, settled", "out/a": "a", "worker-1/out/model": "a1", "out.run-b/model": "b"
    }  # fmt: skip


async def test_an_edit_between_two_fetches_is_not_overwritten(homes, fetch, to):
    write(homes[0], {"out/notes": "run", "out/model": "m"})
    await fetch("a")
    write(to, {"out/.DS_Store": ""})
    assert await fetch("a") == Fetched()
    write(to, {"out/notes": "edited"})
    await fetch("a")
    assert ((to / "out/notes").read_text(), (to / "out.run-a/notes").read_text()) == ("run", "edited")


async def test_the_matches_of_a_glob_are_not_mixed_with_another_runs(homes, fetch, to):
    write(to, {"mine.pt": "mine", "exp": "a file where a folder must go"})
    write(homes[0], {"1.pt": "a", "2.pt": "a"})
    await fetch("a", "*.pt")
    (homes[0] / "2.pt").unlink()
    write(homes[0], {"1.pt": "b", "exp/m.json": "b"})
    await fetch("b", "*.pt", "*/m.json")
    assert listing(to) == {
        "mine.pt": "mine", "1.pt": "b", "1.pt.run-a": "a", "2.pt.run-a": "a",
        "exp/m.json": "b", "exp.before-b": "a file where a folder must go",
    }  # fmt: skip


async def test_a_folder_named_after_a_worker_is_not_mixed_with_that_workers(homes, fetch, to):
    write(homes[0], {"out/m": "0", "worker-1/out/m": "gathered"})
    await fetch("a", "out", "worker-*")
    assert listing(to) == {"out/m": "0", "worker-1/out/m": "gathered"}
    write(homes[1], {"out/m": "1"})
    with pytest.raises(TpuTuiError, match="Worker 0 has a worker-1"):
        await fetch("a", "out", "worker-*")
    assert "gathered" in listing(to).values()


async def test_two_runs_that_fetch_to_one_place_at_once_both_arrive_whole(pair, homes, fetch, to):
    for run in "ab":
        write(homes[0], {f"{run}/out/{number}": run for number in range(30)})
    async with workbench() as other:
        await asyncio.gather(
            fetch("a", folder="a"), fetch_results(other, pair, ["out"], to, folder="b", run="b")
        )
    held = {folder.name: "".join(listing(folder).values()) for folder in to.iterdir()}
    assert held in ({"out": "a" * 30, "out.run-b": "b" * 30}, {"out": "b" * 30, "out.run-a": "a" * 30})


KILLED_AT_A_RENAME = """
import asyncio, itertools, os, pathlib, sys
from tests.remote.support import find, workbench
from tpu_tui.ops.workers.results import fetch_results

async def main():
    async with workbench() as bench:
        await fetch_results(bench, find(), ["out"], pathlib.Path(sys.argv[1]), folder="", run="a")

def die(event, arguments, count=itertools.count(1)):
    if event == "os.rename" and next(count) == int(sys.argv[2]):
        os.kill(os.getpid(), 9)

sys.addaudithook(die)
asyncio.run(main())
"""


@pytest.mark.slow
async def test_a_fetch_can_be_killed_at_any_rename(homes, fetch, tmp_path):
    write(homes[0], {"out/a": "a", "out/step/b": "b"})
    await fetch("warm-up")
    for renames in range(1, 20):
        to = write(tmp_path / str(renames), {"out/a": "mine"})
        command = [sys.executable, "-c", KILLED_AT_A_RENAME, to, str(renames)]
        child = await asyncio.create_subprocess_exec(*command, cwd=Path(__file__).parents[2])
        code = await child.wait()
        assert listing(to / "out") in ({}, {"a": "mine"}, {"a": "a", "step/b": "b"})
        assert (await fetch("a", to=to)).notes == (f"What was at {to}/out is now at out.before-a.",)
        assert listing(to) == {"out.before-a/a": "mine", "out/a": "a", "out/step/b": "b"}
        if code != -9:
            break
    assert (code, renames > 5) == (0, True)


async def test_only_what_the_run_wrote_counts(pair, bench, homes, fetch, project, to):
    await bench.deploy(pair, Recipe(source=write(project, {"out/.gitkeep": "", "conf.json": "sent"})))
    write(homes[0], {"project/old/model": "an earlier run's", "project/both/old": "old", "data": "old"})
    begin(homes, "a")
    (homes[0] / "project/out/.gitkeep").chmod(0o600)
    (homes[1] / "project/hollow/inside").mkdir(parents=True)
    noise = [".cache/pip/x", "project/__pycache__/a.pyc", "venv/pyvenv.cfg", "venv/bin/x", ".bash_history"]
    write(homes[1], dict.fromkeys(noise, ""))
    assert await written_by(bench, pair, folder="project", run="a") == []
    assert "old/model" in await written_by(bench, pair, folder="project", run="from before there were marks")

    write(homes[1], {"project/both/new": "new", "saved/model": "new", "project/train.py": "changed"})
    os.utime(homes[1] / "project/both/new", (0, 0))  # as tar and cp -p do
    assert await written_by(bench, pair, folder="project", run="a") == [
        "both/new",
        "train.py",
        "~/saved/model",
    ]
    paths = ["out", "old", "hollow", "both", "*.json"]
    write(to, {"conf.json": "edited here"})
    assert await fetch("a", *paths, folder="project") == Fetched(empty=("out", "old", "hollow", "*.json"))
    assert ((to / "old/model").exists(), (to / "conf.json").read_text()) == (True, "edited here")
    await fetch("a", *paths, folder="project", only_new=True, to=to / "new")
    assert listing(to / "new") == {"worker-1/both/new": "new"}


async def test_too_little_room_is_found_before_the_copy(homes, fetch, to, tmp_path):
    write(homes[0], {"out/a": "small", "out/huge": ""})
    os.truncate(homes[0] / "out/huge", shutil.disk_usage(tmp_path).free + 10**11)
    with pytest.raises(TpuTuiError, match=r"The copy needs .* which has .* free"):
        await fetch("a")
    assert os.listdir(to) == []


async def test_git_ignores_the_default_place(homes, fetch, project):
    write(homes[0], {"out/model": "m"})
    subprocess.run([need("git"), "init", "-q", project], check=True)
    await fetch("a", to=project / "tpu-tui-results/pod-a/slice-0")
    untracked = subprocess.check_output(["git", "-C", project, "ls-files", "-o", "--exclude-standard"])
    assert untracked.split() == [b"lib/model.py", b"train.py"]


@pytest.mark.parametrize(
    ("path", "to", "cause"),
    [
        ("out", "gs://b/run", "a URL"),
        ("out", "me@host:/data", "a URL"),
        ("s3://b/out", ".", "a URL"),
        ("linked", ".", "is a link"),
        ("out", "pod", "worker-1 is a link"),
        ("out", "dangling/inside", "not a folder"),
        ("out", "train.py/inside", "not a folder"),
        ("out", "x" * 300, "cannot name a folder"),
        ("out", "a\0b", "cannot name a folder"),
        ("out", "~no-such-user/x", "no home folder"),
        (".", "..", "holds the working folder"),
    ],
)
def test_a_place_that_would_fail_later_is_refused_now(project, monkeypatch, path, to, cause):
    monkeypatch.chdir(project)
    (project / "pod").mkdir()
    for name, target in {"linked": "lib", "dangling": "nowhere", "pod/worker-1": "../lib"}.items():
        (project / name).symlink_to(target)
    with pytest.raises(BadInput, match=cause):
        checked_destination([path], to)


def test_checking_a_destination_changes_nothing(project, monkeypatch):
    monkeypatch.chdir(project)
    (project / "disk").symlink_to("lib")
    assert checked_destination(["out", "*.pt"], "disk/new/er") == project / "disk/new/er"
    assert checked_destination(["lib"], ".") == project
    assert os.listdir(project / "lib") == ["model.py"]
