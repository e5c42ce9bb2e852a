"""Keys, logins, routes and host keys."""

import asyncio
import getpass
import os
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from tests.remote.support import (
    agents,
    alive,
    find,
    notes,
    pids_in,
    printed,
    redeploy,
    running,
    workbench,
    write,
)
from tests.support.helpers import eventually, need, until
from tests.support.openssh import make_key
from tpu_tui.errors import BadInput, Refused, TpuTuiError
from tpu_tui.model import Tpu, Worker, WorkerIdentity
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.ssh.handshake import CONNECT_SECONDS
from tpu_tui.remote.ssh.keys import Keyring
from tpu_tui.remote.ssh.login import Pins, WorkerLogin
from tpu_tui.remote.ssh.pod import Agent, Pod
from tpu_tui.remote.ssh.routes import handshake_limit, route_to
from tpu_tui.remote.status import HostKeyChanged, LoginRefused, Unreachable
from tpu_tui.settings import Settings, load_settings, store_setting
from tpu_tui.storage import config_file

RELAY = f"{sys.executable} {Path(__file__).with_name('relay.py')}"


def changes(sim):
    posts = [r for r in sim.requests if r.method != "GET" and r.verb != "guest_attributes"]
    return [request.verb for request in posts]


async def reaches(log, name="pod", ask=None, **settings):
    async with workbench(ask, **{"ssh_wait": 0} | settings) as bench:
        return set((await bench.run(find(name), "echo $USER", log=log)).values()) == {0}


class Published:
    """Guest attributes that publish one key for every worker."""

    def __init__(self, key_file):
        self.identity = WorkerIdentity("host", (Path(f"{key_file}.pub").read_text(),))

    def identities(self, tpu):
        return [self.identity] * len(tpu.workers)


def pod_publishing(key_file):
    settings = load_settings()
    return Pod(
        WorkerLogin(settings, find(), Published(key_file), Keyring(settings, None), asyncio.Semaphore(8))
    )


@pytest.fixture
def own_key(ssh_sim, tmp_path, monkeypatch):
    """A key that the workers do not know."""
    monkeypatch.setenv("TPU_TUI_SSH_KEY", str(make_key(tmp_path / "own")))
    monkeypatch.setenv("TPU_TUI_SSH_USER", "ada")
    return " ".join((tmp_path / "own.pub").read_text().split()[:2])


@pytest.mark.smoke
async def test_a_key_that_works_changes_nothing(ssh_sim, pair, log):
    write(
        Path.home(), {".ssh/config": "Host *\n  ServerAliveInterval 1m # valid\n", ".ssh/known_hosts": "junk"}
    )
    assert await reaches(log)
    assert not changes(ssh_sim)
    assert sum(request.verb == "guest_attributes" for request in ssh_sim.requests) == 1


async def test_a_missing_key_is_made_and_added_beside_every_other_entry(ssh_sim, log, monkeypatch):
    monkeypatch.delenv("TPU_TUI_SSH_KEY")
    ssh_sim.add_node(
        "pod", type="v4-32", metadata={"ssh-keys": "bob:ssh-rsa AAAA bob\n", "startup-script": "x"}
    )
    ssh_sim.fail("busy", "patch")
    assert await reaches(log)
    key, user = Path.home() / ".ssh/google_compute_engine", getpass.getuser()
    assert key.stat().st_mode & 0o777 == 0o600
    public = subprocess.check_output([need("ssh-keygen"), "-y", "-f", key], text=True).strip()
    expected = {"ssh-keys": f"bob:ssh-rsa AAAA bob\n{user}:{public} {user}", "startup-script": "x"}
    assert ssh_sim.node("pod")["metadata"] == expected
    assert changes(ssh_sim) == ["patch", "patch"]


