"""A deploy whose process goes away, and one that nobody watches."""

import json
import os
import signal
import subprocess

import pytest

from tests.remote.support import alive, pids_in, running, workbench
from tests.support.helpers import TPU_TUI, eventually, run_cli, until
from tests.support.scenes import ended, session
from tpu_tui.ops.records import history
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.deployer import is_deploying
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.store import last_deploy
from tpu_tui.settings import load_settings

SLOW_ONCE = "[ -e ~/began ] || { touch ~/began; sleep 600; }"


def in_setup(ssh_sim):
    return all((ssh_sim.worker_home("pod", worker) / "began").exists() for worker in range(2))


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGKILL, signal.SIGINT], ids=lambda each: each.name)
def test_only_ctrl_c_cancels_a_deploy(ssh_sim, pair, project, monkeypatch, ending):
    monkeypatch.setenv("MINE", "kept")
    flags = ["--source", project, "--secret=MINE", "--setup", SLOW_ONCE, "--run", "echo $MINE >~/ran"]
    with subprocess.Popen([*TPU_TUI, "deploy", "pod", *flags], start_new_session=True) as deploy:
        until(lambda: in_setup(ssh_sim))
        os.killpg(deploy.pid, ending)
    until(lambda: not is_deploying(load_settings(), [pair]))
    jobs = session().jobs.all()
    assert [ended(job).status for job in jobs] == ([] if ending == signal.SIGINT else ["done"])
    if ending == signal.SIGINT:
        assert last_deploy(load_settings(), pair.ref) is None
        assert not (ssh_sim.worker_home("pod", 1) / ".tpu-tui/runs").exists()
    else:
        assert last_deploy(load_settings(), pair.ref).setup == SLOW_ONCE
        assert until(lambda: pids_in(ssh_sim.worker_home("pod", 1) / "ran")) == ["kept"]


async def test_an_app_that_quits_hands_over_and_a_later_failure_is_in_the_history(ssh_sim, pair):
    recipe = Recipe(setup=f"{SLOW_ONCE}; echo no such package; exit 4", run="true")
    async with workbench() as bench, running(bench.deploy(pair, recipe)):
        await eventually(lambda: in_setup(ssh_sim))
        bench.finish_deploys_detached()
    [event] = await eventually(lambda: history.read(load_settings()))
    assert event.event == "failed"
    assert "Setup exited with code 4" in event.message
    [job] = session().jobs.all()
    assert "[1] no such package" in job.output_file.read_text()


def test_a_hung_deploy_whose_terminal_has_gone_is_a_job_that_can_be_cancelled(ssh_sim, pair, project):
    flags = ["--source", project, "--setup", "echo $$ >>~/began; exec sleep 600", "--run", "true"]
    began = ssh_sim.worker_home("pod", 0) / "began"
    with subprocess.Popen([*TPU_TUI, "deploy", "pod", *flags], start_new_session=True) as deploy:
        until(lambda: in_setup(ssh_sim))
        os.killpg(deploy.pid, signal.SIGHUP)
    until(lambda: len(pids_in(began)) == 2)
    [listed] = json.loads(run_cli("jobs", "--format=json").stdout)
    assert (listed["action"], listed["status"]) == ("deploy", "running")
    run_cli("jobs", "cancel", listed["id"])
    until(lambda: not any(map(alive, pids_in(began))))
    until(lambda: not is_deploying(load_settings(), [pair]))


def test_a_deploy_says_when_the_babysitter_has_gone(ssh_sim, pair, project, monkeypatch):
    monkeypatch.setenv("TPU_TUI_SETTLE_TIME", "0")
    deploy = ["deploy", "pod", "--source", project, "--run"]
    assert "unwatched" not in run_cli(*deploy, "sleep 600").stderr
    job = run_cli("babysit", "pod", "--deploy", "--interval=0.1", "--detach", "--yes").stdout.strip()
    assert "unwatched" not in run_cli(*deploy, "until [ -e ~/go ]; do sleep 0.05; done; exit 1").stderr
    for worker in range(2):
        (ssh_sim.worker_home("pod", worker) / "go").touch()
    until(lambda: Session(load_settings()).jobs.get(job).status != "running")
    said = run_cli(*deploy, "sleep 600").stderr
    assert "this run is unwatched" in said
    assert "tpu-tui babysit us-central2-b/pod --project=demo-project --deploy" in said
