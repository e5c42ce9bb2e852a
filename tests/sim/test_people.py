"""A second person, and the simulator's own record of what was deleted and stopped."""

import json
import os
import subprocess

import pytest

from tests.sim.compute_client import ZONE, ComputeClient
from tests.sim.conftest import Client
from tests.support.helpers import TPU_TUI, run_cli, until

OWNER, COLLEAGUE = "owner@example.com", "colleague@example.com"
HOLD = "exec python3 -c \"import os, time; chip = open(os.path.expanduser('~/dev/accel0')); time.sleep(600)\""


def their_client(sim):
    client = Client(sim)
    client.token = sim.env_of()["CLOUDSDK_AUTH_ACCESS_TOKEN"]
    return client


def test_logins_have_their_own_homes_and_share_the_chips(ssh_sim, tmp_path):
    ssh_sim.add_node("pod")
    theirs = os.environ | ssh_sim.env_of()
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").touch()
    run_cli("deploy", "pod", "--run", HOLD, "--yes", env=theirs, cwd=tmp_path / "code")
    mine, their_home = ssh_sim.worker_home("pod", 0), ssh_sim.worker_home("pod", 0, account=COLLEAGUE)
    assert (their_home / ".tpu-tui/runs").is_dir() and not (mine / ".tpu-tui/runs").exists()
    assert (their_home / "tmp").samefile(mine / "tmp")
    assert COLLEAGUE in {request.account for request in ssh_sim.requests}
    assert json.loads(run_cli("history", "--format", "json").stdout) == []
    assert "colleague" in until(lambda: run_cli("free", "pod", "--dry-run").stdout)


def test_each_delete_and_stop_is_recorded_with_whose_it_was_and_whether_it_was_busy(ssh_sim):
    mine, theirs = Client(ssh_sim), their_client(ssh_sim)
    mine.finish(mine.create("a", labels={"team": "ml"}))
    node = ssh_sim.node("a")
    with (ssh_sim.worker_home("a", 0) / "dev/accel1").open():
        theirs.finish(theirs.call("POST", "nodes/a:stop"))
    ssh_sim.fail("outage", "delete", in_operation=True)
    for _ in range(2):
        mine.finish(mine.call("DELETE", "nodes/a"))
    theirs.queue("q", {"multisliceParams": {"nodeCount": 2}})
    until(lambda: ssh_sim.queued("q")["state"]["state"] == "ACTIVE")
    mine.finish(mine.call("DELETE", "queuedResources/q", force="true"))
    assert [(each.verb, each.name, each.account, each.creator, each.busy) for each in ssh_sim.removals] == [
        ("stop", "a", COLLEAGUE, OWNER, True),
        ("delete", "a", OWNER, OWNER, False),
        ("delete", "q-0", OWNER, COLLEAGUE, False),
        ("delete", "q-1", OWNER, COLLEAGUE, False),
    ]
    assert (ssh_sim.removals[0].id, ssh_sim.removals[0].labels) == (node["id"], {"team": "ml"})


def test_so_are_compute_engines(ssh_sim):
    mine, theirs = ComputeClient(ssh_sim), ComputeClient(ssh_sim, their_client(ssh_sim).token)
    theirs.finish(theirs.create("vm", labels={"team": "ml"}))
    mine.create_slice("pod")
    until(lambda: [vm["status"] for vm in ssh_sim.compute.members("pod")] == ["RUNNING"] * 4)
    mine.finish(mine.call("DELETE", f"{ZONE}/instances/vm"))
    with (ssh_sim.worker_home("pod", 3) / "dev/accel0").open():
        theirs.call("POST", f"{ZONE}/instanceGroupManagers/pod/resize", size=0)
    mine.finish(mine.call("DELETE", f"{ZONE}/instanceGroupManagers/pod"))
    assert [(each.verb, each.kind, each.account, each.creator, each.busy) for each in ssh_sim.removals] == [
        ("delete", "instance", OWNER, COLLEAGUE, False),
        ("stop", "slice", COLLEAGUE, OWNER, True),
        ("delete", "slice", OWNER, OWNER, False),
    ]
    assert ssh_sim.removals[0].labels == {"team": "ml"}


@pytest.mark.slow
def test_the_sim_command_says_how_to_be_the_second_person():
    with subprocess.Popen(
        [*TPU_TUI, "sim"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as sim:
        try:
            source = next(line for line in sim.stderr if "second person" in line).rpartition(": ")[2]
            doctor = subprocess.run(
                ["bash", "-c", f'{source}"$@" doctor', "sh", *TPU_TUI], capture_output=True
            )
        finally:
            sim.terminate()
    assert (doctor.returncode, COLLEAGUE in doctor.stdout.decode()) == (0, True)
