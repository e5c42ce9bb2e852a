"""The history with the audit log merged in: who did each thing, and what this machine never saw."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tpu_tui import clock
from tpu_tui.cloud.audit import MOST_PAGES, Call, Found
from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet.poller import in_background
from tpu_tui.fleet.select import fits, is_glob, split_pattern
from tpu_tui.model import Ref, Tpu, api_of
from tpu_tui.ops.monitoring.noticer import clock_time
from tpu_tui.ops.records.history import Event
from tpu_tui.ops.session import Session
from tpu_tui.settings import region_of
from tpu_tui.text import plural

GOOGLE = "Google"
_USUAL_SPAN = 30 * 86400
_LONGEST_SPAN = 400 * 86400  # Google keeps no more
_SLACK = 60.0  # by which an entry can be dated after what it tells of
_SAME_MOMENT = 15.0  # within which Google's clock and ours do not settle an order
_AT_ONCE = 120.0  # within which each worker of a TPU has its entry, and a job tells of an update
_SOON = 900.0  # within which a job tries a failed call again, or tells of it
_UP = ("created", "started", "restarted", "recovered")
_DOWN = ("deleted", "stopped", "terminated", "preempted", "expired")
_ALSO_TOLD_AS = {"terminated": ("preempted", "expired"), "restarted": ("recovered",)}
_NOUNS = {"node": "", "queued_resource": "the queued resource ", "instance": "the VM ", "slice": "the slice "}
_VERBS = {
    "created": "create",
    "deleted": "delete",
    "stopped": "stop",
    "started": "start",
    "updated": "update",
}
_GOOGLES_WORDS = {
    "terminated": "Google ended {}",
    "preempted": "Google preempted {}",
    "restarted": "Google restarted {}",
    "expired": "Google ended {} at its time limit",
}
_CAUSES = {"hostError": "host error", "terminateOnHostMaintenance": "maintenance", "resize": "resized"}


class Line(NamedTuple):
    time: float
    zone: str
    name: str
    event: str
    message: str
    by: str = ""
    source: Literal["local", "audit", "both"] = "local"


class Trail(NamedTuple):
    lines: list[Line]  # oldest first
    strangers: list[str]  # VMs and groups that were left out, since nothing shows that they are TPUs


class AuditQuery:
    """What became of some TPUs. `listed` tells which names belong together, and which VMs are TPUs."""

    def __init__(
        self, session: Session, patterns: Sequence[str], listed: Iterable[Tpu], since: float | None = None
    ) -> None:
        self._session, self._listed = session, list(listed)
        self._patterns = [split_pattern(pattern) for pattern in patterns]
        self._kin: dict[Ref, set[Ref]] = defaultdict(set)  # a request's nodes, and a node's request
        for tpu in self._listed:
            for name in filter(None, (tpu.queued_resource, *tpu.node_names)):
                self._kin[tpu.ref].add(Ref(tpu.zone, name))
                self._kin[Ref(tpu.zone, name)].add(tpu.ref)
        self._meant = [tpu for tpu in self._listed if patterns and self._is_about(tpu.ref)]
        self._shown_from = since or 0.0
        if since is None:  # far enough back to tell who created those that were named
            births = (tpu.created - _SOON for tpu in self._meant if tpu.created)
            since = min([time.time() - _USUAL_SPAN, *births])
        self.since = max(since, time.time() - _LONGEST_SPAN)

    def ask(self) -> Found:
        """The only call here that costs any of the project's quota."""
        names = [_sought(name) for _, name in self._patterns]
        for tpu in self._meant:
            vms = (worker.name for worker in tpu.workers if tpu.kind == "slice")
            others = (tpu.name, tpu.queued_resource, *tpu.node_names, *vms)
            names += [name for name in others if name and not name.startswith(tuple(names))]
        zones = [zone for zone, _ in self._patterns]
        try:
            audit = self._session.audit
        except TpuTuiError as error:
            return Found(problem=error)
        where = zones if zones and all(zones) else self._session.settings.zones
        return audit.search(names, where, self.since + _skew())

    def trail(self, events: Sequence[Event], found: Found) -> Trail:
        """`events` is the whole local history, oldest first."""
        known = {tpu.ref for tpu in self._listed} | {event.ref for event in events}
        known |= {call.ref for call in found.calls if call.makes_tpu}
        deeds = [deed for deed in _deeds(found.calls, self._listed, known) if self._is_about(deed.ref)]
        named = {name for _, name in self._patterns}
        strangers = {
            deed.ref
            for deed in deeds
            if api_of(deed.call.kind) == "compute" and deed.ref not in known and deed.ref.name not in named
        }
        deeds = [deed for deed in deeds if deed.ref not in strangers]
        meant = set(filter(self._is_about, {event.ref for event in events}))
        events = [event for event in events if event.ref in meant]
        repeats = _repeats(events, deeds, self._kin)
        merged = set(repeats.values())
        lines = [deed.line() for deed in deeds if deed not in merged]
        for event in events:
            line = Line(event.time, *event.ref, event.event, event.message)
            if deed := repeats.get(event):
                lines.append(line._replace(time=deed.call.time, by=deed.by, source="both"))
            elif event.time >= self._shown_from:
                lines.append(line)
        return Trail(sorted(lines, key=lambda line: line.time), sorted({ref.name for ref in strangers}))

    def _is_about(self, ref: Ref) -> bool:
        def is_in(zone: str) -> bool:
            return ref.zone in (zone, region_of(zone))

        if (zones := self._session.settings.zones) and not any(map(is_in, zones)):
            return False
        tpus = [Tpu("", *each) for each in (ref, *self._kin.get(ref, ()))]
        names = [name for zone, name in self._patterns if not zone or is_in(zone)]
        return not self._patterns or any(fits(tpu, name) for tpu in tpus for name in names)


