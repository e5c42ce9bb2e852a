"""The morning's questions: status and quota."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import click

from tpu_tui.cli.common import command, emit, format_option, say
from tpu_tui.cloud.sources import usual_api
from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.fleet.poller import in_background
from tpu_tui.fleet.select import (
    NoSuchTpu,
    Use,
    fits,
    is_glob,
    matcher,
    require_answerable,
    sort_order,
    sorted_by,
    without_use,
)
from tpu_tui.model import Json, Tpu, chip_count, split_type
from tpu_tui.ops import costs
from tpu_tui.ops.catalog import Catalog
from tpu_tui.ops.ledger.index import RunIndex
from tpu_tui.ops.ledger.publishing import publish_briefly
from tpu_tui.ops.ledger.unwatched import note_seen
from tpu_tui.ops.monitoring.owners import Owner
from tpu_tui.ops.monitoring.quotas import Quotas, Room, look_up
from tpu_tui.ops.monitoring.sampler import can_sample, needs_tunnel, sample_once
from tpu_tui.ops.monitoring.use import status_record, use_of
from tpu_tui.ops.records.jobs import interruption_words
from tpu_tui.ops.records.statuses import UNFINISHED
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.evidence import held_words
from tpu_tui.remote.telemetry.readings import FAILED_STATES, Activity
from tpu_tui.text import iso_time, plural, shell_word, short_duration, suggestion

# The status command.


_COLUMNS = ("name", "zone", "type", "state", "run", "duty", "idle", "$/hour", "watched")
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
    team = in_background(state.read_team)
    state.snapshot = session.fleet()
    state.read_local()

    def awaited(tpu: Tpu) -> bool:
        tasks = (state.watch_of(tpu), state.change_of(tpu))
        return any(task and task.progress.status in UNFINISHED for task in tasks)

    def watched(tpu: Tpu) -> bool:
        watch = state.watch_of(tpu)
        return (watch is not None and watch.progress.status == "running") or bool(state.watcher_of(tpu))

    def on_other_machines(tpu: Tpu) -> Json:
        since = held.unwatched_since if (held := state.team_watch(tpu)) and not watched(tpu) else None
        return {"watched_by": state.watcher_of(tpu), "unwatched_since": iso_time(since)}

    def interrupted_job(tpu: Tpu) -> str | None:
        watch = state.watch_of(tpu)
        return watch.job.id if watch and watch.progress.status == "interrupted" else None

    def use(tpu: Tpu) -> Use:
        activity = activities.get(tpu)
        owner = state.owners.of(tpu, activity.users if activity else None)
        return use_of(session.settings, tpu, activity, watched(tpu), owner)

    rows = [tpu for tpu in state.tpus() if tpu.state != ABSENT or awaited(tpu)]
    problem = state.snapshot.problem()
    if not problem:
        _require_matches(tpus, rows, state.snapshot.tpus)
    activities = _sample(session, list(filter(matcher(without_use(query)), rows)), asked=bool(tpus))
    note_seen(session, index := RunIndex(session), state.snapshot, activities.get)
    if trouble := publish_briefly(session, index):
        say(trouble)
    team.result()
    state.read_reservations()
    rows = sorted_by(sort, filter(matcher(query, use), rows), use)
    records = [
        status_record(session.settings, tpu, activities.get(tpu), use(tpu))
        | {"kept": state.why_kept(tpu) or None, "interrupted_job": interrupted_job(tpu)}
        | on_other_machines(tpu)
        for tpu in rows
    ]
    if format == "json":
        emit(format, records, ())
    else:
        _print_table(session, rows, records)
        for tpu in rows:
            if (activity := activities.get(tpu)) and activity.strays:
                _tell_of_holders(tpu, activity, state.owners.of(tpu, activity.users))
    if unknown := session.reservations.survey("last").team_problem:
        say(f"Other machines' watches are not shown. {unknown.message}")
    for job in state.jobs:
        if job.outdated:
            say(f"An older version runs job {job.id}. Take it over: tpu-tui jobs resume {job.id}")
    if problem:
        raise problem


def _tell_of_holders(tpu: Tpu, activity: Activity, owner: Owner | None) -> None:
    """Another person's run is no stray, for the user to end."""
    if owner and owner.is_another_at_work:
        say(f"{tpu.name} is in use by {owner.name}: {activity.strays[0].command}")
    else:
        say(f"{tpu.name} is in use. {held_words([each.words() for each in activity.strays])}")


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
    owner = ["owner"] if any(row["owner"] for row in rows) else []
    emit("text", rows, (*_COLUMNS, *owner, "last_line"), fit=True)
    failed = sum(record["run"] in FAILED_STATES for record in records)
    idle = sum(record["idle_seconds"] is not None for record in records)
    rate = costs.burn_rate(session.settings, tpus).short
    say(f"\n{plural(len(tpus), 'TPU')}, {plural(failed, 'failed run')}, {idle} idle, {rate}\n{costs.CAVEAT}")
    for record in records:
        if record["kept"]:
            say(f"{record['name']} was kept, and is still billed. {record['kept']}")
        if since := record["unwatched_since"]:
            say(f"{record['name']} has been unwatched since {since}, when its watcher was last heard from.")
        if job := record["interrupted_job"]:
            say(f"The watch of {record['name']} was interrupted. To go on: tpu-tui jobs resume {job}")
    for job in session.jobs.to_resume():
        for _, text in interruption_words(job)[:1] if job.awaits_resume and not job.plan.watches else ():
            say(text)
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
        "watched": record["watched_by"]
        or next((word for key, word in _WATCH_WORDS.items() if record[key]), None),
        "owner": record["owner"],
        "last_line": record["last_line"],
    }


