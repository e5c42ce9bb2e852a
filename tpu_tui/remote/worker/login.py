"""Shells with the environment that the user would have on this worker, and whether it has changed."""

from __future__ import annotations

import functools
import glob
import os
import re
import select
import shlex
import shutil
import signal
import string
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from typing import IO, Any, NamedTuple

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
# Functions of the tools that switch environments. The scripts that a command starts get these too.
_HOOKS = re.compile(r"_*(conda|mamba|micromamba|pyenv|module|ml|add_sys_prefix_to_path)(_\w+)?")
# Entries of `name=text`, each ended by a null, and one more null. A kind and a space mark all but `env`'s.
_LIST = r"""
builtin set +eu -f; IFS=$'\n'
builtin printf 'builtin %s=\0' $(builtin compgen -b)
for __ in $(builtin compgen -A function); do
    builtin printf 'function %s=' "$__"; builtin declare -f -- "$__"; builtin printf '\0'
done
for __ in $(builtin compgen -v); do
    builtin printf 'variable %s=' "$__"; builtin declare -p -- "$__"; builtin printf '\0'
done
builtin printf '\0'
"""


class _Login(NamedTuple):
    variables: dict[str, str]
    definitions: dict[str, str]  # bash code for each function, and for each unexported variable that one uses


def bash() -> str | None:
    return shutil.which("bash") or shutil.which("bash", path=os.defpath)


def shell(
    command: str, folder: str, env: dict[str, str], defaults: dict[str, str], parent: str = "", **options: Any
) -> Any:
    """Start `command`. The worker's own variables beat `defaults`, and `env` beats both.

    `parent` is a script that is started instead, and is given the shell's command line as its arguments.
    """
    program, merged = bash(), environment(defaults, env)
    with ExitStack() as stack:
        if definitions := _login().definitions:
            # Too long for a command line, where `ps` would show them and `pkill -f` would match them.
            file = stack.enter_context(_nameless_file())
            file.write(os.fsencode(_preamble(definitions, file.fileno(), merged.get("BASH_ENV"))))
            file.seek(0)
            merged["BASH_ENV"] = f"/dev/fd/{file.fileno()}"
            options["pass_fds"] = [*options.get("pass_fds", ()), file.fileno()]
        argv = ["bash", "--norc", "-c", command] if program else ["sh", "-c", command]
        if parent:  # in POSIX mode, bash leaves BASH_ENV to its child
            mode = ["--posix"] if program else []
            argv = [argv[0], *mode, "-c", parent, "run", program or "/bin/sh", *argv[1:]]
        return subprocess.Popen(
            argv,
            executable=program or "/bin/sh",
            cwd=state.at_home(folder),
            env=merged,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            **options,
        )


def _nameless_file() -> IO[bytes]:
    """In memory where the system can, so that a command still runs on a full disk."""
    if create := getattr(os, "memfd_create", None):
        return open(create("functions"), "w+b")
    return tempfile.TemporaryFile()


def _preamble(definitions: dict[str, str], descriptor: int, users_own: str | None) -> str:
    """What bash reads before the command. It leaves no trace but the definitions."""
    lines = [f"exec {descriptor}<&-", "shopt -s extglob"]  # completions do not parse without it
    lines += [f"eval {shlex.quote(code)} 2>/dev/null" for code in definitions.values()]
    lines += ["shopt -u extglob", "unset BASH_ENV"]
    if users_own:
        lines += [f"export BASH_ENV={shlex.quote(users_own)}", '[ ! -r "$BASH_ENV" ] || . "$BASH_ENV"']
    return "\n".join(lines)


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


def variables() -> dict[str, str]:
    return _login().variables


@functools.lru_cache(maxsize=None)
def _login() -> _Login:
    """Read from shells of their own, so that what an rc file prints or breaks reaches no command."""
    path = _joined(os.path.expanduser("~/.local/bin"), os.environ.get("PATH", os.defpath))
    found = _after_startup("--login", _Login({**os.environ, "PATH": path}, {}))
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


def _after_startup(flag: str, login: _Login) -> _Login:
    """What bash's startup files make of `login`; the same again if they exit, hang or start a shell."""
    before = login.variables
    listed: dict[str, dict[str, str]] = {"": {}, "builtin": {}, "function": {}, "variable": {}}
    for entry in _listing(flag, before).split(b"\0"):
        key, _, text = os.fsdecode(entry).partition("=")
        kind, _, name = key.rpartition(" ")
        if name and kind in listed and name not in _SHELLS_OWN:
            listed[kind][name] = text
    if not (after := listed[""]):
        return login
    after.update((name, before[name]) for name in _SHELLS_OWN if name in before)
    old, new = before["PATH"].split(":"), after.get("PATH", "").split(":")
    if not set(old) <= set(new):  # Debian's /etc/profile starts PATH afresh: keep only what is added
        new = [folder for folder in new if folder not in old]
    after["PATH"] = _joined(*new, *old)
    return _Login(after, {**login.definitions, **_definitions(listed)})


def _definitions(listed: dict[str, dict[str, str]]) -> dict[str, str]:
    """Leaves out a function that wraps a standard command, such as an `rm` that asks or a `cd` that lists."""
    standard = {*listed["builtin"], "command_not_found_handle"}
    found = {}
    for name, code in listed["function"].items():
        if _HOOKS.fullmatch(name):
            found[name] = f"{code}export -f {name}"
        elif name not in standard and not shutil.which(name, path=os.defpath):
            found[name] = code
    for name in sorted(set(re.findall(r"\$\{?(\w+)", "".join(found.values()))) - set(listed[""])):
        if name in listed["variable"] and not name.startswith(("BASH", "HIST", "FUNCNAME")):
            found[f"${name}"] = f"declare -p {name} >/dev/null || {listed['variable'][name]}"
    return found


def _listing(flag: str, env: dict[str, str]) -> bytes:
    if not (shell := bash()):
        return b""
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as pipe:
        with open(writer, "wb"):
            process = subprocess.Popen(
                [shell, flag, "-c", f"{{ /usr/bin/env -0 && {{ {_LIST} }}; }} >&{writer}"],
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
