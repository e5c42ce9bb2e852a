"""A worker's port on this machine."""

import asyncio
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.remote.support import find, write
from tests.support.helpers import TPU_TUI, run_cli
from tpu_tui.errors import BadInput
from tpu_tui.ops.workers.transfers import forward
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.transfer.paths import Ports, parse_ports


@pytest.fixture
def port():
    """Bound but not listening, so that nothing else is given it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        number = holder.getsockname()[1]
        if sys.platform != "linux":  # only there can a server listen on a port that we hold
            holder.close()
        yield number


def port_of(url):
    return int(url.rpartition(":")[2])


async def exchange(url, data=b"GET /page HTTP/1.0\r\n\r\n"):
    """Send everything, then listen, as a client that closes only its own half does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port_of(url))
    try:
        writer.write(data)
        writer.write_eof()
        return await reader.read()
    except ConnectionResetError:
        return b""
    finally:
        writer.close()


async def test_a_forward_outlasts_a_silent_port_and_a_dropped_link(openssh, pod, bench, port):
    async def shout(reader, writer):
        writer.write((await reader.read()).upper())
        writer.close()

    news = []
    async with forward(bench, pod, Ports(port, 0), worker="3", on_news=news.append) as url:
        listeners = psutil.Process().net_connections()
        assert {each.laddr.ip for each in listeners if each.laddr.port == port_of(url)} == {"127.0.0.1"}
        assert [await exchange(url), await exchange(url)] == [b"", b""]
        async with await asyncio.start_server(shout, "127.0.0.1", port):
            assert await exchange(url, b"x" * 5_000_000) == b"X" * 5_000_000
            openssh.drop_connections()
            assert await asyncio.gather(*(exchange(url, b"a") for _ in range(20))) == [b"A"] * 20
    assert news == [f"Nothing listens on port {port} of worker 3.", f"Port {port} answers again."]
    with pytest.raises(ConnectionRefusedError):
        await exchange(url)


async def test_a_forward_follows_a_recreated_tpu(ssh_sim, bench, tmp_path, port):
    async def serve(tpu, text):
        site = write(tmp_path / "site", {"page": text})
        await bench.deploy(tpu, Recipe(source=site, run=f"python3 -m http.server -b 127.0.0.1 {port}"))
        async with asyncio.timeout(60):
            while not (await exchange(url)).endswith(text.encode()):
                await asyncio.sleep(0.1)

    news = []
    ssh_sim.add_node("one")
    async with forward(bench, find("one"), Ports(port, 0), on_news=news.append) as url:
        await serve(find("one"), "first")
        ssh_sim.remove_node("one")
        assert await exchange(url) == b""
        assert news[-1] == "one is gone; the forward waits for it to return."
        ssh_sim.add_node("one")
        await serve(find("one"), "second")


def test_the_command_prints_its_url_and_names_a_busy_port(pod):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert (
            f"Port {port} on this machine is already in use" in run_cli("forward", "pod", port, code=1).stderr
        )
        with subprocess.Popen([*TPU_TUI, "forward", "pod", f"{port}:0"], stdout=subprocess.PIPE) as command:
            url = command.stdout.readline().decode().strip()
            with socket.create_connection(("127.0.0.1", port_of(url))) as client, server.accept()[0] as far:
                far.sendall(b"hello")
                assert client.recv(5) == b"hello"
                command.send_signal(signal.SIGINT)
                assert command.wait() == 0


def test_ports_are_read_as_typed():
    assert [parse_ports(text) for text in ("6006", " 80 : 8080", "1:0")] == [(6006, 6006), (80, 8080), (1, 0)]
    for text in ("", "0", "65536", "1:65536", "0.0.0.0:1", "1:2:3", "-1"):
        with pytest.raises(BadInput):
            parse_ports(text)
