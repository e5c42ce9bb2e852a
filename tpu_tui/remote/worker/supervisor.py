"""The detached process that owns one run: it records the exit code and takes the order to stop."""

from __future__ import annotations

import math
import os
import select
import sys
import time
from contextlib import suppress
from typing import Any, Callable, Sequence

from . import login, processes, state, times

PR_SET_CHILD_SUBREAPER = 36
SHUTDOWN_CODES = (129, 137, 143)  # HUP, KILL and TERM
DISMISSED_CODES = (129, 130, 141, 143)  # HUP, INT, PIPE and TERM
DISMISSAL_SECONDS = 5  # a helper that ends so, this soon after a success, was only told that it is over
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
            process = login.shell(**launch, stdout=log, preexec_fn=os.setpgrp)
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
        self._background_code = 0  # the first failure among the processes that the command left
        self._last_success = -math.inf
        self._recorder, self._started = recorder, time.time()

    def watch(self) -> None:
        """Stays while anything that the run started is alive, so that it can still be stopped."""
        began = time.monotonic()
        while self._code is None:
            self._pause(0.1)
        if self._code:
            self._record_exit(self._code)
        elif time.monotonic() - began < LAUNCHER_SECONDS:
            self._members = processes.family(os.getpid(), processes.tmux_panes(self._started))
            self._wait_while(self._members)
            self._reap()
            self._record_exit(self._background_code)
        else:
            self._finish_once_chips_are_free()
        self._wait_while(self._members)

    def stop(self, outcome: str, grace: float) -> None:
        over = self._code is not None and not self._members()  # by itself, just before the order
        code = self._code
        while not processes.end(self._members, grace):
            self._reap()
        self._reap()
        if os.path.exists(self._end_file):
            return
        if over or code:
            self._record_exit(code or self._background_code)
        else:
            record_end(self._folder, outcome)

    def _record_exit(self, code: int) -> None:
        if code in SHUTDOWN_CODES:
            # A preempted VM signals every process. Dying here marks the run as lost, not as over.
            time.sleep(1)
        record_end(self._folder, "failed" if code else "finished", code)

    def _finish_once_chips_are_free(self) -> None:
        deadline = time.monotonic() + LATE_CHIPS_SECONDS
        code = self._wait_for_holders()
        self._record_exit(code)
        while not code and self._members() and time.monotonic() < deadline:
            self._pause(2)
            if self._holders():
                os.replace(self._end_file, f"{self._end_file}.draft")  # its space stays set aside
                code = self._wait_for_holders()
                self._record_exit(code)

    def _wait_for_holders(self) -> int:
        """The code that they end with. What failed while nothing held the chips was not the work."""
        self._background_code = 0
        while holders := self._holders():
            self._wait_while(lambda: holders & self._members())
            self._pause(0.1)  # for a shell around a holder to pass its code on
        return self._background_code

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
        self._reap()
        if ordered:
            raise _Ordered(os.read(self._orders, 4096).split()[0].decode())

    def _reap(self) -> None:
        codes = _exited_children()
        if 0 in codes.values():
            self._last_success = time.monotonic()
        if self._code is None:
            self._code = codes.pop(self._leader, None)
        if self._code is None:
            return
        winding_up = time.monotonic() - self._last_success < DISMISSAL_SECONDS
        for code in codes.values():
            if not (winding_up and code in DISMISSED_CODES):
                self._background_code = self._background_code or code


def _exited_children() -> dict[int, int]:
    """Collect every child that has exited, with its code."""
    codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            codes[pid] = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    return codes


def _adopt_orphans() -> None:
    """Where the system allows it, even a daemon that the run starts stays our descendant."""
    if sys.platform == "linux":
        with suppress(ImportError, OSError):
            import ctypes

            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
