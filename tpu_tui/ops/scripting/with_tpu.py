"""Reserving a ready TPU of this machine's pool, and running a command on it."""

import json
import os
import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Ref, tpu_variables
from tpu_tui.ops.scripting.waiting import may_pass
from tpu_tui.ops.session import Session
from tpu_tui.reservations.registry import NoFreeTpu
from tpu_tui.reservations.reservation import Reservation, require_process
from tpu_tui.text import natural_key, printable, shell_line

_FROM_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = _FROM_KEYBOARD | {signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}


class NoSuchCommand(TpuTuiError):
    exit_code = 127  # as in a shell


def reserve(session: Session, pid: int, command: str = "") -> Reservation:
    require_process(pid)
    pool = session.pool
    snapshot = session.fleet([pool.zone] if pool.zone else ())
    members = [tpu for tpu in snapshot.tpus if pool.index_of(tpu.ref) is not None]
    try:
        return session.reservations.reserve(pid, [tpu.ref for tpu in members if tpu.ready], command=command)
    except NoFreeTpu as full:
        lines, hint = [full.message], full.hint
        for tpu in sorted(members, key=lambda tpu: natural_key(tpu.name)):
            if not tpu.ready:
                lines.append(f"  {tpu.name}: {tpu.condition}")
        if problem := snapshot.problem():
            lines.append(problem.message)
        elif not members:
            lines = [f"The pool {pool.name} has no TPUs{f' in {pool.zone}' if pool.zone else ''}."]
            hint = f"Create {pool.tpu_name(0)}, or choose another pool: tpu-tui config set pool NAME"
        raise NoFreeTpu("\n".join(lines), hint) from None


def run_with_tpu(session: Session, argv: Sequence[str], *, wait: bool, say: Callable[[str], None]) -> int:
    """The command's exit code. Its own process holds the slot, which therefore outlives a kill -9 of ours."""
    if not shutil.which(argv[0]):
        raise NoSuchCommand(f"{argv[0]!r} is not a command that can be run.", "Check its name and your PATH.")
    gate, opener = os.pipe()
    if (child := os.fork()) == 0:  # before the listing starts any thread
        os.close(opener)
        _exec_when_told(gate, argv)
    os.close(gate)
    with open(opener, "wb", buffering=0) as go:
        slot = _reserve_when_free(session, child, shell_line(argv), wait, say)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for number in _PASSED_ON:
            signal.signal(number, lambda number, _: _send(child, number))
        variables = tpu_variables(slot.project, Ref(slot.zone, slot.name))
        with suppress(BrokenPipeError):
            go.write(json.dumps(variables).encode())
    code = _exit_code(child)
    for number in _PASSED_ON:
        signal.signal(number, signal.SIG_IGN)
    try:
        session.reservations.release(slot)
    except TpuTuiError as error:  # a dead process holds nothing, so its exit code matters more
        say(str(error))
    return code


def _reserve_when_free(
    session: Session, pid: int, command: str, wait: bool, say: Callable[[str], None]
) -> Reservation:
    said, answered = "", False
    while True:
        try:
            return reserve(session, pid, command)
        except TpuTuiError as error:
            answered |= isinstance(error, NoFreeTpu)
            if not (wait and (isinstance(error, NoFreeTpu) or may_pass(error, answered))):
                raise
            headline = error.message.partition("\n")[0]
            if headline != said:
                say(f"Waiting. {error.message}")
                said = headline
        session.clock.sleep(session.settings.poll_interval)


def _exec_when_told(gate: int, argv: Sequence[str]) -> NoReturn:
    try:
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that
            signal.signal(number, signal.SIG_DFL)
        with open(gate, "rb") as file:
            variables = file.read()
        if variables:
            os.execvpe(argv[0], list(argv), os.environ | json.loads(variables))
    except OSError as error:
        print(printable(f"Error: Cannot run {argv[0]}: {error.strerror}."), file=sys.stderr, flush=True)
    finally:
        os._exit(126)


def _exit_code(child: int) -> int:
    if sys.platform == "linux":
        # Only here can we learn a signal's sender. The terminal has sent Ctrl-C to the child itself, and
        # a second one would cut short the checkpoint that the first began.
        awaited = _PASSED_ON | {signal.SIGCHLD}
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        while not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            sent = signal.sigtimedwait(awaited, 1)
            if sent and sent.si_signo in _PASSED_ON and (sent.si_pid or sent.si_signo not in _FROM_KEYBOARD):
                _send(child, sent.si_signo)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return code if code >= 0 else 128 - code


def _send(child: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(child, number)
