"""A run's status as the team's bucket holds it.

A command, a variable or a failure's words can carry anything, so none is copied: only known shapes pass.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

from tpu_tui.cloud.team_bucket import LONGEST_RECORD, record_text
from tpu_tui.ops.costs import Period, billed_for
from tpu_tui.ops.ledger.rows import RowState, RunRow, Standing, is_open
from tpu_tui.ops.records.runs import Cause, Run
from tpu_tui.ops.records.sightings import last_sighting
from tpu_tui.remote.deploys.recipes import MASK

FORMAT = 1
FOLDER = "runs/"
HEARTBEAT_SECONDS = 300.0
_END_OF_TIME = 10**10 - 1  # a name counts down to it, so that the newest come first
_NAME = re.compile(rf"{FOLDER}([0-9]{{10}})-([A-Za-z0-9_-]{{1,63}})")
_LONGEST_TEXT = 80
_MOST_VALUES = 8

_SCRIPT = re.compile(
    r"\bpython[0-9.]* (?:-u )?-m ([A-Za-z_][\w.]{0,60})(?!\S)|(?<![^\s/])([\w-]{1,40}\.(?:py|sh))(?![^\s;])"
)
_PLAIN_VALUE = re.compile(r"[\w.+-]{1,12}")
_PLAIN_REASON = re.compile(
    r"worker \d{1,4} (exited with code -?\d{1,3}\b|raised an exception|ended with no sign of success"
    r"|was shut down or rebooted under the run)"
    r"|^(queued|starting|deploying|between attempts|before it could start)$"
    r"|its time is up|it was killed|its (job|deploy) was interrupted|its watch was cancelled"
    r"|nothing watches it|nothing saw how it ended"
)
_REASON_OF_CAUSE: dict[Cause, str] = {
    "setup": "its setup failed",
    "preempted": "it was preempted",
    "stalled": "it stalled",
    "chips": "it could not open the chips",
    "given_up": "its TPU was not to be had again",
    "out_of_time": "it reached its limit",
}


class Attempt(NamedTuple):
    began: float
    ended: float
    cause: Cause  # empty while it is open


class Stay(NamedTuple):
    """The times for which one TPU was billed to the run."""

    name: str
    zone: str
    accelerator_type: str
    scheduling: str
    slices: float
    periods: tuple[Period, ...]


@dataclass(frozen=True)
class Published:
    name: str
    owner: str
    state: RowState
    created: float
    until: float  # when all this was last known to be true
    reason: str = ""
    watched: bool = False  # so it will be written again
    open: bool = False  # whatever ends at `until` was still going then
    over_by: float | None = None  # for an end that nobody saw
    started: float | None = None
    ended: float | None = None
    tpu: str = ""
    zone: str = ""
    accelerator_type: str = ""
    script: str = ""
    commit: str = ""
    dirty: bool = False
    sweep: str = ""
    job: str = ""
    swept: Mapping[str, str] = field(default_factory=dict)
    rerun_of: str = ""
    metrics: Mapping[str, str] = field(default_factory=dict)  # as text, since JSON has no NaN
    diverged: bool = False
    cost: float | None = None
    cost_at_most: bool = False
    attempt_count: int = 0
    attempts: tuple[Attempt, ...] = ()
    stays: tuple[Stay, ...] = ()
    cut_before: float | None = None  # what ended before this was left out, for want of room


def object_name(run_id: str, created: float) -> str:
    return f"{FOLDER}{_END_OF_TIME - int(created):010}-{run_id}"


def id_and_time(name: str) -> tuple[str, float] | None:
    """From an object's name."""
    return (found[2], _END_OF_TIME - int(found[1])) if (found := _NAME.fullmatch(name)) else None


def published(run: Run, row: RunRow, standing: Standing) -> Published:
    status, until, seen = run.status, standing.known_until, last_sighting(run)
    periods = defaultdict(list)
    for each in billed_for(run, until):
        tpu = (each.name, each.zone, each.accelerator_type, each.scheduling, each.slices)
        periods[tpu].append((round(each.began), round(each.ended)))
    last = status.attempts[-1].cause if status.attempts else ""
    cause = status.outcome if status.outcome in _REASON_OF_CAUSE else last
    reason, script = _PLAIN_REASON.search(row.reason), _SCRIPT.search(row.command)
    return Published(
        row.name,
        row.owner,
        row.state,
        row.created,
        round(until),
        reason=reason[0] if reason else _REASON_OF_CAUSE.get(cause, ""),
        watched=row.watched,
        open=is_open(run, standing),
        over_by=seen.over_by if seen and not standing.end_seen else None,
        started=row.started,
        ended=row.ended,
        tpu=row.tpu,
        zone=row.zone,
        accelerator_type=row.accelerator_type,
        script=script[1] or script[2] if script else "",
        commit=row.commit,
        dirty=row.dirty,
        sweep=row.sweep,
        job=row.job,
        swept={name: value if _PLAIN_VALUE.fullmatch(value) else MASK for name, value in row.swept.items()},
        rerun_of=row.rerun_of,
        metrics={name: f"{value:.6g}" for name, value in row.metrics.items()},
        diverged=bool(row.diverged),
        cost=row.cost,
        cost_at_most=row.cost_at_most,
        attempt_count=row.attempts,
        attempts=tuple(
            Attempt(round(each.began), round(each.ended or until), each.cause) for each in status.attempts
        ),
        stays=tuple(Stay(*tpu, tuple(times)) for tpu, times in periods.items()),
    )


def shortened(status: Published) -> Published:
    """With no text too long for a table. Both the writer and the reader see to that."""

    def few(values: Mapping[str, str]) -> dict[str, str]:
        return {name[:32]: value[:16] for name, value in islice(values.items(), _MOST_VALUES)}

    texts: dict[str, Any] = {k: v[:_LONGEST_TEXT] for k, v in vars(status).items() if isinstance(v, str)}
    stays = [Stay._make([*(str(text)[:63] for text in stay[:4]), *stay[4:]]) for stay in status.stays]
    return replace(
        status,
        **texts,
        swept=few(status.swept),
        metrics=few(status.metrics),
        stays=tuple(stays),
    )


def text_of(status: Published) -> str:
    """If it is too long, its oldest times give way."""
    status = shortened(status)
    while len(text := record_text(status, FORMAT)) > LONGEST_RECORD:
        ends = [end for stay in status.stays for _, end in stay.periods]
        ends = sorted([*ends, *(each.ended for each in status.attempts)])
        if not ends:  # a character outside ASCII takes up to 12 bytes
            return record_text(replace(status, swept={}, metrics={}, script="", sweep=""), FORMAT)
        cut = ends[len(ends) // 10]
        stays = [s._replace(periods=tuple(p for p in s.periods if p[1] > cut)) for s in status.stays]
        status = replace(
            status,
            attempts=tuple(each for each in status.attempts if each.ended > cut),
            stays=tuple(stay for stay in stays if stay.periods),
            cut_before=cut,
        )
    return text