def shortfall(found: Found) -> TpuTuiError | None:
    """Why the trail is not whole, and how much of it is."""
    if found.problem is None:
        return None
    if found.calls:
        extent = f"Entries before {clock_time(found.calls[0].time)} may be missing."
    else:
        extent = "Only this machine's history is shown."
    return TpuTuiError(f"{extent} {found.problem.message}", found.problem.hint)


def _skew() -> float:
    """The history is dated by this machine's clock, and the log by Google's."""
    return clock.now() - time.time()


def _sought(pattern: str) -> str:
    """What the search can look for, of a name, a glob or the number that ends a name."""
    pieces = re.split(r"\[.*\]|[^A-Za-z0-9_.~+%-]", pattern)
    if pieces[0] and not pattern.isdigit():
        return pieces[0]
    return "*" + (max(pieces, key=len) if is_glob(pattern) or pattern.isdigit() else "")


# From calls, about VMs and groups too, to what was done to each TPU.


@dataclass(eq=False)
class _Deed:
    ref: Ref  # of the TPU, which for one of a slice's VMs is the slice
    calls: list[Call]

    @property
    def call(self) -> Call:
        return self.calls[0]

    @property
    def failed(self) -> bool:
        return self.call.outcome == "failed"

    @property
    def event(self) -> str:
        return "failed" if self.failed else self.call.event

    @property
    def by(self) -> str:
        if self.call.method == "guestTerminate":  # Google only reports it
            return ""
        return GOOGLE if self.call.by_google else max(call.by for call in self.calls)

    def goes_on_with(self, call: Call) -> bool:
        """Whether that is the same thing once more: for another worker, as a retry, or as its last entry."""
        last = self.calls[-1]
        if last.by_google and call.by_google:
            same = last.event == call.event or {last.event, call.event} == {"terminated", "preempted"}
            return same and call.time - last.ended <= _AT_ONCE
        alike = (last.event, last.kind, last.by) == (call.event, call.kind, call.by)
        if not alike or self.failed != (call.outcome == "failed"):
            return False
        if self.failed:
            return call.time - last.ended <= _SOON
        twice = last.operation and call.operation and (last.ref, last.method) == (call.ref, call.method)
        return not twice and call.time - last.ended <= _AT_ONCE

    def line(self) -> Line:
        return Line(self.call.time, *self.ref, self.event, self._words(), self.by, "audit")

    def _words(self) -> str:
        call, last = self.call, self.calls[-1]
        what, verb = _NOUNS[call.kind] + self.ref.name, _VERBS.get(call.event, call.event)
        if call.ref.name != self.ref.name:
            vms = {each.ref.name for each in self.calls}
            what = f"{f'{len(vms)} VMs' if len(vms) > 1 else f'the VM {call.ref.name}'} of {self.ref.name}"
        if self.failed:
            times = f" ({plural(len(self.calls), 'call')})" if len(self.calls) > 1 else ""
            return f"Could not {verb} {what}{times}. {last.detail}".strip()
        if call.method == "guestTerminate":
            return f"Shut down {what}, from inside."
        if last.outcome == "open" and call.event not in _GOOGLES_WORDS:
            return f"Asked to {verb} {what}. No outcome is logged yet."
        words = _GOOGLES_WORDS.get(call.event, f"{call.event.capitalize()} {{}}").format(what)
        cause = f"reason: {call.detail}" if call.detail else _CAUSES.get(call.method)
        return f"{words} ({cause})." if cause else f"{words}."


def _deeds(calls: Sequence[Call], listed: Sequence[Tpu], known: set[Ref]) -> list[_Deed]:
    slices = _slices_of_vms(calls, listed, known)
    zones = {Ref(region_of(ref.zone), ref.name): ref for ref in (*sorted(known), *slices.values())}
    deeds: list[_Deed] = []
    latest: dict[Ref, _Deed] = {}
    for call in calls:
        ref = {"instance": slices, "slice": zones}.get(call.kind, {}).get(call.ref, call.ref)
        if ref in latest and latest[ref].goes_on_with(call):
            latest[ref].calls.append(call)
        else:
            latest[ref] = _Deed(ref, [call])
            deeds.append(latest[ref])
    return deeds