async def test_jobs_that_make_the_key_at_once_end_with_one_whole_pair(monkeypatch):
    """Each is held until all have written their drafts, which is the order that could mix two keys."""
    all_written, link = threading.Barrier(3), os.link

    def link_together(*paths):
        all_written.wait(60)
        link(*paths)

    monkeypatch.setattr(os, "link", link_together)
    keyrings = [Keyring(load_settings(), None) for _ in range(3)]
    await asyncio.gather(*(keyring.pairs(quietly=False) for keyring in keyrings))
    public = Path(f"{keyrings[0].path}.pub").read_text().strip()
    assert [await keyring.public_line() for keyring in keyrings] == [public] * 3


async def test_a_key_is_added_without_the_right_to_read_the_project(ssh_sim, pair, own_key, log):
    ssh_sim.fail("permission", "project", times=None)
    assert await reaches(log)
    assert printed(log) == ["ada", "ada"]


async def test_a_denied_key_is_asked_for_once_and_explained(ssh_sim, own_key, log):
    ssh_sim.add_node("pod", type="v4-32")
    ssh_sim.fail("permission", "patch", times=None)
    assert not await reaches(log)
    assert changes(ssh_sim) == ["patch"]
    assert sum("tpu.nodes.patch" in note for note in notes(log)) >= 4


async def test_an_unusable_local_login_gives_way_to_the_accounts_name(pair, log, monkeypatch):
    monkeypatch.setenv("LOGNAME", "Ada Lövelace")
    monkeypatch.setenv("CLOUDSDK_CORE_ACCOUNT", "Ada.L@example.com")
    assert await reaches(log)
    assert printed(log) == ["ada_l", "ada_l"]


async def test_os_login_imports_the_key_and_the_node_can_opt_out(ssh_sim, pair, own_key, log, monkeypatch):
    ssh_sim.project_metadata["enable-oslogin"] = "TRUE"
    monkeypatch.delenv("CLOUDSDK_CORE_ACCOUNT")
    assert not await reaches(log)
    assert any("gcloud config set account" in note for note in notes(log))
    monkeypatch.setenv("CLOUDSDK_CORE_ACCOUNT", "ada@example.com")
    for _ in range(2):
        assert await reaches(log)
    assert set(printed(log)) == {"ada_example_com"}
    assert changes(ssh_sim) == ["oslogin"]

    ssh_sim.add_node("plain", metadata={"enable-oslogin": "false"})
    assert await reaches(log, "plain")
    assert ssh_sim.node("plain")["metadata"]["ssh-keys"] == f"ada:{own_key} ada"


async def test_read_only_mode_and_polling_add_nothing(ssh_sim, pair, own_key, project, log, tmp_path):
    async with workbench(read_only=True) as bench:
        assert all("refused" in worker.error for worker in await bench.chips(pair))
        for action in (
            bench.deploy(pair, Recipe(source=project), force=True),
            redeploy(bench, pair),
            bench.run(pair, "true", log=log),
            bench.kill(pair, force=True),
            bench.free(pair, [], force=True),
            bench.shell_argv(pair, 0),
        ):
            with pytest.raises(Refused, match="read-only"):
                await action
    for settings in ({}, {"ssh_key": str(tmp_path / "absent")}):
        async with workbench(**settings) as bench:
            assert (await bench.status(pair)).summary == "unknown 2/2"
    async with workbench(read_only=True, ssh_key=str(tmp_path / "absent")) as bench:
        with pytest.raises(TpuTuiError, match="no SSH key"):
            await bench.chips(pair)
    assert not changes(ssh_sim)
    assert not (tmp_path / "absent").exists()


@pytest.mark.parametrize("has_key", [True, False])
async def test_read_only_mode_turned_on_under_way_adds_no_key(ssh_sim, pair, own_key, tmp_path, has_key):
    async with workbench(**{} if has_key else {"ssh_key": str(tmp_path / "absent")}) as bench:
        for text in ("read_only = true", "read_only = "):  # the second is half saved
            write(config_file().parent, {config_file().name: text})
            with pytest.raises(TpuTuiError, match="refused" if has_key else "no SSH key"):
                await (await bench.pod(pair)).links[0].connect()
        assert not changes(ssh_sim) and not (tmp_path / "absent").exists()
        config_file().write_text("read_only = false")
        await (await bench.pod(pair)).links[0].connect(30)
    assert changes(ssh_sim)


