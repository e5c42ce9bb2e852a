"""A run whose command leaves the work to other processes, and what a worker says of a run."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.remote.support import alive, find, pids_in, status_when
from tests.remote.test_worker import result
from tests.support.helpers import eventually, need, until
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.runs import worker_run

UNTIL_TOLD = "echo $$ >~/pid; while [ ! -e ~/told ]; do sleep 0.02; done"


def start(command, launcher_seconds=60):
    result(f"""
        runs.supervisor.LAUNCHER_SECONDS = {launcher_seconds}
        runs.start("id", 0.2, devices=["~/chip"], command={command!r}, folder="", env={{}}, defaults={{}})
    """)


def state():
    return result("print(json.dumps(runs.status()))")["state"]


def left_behind():
    """The process that the command has left, once the command itself has ended."""
    until(lambda: pids_in(Path.home() / "pid") and pids_in(Path.home() / "leader"))
    until(lambda: not os.path.exists(f"/proc/{pids_in(Path.home() / 'leader')[0]}"))
    return pids_in(Path.home() / "pid")[0]


def test_a_launcher_runs_until_what_it_started_has_ended():
    start(f"echo $$ >leader; nohup sh -c '{UNTIL_TOLD}' &")
    left_behind()
    assert state() == "running"
    (Path.home() / "told").touch()
    until(lambda: state() == "finished")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands a process its orphans")
@pytest.mark.parametrize(
    ("command", "launcher_seconds", "code"),
    [
        ("nohup sh -c 'ORPHANED; exit 3' &", 60, 3),
        ("nohup sh -c 'ORPHANED; exit 3' | tee out &", 60, 3),
        ("nohup sh -c 'ORPHANED; kill -9 $$' &", 60, 137),
        ("sh -c 'ORPHANED; kill $$' &", 60, 0),
        ("sh -c 'ORPHANED; sleep 0.5; exit 3' 9<~/chip & sleep 600 &", 0, 3),
        ("sh -c 'ORPHANED; exit 3' &", 0, 0),
    ],
    ids=["crash", "pipeline", "out of memory", "dismissed helper", "holder", "no holder"],
)
def test_a_launcher_ends_as_what_it_started_does(command, launcher_seconds, code):
    (Path.home() / "chip").touch()
    orphaned = "while [ -e /proc/$LEADER ]; do sleep 0.02; done"
    start(f"export LEADER=$$; {command.replace('ORPHANED', orphaned)}", launcher_seconds)
    (end,) = until(lambda: list(Path.home().rglob("end.json")))
    ended = json.loads(end.read_text())
    assert (ended["state"], ended["code"]) == ("failed" if code else "finished", code)


@pytest.mark.parametrize("server", ["its own", "the user's"])
def test_a_run_in_tmux_goes_on_and_can_be_killed(server, monkeypatch):
    need("tmux")
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:  # a socket's path must be short
        monkeypatch.setenv("TMUX_TMPDIR", sockets)
        if server == "the user's":
            subprocess.run(["tmux", "new", "-d", "-s", "mine", "sleep 600"], check=True)
        start(f"echo $$ >leader; tmux new -d -s train '{UNTIL_TOLD}'")
        training = left_behind()
        assert state() == "running"
        assert result("print(json.dumps(runs.stop('killed', 0.2)))")
        assert (state(), alive(training)) == ("killed", False)
        if server == "the user's":
            subprocess.run(["tmux", "kill-session", "-t", "mine"], check=True)


def test_a_long_run_that_leaves_a_daemon_is_finished_until_that_takes_the_chips():
    (Path.home() / "chip").touch()
    take_the_chip = "while [ ! -e ~/take ]; do sleep 0.02; done; exec 9<~/chip"
    start(f"sleep 600 & sh -c '{take_the_chip}; {UNTIL_TOLD}' &", launcher_seconds=0)
    until(lambda: state() == "finished")
    (Path.home() / "take").touch()
    until(lambda: state() == "running")
    (Path.home() / "told").touch()
    until(lambda: state() == "finished")


def test_times_are_by_our_clock_whatever_the_workers_says():
    run = worker_run(
        0, {"state": "failed", "run": "00000002-ab", "now": 5000, "started": 4000, "ended": 4900}
    )
    assert run.run == "ab"
    assert (time.time() - run.started, time.time() - run.ended) == pytest.approx((1000, 100), abs=5)


async def test_a_reboot_shows_even_on_a_run_that_had_ended(ssh_sim, pair, bench):
    await bench.deploy(pair, Recipe(run="HF_TOKEN=hunter2 true"))
    first, second = (await status_when(bench, pair, "finished 2/2")).workers
    assert first.run == second.run != ""
    assert (first.command, first.rebooted) == ("HF_TOKEN=*** true", False)
    assert first.started <= first.ended <= time.time()

    ssh_sim.reboot("pod")
    await eventually(lambda: find().ready and find().workers != pair.workers)
    assert [run.rebooted for run in (await status_when(bench, find(), "finished 2/2")).workers] == [True] * 2
    await bench.deploy(find(), Recipe(run="true"))
    again = (await bench.status(find())).workers[0]
    assert (again.rebooted, again.run == first.run) == (False, False)
