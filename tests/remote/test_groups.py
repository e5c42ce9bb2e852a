"""Worker commands on several TPUs, and gcloud's ssh flags."""

import json
import os
import resource

import pytest

from tests.remote.support import alive, pids_in
from tests.remote.test_chips import HOLD
from tests.support.helpers import run_cli, until


@pytest.fixture
def slices(ssh_sim):
    for name in ("ms-0", "ms-1"):
        ssh_sim.add_node(
            name, queuedResource="projects/demo-project/locations/us-central2-b/queuedResources/ms"
        )
    return [ssh_sim.worker_home(name, 0) for name in ("ms-0", "ms-1")]


def test_a_request_stands_for_its_slices(slices, project):
    ran = run_cli("run", "ms", "--", "echo $TPU_NAME; test $TPU_NAME = ms-0", code=1)
    assert sorted(ran.stdout.splitlines()) == ["[ms-0:0] ms-0", "[ms-1:0] ms-1"]
    assert ran.stderr.endswith("[ms-0] worker 0: exit code 0\n[ms-1] worker 0: exit code 1\n")
    assert run_cli("run", "ms", "--dry-run", "--", "true").stdout.count("tpu-vm ssh ms-") == 2

    run_cli("deploy", "ms", "--source", project, "--run", "echo hi")
    followed = run_cli("logs", "ms", "--follow")
    assert sorted(followed.stdout.splitlines()) == ["[ms-0:0] hi", "[ms-1:0] hi"]
    assert "[ms-1] finished 1/1" in followed.stderr


def test_a_dead_or_reserved_tpu_is_named_and_does_not_stop_the_rest(ssh_sim, slices, project, monkeypatch):
    run_cli("deploy", "ms", "--source", project, "--run", HOLD)
    first, second = (until(lambda home=home: pids_in(home / "pid"))[0] for home in slices)
    ssh_sim.add_node("ms-dead", state="PREEMPTED")
    chips = run_cli("chips", "ms-*", "--format=json", code=1)
    assert [(each["name"], each["worker"]) for each in json.loads(chips.stdout)] == [("ms-0", 0), ("ms-1", 0)]
    assert "ms-dead is PREEMPTED" in chips.stderr

    monkeypatch.setenv("TPU_TUI_POOL", "ms")
    assert run_cli("reserve", first).stdout == "0\n"  # for a process that is not our ancestor
    freed = run_cli("free", "ms", "--yes", code=1)
    assert f"[ms-1:0] ended {second}" in freed.stderr
    assert f"PID {first}" not in freed.stderr
    assert "ms-0" in run_cli("kill", "ms", code=1).stderr
    assert (alive(first), alive(second)) == (True, False)
    assert "Killed the run on worker 0 of ms-0" in run_cli("kill", "ms-*", "--force", code=1).stderr
    assert not alive(first)


def test_kill_asks_on_a_terminal_before_a_glob_ends_several_runs(slices, project):
    run_cli("deploy", "ms", "--source", project, "--run", HOLD)
    pids = [until(lambda home=home: pids_in(home / "pid"))[0] for home in slices]
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as stdin:
        keys.write(b"n\n")
        assert "End the runs on ms-0, ms-1?" in run_cli("kill", "ms-*", stdin=stdin, code=1).stderr
        assert all(map(alive, pids))
        keys.write(b"y\n")
        run_cli("kill", "ms-*", stdin=stdin)
    assert not any(map(alive, pids))


def test_many_connections_fit_under_a_low_limit_on_open_files(ssh_sim):
    for number in range(3):
        ssh_sim.add_node(f"pod-{number}", type="v4-64")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    entries = run_cli("ssh-config", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (24, hard)))
    assert entries.stdout.count("Host pod-") == 24


def test_gclouds_ssh_flags_work_or_say_what_does(pair):
    pointer = run_cli("ssh", "pod", "--worker=all", "--command", "echo $A", code=2).stderr
    assert "tpu-tui run pod --worker=all -- 'echo $A'" in pointer
    assert "tpu-tui run pod --worker=0-1 -- CMD" in run_cli("ssh", "pod", "--worker=0-1", code=2).stderr
    assert "ssh_handshakes" in run_cli("run", "pod", "--batch-size=4", "--command=true", code=2).stderr
    assert (
        run_cli("run", "ada@pod", "--internal-ip", "--worker=1", "--command=echo $USER").stdout == "[1] ada\n"
    )
    shown = run_cli("run", "ada@pod", "--tunnel-through-iap", "--dry-run", "--command=true").stdout
    assert {"ada@pod", "--tunnel-through-iap"} <= set(shown.split())
    assert "one command" in run_cli("run", "pod", code=2).stderr