async def test_read_only_mode_turned_on_during_setup_starts_no_run(sim, openssh, bench, project, log):
    openssh.add_to(sim, "single", openssh.ports[:1])
    single, home = find("single"), openssh.home(0)
    setup = "touch ~/began; until [ -e ~/go ]; do sleep 0.05; done"
    recipe = Recipe(source=project, setup=setup, run="touch ~/ran")
    async with running(bench.deploy(single, recipe, log=log)) as deploy:
        await eventually((home / "began").exists)
        store_setting(("read_only",), True)
        (home / "go").touch()
        assert not (await deploy).ok
    assert [worker.state for worker in (await bench.status(single)).workers] == ["none"]
    assert not (home / "ran").exists()


async def test_a_new_key_is_given_time_to_arrive(sim, openssh, pod, log):
    Path(openssh.authorized_keys).write_text("")
    async with running(reaches(log, ssh_wait=60)) as task:
        await eventually(lambda: "patch" in changes(sim))
        Path(openssh.authorized_keys).write_text(Path(f"{openssh.key}.pub").read_text())
        assert await task
    Path(openssh.authorized_keys).write_text("")
    async with workbench(ssh_wait=0) as bench:
        with pytest.raises(LoginRefused):
            await bench.shell_argv(pod, 0)
    assert changes(sim) == ["patch"]


