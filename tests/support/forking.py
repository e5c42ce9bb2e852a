"""Runs tpu-tui as a process of its own without paying for Python's start and the imports each time."""

import atexit
import io
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

# Python or a library reads these once, as it loads, so a fork would not see a change.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "TMPDIR", "GCE_", "NO_GCE_", "GRPC_", "SSL", "LD_")


def _start_up_part(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


class ForkServer:
    """Starts at its first use. `conftest.py` tells it the environment that tests have."""

    def __init__(self):
        self._env = None
        self._requests = None
        self._starting = threading.Lock()
        self._running = set()

    def expect(self, env):
        self._env = self._env or _start_up_part(env)

    def suits(self, env):
        return _start_up_part(env) == self._env

    def run(self, args, env, cwd):
        """Like `subprocess.run` with no input and captured text."""
        umask = os.umask(0o022)
        os.umask(umask)
        command = {"args": args, "env": env, "cwd": os.path.abspath(cwd), "umask": umask}
        (stdout, out), (stderr, err) = os.pipe(), os.pipe()
        channel, far_end = socket.socketpair()
        theirs = [os.open(os.devnull, os.O_RDWR), out, err, far_end.detach()]
        socket.send_fds(self._connection(), [b"."], theirs)
        for descriptor in theirs:
            os.close(descriptor)
        with (
            channel,
            channel.makefile() as replies,
            open(stdout, "rb", 0) as out,
            open(stderr, "rb", 0) as err,
        ):
            channel.sendall(json.dumps(command, default=os.fspath).encode() + b"\n")
            pid = int(replies.readline())
            self._running.add(pid)  # and it stays there if the test times out
            texts = _read_to_end(out, err)
            code = int(replies.readline())
            self._running.discard(pid)
        return subprocess.CompletedProcess(args, code, *texts)

    def end_commands(self):
        """`end_processes_of` cannot find these: the system shows a fork with its parent's environment."""
        while self._running:
            with suppress(ProcessLookupError):
                os.kill(self._running.pop(), signal.SIGKILL)

    def _connection(self):
        with self._starting:
            if self._requests is None:
                self._requests, far_end = socket.socketpair()
                with far_end:
                    script = Path(__file__).with_name("fork_server.py")
                    server = subprocess.Popen(
                        [sys.executable, "-P", script, str(far_end.fileno())],
                        env=self._env | {"HOME": os.devnull},
                        cwd="/",
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.PIPE,  # Python sets up sys.stdout for the kind that it finds
                        stderr=subprocess.PIPE,
                        pass_fds=[far_end.fileno()],
                    )
                atexit.register(server.communicate)
                atexit.register(self._requests.shutdown, socket.SHUT_RDWR)
            return self._requests


def _read_to_end(*pipes):
    received = dict.fromkeys(pipes, b"")
    with selectors.DefaultSelector() as selector:
        for pipe in pipes:
            selector.register(pipe, selectors.EVENT_READ)
        while selector.get_map():
            for key, _ in selector.select():
                if data := key.fileobj.read(1 << 20):
                    received[key.fileobj] += data
                else:
                    selector.unregister(key.fileobj)
    return [io.TextIOWrapper(io.BytesIO(data)).read() for data in received.values()]


FORKS = ForkServer()
