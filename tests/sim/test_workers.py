import asyncio
import os
import subprocess
import sys
import zipfile

import asyncssh
import grpc
import pytest
import requests
from tpu_info.proto import tpu_metric_service_pb2 as messages
from tpu_info.proto import tpu_metric_service_pb2_grpc as stubs

from tests.sim.liveness import is_alive
from tests.support.helpers import eventually, need

# It tells its id only once it has started: in the middle of an exec, a process shows no environment.
SLEEPER = "import os, time; os.setsid(); print(os.getpid(), flush=True); os.close(1); time.sleep(600)"
DETACH = f"python3 -c '{SLEEPER}' 2>/dev/null </dev/null &"


@pytest.fixture
def sim(ssh_sim):
    return ssh_sim


def port(sim, worker=0):
    return sim.node("a")["networkEndpoints"][worker]["port"]


def published_key(api, worker):
    query = {"workerIds": [str(worker)], "queryPath": "hostkeys/"}
    (item,) = api.call("POST", "nodes/a:getGuestAttributes", query)["guestAttributes"][0]["queryValue"][
        "items"
    ]
    return f"{item['key']} {item['value']}"


def connect(api, worker=0, user="me", key=None):
    return asyncssh.connect(
        "127.0.0.1",
        port(api.sim, worker),
        username=user,
        client_keys=[key or api.sim.env["TPU_TUI_SSH_KEY"]],
        known_hosts=([asyncssh.import_public_key(published_key(api, worker))], [], []),
        config=None,
    )


async def test_a_worker_runs_commands_on_binary_streams_in_its_own_home(sim, api):
    sim.add_node("a", type="v4-16")
    data = os.urandom(6_000_000)
    async with connect(api, 1) as ssh:
        result = await ssh.run("tee copy; ls dev >&2; exit 7", input=data, encoding=None)
        python = await ssh.run("python3 -c 'import sys; print(sys.prefix)'")
        unread = await ssh.run("true", input=data, encoding=None)
    assert (result.exit_status, result.stderr) == (7, b"accel0\naccel1\naccel2\naccel3\n")
    assert result.stdout == data == (sim.worker_home("a", 1) / "copy").read_bytes()
    assert not (sim.worker_home("a", 0) / "copy").exists()
    assert (python.stdout.strip(), unread.exit_status) == (sys.prefix, 0)


async def test_a_key_admits_only_its_user_and_os_login_replaces_metadata(sim, api):
    key = asyncssh.generate_private_key("ssh-ed25519")
    public = key.export_public_key().decode().strip()

    async def admits(user):
        try:
            async with connect(api, user=user, key=key):
                return True
        except asyncssh.PermissionDenied:
            return False

    sim.add_node("a", metadata={"ssh-keys": f"\nann:{public} ann"})
    sim.project_metadata["ssh-keys"] = f"bob:{public}"
    assert [await admits(user) for user in ("ann", "bob", "cy")] == [True, True, False]
    sim.project_metadata["enable-oslogin"] = "TRUE"
    url = f"{sim.url}oslogin/v1/users/cy@example.com:importSshPublicKey"
    requests.post(url, json={"key": public}, headers={"Authorization": f"Bearer {api.token}"}, timeout=30)
    assert [await admits(user) for user in ("ann", "cy_example_com")] == [False, True]


async def test_a_rotated_host_key_is_served_and_published(sim, api):
    sim.add_node("a")
    before = published_key(api, 0)
    sim.rotate_host_key("a", 0)
    async with connect(api):
        assert published_key(api, 0) != before
    sim.rotate_host_key("a", 0, publish=False)
    with pytest.raises(asyncssh.HostKeyNotVerifiable):
        await connect(api)


