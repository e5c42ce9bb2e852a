"""How the runs are doing. It changes nothing, and loads little, since every sample starts an agent for it."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Any, Sequence

from . import processes, state

NO_RUN: dict[str, Any] = {"run": "", "state": "none", "size": 0}


def status(devices: Sequence[str] = ()) -> dict[str, Any]:
    kept = names()
    report = describe(kept[-1]) if kept else NO_RUN
    holders = processes.described(processes.chip_holders(devices))
    return {**report, "holders": [{**holder, "ours": report.get("alive", False)} for holder in holders]}


def names() -> list[str]:
    try:
        return sorted(name for name in os.listdir(state.path("runs")) if name[:8].isdigit())
    except FileNotFoundError:
        return []


def order(name: str, word: bytes = b"") -> bool:
    """Whether the run's supervisor is alive. Only it reads the FIFO, so no stored PID is ever trusted."""
    try:
        fifo = os.open(state.path("runs", name, "orders"), os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    with suppress(BrokenPipeError), open(fifo, "wb") as stream:
        stream.write(word)
    return True


def describe(name: str) -> dict[str, Any]:
    """Its times are by the worker's clock, which reads `now`."""
    alive = order(name)
    began = state.read(state.path("runs", name, "start.json"))  # 0.1.0 wrote none
    end = state.read(state.path("runs", name, "end.json")) or {"state": "running" if alive else "lost"}
    now = time.time()
    report = {**began, **end, "ended": end.get("at"), "run": name, "now": now, "size": 0, "alive": alive}
    with suppress(FileNotFoundError):
        log = os.stat(state.path("runs", name, "log"))
        report.update(size=log.st_size, silent=max(0, now - log.st_mtime))
    if began:
        report["rebooted"] = began["boot"] != state.boot_id()
    else:
        report["rebooted"] = not alive and report.get("silent", 0) > state.uptime()
    if report["state"] == "lost" and not report["rebooted"]:
        report["state"] = "ended"
    return report