def _slices_of_vms(calls: Sequence[Call], listed: Sequence[Tpu], known: set[Ref]) -> dict[Ref, Ref]:
    """A group adds four letters to its name for each VM. So may a person, who then creates the VM too."""
    slices = [tpu for tpu in listed if tpu.kind == "slice"]
    groups = {tpu.ref for tpu in slices} | {call.ref for call in calls if call.kind == "slice"}
    vms = [call for call in calls if call.kind == "instance"]
    loners = known | {call.ref for call in vms if call.event == "created"}
    found = {}
    for zone, name in {call.ref for call in vms} - loners:
        group = re.sub(r"-[a-z0-9]{4}$", "", name)
        if group != name and groups & {Ref(zone, group), Ref(region_of(zone), group)}:
            found[Ref(zone, name)] = Ref(zone, group)
    return found | {Ref(tpu.zone, worker.name): tpu.ref for tpu in slices for worker in tpu.workers}


# Which local event repeats which deed.


def _repeats(events: Sequence[Event], deeds: Sequence[_Deed], kin: dict[Ref, set[Ref]]) -> dict[Event, _Deed]:
    """One to one, the nearest in time first."""
    skew = _skew()
    stories: dict[Ref, list[tuple[float, Event | _Deed]]] = defaultdict(list)
    moments: list[tuple[float, Event | _Deed]] = [(event.time + skew, event) for event in events]
    moments += [(deed.call.time, deed) for deed in deeds]
    for moment, each in sorted(moments, key=lambda pair: pair[0]):
        for ref in {each.ref, *kin.get(each.ref, ())}:
            stories[ref].append((moment, each))
    pairs = [
        (distance, event, deed)
        for ref, story in stories.items()
        for position, (_, event) in enumerate(story)
        if isinstance(event, Event) and event.ref == ref
        for distance, deed in _candidates(event, story, position)
    ]
    repeats: dict[Event, _Deed] = {}
    taken: set[_Deed] = set()
    for _, event, deed in sorted(pairs, key=lambda pair: pair[0]):
        if event not in repeats and deed not in taken:
            repeats[event] = deed
            taken.add(deed)
    return repeats


def _candidates(
    event: Event, story: Sequence[tuple[float, Event | _Deed]], position: int
) -> Iterator[tuple[float, _Deed]]:
    """We may learn of a thing hours later, but not once it has been undone: that may be a namesake's."""
    told = story[position][0]
    undoing = _DOWN if event.event in _UP else _UP if event.event in _DOWN else ()
    for later in range(position + 1, len(story)):
        moment, other = story[later]
        if moment > told + _SLACK:
            break
        if isinstance(other, _Deed) and _tells_of(event, other):
            yield moment - told, other
    earliest = 0.0
    for earlier in reversed(range(position)):
        moment, other = story[earlier]
        if moment < earliest:
            break
        if other.event in undoing and moment < told - _SAME_MOMENT:
            earliest = max(earliest, moment - _SAME_MOMENT)
        elif isinstance(other, _Deed):
            since_its_end = max(0.0, told - other.calls[-1].ended)
            if not undoing and since_its_end > (_SOON if event.event == "failed" else _AT_ONCE):
                break
            if _tells_of(event, other):
                yield since_its_end, other


def _tells_of(event: Event, deed: _Deed) -> bool:
    if deed.failed:  # a job fails for many reasons, so it must quote this one
        quoted = (call.detail[:40] in event.message for call in deed.calls if call.detail)
        return event.event == "failed" and any(quoted)
    return event.event in (deed.event, *_ALSO_TOLD_AS.get(deed.event, ()))


# Asking at the press of a key.


_FRESH_SECONDS = 60
_CALLS_A_MINUTE = 15  # of the project's 60; the noticer may take 20 more


class Asked(NamedTuple):
    at: float  # by `clock.now`
    answer: Future[Found]

    @property
    def cost(self) -> int:
        done = self.answer.done() and not self.answer.exception()
        return self.answer.result().pages if done else MOST_PAGES


class Answers:
    """Each is kept for a minute, a refusal too, so that no key can use up the project's quota."""

    def __init__(self) -> None:
        self._asked: dict[Ref, Asked] = {}

    def about(self, ref: Ref, query: AuditQuery) -> Asked:
        now = clock.now()
        self._asked = {
            each: asked
            for each, asked in self._asked.items()
            if now - asked.at < _FRESH_SECONDS or not asked.answer.done()
        }
        if ref not in self._asked:
            if sum(asked.cost for asked in self._asked.values()) + MOST_PAGES > _CALLS_A_MINUTE:
                raise TpuTuiError(
                    "This app has had its share of the project's 60 reads of the audit log a minute.",
                    "Try again in a minute, or see every TPU at once: tpu-tui history --audit",
                )
            self._asked[ref] = Asked(now, in_background(query.ask))
        return self._asked[ref]
