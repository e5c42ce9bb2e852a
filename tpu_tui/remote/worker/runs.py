"""Detached runs. Each has a folder, `<sequence>-<id>`, with its log, its order FIFO and how it ended."""

from __future__ import annotations

import os
import shutil
import time
from contextlib import suppress
from typing import Any, Sequence

from . import login, processes, reports, state, supervisor
from .reports import describe, names, order
from .wire import Problem

KEPT_RUNS = 10
KEPT_BEGINNINGS = 100
status = reports.status  # where 0.1.0 had it


def start(
    run_id: str,
    grace: float,
    login_age: float = 0,
    devices: Sequence[str] = (),
    shown: str = "",
    tag: dict[str, Any] | None = None,
    settle: float = 0,
    secrets: Sequence[str] = (),
    **launch: Any,
) -> str | None:
    """Start a run, once however often it is asked for. `shown` is its command, as people may see it."""
    if login.changed_within(login_age):
        return login.STALE
    login.variables()  # read now, or the supervisor would adopt whatever an rc file leaves running
    with state.locked("runs") as lock:
        kept = names()
        if any(name.endswith(f"-{run_id}") for name in kept):
            return None
        if kept and order(kept[-1]):
            raise Problem("another run has just started here")
        for name in kept[: 1 - KEPT_RUNS]:
            shutil.rmtree(state.path("runs", name), ignore_errors=True)
        draft = state.path("runs", ".draft")
        shutil.rmtree(draft, ignore_errors=True)
        os.mkdir(draft)
        open(f"{draft}/log", "x").close()
        began = {"started": time.time(), "command": shown or launch["command"], "boot": state.boot_id()}
        state.write(f"{draft}/start.json", {**began, "tag": tag, "settle": settle})
        if tag:
            _mark_beginning(tag["run"])
        state.reserve(f"{draft}/end.json")
        os.mkfifo(f"{draft}/orders")
        orders = os.open(f"{draft}/orders", os.O_RDWR)
        try:
            folder = state.path("runs", f"{int(kept[-1][:8]) + 1 if kept else 1:08d}-{run_id}")
            os.rename(draft, folder)
            supervisor.detach(folder, orders, lock, launch, grace, devices)
        finally:
            os.close(orders)
    return None


def _mark_beginning(run: str) -> None:
    """An empty file, whose time tells what the run wrote from what was there before its first attempt."""
    folder = state.path("began")
    os.makedirs(folder, exist_ok=True)
    with suppress(FileExistsError):
        open(os.path.join(folder, os.path.basename(run)), "x").close()
    marks = sorted(os.scandir(folder), key=lambda mark: mark.stat().st_mtime)
    for mark in marks[:-KEPT_BEGINNINGS]:
        if mark.name != run:
            os.unlink(mark.path)


def stop(outcome: str, grace: float, only: str | None = None) -> bool:
    """End the latest run and all that it started. True if anything was alive."""
    if not (kept := names()):
        return False
    name = kept[-1]
    if only is not None and name.partition("-")[2] != only:
        return False
    was_alive = order(name, f"{outcome}\n".encode())
    deadline = time.monotonic() + grace + processes.KILL_SECONDS + 5
    while order(name):
        if time.monotonic() > deadline:
            raise Problem("some of the run's processes will not end, even with KILL")
        time.sleep(0.01)
    if outcome == "killed" and describe(name)["state"] in ("lost", "ended", "replaced"):
        supervisor.record_end(state.path("runs", name), outcome)
    return was_alive
