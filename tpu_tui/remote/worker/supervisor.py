"""The detached process that watches one run: it judges how the work ended, and takes the order to stop.

The work is what holds the chips; until something does, it is all that the command started.
"""

from __future__ import annotations

import math
import os
import re
import select
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from . import evidence, members, processes, state, times, wrapping
from .masking import Masker

SHUTDOWN_CODES = (129, 137, 143)  # HUP, KILL and TERM
DISMISSED_CODES = (129, 130, 141, 143)  # HUP, INT, PIPE and TERM
DISMISSAL_SECONDS = 5  # a helper that ends so, this soon after a success, was only told that it is over
LAUNCHER_SECONDS = 60  # a command that ends this soon has only launched what it leaves behind
LATE_CHIPS_SECONDS = 300  # what a command leaves behind, or hands over, may take this long to open the chips
HELPER_SECONDS = 30  # what has been idle for this long is not the work; `settle` stands in if it is shorter
LOOK_SECONDS = 2
_TIMED_OUT = 124  # by `timeout`, which the user has put there
_MOST_OUTPUTS = 20
_CARRIERS = ("tee", "tmux: server")  # without them, work that is saving dies of a broken pipe or a hangup


def detach(folder: str, orders: int, lock: int, launch: dict[str, Any], secrets: dict[str, str]) -> None:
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
            processes.rename()
            processes.adopt_orphans()
            run = _Run(folder, orders, secrets)
            run.launch(launch, secrets)
            run.supervise()
    finally:
        os._exit(0)


def resume(folder: str) -> None:
    """In place of a supervisor that was killed. Only the command's own exit code can still be had."""
    processes.rename()
    secrets = {name[15:]: value for name, value in os.environ.items() if name.startswith("TPU_TUI_SECRET_")}
    _Run(folder, os.open(f"{folder}/orders", os.O_RDWR), secrets).supervise()
    os._exit(0)


def record_end(folder: str, outcome: str, code: int | None = None, **more: Any) -> None:
    record = {"state": outcome, "code": code, "at": time.time(), **more}
    state.write(os.path.join(folder, "end.json"), record)


class _Ordered(Exception):
    def __init__(self, outcome: str, grace: float) -> None:
        self.outcome, self.deadline = outcome, time.monotonic() + grace


class _Pump:
    """A run with secrets writes to a FIFO, and this copies that to the log without them."""

    def __init__(self, folder: str, secrets: dict[str, str]) -> None:
        self.source = os.open(f"{folder}/output", os.O_RDWR | os.O_NONBLOCK)
        self._log = os.open(f"{folder}/log", os.O_WRONLY | os.O_APPEND)
        self._masker, self._lock = Masker(list(secrets), secrets), threading.Lock()

    def run(self) -> None:
        while select.select([self.source], [], []):
            self.drain()

    def drain(self, last: bool = False) -> None:
        with self._lock:
            with suppress(OSError):  # nothing to read, or no room: the run goes on either way
                os.write(self._log, self._masker.feed(os.read(self.source, 1 << 20)))
            if last:
                with suppress(OSError):
                    os.write(self._log, self._masker.feed(b""))