async def test_an_encrypted_key_is_asked_for_once_or_taken_from_a_crowded_agent(
    openssh, log, tmp_path, monkeypatch
):
    keys = [make_key(tmp_path / f"other{number}") for number in range(7)]
    socket = f"/tmp/tpu-tui-agent-{os.getpid()}"  # a socket's path must be short
    with subprocess.Popen([need("ssh-agent"), "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            add, env = ["ssh-add", "-q", *keys, openssh.key], os.environ | {"SSH_AUTH_SOCK": socket}
            until(lambda: subprocess.run(add, env=env).returncode == 0)
            subprocess.run(
                ["ssh-keygen", "-q", "-p", "-a", "1", "-N", "secret", "-f", openssh.key], check=True
            )
            with pytest.raises(TpuTuiError, match="needs its passphrase"):
                await reaches(log)

            answers = ["wrong", "secret"]

            async def ask(prompt):
                return answers.pop(0)

            assert await reaches(log, ask=ask)
            assert not answers
            monkeypatch.setenv("SSH_AUTH_SOCK", socket)
            assert await reaches(log)
        finally:
            agent.terminate()


async def test_a_file_that_is_no_key_is_bad_input(pair, log, tmp_path):
    for text in ("junk", ""):
        with pytest.raises(BadInput, match="Cannot use the SSH key"):
            await reaches(log, ssh_key=str(write(tmp_path, {"junk": text}) / "junk"))


async def test_a_pinned_key_must_stay_but_a_new_node_at_the_same_address_is_no_alarm(sim, openssh, log):
    assert await reaches(log)
    openssh.change_host_key()
    assert not await reaches(log, ssh_wait=600)
    assert sum("not the one seen before" in note for note in notes(log)) == 8
    assert not changes(sim)

    sim.remove_node("pod")
    openssh.add_to(sim)
    assert await reaches(log)


async def test_a_published_key_is_required_even_at_first_use(openssh, tmp_path):
    impostor = pod_publishing(make_key(tmp_path / "genuine"))
    _, errors = await impostor.each(lambda link: link.connect())
    assert [type(error) for error in errors.values()] == [HostKeyChanged] * 8

    genuine = pod_publishing(openssh.host_key)
    opened, _ = await genuine.each(lambda link: link.connect())
    assert len(opened) == 8
    await genuine.close()


async def test_a_changed_key_is_accepted_only_once_it_is_published(ssh_sim, pair, bench, log):
    assert await bench.run(pair, "true", log=log) == {0: 0, 1: 0}
    ssh_sim.rotate_host_key("pod", 0, publish=True)
    ssh_sim.rotate_host_key("pod", 1, publish=False)
    await asyncio.to_thread(ssh_sim.drop_connections)
    first, second = (await bench.status(pair)).workers
    assert first.state == "none"
    assert "not the one that it published" in second.error

    ssh_sim.fail("permission", "guest_attributes", times=None)
    async with workbench() as blind:
        assert await blind.run(pair, "true", log=log) == {0: 0, 1: None}


async def test_real_ssh_logs_in_with_our_options_and_checks_the_key(openssh, pod, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "odd 100% state"))
    async with workbench(ssh_proxy_command=f"true 100%% && {RELAY} %h %p") as bench:
        argv = await bench.shell_argv(pod, 3)
        (tmp_path / "config").write_text((await bench.host_entries([pod]))[0])
    commands = {3: [*argv[:1], "-F", "/dev/null", *argv[1:]], 0: [need("ssh"), "-F", "config", "pod"]}
    commands[7] = ["ssh", "-F", "config", "pod-w7"]
    for worker, command in commands.items():
        assert subprocess.check_output([*command, "pwd"], text=True).strip() == str(openssh.home(worker))
    openssh.change_host_key()
    for command in commands.values():
        refused = subprocess.run([*command, "pwd"], capture_output=True, text=True)
        assert "Host key verification failed" in refused.stderr


async def test_iap_tunnels_to_the_published_host_name(ssh_sim, log, tmp_path, monkeypatch):
    ssh_sim.add_node("pod", type="v4-16", networkConfig={"network": "default"})
    gcloud = write(
        tmp_path / "bin",
        {"gcloud": f'#!/bin/sh\necho "$@" >>calls; echo $$ >>pids\nexec {RELAY} 127.0.0.1 $4\n'},
    )
    (gcloud / "gcloud").chmod(0o755)
    monkeypatch.setenv("PATH", f"{gcloud}:{os.environ['PATH']}")
    assert await reaches(log, ssh_route="iap")
    second = sorted(call.split() for call in (tmp_path / "calls").read_text().splitlines())[1]
    assert second[:2] == ["compute", "start-iap-tunnel"]
    assert second[2].endswith("-w-1")
    assert second[4:] == ["--listen-on-stdin", "--project=demo-project", "--zone=us-central2-b"]
    await eventually(lambda: not any(map(alive, pids_in(tmp_path / "pids"))))


async def test_a_failing_proxy_is_quoted_and_handshakes_are_capped(ssh_sim, log):
    ssh_sim.add_node("pod", type="v4-32")
    async with workbench(ssh_proxy_command="echo 'no route to {name}-{worker}' >&2", ssh_wait=0) as bench:
        with pytest.raises(Unreachable, match="no route to pod-2"):
            await bench.shell_argv(find(), 2)
    alone = f"mkdir busy && sleep 0.1 && rmdir busy && exec {RELAY} {{host}} {{port}}"
    assert await reaches(log, ssh_proxy_command=alone, ssh_handshakes=1)


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({}, 64),
        ({"ssh_route": "internal"}, 64),
        ({"ssh_route": "external", "ssh_proxy_command": "unused"}, 64),
        ({"ssh_route": "iap"}, 16),
        ({"ssh_proxy_command": "ssh -W %h:%p bastion"}, 16),
        ({"ssh_handshakes": 16}, 16),
        ({"ssh_handshakes": 100, "ssh_route": "iap"}, 100),
    ],
)
def test_more_direct_connections_open_at_once_unless_the_user_chose_a_limit(settings, limit):
    assert handshake_limit(load_settings(**settings)) == limit
    assert handshake_limit(Settings(ssh_handshakes=2)) == 2


async def test_a_pod_of_32_is_greeted_all_at_once(ssh_sim, log):
    greeted = []

    async def stay_silent(reader, writer):
        with closing(writer):
            greeted.append(await reader.readline())
            await reader.read()

    async with await asyncio.start_server(stay_silent, "127.0.0.1", 0) as server:
        address = {"ipAddress": "127.0.0.1", "port": server.sockets[0].getsockname()[1]}
        ssh_sim.add_node("pod", type="v4-256", networkEndpoints=[address] * 32)
        trying = asyncio.ensure_future(reaches(log))
        await eventually(lambda: len(greeted) == 32, timeout=CONNECT_SECONDS - 1)
        trying.cancel()
        await asyncio.wait([trying])
    assert all(line.startswith(b"SSH-2.0-") for line in greeted)


