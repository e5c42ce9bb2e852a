import subprocess

import asyncssh
import pytest

from tests.sim.liveness import is_alive
from tests.support.helpers import TPU_TUI, eventually, run_cli, until

SAVES_ON_SIGTERM = "trap 'touch saved; exit' TERM; echo $$ >pid; while :; do sleep 0.1; done"


async def start_a_run(sim):
    """The worker's home, and the id of a process that outlives its connection."""
    port = sim.add_node("a")["networkEndpoints"][0]["port"]
    options = {"client_keys": [sim.env["TPU_TUI_SSH_KEY"]], "known_hosts": None, "config": None}
    home = sim.worker_home("a", 0)
    (home / "run.sh").write_text(SAVES_ON_SIGTERM)
    async with asyncssh.connect("127.0.0.1", port, username="me", **options) as ssh:
        await ssh.run("sh run.sh >/dev/null 2>&1 </dev/null &")
    return home, int(await eventually(lambda: (home / "pid").exists() and (home / "pid").read_text()))


async def test_a_reboot_keeps_the_node_and_its_disk_and_ends_its_processes(ssh_sim):
    home, pid = await start_a_run(ssh_sim)
    before = ssh_sim.node("a")
    with ssh_sim.hold("reboot"):
        ssh_sim.reboot("a")
        await eventually(lambda: not is_alive(pid))
        assert ssh_sim.node("a")["state"] == "RESTARTING"
    await eventually(lambda: ssh_sim.node("a")["state"] == "READY")
    assert ssh_sim.node("a")["id"] == before["id"]
    assert (home / "pid").exists() and not (home / "saved").exists()


async def test_a_graceful_preemption_lets_the_run_save_while_the_node_is_ready(ssh_sim):
    home, _ = await start_a_run(ssh_sim)
    with ssh_sim.hold("preempt"):
        ssh_sim.preempt("a", graceful=True)
        await eventually((home / "saved").exists)
        assert ssh_sim.node("a")["state"] == "READY"
    await eventually(lambda: ssh_sim.node("a")["state"] == "PREEMPTED")


def test_a_notice_does_not_strike_a_successor(sim):
    for name in "ab":
        sim.add_node(name)
    with sim.hold("preempt"):
        for name in "ab":
            sim.preempt(name, graceful=True)
        sim.remove_node("a")
        sim.add_node("a")
    until(lambda: sim.node("b")["state"] == "PREEMPTED")
    assert sim.node("a")["state"] == "READY"


@pytest.mark.slow
def test_another_shell_orders_a_preemption_or_a_reboot(sim):
    sim.add_node("a")
    sim.add_node("a", zone="us-east1-d")
    sim.add_queued("q", node_count=2)
    assert "ZONE/a" in run_cli("sim", "preempt", "a", code=1).stderr
    assert run_cli("sim", "preempt", "us-east1-d/a").stderr == "Preempted us-east1-d/a.\n"
    assert "a is PREEMPTED" in run_cli("sim", "reboot", "us-east1-d/a", code=1).stderr
    assert "no TPU named b" in run_cli("sim", "reboot", "b", code=1).stderr
    with sim.hold("reboot"), sim.hold("preempt"):
        run_cli("sim", "reboot", "q")
        run_cli("sim", "preempt", "a", "--zone=us-central2-b", "--graceful")
        assert [node["state"] for node in sim.nodes()] == ["READY", "PREEMPTED", "RESTARTING", "RESTARTING"]
    until(lambda: [node["state"] for node in sim.nodes()] == ["PREEMPTED", "PREEMPTED", "READY", "READY"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU", "", "does not point at a simulator"),
        ("CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU", "http://127.0.0.1:port/", "No simulator answers"),
        ("CLOUDSDK_AUTH_ACCESS_TOKEN", "from-an-earlier-one", "does not know this shell's secret"),
    ],
)
def test_an_order_needs_the_simulators_lines(sim, monkeypatch, variable, value, words):
    sim.add_node("a")
    monkeypatch.setenv(variable, value)
    assert words in run_cli("sim", "preempt", "a", code=1).stderr
    assert sim.node("a")["state"] == "READY"


@pytest.mark.slow
def test_the_printed_lines_reach_the_served_simulator():
    with subprocess.Popen([*TPU_TUI, "sim"], stdout=subprocess.PIPE, text=True) as server:
        try:
            lines = [server.stdout.readline()]
            while "TPU_TUI_BABYSIT_INTERVAL" not in lines[-1]:
                lines.append(server.stdout.readline())
                assert lines[-1]
            script = "".join(lines) + '"$@" sim reboot lab-0'
            done = subprocess.run(["sh", "-c", script, "sh", *TPU_TUI], capture_output=True, text=True)
            assert done.stderr == "Rebooting us-central2-b/lab-0.\n"
        finally:
            server.terminate()
    assert server.returncode == 0
