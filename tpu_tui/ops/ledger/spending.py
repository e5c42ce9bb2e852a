"""What a period cost, from the runs' records, the team's, the listings and the history. Everything blocks.

These overlap, so each TPU's time is cut at every edge, and each piece is counted once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet.owners import owner_in, owner_label
from tpu_tui.model import Ref, is_request
from tpu_tui.ops.costs import Billed, Period, Spend, billed_for, outside, total
from tpu_tui.ops.ledger.index import RunIndex
from tpu_tui.ops.ledger.rows import is_open
from tpu_tui.ops.ledger.team import TeamRun
from tpu_tui.ops.records import history, uptime
from tpu_tui.ops.records.history import Event
from tpu_tui.ops.records.runs import Run
from tpu_tui.ops.records.saved_specs import asked_specs
from tpu_tui.ops.records.sightings import last_sighting
from tpu_tui.ops.session import Session

_TOO_SHORT_TO_NAME = 300.0  # seconds
_UNWATCHED = "nothing watched it, and it may have been up"
_COMES_UP = ("created", "started")
_GOES_DOWN = ("deleted", "stopped", "preempted", "expired")
# The first of these that covers a piece has it. "held": up for a run that is not going. "told": by history.
Source = Literal["attempt", "held", "watched", "up", "told", "idle"]
_SOURCES: tuple[Source, ...] = ("attempt", "held", "watched", "up", "told", "idle")


class Claim(NamedTuple):
    source: Source
    billed: Billed
    owner: str = ""
    run: tuple[str, str] = ("", "")  # its id and name
    unsure: bool = False


class Charge(NamedTuple):
    tpu: Ref
    run: str  # its id; empty if no run had the TPU then
    run_name: str
    owner: str
    seconds: float
    spend: Spend | None
    idle: bool


class Unknown(NamedTuple):
    began: float
    ended: float
    reason: str
    tpu: Ref | None = None


class Sum(NamedTuple):
    seconds: float
    spend: Spend
    idle_seconds: float
    idle: Spend


class Spending(NamedTuple):
    since: float
    until: float
    charges: list[Charge]
    unknown: list[Unknown]

    @property
    def whole(self) -> Sum:
        return _sum(self.charges)

    def by(self, key: Callable[[Charge], tuple[str, ...]]) -> dict[tuple[str, ...], Sum]:
        """The dearest first."""
        groups = defaultdict(list)
        for charge in self.charges:
            groups[key(charge)].append(charge)
        sums = {name: _sum(charges) for name, charges in sorted(groups.items())}
        return dict(sorted(sums.items(), key=lambda pair: -pair[1].spend.dollars))


def _sum(charges: Sequence[Charge]) -> Sum:
    def spend(part: Sequence[Charge]) -> Spend:
        unpriced = {charge.tpu for charge in part if charge.spend is None}
        return total(charge.spend for charge in part if charge.spend)._replace(unpriced=len(unpriced))

    idle = [charge for charge in charges if charge.idle]
    return Sum(
        sum(each.seconds for each in charges), spend(charges), sum(each.seconds for each in idle), spend(idle)
    )


def spending(session: Session, index: RunIndex, since: float, team: Sequence[TeamRun] = ()) -> Spending:
    """It asks the cloud nothing, so list first."""
    settings, now = session.settings, session.clock.now()
    events: dict[Ref, list[Event]] = defaultdict(list)
    for event in history.read(settings):
        if event.event in (*_COMES_UP, *_GOES_DOWN) and not event.noticed:  # those are dated by the look
            events[event.ref].append(event)
    runs, spans = index.records(since), uptime.read(settings, since)
    people = (*(run.row.owner for run in team), session.owner, *(run.spec.owner for run in runs))
    owners = {owner_label(owner): owner for owner in people}
    found = [
        *(each for run in team for each in _of_team(run, now)),
        *(each for run in runs for each in _of_run(index, run, now)),
        *(each for span in spans if span.name for each in _of_span(span, events, owners, now)),
        *(each for ref, told in events.items() for each in _of_history(session, ref, told, since, now)),
    ]
    places: dict[Ref, list[Claim | Unknown]] = defaultdict(list)
    for each in found:
        places[each.tpu or Ref("", "") if isinstance(each, Unknown) else _place(each)].append(each)
    charges: list[Charge] = []
    unknown = _unlisted(spans, (since, now))
    unknown += [
        Unknown(max(run.row.created, since), now, f"run {run.row.id} is left out: {run.row.reason}")
        for run in team
        if run.status is None
    ]
    for ref, about in places.items():
        if not settings.zones or ref.zone in settings.zones:
            pieces = list(_pieces([each for each in about if isinstance(each, Claim)], (since, now)))
            charges += [_charge(session, claim, idle) for claim, idle in pieces]
            doubts = [each for each in about if isinstance(each, Unknown)]
            unknown += _in_doubt(session, [claim for claim, _ in pieces], doubts, events[ref], (since, now))
    return Spending(since, now, charges, sorted(unknown, key=lambda each: (each.began, each.ended)))


# What each record claims, and what it leaves in doubt.


def _of_run(index: RunIndex, run: Run, now: float) -> Iterator[Claim | Unknown]:
    spec, standing = run.spec, index.standing(run)
    until, billed = standing.known_until, billed_for(run, standing.known_until)
    attempts = [(each.began, each.ended or until) for each in run.status.attempts if each.start]
    only_watches = spec.origin == "babysit" and not spec.command  # so it cannot say what the TPU did
    named = (run.id, spec.name) if spec.command else ("", "")
    for each in billed:
        yield from _with_attempts(
            Claim("watched" if only_watches else "held", each, spec.owner, named), attempts
        )
    if is_open(run, standing) and not standing.watched:
        seen, zone = last_sighting(run), run.status.machine.zone
        tpu = Ref(billed[-1].zone, billed[-1].name) if billed else Ref(zone, spec.name)
        yield Unknown(until, (seen and seen.over_by) or now, _UNWATCHED, tpu)


def _of_team(run: TeamRun, now: float) -> Iterator[Claim | Unknown]:
    if (status := run.status) is None:
        return

    def until_last_heard(began: float, ended: float) -> Period:
        return began, run.until if status.open and ended >= status.until else min(ended, run.until)

    attempts = [until_last_heard(each.began, each.ended) for each in status.attempts if each.cause != "setup"]
    for stay in status.stays:
        for period in stay.periods:
            tpu = (stay.name, stay.zone, stay.accelerator_type, stay.scheduling, stay.slices)
            billed = Billed("", *tpu, *until_last_heard(*period))
            yield from _with_attempts(
                Claim("held", billed, status.owner, (run.row.id, status.name)), attempts
            )
    place = Ref(status.zone, status.tpu or status.name)
    if status.open and not run.row.watched:
        yield Unknown(run.until, status.over_by or now, _UNWATCHED, place)
    if status.cut_before:
        yield Unknown(status.created, status.cut_before, "its run had too many attempts to publish", place)


def _with_attempts(claim: Claim, attempts: Iterable[Period]) -> Iterator[Claim]:
    yield claim
    billed = claim.billed
    for began, ended in attempts:
        if (start := max(began, billed.began)) < (end := min(ended, billed.ended)):
            yield claim._replace(source="attempt", billed=billed._replace(began=start, ended=end))


def _of_span(
    span: uptime.Span, events: dict[Ref, list[Event]], owners: dict[str, str], now: float
) -> Iterator[Claim | Unknown]:
    ref, end = Ref(span.zone, span.name), span.seen
    told = events.get(ref, [])
    if span.kind == "up":
        over_by = span.over_by or now
        if ends := [each.time for each in told if each.event in _GOES_DOWN and end <= each.time <= over_by]:
            end = ends[0]
        elif span.over_by is None and now - end < _TOO_SHORT_TO_NAME:
            end = now
        else:
            what = "it went at some time in this" if span.over_by else "it has not been seen since"
            yield Unknown(end, over_by, what, ref)
    stops = [
        (one.time, other.time)
        for one, other in pairwise(told)
        if (one.event, other.event) == ("stopped", "started")
    ]
    for period in outside((span.began, end), stops):
        billed = Billed("", span.name, span.zone, span.accelerator_type, span.scheduling, span.share, *period)
        yield Claim(
            "up" if span.kind == "up" else "idle",
            billed,
            owners.get(span.owner) or owner_in(span.owner),
            unsure=span.unsure,
        )


def _of_history(
    session: Session, ref: Ref, told: Sequence[Event], since: float, now: float
) -> Iterator[Claim | Unknown]:
    """For a TPU that our own commands made and ended with no listing in between."""
    for first, then in pairwise(told):
        if first.event in _COMES_UP and then.event in _GOES_DOWN and then.time > since:
            try:
                saved = session.saved.get(ref) or asked_specs(session.settings).get(ref)
            except TpuTuiError:
                saved = None
            # A request may have waited, unbilled, for any part of that time.
            if saved and not is_request(saved.spec.kind):
                what = (saved.spec.accelerator_type, saved.spec.scheduling, 1)
                yield Claim("told", Billed("", ref.name, ref.zone, *what, first.time, then.time))


def _unlisted(spans: Iterable[uptime.Span], period: Period) -> list[Unknown]:
    listed = [(span.began, max(span.seen, span.began + 1)) for span in spans if span.kind == "listed"]
    reason = "nothing listed the project, so a TPU that came and went is missed unless tpu-tui made it"
    return [Unknown(*gap, reason) for gap in outside(period, listed) if gap[1] - gap[0] >= uptime.LONG_GAP]


# One TPU's time.


def _place(claim: Claim) -> Ref:
    return Ref(claim.billed.zone, claim.billed.name)


def _pieces(claims: Sequence[Claim], period: Period) -> Iterator[tuple[Claim, bool]]:
    """Who has each piece of `period`, and whether the TPU was idle in it."""
    since, until = period
    waiting = sorted(claims, key=lambda claim: -claim.billed.began)
    edges = {
        min(max(edge, since), until) for claim in claims for edge in (claim.billed.began, claim.billed.ended)
    }
    going: list[Claim] = []
    for began, ended in pairwise(sorted(edges)):
        while waiting and waiting[-1].billed.began <= began:
            going.append(waiting.pop())
        going = [claim for claim in going if claim.billed.ended >= ended]
        first = min(reversed(going), key=lambda claim: _SOURCES.index(claim.source), default=None)
        if first is None or first.source == "idle":
            continue
        slices = {
            source: sum(c.billed.slices for c in going if c.source == source) for source in ("up", "idle")
        }
        count = slices["up"] if first.source == "up" else first.billed.slices
        idle = first.source == "held" or (first.source != "attempt" and slices["idle"] >= count)
        yield first._replace(billed=first.billed._replace(slices=count, began=began, ended=ended)), idle


def _charge(session: Session, claim: Claim, idle: bool) -> Charge:
    billed = claim.billed
    spend = billed.spend(session.settings)
    if spend and claim.unsure:
        spend = spend._replace(at_most=True)
    return Charge(_place(claim), *claim.run, claim.owner, billed.ended - billed.began, spend, idle)


def _in_doubt(
    session: Session,
    pieces: Sequence[Claim],
    doubts: Sequence[Unknown],
    told: Sequence[Event],
    period: Period,
) -> list[Unknown]:
    found: list[Unknown] = []
    for piece in pieces:
        billed = piece.billed
        if billed.spend(session.settings) is None:
            reason = f"{billed.accelerator_type} has no known price there; set one with `prices`"
        elif piece.unsure:
            reason = "counted as up, though it may have been stopped from elsewhere"
        else:
            continue
        joins = found and (found[-1].ended, found[-1].reason) == (billed.began, reason)
        found.append(
            Unknown(found.pop().began if joins else billed.began, billed.ended, reason, _place(piece))
        )
    taken = [(piece.billed.began, piece.billed.ended) for piece in pieces]
    for doubt in doubts:
        ends = [each.time for each in told if each.event in _GOES_DOWN and each.time >= doubt.began]
        rest = outside((max(doubt.began, period[0]), min(doubt.ended, *ends, period[1])), taken)
        found += [
            doubt._replace(began=began, ended=ended)
            for began, ended in rest
            if ended - began >= _TOO_SHORT_TO_NAME
        ]
        taken += rest
    return found
