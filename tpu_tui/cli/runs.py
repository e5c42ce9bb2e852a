"""Runs, and what they cost."""

import asyncio
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence

import click

from tpu_tui.cli.common import (
    DURATION,
    command,
    confirm,
    dry_run_option,
    force_option,
    format_option,
    print_table,
    say,
    yes_option,
)
from tpu_tui.cli.jobs import carry_out
from tpu_tui.errors import BadInput, Refused, TpuTuiError
from tpu_tui.fleet.poller import in_background
from tpu_tui.loading import bulk_import
from tpu_tui.model import Json
from tpu_tui.ops import costs
from tpu_tui.ops.ledger.cancelling import plan_cancel
from tpu_tui.ops.ledger.choosing import NoSuchRun, counted, matcher, one_named, require_answerable, sorted_by
from tpu_tui.ops.ledger.index import RunIndex
from tpu_tui.ops.ledger.publishing import publish_briefly
from tpu_tui.ops.ledger.rows import FAILED, RunRow, without_outcome
from tpu_tui.ops.ledger.spending import Charge, Spending, Sum, Unknown, spending
from tpu_tui.ops.ledger.team import MOST_RUNS, TeamRun, TeamRuns, named_elsewhere, named_here, newest_first
from tpu_tui.ops.ledger.unwatched import note_seen, tpus_of
from tpu_tui.ops.monitoring.noticer import clock_time
from tpu_tui.ops.monitoring.sampler import needs_tunnel, sample_once
from tpu_tui.ops.planning.planner import Options, Planner
from tpu_tui.ops.planning.rerun import has_code, plan_rerun
from tpu_tui.ops.planning.terms import TERMS
from tpu_tui.ops.records.mirror import read_mirror
from tpu_tui.ops.records.plan import RunPolicy
from tpu_tui.ops.records.runs import Run, RunAttempt, Runs
from tpu_tui.ops.session import Session
from tpu_tui.remote.deploys.recipes import not_set
from tpu_tui.text import (
    exact_duration,
    iso_time,
    one_line,
    parse_duration,
    plural,
    printable,
    shell_comment,
    shell_line,
    short_duration,
    time_left,
)

_LOOK_PATIENCE = 15.0  # seconds; the records must be readable with no network
_PROBLEMS_TOLD = 3
_ids_argument = click.argument("ids", nargs=-1, required=True, metavar="ID...")


def _opened(session: Session) -> RunIndex:
    """With a fresh look at the runs that nothing watches. If that fails, their rows say what is known."""

    def look() -> TpuTuiError | None:
        fleet = session.fleet(sorted({row.zone for row in rows}))
        may_sample = settings.sample_use and not needs_tunnel(settings)
        tpus = list({tpu: None for row in rows for tpu in tpus_of(fleet, row) if may_sample})
        note_seen(session, index, fleet, asyncio.run(sample_once(session, tpus)).get)
        return fleet.problem()

    settings, index = session.settings, RunIndex(session)
    settings.require_project()
    if (rows := [row for _, row in index.unwatched()]) and (why := _failure_of(look)):
        say(f"Cannot look at {plural(len(rows), 'run')} that nothing watches. {why}")
    _publish(session, index)
    return index


def _publish(session: Session, index: RunIndex) -> None:
    if trouble := publish_briefly(session, index):
        say(trouble)


def _failure_of(look: Callable[[], TpuTuiError | None]) -> str:
    try:
        problem = in_background(look).result(_LOOK_PATIENCE)
    except TpuTuiError as error:
        problem = error
    except TimeoutError:
        return "There was no answer in time."
    return problem.message if problem else ""


def _tell_problems(index: RunIndex) -> None:
    for error in list(index.problems.values())[:_PROBLEMS_TOLD]:
        say(f"A run is left out. {error.message} {error.hint}")
    if (more := len(index.problems) - _PROBLEMS_TOLD) > 0:
        say(f"So are {more} more.")


# The list.


