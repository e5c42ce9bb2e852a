"""A worker's disk and processes: a home folder, and whatever carries its marker."""

import os
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tpu_tui.sim.catalog import Shape
from tpu_tui.sim.processes import end_marked, marked

SHELL = shutil.which("bash", path=os.defpath) or "/bin/sh"
_MARKER = "TPU_SIM_WORKER"
_PASSED_ON = ("PYTHONPATH", "LOOPBACK_VIOLATIONS")


class Machine:
    def __init__(self, home: Path, programs: Path, hostname: str, shape: Shape) -> None:
        self.home, self.hostname, self.shape = home, hostname, shape
        self.has_run = False
        self._programs = programs
        self._devices = {str(home / "dev" / f"accel{chip}") for chip in range(shape.chips_per_worker)}
        self._holder: psutil.Process | None = None
        (home / "dev").mkdir(parents=True)
        (home / "tmp").mkdir()
        for device in self._devices:
            Path(device).touch()

    def environment(self, user: str) -> dict[str, str]:
        return {name: os.environ[name] for name in _PASSED_ON if name in os.environ} | {
            "HOME": str(self.home),
            "TMPDIR": str(self.home / "tmp"),
            "USER": user,
            "LOGNAME": user,
            "SHELL": SHELL,
            "PATH": f"{self._programs}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
            "LANG": "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8",
            _MARKER: str(self.home),
        }

    def chips_in_use(self) -> bool:
        """Asks the last holder first, so that a running workload costs no search."""
        if not (self._holder and self._holds_a_chip(self._holder)):
            self._holder = next(filter(self._holds_a_chip, marked(_MARKER, {str(self.home)})), None)
        return self._holder is not None

    def _holds_a_chip(self, process: psutil.Process) -> bool:
        with suppress(psutil.Error, OSError):
            return any(file.path in self._devices for file in process.open_files())
        return False


def end_processes(machines: list[Machine]) -> None:
    if homes := {str(machine.home) for machine in machines if machine.has_run}:
        end_marked(_MARKER, homes)


def install_python(programs: Path) -> None:
    """A script and not a link, which would lose the interpreter's virtual environment."""
    programs.mkdir(exist_ok=True)
    (programs / "python3").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    (programs / "python3").chmod(0o755)
