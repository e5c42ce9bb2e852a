"""The workbench from the command line."""

import json
import os
import subprocess
import sys

import pytest

from tests.remote.support import alive, listing, pids_in, write
from tests.remote.test_chips import HOLD
from tests.support.helpers import need, run_cli, until


def test_deploy_follow_logs_and_retry(ssh_sim, pair, project):
    recipe = """
        [recipes.train]
        setup = "echo x >>~/setups; test $TPU_WORKER_ID = 0 -o -e ~/fixed"
        run = 'printf "\\033[31m$WORD\\033c\\n"; exit $TPU_WORKER_ID'
    """
    write(project, {"tpu-tui.toml": recipe, ".env": "TOKEN=1"})
    deploy = ("deploy", "pod", "--source", project, "--dest", "code", "--env", "WORD=a=b", "--follow")
    assert "has had no run" in run_cli("logs", "pod", code=1).stderr
    failed = run_cli(*deploy, code=1)
    assert "worker 1: Setup exited with code 1" in failed.stderr
    assert "Left out .env" in failed.stderr

    (ssh_sim.worker_home("pod", 1) / "fixed").touch()
    followed = run_cli(*deploy, "--retry-failed", code=1)
    assert sorted(followed.stdout.splitlines()) == ["[0] a=b", "[1] a=b"]
    assert "First failure: worker 1 exited with code 1" in followed.stderr
    assert pids_in(ssh_sim.worker_home("pod", 0) / "setups") == ["x"]
    assert run_cli("logs", "pod", "--worker", "1").stdout == "[1] a=b\n"
    assert run_cli("logs", "pod", "--worker", "0", "--follow").stdout == "[0] a=b\n"


def test_logs_searches_and_folds(pair, project):
    run = r"""printf '\033[31mLo\033[0mss 1\n'; echo "step on $TPU_WORKER_ID"; seq 60000"""
    run_cli("deploy", "pod", "--source", project, "--run", run, "--follow")
    for follow in ([], ["--follow"]):
        found = run_cli("logs", "pod", "--search", "LOSS", *follow)
        assert sorted(found.stdout.splitlines()) == ["[0] Loss 1", "[1] Loss 1"]
        assert "[1] finished" in found.stderr
    assert run_cli("logs", "pod", "--search", "nowhere").stdout == ""

    folded = run_cli("logs", "pod", "--fold")
    counted = [f"x2 {number}" for number in range(1, 60_001)]  # more than the pane's window holds
    assert [line for line in folded.stdout.splitlines() if line[0] == "x"] == ["x2 Loss 1", *counted]
    assert "x2 finished" in folded.stderr
    assert run_cli("logs", "pod", "--fold", "--search", "on 1").stdout == "[1] step on 1\n"
    assert "cannot go with --follow" in run_cli("logs", "pod", "--fold", "--follow", code=2).stderr


def test_a_folded_log_has_the_workers_that_answered(openssh, pod, project):
    run_cli("deploy", "pod", "--source", project, "--run", "echo hello", "--follow")
    write(openssh.home(7), {".sshrc": "exit 1"})
    partial = run_cli("logs", "pod", "--fold", code=1)
    assert partial.stdout == "x7 hello\n"
    assert "worker 7" in partial.stderr


def test_one_dead_tpu_does_not_stop_a_deploy_to_the_others(ssh_sim, pair, project):
    ssh_sim.add_node("pod-dead", state="PREEMPTED")
    assert "pod-dead is PREEMPTED" in run_cli("deploy", "pod*", "--source", project, code=1).stderr
    assert listing(ssh_sim.worker_home("pod", 1) / "project") == listing(project)


def test_bad_input_is_refused_before_connecting(ssh_sim, pair, project):
    assert "home folder" in run_cli("deploy", "pod", "--source", project, "--dest", "~", code=2).stderr
    assert "no worker 2" in run_cli("run", "pod", "--worker", "2", "--", "true", code=2).stderr
    assert not any(request.verb == "guest_attributes" for request in ssh_sim.requests)


