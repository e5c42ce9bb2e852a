"""The shell code around a run. None of it is Python, which people kill by name to clear a TPU."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from typing import Any

from . import login, members

# The command's parent. It leaves the exit code on the disk, where any supervisor can find it.
_KEEPER = 'exec 2>/dev/null; "$@" 2>&1; code=$?; echo $code 1<>"$TPU_TUI_START/exit"; exit $code'
# The command is on no command line, where its own `pkill -f train.py` would find it.
_SHELL = 'eval "unset TPU_TUI_COMMAND; $TPU_TUI_COMMAND"'
# Not pipefail, which would change what `yes | cmd && next` does.
_LAST_PIPE = (
    '\n\n{ set -- $? "${PIPESTATUS[@]}"; set +x; } 2>/dev/null\n'
    'echo "$@" 1<>"${TPU_TUI_START-}/pipe"; exit $1'
)
# A trainer's failure that later commands cover up, as in `python3 train.py; echo done`. Any other program may
# fail harmlessly, as `pkill` does.
_RUNNERS = r"[[:alnum:]_]+=[^ ]*|sudo|env|time|nohup|timeout|stdbuf|uv|poetry|conda|run|-[^ ]+|[0-9.]+[smhd]?"
_TRAINER = rf"^[( ]*(({_RUNNERS}) +)*([^ ]*/)?(python[0-9.]*|torchrun|accelerate|bash|sh|[^ ]+[.](py|sh)) "
_ON_FAILURE = (
    f'{{ _tpu_code=$?; grep -qE "{_TRAINER}" <<<"$BASH_COMMAND " && '
    'echo $_tpu_code >|"$TPU_TUI_START/covered"; } 2>/dev/null'
)
_STANDBY = 'read over || while "$TPU_TUI_PROGRAM" -EsSBm worker.supervisor "$0"; [ $? -gt 128 ]; do :; done'
_DOCKER = r"(docker|podman)(-compose)? (.* )?"
# Commands whose exit code is not the work's: it goes on in a session that has the run's id, or in a service.
_HANDOVERS = {
    "session": r"(tmux|screen) (.* )?(new|neww|new-session|new-window|split\S*|-\w*d\w*)( |$)",
    "service": (
        rf"{_DOCKER}((run|up|exec) (.* )?(-[it]*d[it]*|--detach\S*)|(re)?start)( |$)"
        r"|systemd-run |tmux (.* )?send(-keys)? |screen .* stuff "
    ),
    "client": rf"{_DOCKER}(run|up|exec) ",  # it waits for the work, which is still not its descendant
}
_NOTED_PROGRAMS = ("tmux", "screen", "docker", "docker-compose", "podman", "systemd-run", "sudo")


def launch(run: str, output: int, command: str, env: dict[str, str], **rest: Any) -> Any:
    """Start the command of the run whose folder is `run`."""
    if login.bash() and not command.rstrip().endswith(("&", "\\", "|")):
        command += _LAST_PIPE
    if login.bash():
        command = f"trap {shlex.quote(_ON_FAILURE)} ERR; {command}"
    env = {**env, members.MARKER: run, "TPU_TUI_COMMAND": command}
    if os.path.isdir(f"{run}/bin"):
        env["PATH"] = f"{run}/bin:{login.environment(rest['defaults'], env)['PATH']}"
    # In a group of its own, so that a script's `kill 0` spares the supervisor.
    return login.shell(_SHELL, env=env, parent=_KEEPER, stdout=output, preexec_fn=os.setpgrp, **rest)


def prepare(draft: str, run: str, path: str) -> None:
    """Write what the run will need: programs that note a handover, and the code for another supervisor."""
    for name in _NOTED_PROGRAMS:
        if program := shutil.which(name, path=path):
            lines = ["#!/bin/sh"]
            for kind, pattern in _HANDOVERS.items():
                test = f"printf '%s\\n' \"{name} $*\" | grep -qE {shlex.quote(pattern)}"
                lines.append(f"{{ {test} && true >{shlex.quote(f'{run}/by-{kind}')}; }} 2>/dev/null")
            _write(f"{draft}/bin/{name}", "\n".join([*lines, f'exec {shlex.quote(program)} "$@"\n']), 0o700)
    for name, module in list(sys.modules.items()):
        if re.fullmatch(r"worker\.\w+", name):
            _write(f"{draft}/{name.replace('.', '/')}.py", module.__loader__.get_source(name), 0o600)  # type: ignore[union-attr]


def handovers(run: str) -> set[str]:
    return {kind for kind in _HANDOVERS if os.path.exists(f"{run}/by-{kind}")}


def codes(run: str, file: str) -> list[int]:
    """Those that the keeper has left in `exit`, or the shell in `pipe` and `covered`."""
    with suppress(OSError, ValueError), open(f"{run}/{file}") as stream:
        line = stream.readline()
        return list(map(int, line.split())) if line.endswith("\n") else []
    return []


def standby(run: str, secrets: dict[str, str], descriptors: list[int]) -> Any:
    """A shell that starts another supervisor if its input ends without a line. It keeps the FIFOs open."""
    env = {**os.environ, "TPU_TUI_PROGRAM": sys.executable}
    env.update((f"TPU_TUI_SECRET_{name}", value) for name, value in secrets.items())
    return _apart([_STANDBY, run], cwd=run, env=env, stdin=subprocess.PIPE, pass_fds=descriptors)


def note_uptime(run: str, after: float) -> Any:
    """Touch `up` in so many seconds, unless a shutdown comes first."""
    return _apart(['sleep "$1" && touch -c "$0"', f"{run}/up", f"{after + 0.05:.2f}"])


def _apart(script: list[str], **options: Any) -> Any:
    return subprocess.Popen(["/bin/sh", "-c", *script], start_new_session=True, **options)


def _write(path: str, text: str, mode: int) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, mode), "w", encoding="utf-8") as file:
        file.write(text)
