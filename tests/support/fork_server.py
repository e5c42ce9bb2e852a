"""Imports tpu-tui once, then forks for each command and each job. `forking.py` starts it.

A request is a connection. It brings one byte with the new process's descriptors, then the rest as a line of
JSON. It takes back the process's id and then its exit code, a line each.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib
import json
import os
import resource
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

MARKER = "LOOPBACK_VIOLATIONS"
JOB = "tpu_tui.ops.detached"
# These are imported only once they are needed.
LIBRARIES = [
    "tomlkit",
    "psutil",
    "dotenv.parser",
    "google.auth.transport.requests",
    "encodings.idna",
    "netrc",
]
NOT_LOADED = {"__main__", "__init__", "ui", "sim", "worker", "detached"}
# Python or a library reads these once, as it loads, so a fork would not see a change.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "TMPDIR", "GCE_", "NO_GCE_", "GRPC_", "SSL", "LD_", "CLOCK_")
_LIMITS = (resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE)
_MOST_DESCRIPTORS = 16


def start_up_part(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


class Fork:
    """`python -m MODULE ARGS` in a session of its own. `descriptors` maps its numbers to ours."""

    def __init__(self, address, module, args, descriptors, env, cwd):
        umask = os.umask(0o022)
        os.umask(umask)
        request = {
            "module": module,
            "args": args,
            "numbers": list(descriptors),
            "env": env,
            "cwd": os.path.abspath(cwd),
            "umask": umask,
            "limits": [resource.getrlimit(limit) for limit in _LIMITS],
        }
        with socket.socket(socket.AF_UNIX) as channel:
            channel.connect(address)
            socket.send_fds(channel, [b"."], list(descriptors.values()))
            channel.sendall(json.dumps(request, default=os.fspath).encode() + b"\n")
            self._replies = channel.makefile()
        self.pid = int(self._replies.readline())

    def wait(self):
        with self._replies:
            return int(self._replies.readline() or -signal.SIGKILL)


def popen_that_forks_jobs(address, start_up):
    """A `subprocess.Popen` that differs only in how a job's runner comes by its imports."""

    class Popen(subprocess.Popen):
        def __new__(cls, args, *more, **options):
            env = dict(options.get("env") or os.environ)
            is_job = isinstance(args, list) and args[:4] == [sys.executable, "-P", "-m", JOB]
            if not (is_job and options.get("start_new_session") and start_up_part(env) == start_up):
                return super().__new__(cls)
            try:
                os.getcwd()
            except FileNotFoundError:  # only a child can inherit a folder that has been removed
                return super().__new__(cls)
            with open(os.devnull) as nothing:
                streams = enumerate(file.fileno() for file in (nothing, options["stdout"], options["stderr"]))
                descriptors = dict(streams) | {number: number for number in options["pass_fds"]}
                return Fork(address(), JOB, args[4:], descriptors, env, options.get("cwd") or ".")

    return Popen


def load():
    root = Path(importlib.import_module("tpu_tui").__file__).parent
    modules = [path.relative_to(root).with_suffix("").parts for path in sorted(root.rglob("*.py"))]
    names = [".".join(["tpu_tui", *parts]) for parts in modules if NOT_LOADED.isdisjoint(parts)]
    gc.disable()
    for name in [*names, *LIBRARIES]:
        with suppress(Exception):  # a command that needs a broken module fails on it, and shows why
            importlib.import_module(name)
    gc.freeze()
    gc.enable()


def fork_for_each(listener):
    """Returns only in a child, with its connection. The server ends with its input, as the tests do."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        channel, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return channel
        channel.close()
    os._exit(0)


def fork_and_report(channel, descriptors):
    """Returns only in the child. The parent stays to tell how it ended, and holds none of its files."""
    if pid := os.fork():
        try:
            for descriptor in descriptors:
                os.close(descriptor)
            channel.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)


def show(env):
    """The system shows the environment that the server began with, so write over the room at its end.

    That is how a test, or the demo, finds the processes that it left behind.
    """
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    entries = [env.get(MARKER, ""), *(f"{name}={value}" for name, value in env.items()), "PADDING="]
    text = os.fsencode("\0".join(entries))[: len(os.environ[MARKER])]
    ctypes.memmove(getenv(MARKER.encode()), text, len(text))


def renumber(descriptors, numbers):
    above = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(above, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def run_and_exit(module):
    """Ends as Python does, but frees no objects: that would copy every page shared with the server."""
    code = 0
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        if not isinstance(code := ending.code or 0, int):
            raise
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def main():
    assert hasattr(sys.modules["sitecustomize"], "is_loopback"), "every fork must inherit the guard"
    load()
    with socket.socket(fileno=int(sys.argv[1])) as listener:
        address = listener.getsockname()
        channel = fork_for_each(listener)
    subprocess.Popen = popen_that_forks_jobs(lambda: address, start_up_part(os.environ))
    with channel, channel.makefile() as lines:
        descriptors = socket.recv_fds(channel, 1, _MOST_DESCRIPTORS)[1]
        request = json.loads(lines.readline())
        fork_and_report(channel, descriptors)
        os.setsid()
        show(request["env"])
        channel.sendall(b"%d\n" % os.getpid())  # fails if who asked has been ended, and so ends this too
    renumber(descriptors, request["numbers"])
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    for limit, values in zip(_LIMITS, request["limits"], strict=True):
        resource.setrlimit(limit, values)
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv[1:] = request["args"]
    run_and_exit(request["module"])


if __name__ == "__main__":
    main()