class _Run:
    def __init__(self, folder: str, orders: int, secrets: dict[str, str]) -> None:
        self._folder, self._orders = folder, orders
        self._terms = state.read(f"{folder}/start.json")
        self._facts = state.read(f"{folder}/facts.json")
        self._saved = dict(self._facts)
        self._end = state.read(f"{folder}/end.json")
        self._members = members.Members(folder, self._terms, self._facts)
        self._chips = processes.ChipWatch(self._terms["devices"])
        self._effort = processes.Effort()
        self._recorder = times.Recorder(folder)
        self._pump = _Pump(folder, secrets) if secrets else None
        self._masker = Masker(list(secrets), secrets)
        self._patience = min(
            HELPER_SECONDS, max(self._terms["settle"], 1) if self._terms["settle"] else math.inf
        )
        self._standby: Any = None
        self._keeper: Any = None
        self._spared: set[int] = set()
        self._alive: set[int] = set()
        self._holders: set[int] = set()
        self._line: set[int] = set()  # the holders and their ancestors, whose exit codes are the work's
        self._code: int | None = None  # the command's
        self._failure = 0  # the first among the work's other processes
        self._vouched = False  # one of the line has succeeded since the chips were last held
        self._began = self._busy_at = time.monotonic()
        self._left_at = self._first_held = math.inf
        self._last_success = self._failed_at = self._driven_until = -math.inf

    def launch(self, launch: dict[str, Any], secrets: dict[str, str]) -> None:
        fifos = [self._orders, *([self._pump.source] if self._pump else [])]
        self._standby = wrapping.standby(self._folder, secrets, fifos)
        self._spared.add(self._standby.pid)
        self._facts["head"] = bool(re.search(r"\|\s*(head|grep -\w*[qm])\b[^|;\n]*\s*$", launch["command"]))
        self._save()
        with open(f"{self._folder}/{'output' if self._pump else 'log'}", "ab", buffering=0) as output:
            try:
                self._keeper = wrapping.launch(self._folder, output.fileno(), **launch)
                self._facts["keeper"] = self._keeper.pid
                self._save()
            except (OSError, ValueError) as error:
                self._code = 127
                output.write(f"{error}\n".encode(errors="replace"))

    def supervise(self) -> None:
        """Stays while anything of the run is alive, so that it can be stopped, or may yet take the chips."""
        if self._pump:
            threading.Thread(target=self._pump.run, daemon=True).start()
        self._alive = self._scan()
        try:
            pause = 0.02
            while self._judge():
                pause = 0.02 if self._pause(pause) else min(pause * 1.5, LOOK_SECONDS)
        except _Ordered as order:
            self._stop(order)
        if self._pump:
            self._pump.drain(last=True)
        if self._standby:
            with suppress(OSError):
                os.write(self._standby.stdin.fileno(), b"over\n")
        shutil.rmtree(f"{self._folder}/worker", ignore_errors=True)

    def _judge(self) -> bool:
        """Look, and record the end once there is one. False when there is no more to watch."""
        self._look()
        if self._holders and self._end.get("state") in ("finished", "ended"):
            self._end = {}
            os.replace(f"{self._folder}/end.json", f"{self._folder}/end.json.draft")  # it keeps its space
        if not self._end and (end := self._outcome()):
            if end[1] in SHUTDOWN_CODES:
                time.sleep(1)  # a preempted VM signals every process, and that is no failure of the run's
            self._record(*end)
        self._save()
        return bool(self._alive or not self._end or (self._expects_chips() and self._chips.devices))

    def _look(self) -> None:
        now, date, held = time.monotonic(), time.time(), self._chips.holders()
        for last_try in (False, False, True):
            self._reap()
            before, self._alive = self._alive, self._scan()
            # One that has gone has a code to collect, and may have left a child while we were reading.
            if last_try or not before - self._alive:
                break
        handed_over = bool(wrapping.handovers(self._folder) - {"session"})
        if self._expects_chips() or (self._code is None and handed_over):
            self._alive |= {pid for pid in held - self._alive if self._members.adopt(pid, handed_over)}
        if (held := held & self._alive) and not self._holders:
            self._failure = 0  # what failed while nothing held the chips was not the work
        self._note_outputs(held, date)
        was_held, self._holders = bool(self._holders), held  # until just now, as letting go brings a look
        if held:
            line = {pid for holder in held for pid in self._members.lineage(holder)} & self._alive
            self._line = (self._line & self._alive) | line
            self._first_held, self._vouched = min(self._first_held, now), False
            self._facts.update(used_chips=True, direct=self._facts.get("keeper") in line)
            if self._code is not None and now > self._driven_until:
                self._facts["outlived"] = True
        if self._code is not None and self._alive:
            self._facts["left_some"] = True
        if self._effort.grew(self._alive) or held or was_held:
            self._busy_at = now
        needed = self._patience * (10 if self._code is None else 1)  # a command may only be pausing
        if not self._end:
            self._facts["helper"] = bool(self._alive) and self._idle() >= needed

    def _note_outputs(self, held: set[int], date: float) -> None:
        """Where the work prints. What went wrong before the chips were last opened has been got over."""
        outputs = set(self._facts.get("outputs", ()))
        if held and not held & self._holders:
            self._facts["opened"], outputs = date, set()
        outputs |= self._members.outputs(held if held or self._facts.get("used_chips") else self._alive)
        self._facts["outputs"] = sorted(outputs)[:_MOST_OUTPUTS]

    def _trouble(self) -> evidence.Trouble:
        """From the log; else from a file that the output went to; else an exit code that was covered up."""
        if (logged := evidence.trouble(self._folder)).crashed:
            return logged
        since = self._facts.get("opened", 0)
        if (filed := evidence.crash_in(self._facts.get("outputs", ()), since)).crashed:
            return filed._replace(cause=self._masker.whole(filed.cause))
        if self._code == 0 and evidence.written_since(f"{self._folder}/covered", since):
            for code in set(wrapping.codes(self._folder, "covered")) - {*DISMISSED_CODES, _TIMED_OUT}:
                return evidence.Trouble(
                    f"a program in its command exited with code {code}", time.time(), True
                )
        return logged

    def _scan(self) -> set[int]:
        leader = os.getpid() if self._standby else None
        # A daemon that forks and exits can slip through one scan, so one that finds nothing is repeated.
        return self._members.scan(leader, self._spared) or self._members.scan(leader, self._spared)

    def _idle(self) -> float:
        """For how long nothing has worked. Until the chips have been used, printing counts as work."""
        idle = time.monotonic() - max(self._busy_at, self._left_at if self._code is not None else 0)
        if self._code is None or not self._facts.get("used_chips"):
            with suppress(OSError):
                return min(idle, time.time() - os.stat(f"{self._folder}/log").st_mtime)
        return idle

    def _expects_chips(self) -> bool:
        """Whether the work may be with a daemon, and about to open them."""
        in_time = time.monotonic() - self._left_at < LATE_CHIPS_SECONDS
        return self._code == 0 and in_time and not self._facts.get("used_chips")

    def _outcome(self) -> tuple[str, int | None] | None:
        if self._code is None or self._code:
            return ("failed", self._code) if self._code else None
        if self._holders or self._reap():
            return None
        handed, idle, used = wrapping.handovers(self._folder), self._idle(), self._facts.get("used_chips")
        if self._alive:
            if not used:
                wait = self._patience if self._failure else LATE_CHIPS_SECONDS
            else:  # a shell around the work may have more to do
                wait = self._patience if self._line & self._alive else min(self._patience, LOOK_SECONDS)
            if idle < wait:
                return None
        elif "session" in handed and idle < 0.5:  # a new pane takes a moment to get its variables
            return None
        if self._failure:
            return "failed", self._failure
        if "service" in handed and self._expects_chips():
            return None
        in_our_sight = not handed - {"client"}
        if used:
            driven = not self._facts.get("outlived") and (in_our_sight or self._facts.get("direct"))
            shown = driven or (self._vouched and in_our_sight and not self._line & self._alive)
        elif self._alive:
            shown = in_our_sight and self._left_at - self._began >= LAUNCHER_SECONDS
        else:
            unheard = self._facts.get("unheard") or (not self._standby and self._facts.get("left_some"))
            shown = in_our_sight and (self._vouched or not unheard)
        return ("finished", 0) if shown else ("ended", None)

    def _record(self, outcome: str, code: int | None) -> None:
        if self._pump:
            self._pump.drain(last=not self._alive)
        self._recorder.look()
        trouble = self._trouble()
        if outcome == "finished" and trouble.crashed:
            outcome, code = "ended", None
        more: dict[str, Any] = {"used_chips": self._facts.get("used_chips", False)}
        if outcome == "failed":
            more.update(cause=trouble.cause, went_wrong=trouble.at or time.time(), helper=False)
        elif outcome != "finished" and trouble.last:
            more.update(cause=trouble.cause, went_wrong=trouble.at, helper=False)
        elif outcome == "ended":
            more["helper"] = bool(self._alive)
        more["disk_full"] = outcome != "finished" and evidence.disk_full(self._folder, trouble.cause)
        if outcome in ("failed", "ended"):
            more["no_chips"] = evidence.could_not_open_chips([f"{self._folder}/log", *self._facts["outputs"]])
        self._save()
        self._end = {"state": outcome}
        if self._terms["settle"] and outcome in ("finished", "failed", "ended"):
            more["at"] = time.time()
            with suppress(OSError):
                self._spared.add(wrapping.note_uptime(self._folder, self._terms["settle"]).pid)
        record_end(self._folder, outcome, code, cut=self._facts.get("cut", False), **more)

    def _stop(self, order: _Ordered) -> None:
        self._look()
        if not self._end and (end := self._outcome()):  # by itself, just before the order
            self._record(*end)
        idle = bool(self._end or self._facts.get("helper") or self._facts.get("used_chips"))
        helper, pause = self._facts.get("helper", False), 0.005
        told: set[int] = set()
        while targets := self._members.stoppable(self._alive):
            if time.monotonic() >= order.deadline:
                working = not idle or time.monotonic() - self._busy_at < min(1, self._patience)
                self._facts["cut"] = self._facts.get("cut") or bool(self._holders & targets) or working
                processes.send(targets, signal.SIGKILL)
            else:
                carriers = {pid for pid in targets if processes.name(pid) in _CARRIERS}
                if not told or targets == carriers:  # not to what a process starts in order to save
                    processes.send((targets - carriers or targets) - told, signal.SIGTERM)
                    told |= targets - carriers or targets
            try:
                self._pause(pause := min(pause * 2, 0.1))
            except _Ordered as another:
                order.deadline = min(order.deadline, another.deadline)
            self._look()
        self._facts["helper"] = helper
        if not self._end:
            self._record(order.outcome, None)
        self._save()

    def _pause(self, seconds: float) -> bool:
        """True if it was cut short by news."""
        ticks = math.ceil(seconds / times.TICK_SECONDS)
        for _ in range(ticks):
            ready = select.select([self._orders, *self._chips.alarms], [], [], seconds / ticks)[0]
            self._recorder.look()
            if self._orders in ready:
                outcome, grace = os.read(self._orders, 4096).split(b"\n")[0].decode().partition(" ")[::2]
                raise _Ordered(outcome, float(grace or self._terms["grace"]))
            if self._reap() or ready:
                return True
        return False

    def _reap(self) -> bool:
        now, codes = time.monotonic(), processes.exited_children()
        codes = {pid: code for pid, code in codes.items() if pid not in self._spared}
        keepers_code = codes.pop(self._keeper.pid, None) if self._keeper else None
        if left := self._code is None and (code := self._commands_code(keepers_code)) is not None:
            self._code, self._left_at = code, now
            # What a driver's daemons do for it lets go of the chips a moment after it.
            self._driven_until = now + min(DISMISSAL_SECONDS, 0.5 + (now - self._first_held) / 10)
            if not self._facts.get("used_chips") and now - self._failed_at > 1:
                self._failure = 0
        if left or 0 in codes.values():
            self._last_success = now
        winding_up = self._code is None or now - self._last_success < DISMISSAL_SECONDS
        for pid, status in codes.items():
            if self._facts.get("used_chips") and not (
                pid in self._line and (self._holders or self._code is not None)
            ):
                continue
            self._vouched = self._vouched or not status
            if status and not (winding_up and status in DISMISSED_CODES):
                self._failure, self._failed_at = self._failure or status, now
        return bool(codes) or left

    def _commands_code(self, keepers: int | None) -> int | None:
        """None while it runs. It is 0 where it is not known, and what it left then has to speak for it."""
        if self._keeper and keepers is None:
            return None
        written = wrapping.codes(self._folder, "exit")
        if not written:
            if keepers not in (None, 137):
                return keepers
            if keepers is None and self._facts.get("keeper") in self._alive:
                return None
            self._facts.update(outlived=True, unheard=True)
            return 0
        stages = wrapping.codes(self._folder, "pipe")[1:]
        failed = [code for code in stages[:-1] if code not in (0, 141)]
        if written[0] or not failed or stages[-1]:
            return written[0]
        if self._pump:
            self._pump.drain()
        # After `2>&1 | head`, even the BrokenPipeError is lost.
        trouble = evidence.trouble(self._folder)
        cut_off = self._facts.get("head") and failed[0] in (1, 120) and trouble.at is None
        return 0 if cut_off or "BrokenPipeError" in trouble.cause else failed[0]

    def _save(self) -> None:
        if self._facts != self._saved:
            with suppress(OSError):
                state.write(f"{self._folder}/facts.json", self._facts)
                self._saved = dict(self._facts)


if __name__ == "__main__":
    resume(sys.argv[1])
