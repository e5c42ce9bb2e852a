"""A pod of real OpenSSH workers on loopback. A forced command picks each one's home by its port."""

import getpass
import os
import pwd
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.helpers import need, until
from tests.support.isolation import CLOSED

PORTS_PER_SERVER = 16  # sshd listens on no more


def oldest_python():
    """Python 3.8 where there is one, since the workers' scripts promise to run on it."""
    versions = Path(pwd.getpwuid(os.getuid()).pw_dir) / ".pyenv/versions"
    return next(versions.glob("3.8*/bin/python3"), None) or shutil.which("python3.8") or sys.executable


def make_key(path, passphrase=""):
    path.unlink(missing_ok=True)
    subprocess.run([need("ssh-keygen"), "-q", "-t", "ed25519", "-N", passphrase, "-f", path], check=True)
    return path


class OpenSsh:
    def __init__(self, root, workers=8):
        self.root, self._sshd, self._servers = root, need("sshd"), []
        (root / "bin").mkdir(parents=True)
        (root / "bin/python3").symlink_to(Path(oldest_python()).resolve())
        self._held = ExitStack()
        self.ports = [self._reserve_port() for _ in range(workers)]
        if sys.platform != "linux":  # only there can sshd listen on a port that we hold
            self._held.close()
        for worker in range(workers):
            self.home(worker).mkdir(parents=True)
        self.key, self.host_key = make_key(root / "key"), make_key(root / "host_key")
        self.authorized_keys = shutil.copy(f"{self.key}.pub", root / "authorized_keys")
        self.env = {
            "TPU_TUI_SSH_PORT": "{api_port}",
            "TPU_TUI_SSH_KEY": str(self.key),
            "TPU_TUI_SSH_USER": getpass.getuser(),
            "TPU_TUI_WORKER_DEVICES": "~/dev/accel[0-9]*",
            "TPU_TUI_METRICS_PORT": CLOSED.partition(":")[2],
            "TPU_TUI_LIBTPU_LOCKFILE": "~/libtpu_lockfile",
        }
        (root / "enter").write_text(
            f'export HOME={shlex.quote(str(root))}/homes/"${{SSH_CONNECTION##* }}"\n'
            f"export PATH={shlex.quote(str(root))}/bin:/usr/local/bin:/usr/bin:/bin\n"
            'cd && if [ -f .sshrc ]; then . ./.sshrc; fi && eval "${SSH_ORIGINAL_COMMAND:-exec sh}"\n'
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()
        self._held.close()

    def home(self, worker):
        """A `.sshrc` in it is sourced before every command."""
        return self.root / "homes" / str(self.ports[worker])

    @property
    def homes(self):
        return [self.home(worker) for worker in range(len(self.ports))]

    def add_to(self, simulator, name="pod", ports=None, **fields):
        """List these workers, or the ports that lead to them, as a node of the simulator."""
        address = {"ipAddress": "127.0.0.1", "accessConfig": {"externalIp": "127.0.0.1"}}
        endpoints = [address | {"port": port} for port in ports or self.ports]
        return simulator.add_node(name, type=f"v4-{8 * len(endpoints)}", networkEndpoints=endpoints, **fields)

    def start(self, *options):
        if os.getuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)  # root's sshd will not start without it
        for first in range(0, len(self.ports), PORTS_PER_SERVER):
            self._start_server(self.ports[first : first + PORTS_PER_SERVER], options)

    def stop(self):
        for server in self._servers:
            connections = self._connections(server)
            server.terminate()
            server.wait()
            self._end(connections)
        self._servers.clear()

    def change_host_key(self):
        self.stop()
        make_key(self.host_key)
        self.start()

    def connections(self):
        """The sshd processes that serve open connections."""
        return [process for server in self._servers for process in self._connections(server)]

    def drop_connections(self):
        self._end(self.connections())

    def _reserve_port(self):
        """Bound but not listening, so that no connection of another test is given this port."""
        holder = self._held.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]

    def _start_server(self, ports, options):
        config, log = self.root / f"{ports[0]}.conf", self.root / f"{ports[0]}.log"
        marker = os.environ["LOOPBACK_VIOLATIONS"]  # by which leftover processes are found
        lines = [
            *options,
            *(f"ListenAddress 127.0.0.1:{port}" for port in ports),
            f'HostKey "{self.host_key}"',
            f'AuthorizedKeysFile "{self.authorized_keys}"',
            f"ForceCommand . {shlex.quote(str(self.root / 'enter'))}",
            f'SetEnv "HOME={self.root}" "LOOPBACK_VIOLATIONS={marker}"',
            "PidFile none",
            "StrictModes no",
            "UsePAM no",
            "PermitUserRC no",
            "PasswordAuthentication no",
            "KbdInteractiveAuthentication no",
            "MaxStartups 100",
        ]
        config.write_text("\n".join(lines) + "\n")
        log.write_text("")
        self._servers.append(server := subprocess.Popen([self._sshd, "-D", "-f", config, "-E", log]))
        until(lambda: server.poll() is not None or log.read_text().count("Server listening") == len(ports))
        assert server.poll() is None, log.read_text()

    def _connections(self, server):
        found = []
        for process in psutil.Process(server.pid).children(recursive=True):
            with suppress(psutil.Error):
                if process.name().startswith("sshd"):
                    found.append(process)
        return found

    def _end(self, processes):
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


@pytest.fixture
def openssh(sim, tmp_path, monkeypatch):
    """Eight OpenSSH workers, which the simulator lists as the TPU `pod`."""
    with OpenSsh(tmp_path / "openssh") as pod:
        for name, value in pod.env.items():
            monkeypatch.setenv(name, value)
        pod.add_to(sim)
        yield pod
