"""A worker's disk, homes and programs."""

import errno
import os
import pwd
import shlex
import shutil
import subprocess
import sys
import threading
import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from tpu_tui.sim.catalog import Shape
from tpu_tui.sim.workers.processes import end_marked, holds, marked

# A worker's disk and processes: home folders, and whatever carries its marker.


SHELL = shutil.which("bash", path=os.defpath) or "/bin/sh"
_MARKER = "TPU_SIM_WORKER"
_LOGIN = "TPU_SIM_LOGIN"
_PASSED_ON = ("PYTHONPATH", "LOOPBACK_VIOLATIONS", "PIP_NO_INDEX", "UV_OFFLINE")
# A worker borrows this computer's Python until it first runs pip, which makes ~/.local an environment of
# its own. PIP_PYTHON points there too, for a program that calls pip through sys.executable.
_PYTHON = """\
if [ -x "$own" ]; then exec "$own" "$@"; fi
if [ "$1 $2" = "-m pip" ]; then shift 2; exec "$programs/pip" "$@"; fi
PIP_PYTHON="$own" exec "$host" "$@"
"""
_PIP = """\
if [ ! -x "$own" ]; then
    "$host" -m venv --system-site-packages --without-pip "$HOME/.local" || exit
    "$own" -c 'import pip' 2>/dev/null || "$own" -m ensurepip >/dev/null || exit
fi
exec "$own" -m pip "$@"
"""
# They know one unit, google-startup-scripts.service. Its journal lies beside the worker's home.
_JOURNALCTL = f"""\
case "$*" in *google-startup-scripts*) cat "${_MARKER}.journal" ;; esac
"""
_SYSTEMCTL = f"""\
state=activating
grep -q '^Finished running' "${_MARKER}.journal" && state=inactive
case "$*" in
    show*google-startup-scripts*) printf 'LoadState=loaded\\nActiveState=%s\\nJob=\\n' $state ;;
    is-active*google-startup-scripts*) echo $state; exit 3 ;;
    *) echo "A simulated worker has no such unit or command: $*" >&2; exit 1 ;;
esac
"""
_SYSTEM_PS = shlex.quote(shutil.which("ps", path=os.defpath) or "/bin/ps")
_PS = f"""\
if [ ! -e "${_MARKER}.logins" ]; then exec {_SYSTEM_PS} "$@"; fi
exec "$host" -P {shlex.quote(str(Path(__file__).with_name("ps.py")))} {_SYSTEM_PS} {_LOGIN} "$@"
"""