@command("runs", cls=click.Group, invoke_without_command=True)
@click.option(
    "--since", type=DURATION, metavar="7d", help="Leave out those that were over by then, such as 7d."
)
@click.option("--filter", "query", default="", metavar="Q", help="Such as state:failed, LR=3e-4 or loss<2.")
@click.option(
    "--sort", default="age", metavar="KEY", help="Such as loss, cost or a variable; -cost reverses."
)
@click.option("--team", is_flag=True, help="Everyone's, from the team's bucket.")
@format_option
def runs(session: Session, since: float | None, query: str, sort: str, team: bool, format: str) -> None:
    """List every run, newest first, with or without its TPU."""
    if subcommand := click.get_current_context().invoked_subcommand:
        if (since, query, sort, team, format) != (None, "", "age", False, "text"):
            raise BadInput(
                f"Flags before `{subcommand}` are for the list.", f"See: tpu-tui runs {subcommand} -h"
            )
        return
    require_answerable(query)
    if team and not session.settings.team_bucket:
        hint = "Set one up: tpu-tui team setup gs://BUCKET"
        raise BadInput("No team bucket is set, so only this machine's runs are known.", hint)
    with bulk_import():  # thousands of rows are also many objects and no garbage
        index, now = _opened(session), session.clock.now()
        rows, others, trouble = index.rows(), TeamRuns(session, index), None
        if team:
            trouble = others.read()
            rows = newest_first([*rows, *(run.row for run in others.runs())])
    rows = sorted_by(sort, rows)  # a key that the filter leaves no value of is still a key
    if since is not None:
        rows = [row for row in rows if row.ended is None or row.ended >= now - since]
    if zones := session.settings.zones:
        rows = [row for row in rows if row.zone in zones or (row.elsewhere and not row.zone)]
    if query.strip():
        rows = list(filter(matcher(query), rows))
    if format == "json":  # a run to a line
        encode = json.JSONEncoder(check_circular=False).encode
        click.echo("[\n" + ",\n".join([encode(row.record()) for row in rows]) + "\n]" if rows else "[]")
    else:
        _print_rows(rows, now, owners=team)
    _tell_problems(index)
    if others.cut_at is not None:
        say(f"Of the team's runs, only the latest {MOST_RUNS:,} are read: from {clock_time(others.cut_at)}.")
    if trouble:  # or a script would take these for all
        raise TpuTuiError(f"Those are only this machine's runs. {trouble.message}", trouble.hint)


def _print_rows(rows: Sequence[RunRow], now: float, *, owners: bool) -> None:
    titles = ("state", "variables", "loss", "tries", "time", "cost", "age", "cause")
    cells = [(row.id, row.name, *[row.owner] * owners, *_cells(row, now)) for row in rows]
    print_table(("id", "name", *["owner"] * owners, *titles), cells, fit=True)
    if rows:
        spend = costs.total([row.spend for row in rows])
        say(f"\n{plural(len(rows), 'run')}: {counted(rows)}. {spend.short}\n{costs.CAVEAT}")


def _cells(row: RunRow, now: float) -> tuple[str, ...]:
    loss, seconds, spend = row.loss, row.seconds(now), row.spend
    return (
        row.state,
        row.variables,
        "" if loss is None else f"{loss:.4g}",
        str(row.attempts),
        "" if seconds is None else time_left(seconds),
        spend.short + "+" * bool(row.last_known and row.attempts) if spend else "?",
        short_duration(now - row.created),
        _cause(row),
    )


def _cause(row: RunRow) -> str:
    seen = f"last seen {clock_time(row.last_known)}" if row.state == "unknown" and row.last_known else ""
    return "; ".join(filter(None, (seen, row.reason, row.diverged)))


# One run.


@command("show")
@click.argument("run_id", metavar="ID")
@format_option
def show(session: Session, run_id: str, format: str) -> None:
    """Show a run's terms, code, attempts, results and cost."""
    index = _opened(session)
    if problem := index.problems.get(run_id):
        raise problem
    try:
        row = one_named(index.rows(), run_id)
    except NoSuchRun as missing:
        found = {run.row.id: run for run in named_elsewhere(session, index, missing)}
        row = one_named([run.row for run in found.values()], run_id)
        _show_elsewhere(found[row.id], session.clock.now(), format)
        return
    run, now = Runs(session.settings).get(row.id), session.clock.now()
    if format == "json":
        terms = {term.key: getattr(run.spec.terms, term.key) for term in TERMS}
        attempts = [_attempt_record(attempt, row) for attempt in run.status.attempts]
        more = {"terms": terms, "attempt_history": attempts, "code_kept": has_code(run)}
        click.echo(json.dumps(row.record() | more, indent=2))
        return
    _print_run(row, _own_facts(run, row, now), run.status.attempts, now)
    if run.status.attempts:
        say(f"\nFor an attempt's log: tpu-tui logs --run {row.id} --attempt N")


