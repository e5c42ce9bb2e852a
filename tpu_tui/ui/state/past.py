"""The project's history as the screen shows it, and the recap of what happened while the app was shut."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.monitoring.noticer import BAD_EVENTS, Recap, clock_time, outcomes_told_once, summed_up
from tpu_tui.ops.records import history
from tpu_tui.ops.records.history import Event
from tpu_tui.settings import Settings
from tpu_tui.text import one_line, plural
from tpu_tui.ui.spans import Span

if TYPE_CHECKING:  # the first frame needs no run
    from tpu_tui.ops.ledger.rows import RunRow
    from tpu_tui.ops.monitoring.audit_trail import Answers

_NOTE_OPEN_SECONDS = 60
_SAME_END_WITHIN = 3600  # by which an event can trail the end that a run's record gives
_MOST_NAMED = 3
_LOOKS = {"finished": ("✓", "good"), "failed": ("✗", "bad"), "killed": ("■", "plain")}
_OF_EVENT = {"run_finished": "finished", "run_failed": "failed", "run_killed": "killed"}
_OF_STATE = {"finished": "finished", "failed": "failed", "ended": "failed", "killed": "killed"}


class Outcome(NamedTuple):
    word: str
    name: str  # its sweep's, if it has one
    cause: str = ""


class Summary(NamedTuple):
    since: str  # a clock time
    wordings: tuple[tuple[Span, ...], ...]  # each shorter than the one before, and each complete


class Past:
    """`read` and `leave` block. They replace whole values, so the screen may look while they run."""

    def __init__(self) -> None:
        self.events: Sequence[Event] = ()  # newest first
        self.summary: Summary | None = None
        self.summary_seen = False
        self.caught_up: float | None = None  # when the first listing had been compared with the last one
        self._by_ref: dict[Ref, list[Event]] = {}
        self._recap: Recap | None = None
        self._read_from: object = None
        self._summed_from: tuple[Sequence[Event], Sequence[RunRow]] = ((), ())
        self._noted_open = time.monotonic()

    @cached_property
    def audit_answers(self) -> "Answers":
        from tpu_tui.ops.monitoring.audit_trail import Answers

        return Answers()

    def about(self, tpu: Tpu) -> Sequence[Event]:
        """Newest first. A request's story includes its nodes', and a node's its request's."""
        refs = {*tpu.refs, Ref(tpu.zone, tpu.queued_resource)}
        found = [self._by_ref[ref] for ref in refs if ref in self._by_ref]
        if len(found) == 1:
            return found[0]
        return sorted((event for events in found for event in events), key=lambda event: -event.time)

    def last_open(self, settings: Settings) -> float:
        self._recap = self._recap or Recap(settings)
        return self._recap.since

    def read(self, settings: Settings, runs: Sequence["RunRow"]) -> None:
        since = self.last_open(settings)
        if time.monotonic() - self._noted_open > _NOTE_OPEN_SECONDS:
            self._noted_open = time.monotonic()
            self.leave()
        if (source := history.revision(settings)) != self._read_from:
            events = history.read(settings)[::-1]
            by_ref = defaultdict(list)
            for event in events:
                by_ref[event.ref].append(event)
            self.events, self._by_ref, self._read_from = events, dict(by_ref), source
        if self.summary_seen or (self.events is self._summed_from[0] and runs is self._summed_from[1]):
            return
        self._summed_from = (self.events, runs)
        # A run's end in the night is recorded when it is first sampled, but bears its own time.
        until = self.caught_up or time.time()
        missed = [event for event in reversed(self.events) if since <= event.time <= until]
        ended = [row for row in runs if row.state in _OF_STATE and since <= (row.ended or 0) <= until]
        wordings = recap_of(missed, ended)
        self.summary = Summary(clock_time(since), wordings) if wordings[0] else None

    def leave(self) -> None:
        """An app that never saw the fleet has told the user nothing, so it does not count as a visit."""
        if self._recap and self.caught_up:
            self._recap.still_open()


def recap_of(events: Sequence[Event], ended: Sequence["RunRow"]) -> tuple[tuple[Span, ...], ...]:
    """The outcomes, then the troubles, then the rest: with causes, with names, and as bare counts."""
    events = outcomes_told_once(events)
    outcomes = [Outcome(_OF_STATE[row.state], row.sweep or row.name, row.reason) for row in ended]
    ends = defaultdict(list)
    for row in ended:
        for name in {row.name, row.tpu}:
            ends[name].append((row.started or row.created, (row.ended or 0) + _SAME_END_WITHIN))
    for event in events:  # of runs that have no record here
        if event.event in _OF_EVENT and not any(a <= event.time <= b for a, b in ends[event.name]):
            outcomes.append(Outcome(_OF_EVENT[event.event], event.name))
    others = [event for event in events if event.event not in _OF_EVENT]
    troubles = [event for event in others if event.event in BAD_EVENTS]
    rest = [event for event in others if event.event not in BAD_EVENTS]

    def wording(*, named: bool, causes: bool) -> tuple[Span, ...]:
        parts = list(_outcome_spans(outcomes, named=named, causes=causes))
        parts += [Span(summed_up(troubles, named=named), "warn"), Span(summed_up(rest, named=named), "muted")]
        return tuple(part for part in parts if part.text)

    return (
        wording(named=True, causes=True),
        wording(named=True, causes=False),
        wording(named=False, causes=False),
    )


def _outcome_spans(outcomes: Sequence[Outcome], *, named: bool, causes: bool) -> Iterator[Span]:
    for word, (symbol, tone) in _LOOKS.items():
        if not (found := [each for each in outcomes if each.word == word]):
            continue
        text, names = f"{symbol} {plural(len(found), 'run')} {word}", Counter(each.name for each in found)
        if named and len(names) <= _MOST_NAMED:
            several = len(names) > 1
            text += ": " + ", ".join(
                f"{name} ×{n}" if several and n > 1 else name for name, n in names.items()
            )
        if causes and word != "finished" and len(why := {each.cause for each in found}) == 1 and all(why):
            text += f" ({one_line(why.pop())})"
        yield Span(text, f"{tone} bold")