def _run_text(record: Json) -> str:
    if not record["run"]:
        return ""
    mixed = "," in record["run_summary"]
    text = "stalled" if record["stalled"] else record["run_summary"] if mixed else record["run"]
    return text if record["run_seconds"] is None else f"{text} ({short_duration(record['run_seconds'])})"


# The quota command.


_QUOTA_COLUMNS = ("zone", "metric", "limit", "used", "region_limit", "region_used", "left")
_CAVEAT = "A TPU uses the number in its type. Use is approximate, and quota is not capacity."
_IN_COMPUTE = (
    "{wanted} uses {chips} chips of Compute Engine's quota: TPUS_PER_TPU_FAMILY, or PREEMPTIBLE_TPU7X for "
    "spot. See the limits: gcloud quotas info list --service=compute.googleapis.com --project={project}"
)


@command("quota")
@click.option("--accelerator-type", "--type", "wanted", metavar="TYPE", help="Where it could be asked for.")
@click.option("--spot", is_flag=True, help="The quota that spot, preemptible and flex-start share.")
@format_option
def quota(session: Session, wanted: str | None, spot: bool, format: str) -> None:
    """Show quota limits and approximate use, by zone."""
    if wanted is not None:
        wanted = wanted.strip().lower().replace("v5e-", "v5litepod-")
        if not split_type(wanted)[1]:
            raise BadInput(f"{wanted!r} is not an accelerator type.", "Write it like v6e-16.")
        if usual_api(wanted) == "compute":  # the Cloud TPU API and its quota may be closed to this project
            _print_for_type(session, Quotas({}, ()), wanted, spot, format)
            say(_IN_COMPUTE.format(wanted=wanted, chips=chip_count(wanted), project=session.settings.project))
            return
    snapshot = Session(replace(session.settings, zones=())).fleet()  # a region's use is in all of its zones
    quotas = look_up(session, snapshot.tpus)
    if wanted:
        _print_for_type(session, quotas, wanted, spot, format)
    else:
        _print_all(session, quotas, spot, format)
    if format == "text":
        say(f"\n{_CAVEAT}")
    if problem := snapshot.problem():
        raise TpuTuiError(f"Use may be higher than shown. {problem.message}", problem.hint)


def _print_all(session: Session, quotas: Quotas, spot: bool, format: str) -> None:
    rooms = [room for room in quotas.rooms(session.settings.zones) if room.spot or not spot]
    records = [_record(room) for room in rooms]
    if not session.settings.zones:
        records += [_record(room) for room in quotas.defaults() if room.spot or not spot]
    _print(format, records, _QUOTA_COLUMNS)


def _print_for_type(session: Session, quotas: Quotas, wanted: str, spot: bool, format: str) -> None:
    scheduling = "spot" if spot else "on-demand"
    zones = Catalog(session.api(usual_api(wanted))).zones_offering(wanted)
    chosen = session.settings.zones
    zones = [zone for zone in zones if zone in chosen or not chosen]
    if not zones:
        where = "None of the chosen zones" if chosen else "No zone that answered"
        raise BadInput(f"{where} offers {wanted}.", "See a zone's types: tpu-tui types --zone ZONE")
    records = []
    for zone in zones:
        room = quotas.room(wanted, scheduling, zone)
        price = costs.price(session.settings, wanted, scheduling, zone)
        known = _record(room) if room else dict.fromkeys((*_QUOTA_COLUMNS, "spot")) | {"zone": zone}
        fits = room.fits(wanted) if room else None
        if format == "json":
            cost = {"cost_per_hour": price and price.per_hour, "cost_at_most": price and price.at_most}
            records.append(known | {"accelerator_type": wanted, "fits": fits} | cost)
        else:
            words = {True: "yes", False: "no", None: "?"}
            records.append(known | {"fits": words[fits], "$/hour": price.short if price else "?"})
    _print(format, records, (*_QUOTA_COLUMNS, "fits", "$/hour"))
    if format == "text":
        say(costs.CAVEAT)


def _record(room: Room) -> Json:
    """Scripts depend on these keys."""
    return room._asdict() | {"spot": room.spot, "left": room.left}


def _print(format: str, records: list[Json], columns: tuple[str, ...]) -> None:
    if format == "text":
        for record in records:
            if record["metric"]:
                record |= {
                    key: "unlimited" for key in ("limit", "region_limit", "left") if record[key] is None
                }
    emit(format, records, columns)