def _show_elsewhere(run: TeamRun, now: float, format: str) -> None:
    row = run.row
    if format == "json":
        history = [_attempt_record(attempt, row) for attempt in run.attempts]
        more = {"terms": None, "attempt_history": history, "code_kept": None}
        click.echo(json.dumps(row.record() | more, indent=2))
        return
    _print_run(row, _facts(row, now) if run.status else {"Cause": row.reason}, run.attempts, now)
    say(f"\nIt is {row.whose}. Only its status is shared.")


def _print_run(row: RunRow, facts: dict[str, str], attempts: Sequence[RunAttempt], now: float) -> None:
    lines = [f"  {label + ':':13}{one_line(text)}" for label, text in facts.items() if text]
    click.echo(printable("\n".join([f"Run {row.id} ({row.name}): {row.state}", *lines])))
    if attempts:
        click.echo()
        first = max(1, row.attempts - len(attempts) + 1)
        cells = [(str(n), *_attempt_cells(each, row, now)) for n, each in enumerate(attempts, first)]
        print_table(("attempt", "began", "time", "zone", "end"), cells)


def _facts(row: RunRow, now: float) -> dict[str, str]:
    seconds = row.seconds(now)
    commit = f"commit {row.commit[:10]}{', with uncommitted changes' * row.dirty}"
    so_far = " until it was last seen" if row.last_known else "" if row.over else " so far"
    return {
        "Cause": _cause(row),
        "Script" if row.elsewhere else "Command": row.command,
        "Variables": shell_line(f"{name}={value}" for name, value in row.env.items()),
        "Latest": ", ".join(f"{name} {value:.6g}" for name, value in row.metrics.items()),
        "Code": commit if row.commit else "no commit",
        "TPU": " · ".join(filter(None, (row.tpu and f"{row.zone}/{row.tpu}", row.accelerator_type))),
        "Terms": "",
        "Sweep": row.sweep,
        "Rerun of": row.rerun_of,
        "Begun by": f"{row.owner}, at {clock_time(row.created)}",
        "Job": row.job,
        "Time": "" if seconds is None else time_left(seconds),
        "Cost": f"{row.spend.short}{so_far} (an estimate)" if row.spend else "no known price",
    }


def _own_facts(run: Run, row: RunRow, now: float) -> dict[str, str]:
    """With what only its record here can add."""
    spec, status, facts = run.spec, run.status, _facts(row, now)
    copy = "its frozen copy is kept" if has_code(run) else "its frozen copy is gone, so it cannot be rerun"
    return facts | {
        "Code": f"{facts['Code']}; {copy}",
        "TPU": " · ".join(filter(None, (facts["TPU"], spec.scheduling))),
        "Terms": shell_line(_flags(spec.terms)) if spec.job else "",
        "Sweep": f"{row.sweep}, on at most {plural(spec.parallel, 'TPU')}" if spec.parallel else row.sweep,
        "Begun by": f"{row.owner}, with {spec.origin}, at {clock_time(row.created)}",
        "Results": _results(run, row, now),
        "Lacking": ", ".join((*status.missing, *status.empty)),
        "Checkpoints": row.checkpoints,
        "Stacks": ", ".join(map(str, sorted(run.folder.glob("stacks-*.txt")))),
        "Notes": " ".join((status.keep_because, *status.remarks)).strip(),
    }


def _results(run: Run, row: RunRow, now: float) -> str:
    terms, mirror = run.spec.terms, read_mirror(run)
    if row.results:
        what = ", ".join(run.status.brought) or "the last copy from before its TPU was lost,"
        return f"{what} in {row.results}{'' if os.path.isdir(row.results) else ', which is gone'}"
    if row.over or not terms.pull:
        return "none have come home" if terms.pull else ""
    copy = "" if mirror.taken is None else f"; the copy here is {time_left(now - mirror.taken)} old"
    return f"will go to {terms.to}{copy}{f'; copying is paused: {mirror.paused}' if mirror.paused else ''}"


def _flags(terms: RunPolicy) -> Iterator[str]:
    for term in TERMS:
        if (value := getattr(terms, term.key)) != getattr(RunPolicy(), term.key) or term.key == "when_done":
            if value is True:
                yield term.flag
            elif isinstance(value, tuple):
                yield from (f"{term.flag}={each}" for each in (value if term.repeated else [",".join(value)]))
            elif term.key != "to":
                yield f"{term.flag}={exact_duration(value) if term.parse is parse_duration else value}"


