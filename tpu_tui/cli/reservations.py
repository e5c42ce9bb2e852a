"""Commands for this machine's pool of TPUs, and for locks by name."""

import sys
from collections.abc import Sequence
from typing import Any

import click

from tpu_tui.cli.common import (
    DURATION,
    command,
    emit,
    force_option,
    format_option,
    report,
    say,
    tpus_argument,
)
from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.ops import locks
from tpu_tui.ops.scripting.with_tpu import reserve as reserve_from_pool
from tpu_tui.ops.scripting.with_tpu import run_with_tpu
from tpu_tui.ops.session import Session
from tpu_tui.reservations.reservation import Reservation, parse_index
from tpu_tui.text import iso_time, short_duration, time_left

_NEGATIVE_NUMBERS = {"ignore_unknown_options": True}  # so that -1 is a bad number, not a bad option
_COLUMNS = ("tpu", "zone", "holder", "alive", "age", "expires", "note", "command")
_COMMAND_WIDTH = 60


@command("reserve", context_settings=_NEGATIVE_NUMBERS)
@click.argument("pid", type=int)
def reserve(session: Session, pid: int) -> None:
    """Reserve the pool's lowest free TPU for a process, and print its index."""
    click.echo(reserve_from_pool(session, pid).index)


@command("release", context_settings=_NEGATIVE_NUMBERS)
@click.argument("index")
@force_option
def release(session: Session, index: str, force: bool) -> None:
    """Free a reserved TPU of the pool."""
    if (number := parse_index(index.strip())) is None:
        raise BadInput(f"{index!r} is not a pool index.", "Give the number that `tpu-tui reserve` printed.")
    session.reservations.release(session.reservations.slot(number), force=force)


@command("cleanup")
def cleanup(session: Session) -> None:
    """Free the reservations of dead processes, and expired locks."""
    done, refusals = locks.clean_up(session)
    for freed in done:
        click.echo(f"Freed {freed.name} from {freed.summary}")
    _end(refusals)


@command("with-tpu", context_settings={"allow_interspersed_args": False})
@click.option("--wait", is_flag=True, help="Wait until a TPU is free.")
@click.argument("argv", metavar="-- CMD...", nargs=-1, required=True, type=click.UNPROCESSED)
def with_tpu(session: Session, argv: tuple[str, ...], wait: bool) -> None:
    """Run a command with a TPU of the pool, named in TPU_NAME and TPU_ZONE."""
    sys.exit(run_with_tpu(session, argv, wait=wait, say=say))


@command("lock")
@tpus_argument
@click.option("--for", "duration", type=DURATION, help="Such as 4h. Without it, until you unlock.")
@click.option("--note", default="", help="What others see as the reason.")
@force_option
def lock(session: Session, tpus: tuple[str, ...], duration: float | None, note: str, force: bool) -> None:
    """Hold a TPU for yourself. The lock survives a recreate."""
    wanted = [locks.as_named(tpu, tpus) for tpu in session.find(tpus)]
    done, refusals = locks.lock(session, wanted, duration=duration, note=note, force=force)
    for held in done:
        whom = ", for the whole team," if held.shared else ""
        say(f"Locked {held.zone}/{held.name}{whom} until {iso_time(held.expires) or 'you unlock it'}.")
    _end(refusals)


@command("unlock")
@tpus_argument
@force_option
def unlock(session: Session, tpus: tuple[str, ...], force: bool) -> None:
    """Remove a TPU's lock, even if the TPU is gone."""
    named, not_locked = locks.locks_named(session, tpus)
    done, refusals = locks.unlock(session, named, force=force)
    for held in done:
        say(f"Unlocked {held.zone}/{held.name}.")
    _end([*not_locked, *refusals])


def _end(refusals: Sequence[TpuTuiError]) -> None:
    for refusal in refusals:
        report(refusal)
    sys.exit(1 if refusals else 0)


@command("reservations")
@format_option
def reservations(session: Session, format: str) -> None:
    """List who holds which TPU."""
    shown = _record if format == "json" else _row
    found = locks.in_chosen_zones(session)
    emit(format, [shown(held) for held in found.holds], _COLUMNS)
    _end(found.problems)


def _record(held: Reservation) -> dict[str, Any]:
    return {
        "name": held.name,
        "zone": held.zone or None,
        "project": held.project or None,
        "kind": held.kind,
        "index": held.index,
        "user": held.user,
        "host": held.host or None,
        "pid": held.pid,
        "command": held.command or None,
        "since": iso_time(held.since),
        "expires": iso_time(held.expires),
        "note": held.note or None,
        "alive": held.alive,
        "shared": held.shared,
        "unwatched_since": iso_time(held.unwatched_since),
    }


def _row(held: Reservation) -> dict[str, Any]:
    now, expires = held.now(), None
    if held.expires is not None:
        expires = f"in {time_left(held.expires - now)}" if held.alive else "expired"
    return {
        "tpu": held.name,
        "zone": held.zone,
        "holder": held.holder,
        "alive": "yes" if held.alive else "no",
        "age": short_duration(now - held.since),
        "expires": expires,
        "note": held.remark,
        "command": held.command[:_COMMAND_WIDTH] + ("…" if len(held.command) > _COMMAND_WIDTH else ""),
    }
