"""How the runs are doing. It changes nothing, and loads little, since every sample starts an agent for it."""

from __future__ import annotations

import glob
import os
import time
from contextlib import suppress
from typing import Any, Callable, Sequence

from . import evidence, members, processes, state

NO_RUN: dict[str, Any] = {"run": "", "state": "none", "size": 0}
_LOGIN_SECONDS = 2


def status(devices: Sequence[str] = ()) -> dict[str, Any]:
    """The latest run, with what only a search can tell: what lives of it, and who holds the chips."""
    kept, held = names(), processes.chip_holders(devices)
    report, ours = dict(describe(kept[-1]) if kept else NO_RUN), set()
    if kept and not report["rebooted"]:
        ours = processes_of(kept[-1])()
        if report["supervised"] and "ticks" not in report:  # up to 0.2.0, it stayed only while they did
            report["alive"] = True
            supervisors = processes.chip_holders([glob.escape(state.path("runs", kept[-1], "orders"))])
            ours |= processes.with_descendants(set(supervisors), processes.table())
        elif report["supervised"] and ours & held.keys() and report["state"] in ("finished", "ended"):
            report.update(state="running", code=None, ended=None)  # as its supervisor is about to say
        report["alive"] = report["alive"] or bool(ours)
        report["helper"] = report.get("helper", False) and not ours & held.keys()
    if report["state"] in ("running", "failed", "ended") and "cause" not in report:
        trouble = evidence.trouble(state.path("runs", kept[-1]))
        if trouble.last or report["state"] == "failed":
            report.update(cause=trouble.cause, went_wrong=trouble.at or report["ended"], helper=False)
    if held.keys() - ours:  # a child of the run that ended during this look would pass for a stranger
        alive = {(pid, started) for pid, (_, started) in processes.table().items()}
        held = dict(held.items() & alive)
    holders = processes.described(held, report.get("secrets", ()))
    return {
        **report,
        "holders": [{**holder, "ours": holder["pid"] in ours} for holder in holders],
        "logins": _logins(),
        "disk_full": report.get("disk_full") or evidence.disk_full(state.at_home("")),
    }


def _logins() -> int:
    """How many SSH sessions have lasted a few seconds. An agent that has no command to run is none."""
    everyone, server = processes.table(), processes.name(os.getppid())
    early = processes.ticks() - _LOGIN_SECONDS * os.sysconf("SC_CLK_TCK")
    lasting = {pid: parent for pid, (parent, at) in everyone.items() if at.isdigit() and int(at) <= early}
    servers = {parent for parent in set(lasting.values()) if processes.name(parent) == server}

    def address(pid: int) -> list[str]:
        return processes.environment(pid).get("SSH_CONNECTION", "").split()[2:]

    def is_session(pid: int) -> bool:
        if (name := processes.name(pid)) == "tpu-tui" and pid not in lasting.values():
            return False
        if server.startswith("sshd"):  # another user's variables cannot be read
            return not name.startswith("sshd")
        return address(lasting[pid]) != address(pid) == address(os.getpid()) != []

    return sum(is_session(pid) for pid, parent in lasting.items() if parent in servers)


def processes_of(name: str, stoppable: bool = False) -> Callable[[], set[int]]:
    """A function that lists them, whether or not the run has a supervisor."""
    folder = state.path("runs", name)
    facts = state.read(f"{folder}/facts.json")
    if facts.get("known") == [] and os.path.exists(f"{folder}/end.json"):
        return set  # which spares every sample of an idle TPU a search
    found = members.Members(folder, state.read(f"{folder}/start.json"), facts)
    return (lambda: found.stoppable(found.scan())) if stoppable else found.scan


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
    folder, supervised = state.path("runs", name), order(name)
    began, end = state.read(f"{folder}/start.json"), state.read(f"{folder}/end.json")  # 0.1.0 wrote no start
    facts, now = state.read(f"{folder}/facts.json"), time.time()
    report: dict[str, Any] = {
        **began,
        **{key: facts[key] for key in ("used_chips", "helper") if key in facts},
        **end,
    }
    report.update(ended=end.get("at"), run=name, now=now, size=0, supervised=supervised)
    report["cut"] = bool(end.get("cut") or facts.get("cut"))
    with suppress(FileNotFoundError):
        log = os.stat(f"{folder}/log")
        report.update(size=log.st_size, silent=max(0, now - log.st_mtime))
    if began:
        report["rebooted"] = began["boot"] != state.boot_id()
    else:
        report["rebooted"] = not supervised and report.get("silent", 0) > state.uptime()
    if report["rebooted"]:
        if not end or _unsettled(folder, report):
            report.update(state="lost", code=None)
    elif not end:
        report["state"] = "running" if supervised or processes_of(name)() else "ended"
    if report["state"] == "finished" and "ticks" not in report:  # up to 0.2.0, a wrapper's word was taken
        trouble = evidence.trouble(folder)
        if trouble.crashed:
            report.update(state="ended", code=None, cause=trouble.cause, went_wrong=trouble.at)
    return {**report, "alive": report["state"] == "running"}


def _unsettled(folder: str, report: dict[str, Any]) -> bool:
    """Whether the worker went down so soon after the run's end that the shutdown may have caused it."""
    if not report.get("settle") or report["state"] not in ("finished", "failed", "ended"):
        return False
    with suppress(FileNotFoundError):
        return bool(os.stat(f"{folder}/up").st_mtime < report["at"] + report["settle"])
    return False
