"""Detached runs. Each has a folder, `<sequence>-<id>`, with its log, its order FIFO and how it ended."""

from __future__ import annotations

import os
import shutil
import time
from contextlib import suppress
from typing import Any, Sequence

from . import clearing, login, processes, reports, state, supervisor, wrapping
from .masking import Masker
from .reports import describe, names, order
from .wire import Problem

KEPT_RUNS = 10
KEPT_BEGINNINGS = 100
_UNDYING = "some of the run's processes will not end, even with KILL"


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
    # Read now, or the supervisor would adopt whatever an rc file leaves running.
    env = login.environment(launch["defaults"], launch["env"])
    hidden = {name: env[name] for name in secrets if env.get(name)}
    terms = {
        "command": Masker(secrets, env).whole(shown or launch["command"]),
        "tag": tag,
        "settle": settle,
        "grace": grace,
        "devices": devices,
        "secrets": list(hidden),
    }
    try:
        with state.locked("runs") as lock:
            if folder := _make_folder(run_id, terms, env["PATH"]):
                if tag and "TPU_SWEEP_INDEX" in env:
                    clearing.note_contents(tag["run"], launch["folder"])
                draft = state.path("runs", ".draft")
                orders = os.open(f"{draft}/orders", os.O_RDWR)
                try:
                    os.rename(draft, folder)
                    supervisor.detach(folder, orders, lock, launch, hidden)
                finally:
                    os.close(orders)
    except OSError as error:
        if error.errno not in state.NO_ROOM:
            raise
        shutil.rmtree(state.path("runs", ".draft"), ignore_errors=True)
        raise Problem("the disk is full, so the run cannot start") from error
    return None


def _make_folder(run_id: str, terms: dict[str, Any], path: str) -> str | None:
    """Draft the run's folder, and return the name that it is to have. None if it is there already."""
    kept = names()
    if any(name.endswith(f"-{run_id}") for name in kept):
        return None
    if kept and order(kept[-1]):
        if reports.status()["alive"]:
            raise Problem("another run has just started here")
        stop("replaced", 0)  # its supervisor is only waiting to see whether anything takes the chips
    for name in kept[: 1 - KEPT_RUNS]:
        shutil.rmtree(state.path("runs", name), ignore_errors=True)
    draft = state.path("runs", ".draft")
    folder = state.path("runs", f"{int(kept[-1][:8]) + 1 if kept else 1:08d}-{run_id}")
    shutil.rmtree(draft, ignore_errors=True)
    os.mkdir(draft)
    for name in ("log", "up"):
        open(f"{draft}/{name}", "x").close()
    for name in ("end.json.draft", "facts.json.draft", "exit", "pipe"):
        state.reserve(f"{draft}/{name}")
    for name in ("orders", "output") if terms["secrets"] else ("orders",):
        os.mkfifo(f"{draft}/{name}", 0o600)
    wrapping.prepare(draft, folder, path)
    began = {"started": time.time(), "boot": state.boot_id(), "ticks": processes.ticks()}
    held = list(processes.chip_holders(terms["devices"]).items())
    state.write(f"{draft}/start.json", {**began, **terms, "held_before": held})
    if terms["tag"]:
        _mark_beginning(terms["tag"]["run"])
    return folder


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
    before, folder = reports.status(), state.path("runs", name)
    order(name, f"{outcome} {grace}\n".encode())
    deadline, cut = time.monotonic() + grace + processes.KILL_SECONDS + 5, False
    while order(name) and time.monotonic() < deadline:
        time.sleep(0.01)
    if not (order(name) or before["rebooted"]):  # whatever has no supervisor, or lost it meanwhile
        began = time.monotonic()
        if not processes.end(reports.processes_of(name, stoppable=True), grace):
            raise Problem(_UNDYING)
        cut = before["state"] == "running" and time.monotonic() - began >= max(grace, 0.5)
    elif order(name):
        raise Problem(_UNDYING)
    unrecorded = before["alive"] and not os.path.exists(f"{folder}/end.json")
    after = describe(name)
    stands_down = after["state"] in ("lost", "replaced") or not after["ended"]
    if unrecorded or (outcome == "killed" and stands_down):
        supervisor.record_end(folder, outcome, cut=cut)
    return bool(before["alive"])
