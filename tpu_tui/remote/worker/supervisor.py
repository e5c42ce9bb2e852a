"""The detached process that owns one run: it records the exit code and takes the order to stop."""

from __future__ import annotations

import os
import select
import sys
import time
from contextlib import suppress
from typing import Any

from . import processes, state

PR_SET_CHILD_SUBREAPER = 36
SHUTDOWN_CODES = (129, 137, 143)  # HUP, KILL and TERM


def detach(folder: str, orders: int, lock: int, launch: dict[str, Any], grace: float) -> None:
    """Fork a supervisor that inherits the open `orders` FIFO and nothing else of ours."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        if os.fork() == 0:
            os.setsid()
            os.close(lock)
            quiet = os.open(os.devnull, os.O_RDWR)
            for descriptor in range(3):
                os.dup2(quiet, descriptor)
            _supervise(folder, orders, launch, grace)
    finally:
        os._exit(0)


def record_end(folder: str, outcome: str, code: int | None = None) -> None:
    state.write(os.path.join(folder, "end.json"), {"state": outcome, "code": code, "at": time.time()})


def _supervise(folder: str, orders: int, launch: dict[str, Any], grace: float) -> None:
    with open(os.path.join(folder, "log"), "ab") as log:
        _adopt_orphans()
        try:
            # In a group of its own, so that a script's `kill 0` spares the supervisor.
            process = processes.shell(**launch, stdout=log, preexec_fn=os.setpgrp)
        except OSError as error:
            os.write(log.fileno(), f"{error}\n".encode(errors="replace"))
            record_end(folder, "failed", 127)
            return
    members = processes.family(os.getpid())
    code = None
    # Stay while anything that the run started is alive, so that it can still be stopped.
    while code is None or members():
        ordered = select.select([orders], [], [], 0.1 if code is None else 2)[0]
        exited = _reap(process.pid)
        if code is None and exited is not None:
            code = exited
            if code in SHUTDOWN_CODES:
                # A preempted VM signals every process. Dying here marks the run as lost, not as over.
                time.sleep(1)
            record_end(folder, "failed" if code else "finished", code)
        if ordered:
            outcome = os.read(orders, 4096).split()[0].decode()
            while not processes.end(members, grace):
                _reap(process.pid)
            _reap(process.pid)
            if code is None:
                record_end(folder, outcome)
            return


def _reap(leader: int) -> int | None:
    """Collect every child that has exited; the leader's code, if it is among them."""
    code = None
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            if pid == leader:
                code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    return code


def _adopt_orphans() -> None:
    """Where the system allows it, even a daemon that the run starts stays our descendant."""
    if sys.platform == "linux":
        with suppress(ImportError, OSError):
            import ctypes

            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