def _ending(attempt: RunAttempt, row: RunRow) -> tuple[float | None, str, str]:
    """When, how and why. The record of a run that nothing watches leaves its last attempt open."""
    if attempt.ended is not None:
        return attempt.ended, attempt.cause, attempt.detail
    return (None if row.last_known else row.ended, row.state, row.reason) if row.over else (None, "", "")


def _attempt_cells(attempt: RunAttempt, row: RunRow, now: float) -> tuple[str, ...]:
    ended, cause, detail = _ending(attempt, row)
    seconds = (ended or row.last_known or now) - attempt.began
    end = ": ".join(filter(None, (cause or row.state, without_outcome(detail))))
    return clock_time(attempt.began), time_left(seconds), attempt.zone, end


def _attempt_record(attempt: RunAttempt, row: RunRow) -> Json:
    ended, cause, detail = _ending(attempt, row)
    times = {"start_time": iso_time(attempt.began), "end_time": iso_time(ended)}
    return times | {
        "zone": attempt.zone or None,
        "cause": cause or None,
        "reason": without_outcome(detail) or None,
    }


# Repeating and ending runs.


@command("rerun")
@_ids_argument
@click.option("--failed", is_flag=True, help="Only those of them that failed.")
@click.option("--env", multiple=True, metavar="NAME[=VALUE]", help="Change a variable; repeatable.")
@force_option
@yes_option
@dry_run_option
@click.option("--detach", "--async", "detach", is_flag=True, help="Print the job's id, and do not wait.")
def rerun(
    session: Session,
    ids: tuple[str, ...],
    failed: bool,
    env: tuple[str, ...],
    force: bool,
    yes: bool,
    dry_run: bool,
    detach: bool,
) -> None:
    """Run the same frozen code on the same terms, as a new run. A sweep's name stands for its members."""
    if missing := [name for name in env if "=" not in name and name not in os.environ]:
        raise not_set(missing)
    pairs = (each.partition("=") for each in env)
    variables = {name: value if equals else os.environ[name] for name, equals, value in pairs}
    rows = named_here(session, _opened(session), ids)
    if failed:
        if not (chosen := [row for row in rows if row.state in FAILED]):
            say(f"None of those has failed: {counted(rows)}.")
            return
    elif not (chosen := [row for row in rows if row.over]):
        hint = f"Wait for the end, or run: tpu-tui runs cancel {shell_line(ids)}"
        raise Refused(f"Run {rows[0].id} is not over: its state is {rows[0].state}.", hint)
    elif len(chosen) < len(rows):
        say(f"Leaves out those that are not over: {counted(row for row in rows if not row.over)}.")
    again = plan_rerun(Planner(session, Options(force=force)), [row.id for row in chosen], variables)
    carry_out(
        session, again.plan, yes=yes, dry_run=dry_run, detach=detach, start=lambda: again.start(session)
    )


@command("cancel")
@_ids_argument
@yes_option
@click.option("--dry-run", is_flag=True, help="Change nothing; say what it would do.")
@click.option("--async", "detach", is_flag=True, help="Do not wait for a watched run to end.")
def cancel(session: Session, ids: tuple[str, ...], yes: bool, dry_run: bool, detach: bool) -> None:
    """Stop a run, fetch what there is and apply its --when-done."""
    index = _opened(session)
    rows = named_here(session, index, ids, every_try=True)
    plan = plan_cancel(
        session, [row for row in rows if row.id in ids or not row.over or row.last_known] or rows[-1:]
    )
    description = "\n".join([f"{plan.title} in project {session.settings.project}", "", *plan.lines])
    if dry_run:
        click.echo(shell_comment(description))
        return
    session.require_writable()
    say(f"{description}\n")
    confirm(f"{plan.title}?", yes, typed=plan.typed)
    failed = False
    try:
        for ended in itertools.chain(plan.carry_out(), () if detach else plan.ends()):
            failed |= ended.failed
            click.echo(printable(f"{ended.row.id} ({ended.row.name}): {ended.words}"), err=ended.failed)
    except KeyboardInterrupt:
        say("\nWhat was asked for goes on. See it with: tpu-tui runs")
        failed = True
    else:
        _publish(session, index)
    raise click.exceptions.Exit(failed)


assert isinstance(runs, click.Group)
for _subcommand in (show, rerun, cancel):
    runs.add_command(_subcommand)


# Money.


_GROUPINGS: dict[str, dict[str, Callable[[Charge], str]]] = {
    "tpu": {"tpu": lambda charge: charge.tpu.name, "zone": lambda charge: charge.tpu.zone},
    "run": {"run": lambda charge: charge.run, "name": lambda charge: charge.run_name},
    "owner": {"owner": lambda charge: charge.owner},
}
_UNKNOWNS_TOLD = 10