def test_run_prefixes_lines_and_ends_with_each_exit_code(pair):
    assert (
        run_cli("run", "pod", "--worker", "1", "--", "printf", "%s|", "a b", "$x").stdout == "[1] a b|$x|\n"
    )
    failed = run_cli("run", "pod", "--", "exit $((TPU_WORKER_ID * 7))", code=1)
    assert failed.stderr.endswith("worker 0: exit code 0\nworker 1: exit code 7\n")
    assert "no exit code" in run_cli("run", "pod", "--", "kill -9 $PPID", code=1).stderr
    assert "read-only" in run_cli("run", "pod", "--read-only", "--", "true", code=1).stderr


def test_chips_free_and_kill(ssh_sim, pair, project):
    idle = run_cli("chips", "pod")
    assert idle.stdout.count("no workload") == 2
    assert "pod is idle" in idle.stderr
    run_cli("deploy", "pod", "--source", project, "--run", HOLD)
    until(lambda: pids_in(ssh_sim.worker_home("pod", 0) / "pid"))
    [pid] = until(lambda: pids_in(ssh_sim.worker_home("pod", 1) / "pid"))
    worker = json.loads(run_cli("chips", "pod", "--format", "json").stdout)[1]
    assert (len(worker["chips"]), worker["holders"][0]["pid"]) == (4, int(pid))

    assert f"PID {pid}" in run_cli("free", "pod", code=2).stderr
    assert f"sudo kill {pid}" in run_cli("free", "pod", "--dry-run").stdout
    run_cli("kill", "pod", "--dry-run")
    assert alive(pid)
    assert f"[1] ended {pid}, removed" in run_cli("free", "pod", "--yes").stderr
    assert not alive(pid)

    run_cli("deploy", "pod", "--source", project, "--run", "sleep 600")
    assert "Killed the run on workers 0-1" in run_cli("kill", "pod").stderr


def test_ssh_and_ssh_config(sim, openssh):
    need("ssh")
    assert run_cli("ssh", "pod", "--worker", "5", input="pwd; exit 4", code=4).stdout.endswith(
        f"{openssh.home(5)}\n"
    )
    sim.add_node("asleep", state="STOPPED")
    assert run_cli("ssh-config").stdout.count("Host pod-w") == 8
    assert run_cli("ssh-config", "asleep", code=1).stdout == "# asleep is STOPPED.\n"


def test_the_dry_run_script_deploys_the_same_files_through_real_gcloud(
    ssh_sim, project, tmp_path, monkeypatch
):
    need("gcloud")
    ssh_sim.add_node("pod")
    ssh_sim.add_node("other")
    home = ssh_sim.worker_home("pod", 0)
    # gcloud always dials port 22, so this ssh runs the command that it is given in the worker's home.
    ssh = f"""#!/bin/sh
        while [ $# -gt 0 ] && [ "$1" != -- ]; do shift; done; shift
        cd {home} && HOME={home} exec sh -c "$*"
    """
    (write(tmp_path / "bin", {"ssh": ssh}) / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    wanted = listing(write(project, {"it's $(odd)": "x", "lib/deep/a.py": "a", ".gitignore": "*.bin"}))
    write(project, {"lib/big.bin": "", ".env": "", "lib/deep/__pycache__/a.pyc": ""})
    options = ("--source", project, "--dest", "my code", "--env", "A=it's, $x", "--run", 'echo "$A" >~/ran')
    script = run_cli("deploy", "pod", *options, "--dry-run").stdout
    both = run_cli("deploy", "pod", "other", *options, "--dry-run").stdout
    assert [both.count(f"tpu-vm ssh {name} ") for name in ("pod", "other")] == [2, 2]
    assert not (home / "my code").exists()
    subprocess.run(["sh", "-c", script], check=True, stdin=subprocess.DEVNULL)
    assert listing(home / "my code") == wanted
    assert until(lambda: pids_in(home / "ran")) == ["it's,", "$x"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "modules",
    [
        "cli.workers",
        "remote.deploys.preview remote.deploys.store remote.deploys.progress remote.logs.buffer",
        "remote.telemetry.readings ops.workers.groups",
    ],
)
def test_these_modules_load_no_slow_library(modules):
    imports = "; ".join(f"import tpu_tui.{module}" for module in modules.split())
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{imports}; import sys; print(*sys.modules)"], text=True
    )
    assert not {"asyncssh", "grpc", "google.auth", "textual"} & set(loaded.split())
