"""Runs commands and jobs as processes of their own without paying for Python's start and the imports."""

import atexit
import io
import os
import selectors
import socket
import subprocess
import sys
import tempfile
import threading

from tests.support import fork_server
from tests.support.fork_server import MARKER, Fork, popen_that_forks_jobs, start_up_part

_ROOM = 16384  # for each fork to show its own environment in


class ForkServer:
    """Starts at its first use. `conftest.py` tells it the environment that tests have."""

    def __init__(self):
        self._env = None
        self._address = None
        self._starting = threading.Lock()

    def expect(self, env):
        """From now on, the jobs that this process starts are forked too."""
        if self._env is None:
            self._env = start_up_part(env)
            subprocess.Popen = popen_that_forks_jobs(self._started, self._env)

    def suits(self, env):
        return start_up_part(env) == self._env

    def run(self, args, env, cwd):
        """Like `subprocess.run` with no input and captured text."""
        (stdout, out), (stderr, err) = os.pipe(), os.pipe()
        theirs = [os.open(os.devnull, os.O_RDWR), out, err]
        with open(stdout, "rb", 0) as out, open(stderr, "rb", 0) as err:
            try:
                command = Fork(self._started(), "tpu_tui", args, dict(enumerate(theirs)), env, cwd)
            finally:
                for descriptor in theirs:
                    os.close(descriptor)
            texts = _read_to_end(out, err)
        return subprocess.CompletedProcess(args, command.wait(), *texts)

    def _started(self):
        with self._starting:
            if self._address is None:
                folder = tempfile.TemporaryDirectory(dir="/tmp")  # a socket's path must be short
                with socket.socket(socket.AF_UNIX) as listener:
                    listener.bind(f"{folder.name}/forks")
                    listener.listen(128)
                    server = subprocess.Popen(
                        [sys.executable, "-P", fork_server.__file__, str(listener.fileno())],
                        env=self._env | {"HOME": os.devnull, MARKER: os.devnull.rjust(_ROOM, "/")},
                        cwd="/",
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,  # Python sets up sys.stdout for the kind that it finds
                        stderr=subprocess.PIPE,
                        pass_fds=[listener.fileno()],
                    )
                    self._address = listener.getsockname()
                atexit.register(folder.cleanup)
                atexit.register(server.communicate)
            return self._address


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
