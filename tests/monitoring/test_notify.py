"""A notify command that fails, and what `doctor` says of it, of the audit log and of gcloud."""

import json
import os
import subprocess
from unittest.mock import patch

import pytest

from tests.remote.support import alive
from tests.support.helpers import run_cli, until
from tpu_tui.model import Ref
from tpu_tui.ops.monitoring.noticer import BAD_EVENTS, summed_up
from tpu_tui.ops.records import history
from tpu_tui.settings import load_settings

POD = Ref("us-central2-b", "pod")


def findings(*flags, code=0):
    return {
        each["check"]: each
        for each in json.loads(run_cli("doctor", "--format=json", *flags, code=code).stdout)
    }


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("no-such-program https://example.com/s3cret", "code 127 (command not found)"),
        ("echo s3cret >&2; exit 22", "code 22."),
        ("kill -9 $$", "signal 9"),
    ],
)
def test_a_failure_is_in_the_history_once_and_without_secrets(command, cause):
    settings = load_settings(project="lab", notify_command=command)
    for name in "abc":
        history.notify(settings, "preempted", POD._replace(name=name), "")
    [event] = history.read(settings)
    assert (event.event, cause in event.message, "s3cret" in event.message) == ("notify_failed", True, False)


def test_one_that_hangs_is_ended_with_its_children(monkeypatch, tmp_path):
    child = tmp_path / "child"

    class Begun(subprocess.Popen):
        def wait(self, timeout=None):
            until(lambda: child.exists() and child.read_text())
            return super().wait(timeout)

    monkeypatch.setattr(history, "PATIENCE", 0.1)
    settings = load_settings(project="lab", notify_command="sleep 600 & echo $! >child; wait")
    with patch("subprocess.Popen", Begun):
        history.notify(settings, "preempted", POD, "")
    assert "ended after 0.1 seconds" in history.read(settings)[0].message
    until(lambda: not alive(child.read_text()))


def test_one_that_goes_on_in_the_background_has_not_failed():
    settings = load_settings(project="lab", notify_command="sleep 600 &")
    history.notify(settings, "preempted", POD, "x" * 10**6)
    assert history.read(settings) == []


def test_a_kept_tpu_comes_right_after_the_outcomes():
    events = [history.Event(1, *POD, what, "") for what in ("run_failed", "interrupted", "kept")]
    assert summed_up(events) == "run failed on pod; kept: pod; job interrupted on pod"
    assert "kept" in BAD_EVENTS


@pytest.mark.slow
def test_doctor_sends_a_test_only_when_asked(sim, monkeypatch, tmp_path):
    monkeypatch.setenv("TPU_TUI_NOTIFY_COMMAND", "echo $TPU_EVENT >>told")
    assert "notification" not in findings()
    assert findings("--notify")["notification"]["status"] == "ok"
    assert (tmp_path / "told").read_text() == "test\n"
    monkeypatch.setenv("TPU_TUI_NOTIFY_COMMAND", "no-such-program")
    assert "127" in findings("--notify", code=1)["notification"]["detail"]


@pytest.mark.slow
@pytest.mark.parametrize(("version", "lacks"), [(528, "FLEX_START"), (561, "with --target"), (562, "")])
def test_doctor_remarks_on_a_closed_audit_log_and_an_old_gcloud(sim, monkeypatch, tmp_path, version, lacks):
    (tmp_path / "gcloud").write_text(f"#!/bin/sh\necho Google Cloud SDK {version}.0.0\n")
    (tmp_path / "gcloud").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    sim.audit.readable = False
    found = findings()
    assert "count as preempted" in found["audit log"]["detail"]
    assert "roles/logging.viewer" in found["audit log"]["fix"]
    assert lacks in found["gcloud"]["detail"] if lacks else "gcloud" not in found