async def test_processes_survive_a_dropped_link_but_not_a_stop_and_the_disk_survives_both(sim, api):
    sim.add_node("a")
    async with connect(api) as ssh:
        pid = int((await ssh.run(f"touch kept; {DETACH}")).stdout)
        waiting = await ssh.create_process("cat")
        sim.drop_connections()
        assert (await waiting.wait()).exit_status is None
    assert is_alive(pid)
    api.finish(api.call("POST", "nodes/a:stop", {}))
    await eventually(lambda: not is_alive(pid))
    api.finish(api.call("POST", "nodes/a:start", {}))
    async with connect(api) as ssh:
        assert (await ssh.run("ls kept")).exit_status == 0
    api.finish(api.call("DELETE", "nodes/a"))
    api.finish(api.create("a"))
    async with connect(api) as ssh:
        assert (await ssh.run("ls kept")).exit_status != 0


def test_the_real_ssh_client_gets_a_shell_on_a_terminal(sim, api, tmp_path):
    sim.add_node("a")
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port(sim)} {published_key(api, 0)}\n")
    options = ["-tt", "-F", "none", "-i", sim.env["TPU_TUI_SSH_KEY"], "-oUserKnownHostsFile=known"]
    command = [need("ssh"), *options, "-oBatchMode=yes", "-p", str(port(sim)), "me@127.0.0.1"]
    typed = "echo $((6*7)) >/dev/tty\nexit 3\n"
    result = subprocess.run(command, input=typed, capture_output=True, text=True)
    assert result.returncode == 3, result.stderr
    assert "42\n" in result.stdout and "me@t1v-n-" in result.stdout


async def test_metrics_are_served_only_while_a_chip_is_held(sim, api):
    sim.add_node("a", zone="us-central2-b", type="v3-8")
    async with connect(api) as ssh:
        with pytest.raises(asyncssh.ChannelOpenError):
            await ssh.open_connection("localhost", 8431)
        holder = await ssh.create_process("exec 3<dev/accel0; echo held; cat")
        await holder.stdout.readline()
        with pytest.raises(asyncssh.ChannelOpenError):
            await ssh.open_connection("127.0.0.1", port(sim))
        listener = await ssh.forward_local_port("127.0.0.1", 0, "localhost", 8431)
        with grpc.secure_channel(
            f"127.0.0.1:{listener.get_port()}", grpc.local_channel_credentials()
        ) as link:

            async def read(name):
                request = messages.MetricRequest(metric_name=f"tpu.runtime.{name}")
                reply = await asyncio.to_thread(
                    stubs.RuntimeMetricServiceStub(link).GetRuntimeMetric, request
                )
                return {each.attribute.value.int_attr: each.gauge for each in reply.metric.metrics}

            duty = await read("tensorcore.dutycycle.percent")
            used, total = await read("hbm.memory.usage.bytes"), await read("hbm.memory.total.bytes")
            assert [0 < duty[chip].as_double <= 100 for chip in duty] == [True] * 4
            assert [2**30 < used[core].as_int < total[core].as_int for core in used] == [True] * 8
            holder.stdin.write_eof()
            await holder.wait()
            with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
                await read("hbm.memory.usage.bytes")


async def test_a_client_that_does_not_read_holds_the_command_back(sim, api):
    sim.add_node("a")
    async with connect(api) as ssh:
        flood = await ssh.create_process("head -c 40000000 /dev/zero; touch done", encoding=None)
        first = await flood.stdout.readexactly(1)
        for _ in range(20):  # round trips that give an unchecked flood the time to finish
            assert (await ssh.run("ls done")).exit_status != 0
        assert len(first + await flood.stdout.read()) == 40_000_000


async def test_pip_installs_into_the_workers_own_home(sim, api):
    sim.add_node("a")
    home = sim.worker_home("a", 0)
    with zipfile.ZipFile(home / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "def main(): print(__file__)")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.dist-info/entry_points.txt", "[console_scripts]\ntiny = tiny:main\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    (home / "requirements.txt").write_text("--no-index\n./tiny-1-py3-none-any.whl\n")
    async with connect(api) as ssh:
        await ssh.run("pip install -r requirements.txt", check=True)
        found = await ssh.run("~/.local/bin/tiny && python3 -c 'import tiny; tiny.main()'", check=True)
    assert [line.startswith(f"{home}/.local/") for line in found.stdout.splitlines()] == [True, True]