class Machine:
    def __init__(
        self, disk: Path, programs: Path, hostname: str, shape: Shape, guests: Collection[str] = ()
    ) -> None:
        """Each login among `guests` has a home of its own. All others share `home`."""
        home = disk / "home"
        self.disk, self.home, self.hostname, self.shape = disk, home, hostname, shape
        self._guests = guests
        self.has_run = False
        self._boot_id = ""
        self._programs = programs
        self.devices = {str(home / "dev" / f"accel{chip}") for chip in range(shape.chips_per_worker)}
        self._holder: psutil.Process | None = None
        (home / "dev").mkdir(parents=True)
        (home / "tmp").mkdir()
        for device in self.devices:
            Path(device).touch()
        self._write_profile(home)

    def home_of(self, user: str) -> Path:
        if user not in self._guests:
            return self.home
        home = self.disk / f"home-{user}"
        with suppress(OSError):  # it has been made, or the disk is full
            home.mkdir()
            for shared in ("dev", "tmp"):  # they stand for /dev and /tmp
                (home / shared).symlink_to(self.home / shared)
            self._write_profile(home)
        return home

    def _write_profile(self, home: Path) -> None:
        """A login reads this computer's /etc/profile, which may put its own Python first."""
        (home / ".profile").write_text(
            f'PATH="$HOME/.local/bin":{shlex.quote(str(self._programs))}:"$PATH"\n'
        )

    def log_in(self, user: str) -> None:
        self.has_run = True
        if user != _own_name():
            with suppress(OSError):
                Path(f"{self.home}.logins").touch()  # from now on, `ps` has to tell them apart

    def boot(self, startup_script: str) -> None:
        self._boot_id = str(uuid.uuid4())
        journal = Path(f"{self.home}.journal")
        if not startup_script:
            journal.write_text("No startup scripts to run.\nFinished running startup scripts.\n")
            return
        journal.write_text("Found startup-script in metadata.\n")
        script = self.home / "tmp" / "startup-script"
        script.parent.mkdir(exist_ok=True)
        script.write_text(startup_script, errors="replace")
        script.chmod(0o700)
        self.has_run = True
        wording = "2023" if self.hostname.endswith(tuple("13579")) else "2026"  # both are in use
        runner = subprocess.Popen(
            [
                sys.executable,
                "-I",
                "-S",
                Path(__file__).with_name("startup_runner.py"),
                script,
                journal,
                wording,
            ],
            cwd=self.home,
            env=self.environment("root"),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        threading.Thread(target=runner.wait, daemon=True).start()

    def environment(self, user: str) -> dict[str, str]:
        return {name: os.environ[name] for name in _PASSED_ON if name in os.environ} | {
            "HOME": str(self.home_of(user)),
            "TMPDIR": str(self.home / "tmp"),
            "USER": user,
            "LOGNAME": user,
            "SHELL": SHELL,
            "PATH": f"{self._programs}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
            "LANG": "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8",
            "PIP_REQUIRE_VIRTUALENV": "1",  # so the system's pip, called by its path, installs nothing
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",  # it would go online, even to install a local file
            "TPU_TUI_BOOT_ID": self._boot_id,  # the kernel's is this computer's
            _MARKER: str(self.home),
            _LOGIN: user,
        }

    def chips_in_use(self) -> bool:
        """Asks the last holder first, so that a running workload costs no search."""
        if not (self._holder and self._holds_a_chip(self._holder)):
            self._holder = next(filter(self._holds_a_chip, marked(_MARKER, {str(self.home)})), None)
        return self._holder is not None

    def listens_on(self, port: int) -> bool:
        """Workers share this computer's ports, and each may offer only its own."""
        for process in marked(_MARKER, {str(self.home)}):
            with suppress(psutil.Error, OSError):
                sockets = process.net_connections("tcp")
                if any(each.status == psutil.CONN_LISTEN and each.laddr[1:] == (port,) for each in sockets):
                    return True
        return False

    def _holds_a_chip(self, process: psutil.Process) -> bool:
        return holds(process.pid, self.devices)


def chips_held(machines: list[Machine]) -> bool:
    """By any process at all, as a container's would not carry the worker's marker."""
    devices = {device for machine in machines for device in machine.devices}
    return bool(devices) and any(holds(pid, devices) for pid in psutil.pids())


def _own_name() -> str:
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return ""


def end_processes(machines: list[Machine]) -> None:
    if homes := {str(machine.home) for machine in machines if machine.has_run}:
        end_marked(_MARKER, homes)


def terminate_processes(machines: list[Machine]) -> None:
    """One SIGTERM for each process, as at a shutdown, with no wait."""
    for process in list(marked(_MARKER, {str(machine.home) for machine in machines})):
        with suppress(psutil.Error):
            process.terminate()


def install_python(programs: Path) -> None:
    """Scripts and not links, which would lose the interpreter's virtual environment."""
    programs.mkdir(exist_ok=True)
    variables = f"host={shlex.quote(sys.executable)} programs={shlex.quote(str(programs))}"
    bodies = {"python3": _PYTHON, "python": _PYTHON, "pip3": _PIP, "pip": _PIP}
    for name, body in (bodies | {"journalctl": _JOURNALCTL, "systemctl": _SYSTEMCTL, "ps": _PS}).items():
        (programs / name).write_text(f'#!/bin/sh\n{variables} own="$HOME/.local/bin/python3"\n{body}')
        (programs / name).chmod(0o755)
    # Lent as Python is, so that reading stacks needs no package index.
    if py_spy := shutil.which("py-spy", path=f"{Path(sys.executable).parent}:{os.environ.get('PATH', '')}"):
        (programs / "py-spy").unlink(missing_ok=True)
        (programs / "py-spy").symlink_to(py_spy)


# A worker's disk as a small file system of its own, so that it can really be full. Linux only.


_BALLAST = "ballast"


def mount(folder: Path, megabytes: int) -> None:
    """Only in a namespace of our own, with which the mount ends even after `kill -9`."""
    command = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m,mode=700", "tpu-tui-sim", str(folder)]
    if _in_shared_namespace() or subprocess.run(command, capture_output=True).returncode:
        raise RuntimeError("disk_mb needs mounts of its own: start the program under `unshare -rm`")


def unmount(folder: Path) -> None:
    if folder.is_mount():
        subprocess.run(["umount", "--lazy", str(folder)], capture_output=True)


def fill_disk(folder: Path) -> None:
    if not folder.is_mount():  # else it would be this computer's disk
        raise RuntimeError("this simulator was started without disk_mb")
    with open(folder / _BALLAST, "ab", buffering=0) as ballast:
        try:
            while True:
                ballast.write(bytes(2**20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise


def free_disk(folder: Path) -> None:
    (folder / _BALLAST).unlink(missing_ok=True)


def _in_shared_namespace() -> bool:
    """`unshare -r` maps one user, where a computer or a container maps thousands."""
    try:
        return Path("/proc/self/uid_map").read_text().split()[2:] != ["1"]
    except OSError:
        return True
