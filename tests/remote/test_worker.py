"""The workers' scripts in conditions that SSH tests cannot arrange."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import tpu_tui.remote
from tests.remote.support import alive, pids_in, write
from tests.support.helpers import need, until
from tests.support.openssh import oldest_python

pytestmark = pytest.mark.slow

PRELUDE = f"""
import json, os, sys
sys.path.insert(0, {str(Path(tpu_tui.remote.__file__).parent)!r})
from worker import files, host, processes, reports, runs
def start(command):
    runs.start("id", 0.2, command=command, folder="", env={{}}, defaults={{}})
"""
LIKE_MACOS = "processes.PROC = '/nowhere'; sys.platform = 'darwin'\n"
IN_A_CONTAINER = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]


def script(code, launcher=()):
    argv = [*launcher, oldest_python(), "-I", "-c", PRELUDE + textwrap.dedent(code)]
    return subprocess.Popen(argv, stdout=subprocess.PIPE)


def result(code, launcher=()):
    with script(code, launcher) as process:
        output = process.stdout.read()
    assert process.returncode == 0
    return json.loads(output or "null")


def test_six_simultaneous_starts_run_once():
    for process in [script("start('echo x >>ran')") for _ in range(6)]:
        assert process.communicate() == (b"", None)
    until(lambda: result("print(json.dumps(reports.status()))")["state"] == "finished")
    assert pids_in(Path.home() / "ran") == ["x"]


def test_a_scripts_kill_0_spares_the_supervisor():
    result("start('kill 0')")
    assert until(lambda: result("print(json.dumps(reports.status()))").get("code")) == 143


def test_without_proc_or_a_subreaper_a_tree_is_still_ended():
    tree = "(sleep 600 & echo $! >>pids); set -m; (trap '' TERM; exec sleep 600) & echo $$ $! >>pids; wait"
    result(f"{LIKE_MACOS}start({tree!r})")
    until(lambda: len(pids_in(Path.home() / "pids")) == 3)
    assert result(f"{LIKE_MACOS}print(json.dumps(runs.stop('killed', 0.2)))")
    assert not any(map(alive, pids_in(Path.home() / "pids")))


def test_without_proc_holders_come_from_lsof():
    need("lsof")
    with (write(Path.home(), {"accel0": ""}) / "accel0").open():
        report = result(f"{LIKE_MACOS}print(json.dumps(host.inspect(['~/accel*'])))")
    assert [holder["pid"] for holder in report["holders"]] == [os.getpid()]
    assert report["memory"] is None


@pytest.mark.parametrize("system", ["", LIKE_MACOS], ids=["proc", "ps"])
def test_a_process_whose_session_leader_is_outside_its_container_is_alive(system):
    if not shutil.which("unshare") or subprocess.run([*IN_A_CONTAINER, "true"]).returncode:
        pytest.skip("this system does not allow a process id namespace")
    code = f"{system}print(json.dumps([os.getsid(0), list(processes.table())]))"
    assert result(code, IN_A_CONTAINER) == [0, [1]]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_search_that_sudo_runs_finds_a_holder(tmp_path, monkeypatch):
    (write(tmp_path / "bin", {"sudo": '#!/bin/sh\nshift\nexec "$@"\n'}) / "sudo").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    with (device := write(tmp_path, {"the chip": ""}) / "the chip").open():
        found = result(
            f"print(list(processes._hidden_holders([os.getpid(), os.getppid()], [{str(device)!r}])))"
        )
    assert found == [os.getpid()]
