"""The morning's questions: status and history."""

import asyncio
import shutil
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence

import click

from tpu_tui.cli.common import DURATION, command, emit, format_option, say
from tpu_tui.fleet.query import Use, matcher, require_answerable, sort_order, sorted_by, without_use
from tpu_tui.fleet.select import NoSuchTpu, fits, is_glob
from tpu_tui.model import Json, Tpu
from tpu_tui.ops import costs
from tpu_tui.ops.monitoring.recap import clock_time
from tpu_tui.ops.monitoring.sampler import can_sample, needs_tunnel, sample_once
from tpu_tui.ops.monitoring.use import status_record, use_of
from tpu_tui.ops.records import history
from tpu_tui.ops.records.statuses import UNFINISHED
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.evidence import held_words
from tpu_tui.remote.telemetry.activity import FAILED_STATES, Activity
from tpu_tui.text import iso_time, one_line, plural, shell_word, short_duration, suggestion

_COLUMNS = ("name", "zone", "type", "state", "run", "duty", "idle", "$/hour", "watched", "last_line")
_WATCH_WORDS = {"watched": "yes", "interrupted_job": "interrupted", "kept": "kept"}
_REASONS_TOLD = 3


@command("status")
@click.argument("tpus", nargs=-1, metavar="[TPU]...")
@click.option(
    "--filter", "query", default="", metavar="Q", help="As for list; also run:failed, idle, cost>10."
)
@click.option("--sort", default="name", metavar="KEY", help="Such as run, idle or cost; -cost reverses.")
@format_option
def status(session: Session, tpus: tuple[str, ...], query: str, sort: str, format: str) -> None:
    """Show each TPU's run, chip use, idle time and cost."""
    from tpu_tui.ui.state.fleet import ABSENT, FleetState

    sort_order(sort)
    require_answerable(query, knows_use=True)
    state = FleetState(lambda: session, tpus)
    state.snapshot = session.fleet()
    state.read_local()

    def awaited(tpu: Tpu) -> bool:
        tasks = (state.watch_of(tpu), state.change_of(tpu))
        return any(task and task.progress.status in UNFINISHED for task in tasks)

    def watched(tpu: Tpu) -> bool:
        watch = state.watch_of(tpu)
        return watch is not None and watch.progress.status == "running"

    def interrupted_job(tpu: Tpu) -> str | None:
        watch = state.watch_of(tpu)
        return watch.job.id if watch and watch.progress.status == "interrupted" else None

    def use(tpu: Tpu) -> Use:
        return use_of(session.settings, tpu, activities.get(tpu), watched(tpu))

    rows = [tpu for tpu in state.tpus() if tpu.state != ABSENT or awaited(tpu)]
    problem = state.snapshot.problem()
    if not problem:
        _require_matches(tpus, rows, state.snapshot.tpus)
    activities = _sample(session, list(filter(matcher(without_use(query)), rows)), asked=bool(tpus))
    rows = sorted_by(sort, filter(matcher(query, use), rows), use)
    records = [
        status_record(session.settings, tpu, activities.get(tpu), watched(tpu))
        | {"kept": state.why_kept(tpu) or None, "interrupted_job": interrupted_job(tpu)}
        for tpu in rows
    ]
    if format == "json":
        emit(format, records, ())
    else:
        _print_table(session, rows, records)
        for tpu in rows:
            if (activity := activities.get(tpu)) and activity.strays:
                say(f"{tpu.name} is in use. {held_words([each.words() for each in activity.strays])}")
    for job in state.jobs:
        if job.outdated:
            say(f"An older version runs job {job.id}. Take it over: tpu-tui jobs resume {job.id}")
    if problem:
        raise problem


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
    emit(format, records, ["time", "zone", "name", "event", "message"])


def _require_matches(patterns: Sequence[str], rows: Sequence[Tpu], listed: Sequence[Tpu]) -> None:
    for pattern in patterns:
        if not is_glob(pattern) and not any(fits(tpu, pattern) for tpu in rows):
            near = suggestion(pattern, (tpu.name for tpu in listed))
            hint = f"{near}See what became of it: tpu-tui history {shell_word(pattern)}"
            raise NoSuchTpu(f"No TPU matches {pattern!r}.", hint)


def _sample(session: Session, tpus: Sequence[Tpu], *, asked: bool) -> Mapping[Tpu, Activity]:

    if not session.settings.sample_use:
        reason = "The sample_use setting is off."
    elif needs_tunnel(session.settings) and not asked:
        reason = "That takes an IAP tunnel to each worker. To open them, name the TPUs: tpu-tui status '*'"
    else:
        return asyncio.run(sample_once(session, tpus))
    return dict.fromkeys(filter(can_sample, tpus), Activity(time.time(), error=reason))


def _print_table(session: Session, tpus: Sequence[Tpu], records: Sequence[Json]) -> None:
    rows = [_text_row(session, tpu, record) for tpu, record in zip(tpus, records, strict=True)]
    if sys.stdout.isatty():
        _fit_last_lines(rows, shutil.get_terminal_size().columns)
    emit("text", rows, _COLUMNS)
    failed = sum(record["run"] in FAILED_STATES for record in records)
    idle = sum(record["idle_seconds"] is not None for record in records)
    rate = costs.burn_rate(session.settings, tpus).short
    say(f"\n{plural(len(tpus), 'TPU')}, {plural(failed, 'failed run')}, {idle} idle, {rate}\n{costs.CAVEAT}")
    for record in records:
        if record["kept"]:
            say(f"{record['name']} was kept, and is still billed. {record['kept']}")
        if job := record["interrupted_job"]:
            say(f"The watch of {record['name']} was interrupted. To go on: tpu-tui jobs resume {job}")
    reasons = Counter(record["sample_error"] for record in records if record["sample_error"])
    for reason, count in reasons.most_common(_REASONS_TOLD):
        first = next(record["name"] for record in records if record["sample_error"] == reason)
        say(f"Use is unknown on {first if count == 1 else plural(count, 'TPU')}. {reason}")


def _text_row(session: Session, tpu: Tpu, record: Json) -> Json:
    price = costs.cost(session.settings, tpu)
    unknown = "?" if record["sample_error"] else None
    duty, idle = record["duty"], record["idle_seconds"]
    return {
        "name": tpu.name,
        "zone": tpu.zone,
        "type": tpu.accelerator_type,
        "state": tpu.condition,
        "run": _run_text(record) or unknown,
        "duty": unknown if duty is None else f"{duty:.0f}%",
        "idle": None if idle is None else short_duration(idle),
        "$/hour": "?" if price is None else price.short if price.per_hour or price.own else None,
        "watched": next((word for key, word in _WATCH_WORDS.items() if record[key]), None),
        "last_line": record["last_line"],
    }


def _run_text(record: Json) -> str:
    if not record["run"]:
        return ""
    mixed = "," in record["run_summary"]
    text = "stalled" if record["stalled"] else record["run_summary"] if mixed else record["run"]
    return text if record["run_seconds"] is None else f"{text} ({short_duration(record['run_seconds'])})"


def _fit_last_lines(rows: list[Json], width: int) -> None:
    widths = [max(len(str(row[name] or "")) for row in [{name: name}, *rows]) for name in _COLUMNS[:-1]]
    room = max(len("last line"), width - sum(widths) - 2 * len(widths))
    for row in rows:
        line = one_line(row["last_line"] or "")
        row["last_line"] = line if len(line) <= room else f"{line[: room - 1]}…"
