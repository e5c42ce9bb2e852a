"""A command that lives only as long as someone is listening."""

from __future__ import annotations

import os
import select
import subprocess
from contextlib import suppress
from typing import Any, Callable, Sequence

from . import login, processes
from .masking import Masker

STDIN = 0
CANCEL_GRACE = 2


def execute(
    emit: Callable[[bytes], None], login_age: float = 0, secrets: Sequence[str] = (), **launch: Any
) -> int | str:
    """Pass on the command's output, and return its exit code as a shell would give it."""
    if login.changed_within(login_age):
        return login.STALE
    process = login.shell(**launch, stdout=subprocess.PIPE, start_new_session=True)
    try:
        _relay(process, emit, Masker(secrets, login.environment(launch["defaults"], launch["env"])))
    except BaseException:
        processes.end(processes.family(process.pid), CANCEL_GRACE)
        raise
    finally:
        process.stdout.close()
    code = int(process.returncode)
    return code if code >= 0 else 128 - code


def _relay(process: Any, emit: Callable[[bytes], None], masker: Masker) -> None:
    pipe = process.stdout.fileno()
    exited = closed = False
    while not exited:
        if closed:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
        exited = process.poll() is not None
        ready = select.select([STDIN, pipe], [], [], 0 if exited else 0.1)[0]
        if STDIN in ready:  # the client sends nothing during a call, so it has hung up
            raise EOFError
        if pipe in ready:
            data = os.read(pipe, 1 << 20)
            closed = not data
            if shown := masker.feed(data):
                emit(shown)
    if rest := masker.feed(b""):
        emit(rest)
    if not closed:
        # What the command left in the background may still write, and must not die of a broken pipe.
        quiet = subprocess.DEVNULL
        subprocess.Popen(["cat"], stdin=pipe, stdout=quiet, stderr=quiet, start_new_session=True)
