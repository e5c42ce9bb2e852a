"""Shells with the environment that the user would have on this worker, and whether it has changed."""

from __future__ import annotations

import functools
import glob
import os
import select
import shutil
import signal
import string
import subprocess
import time
from contextlib import suppress
from typing import Any

from . import state

STALE = "stale login"  # the answer to a command that was not run, and needs a fresh login
RC_SECONDS = 10
_MAX_LISTING = 1 << 22
_LOGIN_FILES = (
    "/etc/group",
    "/etc/environment",
    "/etc/security/limits.conf",
    "/etc/security/limits.d/*",
    "/etc/profile",
    "/etc/profile.d/*",
    "/etc/bash.bashrc",
    "~/.pam_environment",
    "~/.profile",
    "~/.bash_profile",
    "~/.bash_login",
    "~/.bashrc",
    "~/.bash_aliases",
)
# These describe the shell that we asked, not the login.
_SHELLS_OWN = ("_", "SHLVL", "PWD", "OLDPWD", "PS1", "PROMPT_COMMAND", "HISTFILE")


def bash() -> str | None:
    return shutil.which("bash") or shutil.which("bash", path=os.defpath)


def shell(command: str, folder: str, env: dict[str, str], defaults: dict[str, str], **options: Any) -> Any:
    """Start `command`. The worker's own variables beat `defaults`, and `env` beats both."""
    program = bash()
    return subprocess.Popen(
        ["bash", "--norc", "-c", command] if program else ["sh", "-c", command],
        executable=program or "/bin/sh",
        cwd=state.at_home(folder),
        env=environment(defaults, env),
        stdin=subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
        **options,
    )


def changed_within(seconds: float) -> bool:
    """Whether a login this old has missed something, such as a new group."""
    home, now = glob.escape(os.path.expanduser("~")), time.time()
    since = now - seconds
    for pattern in _LOGIN_FILES:
        for path in glob.glob(pattern.replace("~", home, 1)):
            with suppress(OSError):
                if since < os.stat(path).st_ctime <= now:
                    return True
    return False


@functools.lru_cache(maxsize=None)
def variables() -> dict[str, str]:
    """Read from shells of their own, so that what an rc file prints or breaks reaches no command."""
    found = dict(os.environ)
    found["PATH"] = _joined(os.path.expanduser("~/.local/bin"), found.get("PATH", os.defpath))
    found = _after_startup("--login", found)
    if os.path.exists(os.path.expanduser("~/.bashrc")):
        found = _after_startup("-i", found)  # Ubuntu's returns at once unless the shell is interactive
    return found


def environment(defaults: dict[str, str], chosen: dict[str, str]) -> dict[str, str]:
    """The login's variables beat `defaults`, and `chosen` beats both."""
    login = variables()
    merged = {**defaults, **login, **chosen}
    if "PATH" in chosen:
        merged["PATH"] = string.Template(chosen["PATH"]).safe_substitute(login)
        if not shutil.which("bash", path=merged["PATH"]):  # it can only be meant as an addition
            merged["PATH"] = _joined(merged["PATH"], login["PATH"])
    return merged


def _after_startup(flag: str, before: dict[str, str]) -> dict[str, str]:
    """What bash's startup files make of `before`; the same again if they exit, hang or start a shell."""
    entries = (os.fsdecode(entry).partition("=") for entry in _listing(flag, before).split(b"\0"))
    after = {name: value for name, _, value in entries if name and name not in _SHELLS_OWN}
    if not after:
        return before
    after.update((name, before[name]) for name in _SHELLS_OWN if name in before)
    old, new = before["PATH"].split(":"), after.get("PATH", "").split(":")
    if not set(old) <= set(new):  # Debian's /etc/profile starts PATH afresh: keep only what is added
        new = [folder for folder in new if folder not in old]
    after["PATH"] = _joined(*new, *old)
    return after


def _listing(flag: str, env: dict[str, str]) -> bytes:
    if not (shell := bash()):
        return b""
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as pipe:
        with open(writer, "wb"):
            process = subprocess.Popen(
                [shell, flag, "-c", f"/usr/bin/env -0 >&{writer} && builtin printf '\\0' >&{writer}"],
                env={**env, "HISTFILE": ""},  # else an interactive shell may trim the user's history
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[writer],
                start_new_session=True,
            )
        listing, deadline = b"", time.monotonic() + RC_SECONDS
        # Not up to the pipe's end, which a daemon that an rc file starts would hold open.
        while not listing.endswith(b"\0\0"):
            ready = select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0]
            if not ready or len(listing) > _MAX_LISTING or not (chunk := pipe.read(1 << 16)):
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                return b""
            listing += chunk
    process.kill()  # it has answered, and an exit trap must not keep us
    process.wait()
    return listing


def _joined(*paths: str) -> str:
    """One search path, with each folder once."""
    return ":".join(dict.fromkeys(folder for path in paths for folder in path.split(":") if folder))
