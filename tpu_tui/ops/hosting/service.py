"""Resuming interrupted jobs after a reboot, through a systemd user unit or a launchd agent."""

import os
import plistlib
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.ops.records.jobs import Jobs
from tpu_tui.ops.records.journal import Job
from tpu_tui.storage import state_dir, write_atomic
from tpu_tui.text import one_line

UNIT = "tpu-tui.service"
LABEL = "tpu-tui.resume"
# Where the state, the settings and the login are found. None of them holds a secret itself.
_KEPT_VARIABLES = (
    "PATH",
    "XDG_CONFIG_HOME",
    "XDG_STATE_HOME",
    "XDG_CACHE_HOME",
    "CLOUDSDK_CONFIG",
    "GOOGLE_APPLICATION_CREDENTIALS",
)
_SYSTEMCTL_SECONDS = 30


@dataclass(frozen=True)
class Service:
    path: Path
    text: str
    systemd: bool

    def install(self) -> None:
        """It first runs at the next boot or login."""
        was_there = self.path.exists()
        write_atomic(self.path, os.fsencode(self.text), 0o644)
        try:
            if self.systemd:
                _systemctl("enable", UNIT)
        except TpuTuiError:
            if not was_there:
                self.path.unlink()
            raise

    def remove(self) -> bool:
        """False if it was not installed. Jobs that it resumed go on."""
        if not self.path.exists():
            return False
        if self.systemd:
            _systemctl("disable", UNIT)
        self.path.unlink()
        return True


def service_for(platform: str = sys.platform) -> Service:
    argv = [sys.executable, "-P", "-m", "tpu_tui", "service", "resume"]
    variables = {name: os.environ[name] for name in _KEPT_VARIABLES if os.environ.get(name)}
    if platform == "darwin":
        return Service(Path.home() / f"Library/LaunchAgents/{LABEL}.plist", _plist(argv, variables), False)
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return Service(config / "systemd/user" / UNIT, _unit(argv, variables), True)


def interrupted_anywhere(jobs: Jobs) -> list[Job]:
    return [job for job in jobs.everywhere() if job.awaits_resume]


def resume_interrupted(jobs: Jobs) -> Iterator[Job | TpuTuiError]:
    """Each job that was resumed, or why one was not. One failure does not stop the rest."""
    for job in interrupted_anywhere(jobs):
        try:
            jobs.resume(job)
            yield job
        except TpuTuiError as error:
            yield error
        except OSError as error:
            yield TpuTuiError(f"Cannot resume job {job.id}: {error.strerror}.", "Check the disk.")
    yield from jobs.unreadable()


def _unit(argv: list[str], variables: dict[str, str]) -> str:
    lines = [
        "[Unit]",
        "Description=Resume tpu-tui's interrupted jobs",
        "",
        "[Service]",
        "Type=oneshot",
        "RemainAfterExit=yes",
        "# The jobs are processes of their own, which must outlive this unit.",
        "KillMode=process",
        *(f"Environment={_quoted(f'{name}={value}')}" for name, value in variables.items()),
        f"ExecStart={' '.join(map(_quoted, argv))}",
        "",
        "[Install]",
        "WantedBy=default.target",
    ]
    return "\n".join(lines) + "\n"


def _quoted(word: str) -> str:
    if "\n" in word or "\r" in word:
        raise BadInput(f"{word!r} has a line break, which a unit cannot hold.", "Change it, and try again.")
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"'


def _plist(argv: list[str], variables: dict[str, str]) -> str:
    agent = {
        "Label": LABEL,
        "ProgramArguments": argv,
        "EnvironmentVariables": variables,
        "RunAtLoad": True,
        "AbandonProcessGroup": True,  # the jobs must outlive it
        "StandardErrorPath": str(state_dir() / "service.log"),
    }
    return plistlib.dumps(agent).decode()


def _systemctl(*arguments: str) -> None:
    hint = (
        "It needs a full login, as ssh gives and su does not. "
        "Without systemd, add this to your crontab: @reboot tpu-tui service resume"
    )
    try:
        done = subprocess.run(
            ["systemctl", "--user", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_SYSTEMCTL_SECONDS,
        )
    except OSError as error:
        raise TpuTuiError(f"Cannot start systemctl: {error.strerror}.", hint) from error
    except subprocess.TimeoutExpired as error:
        raise TpuTuiError("systemctl did not answer.", hint) from error
    if done.returncode:
        raise TpuTuiError(f"systemctl --user {arguments[0]} failed: {one_line(done.stderr)}", hint)
