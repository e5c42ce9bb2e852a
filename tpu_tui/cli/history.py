"""The history command."""

import time

import click

from tpu_tui.cli.common import DURATION, command, emit, format_option
from tpu_tui.fleet.select import fits
from tpu_tui.model import Tpu
from tpu_tui.ops.monitoring.noticer import clock_time
from tpu_tui.ops.records import history
from tpu_tui.ops.records.last_words import event_words
from tpu_tui.ops.session import Session
from tpu_tui.text import iso_time


@command("history")
@click.argument("tpus", nargs=-1, metavar="[TPU]...")
@click.option("--since", type=DURATION, help="Only this far back, such as 12h.")
@format_option
def history_(session: Session, tpus: tuple[str, ...], since: float | None, format: str) -> None:
    """List what has happened, also to TPUs that are gone."""
    settings = session.settings
    project = settings.require_project()
    session.jobs.tell_of_interruptions(session.jobs.all())
    events = history.read(settings, 0 if since is None else time.time() - since)
    if settings.zones:
        events = [event for event in events if event.zone in settings.zones]
    if tpus:
        refs = {event.ref for event in events}
        meant = {ref for ref in refs if any(fits(Tpu(project, *ref), pattern) for pattern in tpus)}
        events = [event for event in events if event.ref in meant]
    shown_time = iso_time if format == "json" else clock_time
    records = [
        {"time": shown_time(e.time), "zone": e.zone, "name": e.name, "event": e.event, "message": e.message}
        for e in events
    ]
    if format == "text":
        for record in records:
            if record["event"] == "stood_down":
                record["event"] = event_words("stood_down", str(record["message"]))
    emit(format, records, ["time", "zone", "name", "event", "message"])
