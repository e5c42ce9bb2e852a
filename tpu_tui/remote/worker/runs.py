"""Detached runs. Each has a folder, `<sequence>-<id>`, with its log, its order FIFO and how it ended."""

from __future__ import annotations

import os
import shutil
import time
from contextlib import suppress
from typing import Any, Sequence

from . import login, processes, state, supervisor
from .wire import Problem

KEPT_RUNS = 10
NO_RUN: dict[str, Any] = {"run": "", "state": "none", "size": 0}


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
        if kept and _order(kept[-1]):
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
    was_alive = _order(name, f"{outcome}\n".encode())
    deadline = time.monotonic() + grace + processes.KILL_SECONDS + 5
    while _order(name):
        if time.monotonic() > deadline:
            raise Problem("some of the run's processes will not end, even with KILL")
        time.sleep(0.01)
    if outcome == "killed" and describe(name)["state"] in ("lost", "replaced"):
        supervisor.record_end(state.path("runs", name), outcome)
    return was_alive


def status() -> dict[str, Any]:
    kept = names()
    return describe(kept[-1]) if kept else NO_RUN


def names() -> list[str]:
    try:
        return sorted(name for name in os.listdir(state.path("runs")) if name[:8].isdigit())
    except FileNotFoundError:
        return []


def _order(name: str, order: bytes = b"") -> bool:
    """Whether the run's supervisor is alive. Only it reads the FIFO, so no stored PID is ever trusted."""
    try:
        fifo = os.open(state.path("runs", name, "orders"), os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    with suppress(BrokenPipeError), open(fifo, "wb") as stream:
        stream.write(order)
    return True


def describe(name: str) -> dict[str, Any]:
    """Its times are by the worker's clock, which reads `now`."""
    alive = _order(name)
    began = state.read(state.path("runs", name, "start.json"))  # 0.1.0 wrote none
    end = state.read(state.path("runs", name, "end.json")) or {"state": "running" if alive else "lost"}
    now = time.time()
    report = {**began, **end, "ended": end.get("at"), "run": name, "now": now, "size": 0}
    with suppress(FileNotFoundError):
        log = os.stat(state.path("runs", name, "log"))
        report.update(size=log.st_size, silent=max(0, now - log.st_mtime))
    if began:
        report["rebooted"] = began["boot"] != state.boot_id()
    else:
        report["rebooted"] = not alive and report.get("silent", 0) > state.uptime()
    return report
