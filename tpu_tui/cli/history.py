"""The history command."""

import time
from collections.abc import Sequence
from contextlib import suppress

import click

from tpu_tui.cli.common import DURATION, command, emit, format_option, say
from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet.select import fits, split_pattern
from tpu_tui.fleet.snapshot import recall_listing
from tpu_tui.model import Json, Tpu
from tpu_tui.ops.monitoring.audit_trail import AuditQuery, Line, shortfall
from tpu_tui.ops.monitoring.noticer import clock_time
from tpu_tui.ops.records import history
from tpu_tui.ops.records.history import Event
from tpu_tui.ops.records.last_words import event_words
from tpu_tui.ops.session import Session
from tpu_tui.text import iso_time

_MOST_NAMED = 5


@command("history")
@click.argument("tpus", nargs=-1, metavar="[TPU]...")
@click.option("--since", type=DURATION, help="Only this far back, such as 12h.")
@click.option("--audit", is_flag=True, help="Add who did what, from the project's audit log.")
@format_option
def history_(session: Session, tpus: tuple[str, ...], since: float | None, audit: bool, format: str) -> None:
    """List what has happened, also to TPUs that are gone."""
    settings = session.settings
    project = settings.require_project()
    session.jobs.tell_of_interruptions(session.jobs.all())
    start = None if since is None else time.time() - since
    if audit:
        _print_with_audit(session, tpus, start, format)
        return
    events = history.read(settings, start or 0)
    if settings.zones:
        events = [event for event in events if event.zone in settings.zones]
    if tpus:
        refs = {event.ref for event in events}
        meant = {ref for ref in refs if any(fits(Tpu(project, *ref), pattern) for pattern in tpus)}
        events = [event for event in events if event.ref in meant]
    emit(format, [_record(event, format) for event in events], ["time", "zone", "name", "event", "message"])


def _print_with_audit(session: Session, tpus: Sequence[str], start: float | None, format: str) -> None:
    for pattern in tpus:
        split_pattern(pattern)  # bad input is refused before Google is asked
    events = history.read(session.settings)
    query = AuditQuery(session, tpus, _listed(session), start)
    found = query.ask()
    lines, strangers = query.trail(events, found)
    records = [_record(line, format) | {"by": line.by or None, "source": line.source} for line in lines]
    emit(format, records, ["time", "zone", "name", "event", "by", "source", "message"])
    if strangers:
        names = ", ".join(strangers[:_MOST_NAMED]) + (", ..." if strangers[_MOST_NAMED:] else "")
        say(f"Left out, as VMs or groups that are not known to be TPUs: {names}. Name one to see it.")
    if problem := shortfall(found):
        raise problem
    if start is None:
        say(f"The audit log was read back to {clock_time(query.since)}. --since goes further.")


def _listed(session: Session) -> list[Tpu]:
    """The last listing too, since it may know of a TPU that has gone."""
    snapshots = [recall_listing(session.settings)]
    with suppress(TpuTuiError):  # the log may be open to someone who may not list
        snapshots.append(session.fleet())
    return [tpu for snapshot in snapshots for tpu in (*snapshot.nodes, *snapshot.queued)]


def _record(each: Event | Line, format: str) -> Json:
    reworded = format == "text" and each.event == "stood_down"
    return {
        "time": iso_time(each.time) if format == "json" else clock_time(each.time),
        "zone": each.zone,
        "name": each.name,
        "event": event_words(each.event, each.message) if reworded else each.event,
        "message": each.message,
    }