@command("cost")
@click.option("--since", type=DURATION, default="7d", metavar="7d", show_default=True, help="How far back.")
@click.option(
    "--by", type=click.Choice(list(_GROUPINGS), case_sensitive=False), default="tpu", help="What a row is."
)
@format_option
def cost(session: Session, since: float, by: str, format: str) -> None:
    """Estimate what TPUs have cost, with the idle part apart."""
    session.settings.require_project()
    if why := _failure_of(lambda: session.fleet().problem()):
        say(f"Cannot see all that is up now. {why}")
    index, keys = _opened(session), _GROUPINGS[by]
    spent = _spent(session, index, session.clock.now() - since)
    sums = spent.by(lambda charge: tuple(key(charge) for key in keys.values()))
    if format == "json":
        rows = [
            {k: v or None for k, v in zip(keys, names, strict=True)} | _sum_record(each)
            for names, each in sums.items()
        ]
        period = {"start_time": iso_time(spent.since), "end_time": iso_time(spent.until)}
        unknown = [_unknown_record(each) for each in spent.unknown]
        click.echo(
            json.dumps(period | _sum_record(spent.whole) | {"rows": rows, "unknown": unknown}, indent=2)
        )
    else:
        none = {"run": "no run", "owner": "unknown"}.get(by, "")
        cells = [(names[0] or none, *names[1:], *_sum_cells(each)) for names, each in sums.items()]
        whole = ("total", *[" "] * (len(keys) - 1), *_sum_cells(spent.whole))
        print_table((*keys, "time up", "cost", "idle", "idle cost"), [*cells, whole])
        say(f"\nSince {clock_time(spent.since)}. The idle cost is part of the cost.\n{costs.CAVEAT}")
        _tell_unknown(spent.unknown)
    _tell_problems(index)


def _spent(session: Session, index: RunIndex, since: float) -> Spending:
    team, unread = TeamRuns(session, index), []
    if session.settings.team_bucket and (trouble := team.read()):
        say(f"{trouble.message} {trouble.hint}")
        why = "the team's bucket cannot be read, so others' runs count only as far as listings here saw them"
        unread = [Unknown(since, session.clock.now(), why)]
    elif team.cut_at is not None:
        why = f"only the team's latest {MOST_RUNS:,} runs are read, and an earlier one may have gone on"
        unread = [Unknown(since, session.clock.now(), why)]
    spent = spending(session, index, since, team.runs())
    return spent._replace(unknown=[*unread, *spent.unknown])


def _sum_cells(part: Sum) -> tuple[str, ...]:
    idle = (time_left(part.idle_seconds), part.idle.short) if part.idle_seconds else ("", "")
    return time_left(part.seconds), part.spend.short, *idle


def _sum_record(part: Sum) -> Json:
    """Scripts depend on these keys."""
    known = part.spend.dollars or not part.spend.unpriced
    return {
        "seconds": round(part.seconds),
        "cost": round(part.spend.dollars, 4) if known else None,
        "cost_at_most": part.spend.at_most,
        "idle_seconds": round(part.idle_seconds),
        "idle_cost": round(part.idle.dollars, 4) if known else None,
        "unpriced": part.spend.unpriced,
    }


def _unknown_record(each: Unknown) -> Json:
    place = {"tpu": each.tpu and each.tpu.name, "zone": each.tpu and each.tpu.zone}
    return place | {
        "start_time": iso_time(each.began),
        "end_time": iso_time(each.ended),
        "reason": each.reason,
    }


def _tell_unknown(unknown: Sequence[Unknown]) -> None:
    """Those with one TPU and one reason share a line, the longest first."""
    alike: dict[tuple[str, str], list[Unknown]] = {}
    for each in sorted(unknown, key=lambda each: each.began - each.ended):
        alike.setdefault((each.tpu.name if each.tpu else "Any TPU", each.reason), []).append(each)
    if alike:
        say("\nNot known:")
    for (name, reason), (longest, *others) in list(alike.items())[:_UNKNOWNS_TOLD]:
        more = f", and {plural(len(others), 'shorter period')}" if others else ""
        length = time_left(longest.ended - longest.began)
        say(f"  {name}, for {length} from {clock_time(longest.began)}{more}: {reason}.")
    if len(alike) > _UNKNOWNS_TOLD:
        say(f"  And {len(alike) - _UNKNOWNS_TOLD} more, which --format json lists.")
