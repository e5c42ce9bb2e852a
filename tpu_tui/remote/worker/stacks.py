"""Where the run's Python processes are, by py-spy. It only reads their memory, so none is ever paused."""

from __future__ import annotations

import glob
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Iterator, Sequence

from . import login, processes, reports, state
from .wire import Problem

FOLDER = "py-spy"
_READ_SECONDS, _ALL_READS_SECONDS, _INSTALL_SECONDS = 10, 60, 100  # a call may take two minutes
_TRIES = 3  # a read fails if the stack changes under it
_MAX_FRAMES = 1000
_DENIED = re.compile(r"Permission Denied|os error (1|13)\b|requires root", re.IGNORECASE)
_NOT_PYTHON = "Failed to find python version"
# In a folder of its own, an install is nothing that an "externally managed" Python objects to.
_INSTALL = ["install", "--no-deps", "--only-binary", ":all:", "py-spy", "--target"]
_INSTALL_ENV = {"PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0", "PIP_PYTHON": "", "PIP_RETRIES": "1"}


def stacks(devices: Sequence[str]) -> dict[str, Any]:
    """The run's Python processes, and any other that holds the chips. `ours` tells whose py-spy it was."""
    run = reports.status(devices)
    members = reports.processes_of(run["run"])() if run["run"] and not run["rebooted"] else set()
    holders = {holder["pid"] for holder in run["holders"]}
    pids = sorted(filter(_may_be_python, members | holders), key=lambda pid: (pid not in holders, pid))
    if not pids:
        return {"processes": [], "ours": False}
    program, mask = _program(pids), processes.masking(run.get("secrets", ()))
    deadline = time.monotonic() + _ALL_READS_SECONDS
    with ThreadPoolExecutor(8) as pool:
        readings = dict(zip(pids, pool.map(lambda pid: _read(program, pid, mask, deadline), pids)))
    alive = processes.table()
    kept = {pid: "" for pid, read in readings.items() if "threads" in read or (read and pid in alive)}
    found = processes.described(kept, run.get("secrets", ()))
    for process in found:
        pid = process["pid"]
        process.update(readings[pid], of_run=pid in members, holds_chips=pid in holders, state=_state(pid))
    return {"processes": found, "ours": program == _our_program()}


def install_py_spy() -> None:
    """With whichever installer works, from the package index that the user's login names."""
    draft, why = state.path(f"{FOLDER}.draft"), "there is no pip or uv to do it"
    env, deadline = login.environment({}, _INSTALL_ENV), time.monotonic() + _INSTALL_SECONDS
    with state.locked(FOLDER):
        for installer in _installers(env["PATH"]):
            if os.access(_our_program(), os.X_OK) or (left := deadline - time.monotonic()) <= 0:
                break
            shutil.rmtree(draft, ignore_errors=True)
            code, _, said = _run([*installer, *_INSTALL, draft], left, env)
            if code == 0 and os.path.exists(f"{draft}/bin/py-spy"):
                os.replace(f"{draft}/bin/py-spy", _our_program())
            elif "No module named" not in said:
                why = _complaint(said)
                if (
                    "No matching distribution" in said
                ):  # the installer works, and another would fare no better
                    break
        shutil.rmtree(draft, ignore_errors=True)
    if not os.path.exists(_our_program()):
        raise Problem(f"py-spy could not be installed: {why}")


def _installers(path: str) -> Iterator[list[str]]:
    yield [shutil.which("python3", path=path) or sys.executable, "-m", "pip"]
    if uv := shutil.which("uv", path=path):
        yield [uv, "pip"]
    # pip runs straight from the wheel that Python keeps for making virtual environments.
    for folder in (f"{sysconfig.get_path('stdlib')}/ensurepip/_bundled", "/usr/share/python-wheels"):
        for wheel in glob.glob(f"{glob.escape(folder)}/pip-*.whl"):
            yield [sys.executable, f"{wheel}/pip"]


def _our_program() -> str:
    return state.path(FOLDER, "py-spy")


def _program(pids: list[int]) -> str | None:
    """Ours is there only if no other would do. The run's own PATH finds one in its virtual environment."""
    if os.access(_our_program(), os.X_OK):
        return _our_program()
    paths = [*(processes.environment(pid).get("PATH", "") for pid in pids), login.variables()["PATH"]]
    return shutil.which("py-spy", path=":".join(filter(os.path.isabs, ":".join(paths).split(":"))))


def _state(pid: int) -> str:
    """The kernel's letter for its main thread."""
    return processes.fact(pid, "stat").rpartition(b")")[2][1:2].decode()


def _may_be_python(pid: int) -> bool:
    """A process may have taken any name. Only py-spy can tell for another user's."""
    if processes.fact(pid, "cmdline").rstrip(b"\0") == b"tpu-tui":  # our supervisor
        return False
    mapped = processes.fact(pid, "maps")
    return not mapped or bool(re.search(rb"/(lib)?python[\w.-]*( \(deleted\))?$", mapped, re.MULTILINE))


def _read(program: str | None, pid: int, mask: Callable[[str], str], deadline: float) -> dict[str, Any]:
    """Its `threads`, or an `error`. Empty if it turns out not to be Python."""
    if not program:
        return {"error": "py-spy is not installed"}
    argv, why = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)], "there was no time left"
    sudo: list[str] = []
    for _ in range(_TRIES + 1):
        if time.monotonic() > deadline:
            break
        code, printed, said = _run([*sudo, *argv], _READ_SECONDS + 2)
        if code == 0:
            try:
                return {"threads": [_thread(each, mask) for each in reversed(json.loads(printed))]}
            except (ValueError, LookupError, TypeError):
                return {"error": "py-spy printed something other than stacks"}
        if _NOT_PYTHON in said and not processes.fact(pid, "maps") and "python" not in processes.name(pid):
            return {}
        why = _complaint(said)
        if _DENIED.search(said) and not sudo:  # Ubuntu lets only a process's ancestors read it
            why = "only root may read it, and there is no sudo"
            if not shutil.which("sudo"):
                break
            sudo = ["sudo", "-n", "timeout", "-s", "KILL", str(_READ_SECONDS)]
        elif why.startswith("sudo:"):
            return {"error": f"only root may read it ({why})"}
    return {"error": mask(why)}


def _thread(dumped: dict[str, Any], mask: Callable[[str], str]) -> dict[str, Any]:
    frames = [
        [mask(frame["name"]), mask(frame.get("short_filename") or frame["filename"]), int(frame["line"])]
        for frame in dumped["frames"][:_MAX_FRAMES]
    ]
    # Before Python 3.11, py-spy cannot match a thread to the kernel's without a pause, and calls it active.
    active = dumped["active"] if dumped.get("os_thread_id") else None
    return {"name": mask(dumped.get("thread_name") or ""), "active": active, "frames": frames}


def _run(argv: list[str], seconds: float, env: dict[str, str] | None = None) -> tuple[int, str, str]:
    try:
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=seconds, env=env
        )
    except subprocess.TimeoutExpired:
        return 1, "", f"no answer in {seconds:.0f} seconds"
    except OSError as error:
        return 1, "", f"{argv[0]}: {error.strerror}"
    return done.returncode, done.stdout, done.stderr


def _complaint(said: str) -> str:
    """The line that says why, without the password that an index's address may hold."""
    lines = [line.strip() for line in said.splitlines() if line.strip()] or ["it failed without a word"]
    line = next((each for each in lines if each.lower().startswith("error")), lines[-1])
    return re.sub(r"(?<=://)[^/\s]*@|^error:\s*", "", line, flags=re.IGNORECASE)[:200].rstrip(".")
