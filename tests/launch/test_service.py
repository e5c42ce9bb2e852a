"""Resuming jobs after a reboot. Nothing is installed outside the scratch HOME."""

import os
import plistlib
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support.helpers import need, run_cli
from tests.support.scenes import ZONE, ended, kill_runner, start_job
from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.hosting.service import service_for


@pytest.fixture
def systemctl(tmp_path, monkeypatch):
    """A stand-in, which notes its arguments in the file that this returns."""
    (tmp_path / "bin").mkdir()
    script = f'#!/bin/sh\n[ -z "$NO_BUS" ] || {{ echo No bus >&2; exit 1; }}\necho "$@" >> {tmp_path}/calls\n'
    (tmp_path / "bin/systemctl").write_text(script)
    (tmp_path / "bin/systemctl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return tmp_path / "calls"


def test_the_unit_is_valid_and_resumes_the_jobs_of_every_project(ssh_sim, systemctl, tmp_path, monkeypatch):
    analyze = need("systemd-analyze")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / 'my "100%" state'))
    with ssh_sim.hold("create"):
        job = start_job("create", "pod", "--zone", ZONE, "--accelerator-type=v4-8")
        kill_runner(job)
    monkeypatch.setenv("TPU_TUI_PROJECT", "another-project")

    said = run_cli("service", "install").stderr
    assert ("loginctl enable-linger" in said, job.id in said) == (True, True)
    unit = Path.home() / ".config/systemd/user/tpu-tui.service"
    runtime = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
    verdict = subprocess.run([analyze, "--user", "verify", unit], capture_output=True, text=True, env=runtime)
    assert (verdict.returncode, "tpu-tui.service" in verdict.stderr) == (0, False), verdict.stderr
    lines = [line.partition("=") for line in unit.read_text().replace("%%", "%").splitlines()]
    assert ("KillMode", "=", "process") in lines
    assert "dummy" not in unit.read_text()

    monkeypatch.delenv("XDG_STATE_HOME")
    variables = dict(shlex.split(value)[0].split("=", 1) for key, _, value in lines if key == "Environment")
    [start] = [shlex.split(value) for key, _, value in lines if key == "ExecStart"]
    subprocess.run(start, env=os.environ | variables, check=True)
    assert ended(job).status == "done"

    run_cli("service", "remove")
    assert not unit.exists()
    assert systemctl.read_text() == "--user enable tpu-tui.service\n--user disable tpu-tui.service\n"
    assert "not installed" in run_cli("service", "remove").stderr


def test_a_unit_that_cannot_be_enabled_is_not_left(systemctl, monkeypatch):
    monkeypatch.setenv("NO_BUS", "1")
    with pytest.raises(TpuTuiError, match="No bus"):
        service_for("linux").install()
    assert not service_for("linux").path.exists()


def test_on_macos_it_is_a_launchd_agent():
    (service := service_for("darwin")).install()
    agent = plistlib.loads((Path.home() / "Library/LaunchAgents/tpu-tui.resume.plist").read_bytes())
    assert (agent["RunAtLoad"], agent["AbandonProcessGroup"]) == (True, True)
    assert agent["ProgramArguments"][-2:] == ["service", "resume"]
    assert [service.remove(), service.remove()] == [True, False]
