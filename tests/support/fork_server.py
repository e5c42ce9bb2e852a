"""Imports tpu-tui once, then forks for each command. `forking.py` starts it and speaks to it.

A request is one byte with four descriptors: stdin, stdout, stderr and a channel. The channel brings
the command as JSON, and takes back its PID and then its exit code, a line each.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import tpu_tui

LIBRARIES = ["tomlkit"]  # which tpu-tui imports only when it writes
NOT_LOADED = {"__main__", "__init__", "ui", "sim", "worker"}


def load():
    root = Path(tpu_tui.__file__).parent
    modules = [path.relative_to(root).with_suffix("").parts for path in sorted(root.rglob("*.py"))]
    names = [".".join(["tpu_tui", *parts]) for parts in modules if NOT_LOADED.isdisjoint(parts)]
    gc.disable()
    for name in [*names, *LIBRARIES]:
        with suppress(Exception):  # a command that needs a broken module fails on it, and shows why
            importlib.import_module(name)
    gc.freeze()
    gc.enable()


def fork_for_each(requests):
    """Returns only in a child, with its request's descriptors. The server ends when the tests do."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def fork_and_report(channel):
    """Returns only in the child. The parent stays to tell how it ended."""
    if pid := os.fork():
        try:
            channel.sendall(b"%d\n" % pid)
            channel.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)


def main():
    assert hasattr(sys.modules["sitecustomize"], "is_loopback"), "every fork must inherit the guard"
    load()
    with socket.socket(fileno=int(sys.argv[1])) as requests:
        *streams, last = fork_for_each(requests)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    with socket.socket(fileno=last) as channel, channel.makefile() as lines:
        command = json.loads(lines.readline())
        fork_and_report(channel)
    os.chdir(command["cwd"])
    os.umask(command["umask"])
    os.environ.clear()
    os.environ.update(command["env"])
    sys.argv[1:] = command["args"]
    runpy.run_module("tpu_tui", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
