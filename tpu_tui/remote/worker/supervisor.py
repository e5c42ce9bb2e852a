"""The detached process that owns one run: it records the exit code and takes the order to stop."""

from __future__ import annotations

import math
import os
import select
import sys
import time
from contextlib import suppress
from typing import Any, Callable, Sequence

from . import processes, state, times

PR_SET_CHILD_SUBREAPER = 36
SHUTDOWN_CODES = (129, 137, 143)  # HUP, KILL and TERM
LAUNCHER_SECONDS = 60  # a command that ends this soon has only launched what it leaves behind
LATE_CHIPS_SECONDS = 300  # what a longer command leaves behind may take this long to open the chips


def detach(
    folder: str, orders: int, lock: int, launch: dict[str, Any], grace: float, devices: Sequence[str] = ()
) -> None:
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
            _supervise(folder, orders, launch, grace, devices)
    finally:
        os._exit(0)


def record_end(folder: str, outcome: str, code: int | None = None) -> None:
    state.write(os.path.join(folder, "end.json"), {"state": outcome, "code": code, "at": time.time()})


def _supervise(
    folder: str, orders: int, launch: dict[str, Any], grace: float, devices: Sequence[str]
) -> None:
    recorder = times.Recorder(folder)
    with open(os.path.join(folder, "log"), "ab") as log:
        _adopt_orphans()
        try:
            # In a group of its own, so that a script's `kill 0` spares the supervisor.
            process = processes.shell(**launch, stdout=log, preexec_fn=os.setpgrp)
        except OSError as error:
            os.write(log.fileno(), f"{error}\n".encode(errors="replace"))
            record_end(folder, "failed", 127)
            return
    run = _Run(folder, orders, process.pid, devices, recorder)
    try:
        run.watch()
    except _Ordered as order:
        run.stop(str(order), grace)


class _Ordered(Exception):
    """The order to stop, with the outcome to record."""


class _Run:
    def __init__(
        self, folder: str, orders: int, leader: int, devices: Sequence[str], recorder: times.Recorder
    ) -> None:
        self._folder, self._orders, self._leader, self._devices = folder, orders, leader, devices
        self._members = processes.family(os.getpid())
        self._end_file = os.path.join(folder, "end.json")
        self._code: int | None = None
        self._recorder, self._started = recorder, time.time()

    def watch(self) -> None:
        """Stays while anything that the run started is alive, so that it can still be stopped."""
        began = time.monotonic()
        while self._code is None:
            self._pause(0.1)
        if self._code in SHUTDOWN_CODES:
            # A preempted VM signals every process. Dying here marks the run as lost, not as over.
            time.sleep(1)
        if self._code:
            record_end(self._folder, "failed", self._code)
        elif time.monotonic() - began < LAUNCHER_SECONDS:
            self._members = processes.family(os.getpid(), processes.tmux_panes(self._started))
            self._wait_while(self._members)
            record_end(self._folder, "finished", 0)
        else:
            self._finish_once_chips_are_free()
        self._wait_while(self._members)

    def stop(self, outcome: str, grace: float) -> None:
        over = self._code is not None and not self._members()  # by itself, just before the order
        while not processes.end(self._members, grace):
            _reap(self._leader)
        _reap(self._leader)
        if os.path.exists(self._end_file):
            return
        if over or self._code:
            record_end(self._folder, "failed" if self._code else "finished", self._code)
        else:
            record_end(self._folder, outcome)

    def _finish_once_chips_are_free(self) -> None:
        deadline = time.monotonic() + LATE_CHIPS_SECONDS
        self._wait_for_holders()
        record_end(self._folder, "finished", 0)
        while self._members() and time.monotonic() < deadline:
            self._pause(2)
            if self._holders():
                os.replace(self._end_file, f"{self._end_file}.draft")  # its space stays set aside
                self._wait_for_holders()
                record_end(self._folder, "finished", 0)

    def _wait_for_holders(self) -> None:
        while holders := self._holders():
            self._wait_while(lambda: holders & self._members())

    def _holders(self) -> set[int]:
        members = self._members()
        return members.intersection(processes.chip_holders(self._devices)) if members else set()

    def _wait_while(self, alive: Callable[[], set[int]]) -> None:
        pause = 0.05
        while alive():
            self._pause(pause)
            pause = min(pause * 1.5, 2)

    def _pause(self, seconds: float) -> None:
        ticks = math.ceil(seconds / times.TICK_SECONDS)
        for _ in range(ticks):
            ordered = select.select([self._orders], [], [], seconds / ticks)[0]
            self._recorder.look()
            if ordered:
                break
        exited = _reap(self._leader)
        if self._code is None:
            self._code = exited
        if ordered:
            raise _Ordered(os.read(self._orders, 4096).split()[0].decode())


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