@pytest.mark.parametrize(
    ("settings", "external", "expected"),
    [
        ({}, "127.0.0.3", ("127.0.0.3", 22, "")),
        ({}, "", ("127.0.0.2", 22, "")),
        ({"ssh_route": "internal", "ssh_port": "220{worker}"}, "127.0.0.3", ("127.0.0.2", 2201, "")),
        ({"ssh_proxy_command": "${VIA} {name} %h:%p"}, "", ("127.0.0.2", 22, "${VIA} 'a b' 127.0.0.2:22")),
        ({"ssh_route": "external"}, "", "no external IP"),
        ({"ssh_route": "proxy"}, "", "no command"),
        ({"ssh_route": "iap"}, "", "not published its host name"),
        ({"ssh_port": "70000"}, "", "no port"),
        ({"ssh_proxy_command": "nc {hots}"}, "", "Did you mean host"),
    ],
)
def test_routes(settings, external, expected):
    arguments = (Settings(**settings), Tpu("p", "z", "a b"), Worker(1, "127.0.0.2", external), "--flag=$(x)")
    if isinstance(expected, str):
        with pytest.raises(TpuTuiError, match=expected):
            route_to(*arguments)
    else:
        route = route_to(*arguments)
        assert (route.host, route.port, route.proxy) == expected


async def test_an_agent_that_hears_nothing_exits_and_a_missing_python_is_named(openssh, log):
    pod = pod_publishing(openssh.host_key)
    agent = await Agent.start((await pod.links[0].connect()).connection, idle_seconds=2)
    assert (await agent.call("status", {}))["state"] == "none"
    await eventually(lambda: not agents(openssh.home(0)))
    await eventually(lambda: not agent.usable)

    write(openssh.home(1), {".sshrc": "PATH=/nowhere"})
    with pytest.raises(TpuTuiError, match=r"python3 did not start.*not found"):
        await pod.links[1].ask("status")
    await pod.close()


async def test_a_proxy_carries_heavy_output(ssh_sim):
    ssh_sim.add_node("pod", type="v4-32")
    log = LogBuffer(240_000, keep_file=False)
    async with workbench(ssh_proxy_command=f"{RELAY} %h %p") as bench:
        assert await bench.run(find(), "seq 60000", log=log) == dict.fromkeys(range(4), 0)
    assert all(printed(log, worker) == [str(n) for n in range(1, 60_001)] for worker in range(4))


def test_iap_uses_our_gcloud_configuration(monkeypatch):
    def proxy(configuration):
        settings = Settings(ssh_route="iap", configuration=configuration)
        return route_to(settings, Tpu("p", "z", "n"), Worker(0, "127.0.0.2"), "host").proxy

    assert proxy("work").endswith(" --configuration=work")
    write(Path(os.environ["CLOUDSDK_CONFIG"]), {"active_config": "work"})
    assert proxy("default").endswith(" --configuration=default")


async def test_a_worker_that_has_moved_is_looked_up_again(pair, log):
    stale = replace(pair, workers=tuple(worker._replace(port=9) for worker in pair.workers))
    async with workbench(ssh_wait=0) as bench:
        assert [worker.state for worker in (await bench.status(stale)).workers] == ["none", "none"]
        assert await bench.run(stale, "true", log=log) == {0: 0, 1: 0}
        assert await bench.run(replace(stale, id="an earlier one"), "true", log=log) == {0: None, 1: None}


@pytest.mark.parametrize("text", ["", '{"format": 1}', '{"format": 1, "key": 5, "user": ""}'])
async def test_a_damaged_pin_is_named(pair, log, text):
    path = Pins(load_settings(), pair).path(1)
    write(path.parent, {path.name: text})
    assert not await reaches(log)
    assert f"{path} is damaged." in notes(log)
