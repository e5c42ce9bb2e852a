"""Detached runs. Each has a folder, `<sequence>-<id>`, with its log, its order FIFO and how it ended."""

from __future__ import annotations

import os
import shutil
import time
from typing import Any, Sequence

from . import login, processes, reports, state, supervisor
from .reports import describe, names, order
from .wire import Problem

KEPT_RUNS = 10
status = reports.status  # where 0.1.0 had it


def start(
    run_id: str,
    grace: float,
    login_age: float = 0,
    devices: Sequence[str] = (),
    shown: str = "",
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
        state.write(f"{draft}/start.json", began)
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


def stop(outcome: str, grace: float) -> bool:
    """End the latest run and all that it started. True if anything was alive."""
    if not (kept := names()):
        return False
    name = kept[-1]
    was_alive = order(name, f"{outcome}\n".encode())
    deadline = time.monotonic() + grace + processes.KILL_SECONDS + 5
    while order(name):
        if time.monotonic() > deadline:
            raise Problem("some of the run's processes will not end, even with KILL")
        time.sleep(0.01)
    if outcome == "killed" and describe(name)["state"] in ("lost", "replaced"):
        supervisor.record_end(state.path("runs", name), outcome)
    return was_alive
