"""A forked command must be as good as one that started Python for itself."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.forking import FORKS
from tests.support.helpers import run_cli, until
from tests.support.isolation import end_processes_of
from tests.support.scenes import ended, start_job

pytestmark = pytest.mark.slow


@pytest.mark.smoke
def test_a_fork_answers_as_a_fresh_start_does():
    for args, code in ((["--help"], 0), (["release", "café"], 2)):
        forked, fresh = run_cli(*args, code=code), run_cli(*args, code=code, fresh=True)
        assert (forked.stdout, forked.stderr) == (fresh.stdout, fresh.stderr)


def test_a_fork_has_its_own_environment_and_folder(sim, tmp_path):
    sim.add_node("box-0")
    (folder := tmp_path / "elsewhere").mkdir()
    env = os.environ | {"TPU_TUI_POOL": "box", "WORD": "mine"}
    result = run_cli("with-tpu", "sh", "-c", "echo $WORD; pwd -P; exit 5", env=env, cwd=folder, code=5)
    assert result.stdout.splitlines() == ["mine", str(folder.resolve())]


def test_what_python_reads_at_its_start_gets_a_fresh_start(monkeypatch):
    assert FORKS.suits(os.environ)
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    assert "import time:" in run_cli("--version").stderr


def test_commands_run_side_by_side_and_one_left_running_is_ended(sim, tmp_path):
    sim.add_node("a", state="CREATING")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(run_cli, "wait", "a", code=-signal.SIGKILL)
        until(lambda: sim.requests)
        run_cli("--version")
        end_processes_of(tmp_path)
        waiting.result()


@pytest.mark.parametrize("fresh", [False, True])
def test_a_job_has_its_own_session_and_holds_its_lock_until_it_is_ended(sim, tmp_path, monkeypatch, fresh):
    if fresh:
        monkeypatch.setenv("TZ", "UTC")
    sim.add_node("a")
    with sim.hold("delete"):
        job = start_job("delete", "a")
        until(lambda: sim.node("a")["state"] == "DELETING")
        assert job.refresh().status == "running"
        runner = psutil.Process(job.pid)
        assert os.getsid(runner.pid) == runner.pid
        assert ("-m" in runner.cmdline()) == fresh
        assert runner.environ()["HOME"] == os.environ["HOME"]
        assert runner in end_processes_of(tmp_path)
        assert ended(job).status == "interrupted"
