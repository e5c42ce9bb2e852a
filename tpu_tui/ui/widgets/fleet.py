"""The table of TPUs."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from rich.cells import cell_len

from tpu_tui.fleet.details import address, age
from tpu_tui.fleet.select import depends_on_use, matcher
from tpu_tui.model import FLEX_START, Phase, Ref, Tpu
from tpu_tui.text import natural_key
from tpu_tui.ui.spans import Paragraph, Span, with_keys
from tpu_tui.ui.state.fleet import ABSENT, FleetState
from tpu_tui.ui.widgets.bars import set_border
from tpu_tui.ui.widgets.looks import block, doing, first_name, health_span, idle_span, joined, state_span
from tpu_tui.ui.widgets.table import Column, MainTable

# The fleet table's columns.


BY_SAMPLES = ("USE", "OWNER", "ACTIVITY")  # a new sample can change their order
_RUN_ORDER = ("failed", "lost", "ended", "running", "killed", "replaced", "finished")
_PROGRESS_BAR = re.compile(r"\|?[\u2500-\u259f]{2,} *\|?")  # it would push the numbers out of sight
_NOTHING = Span("")
_UNKNOWN = Span("?", "muted")


def fleet_columns(state: FleetState, dropped: Callable[[str], bool] = lambda _: False) -> list[Column[Tpu]]:
    """`dropped` says whether a column, by its title, has had to give way."""

    def scheduling(tpu: Tpu) -> Span:
        return Span(tpu.scheduling, "teal" if tpu.interruptible or tpu.scheduling == FLEX_START else "muted")

    def use_order(tpu: Tpu) -> float | None:
        """The longest idle, then the least busy."""
        sample = state.activity_of(tpu)
        if sample and (idle := sample.idle_seconds) is not None:
            return -1 - idle
        return sample.duty if sample else None

    def cost_order(tpu: Tpu) -> float | None:
        return price.per_hour if (price := state.cost_of(tpu)) else None

    def owner_order(tpu: Tpu) -> tuple[bool, str] | None:
        """The user's own first."""
        return (not owner.mine, owner.name) if (owner := state.owner_of(tpu)) else None

    def activity_cell(tpu: Tpu) -> list[Span]:
        terse, sample = dropped("USE"), state.activity_of(tpu)
        spans = joined([*doing(state, tpu, terse=terse), *_strays(state, tpu)])
        if sample and sample.last_line and not (terse or state.change_of(tpu)):
            words = _PROGRESS_BAR.sub(" ", sample.last_line[:300]).split()
            spans.append(Span(f" │ {' '.join(words)}", "muted"))
        return spans

    def activity_order(tpu: Tpu) -> tuple[int, str] | None:
        """Failed runs first."""
        sample = state.activity_of(tpu)
        if sample and sample.run in _RUN_ORDER:
            return _RUN_ORDER.index(sample.run), "" if sample.stalled else sample.status.summary
        return (len(_RUN_ORDER), text) if (text := activity(state, tpu).text) else None

    return [
        Column("NAME", lambda t: Span(t.name, "plain bold"), 0, most=32, key=lambda t: natural_key(t.name)),
        Column("ZONE", lambda t: Span(t.zone, "muted"), 5),
        Column("TYPE", lambda t: Span(t.accelerator_type), 3, key=lambda t: natural_key(t.accelerator_type)),
        Column("STATE", lambda t: listed_state(state, t), 0, least=11, key=lambda t: t.state),
        Column("HEALTH", health_span, 1, least=9),
        Column("SCHED", scheduling, 6),
        Column("VMS", lambda t: Span(str(t.worker_count or "")), 9, right=True, key=lambda t: t.worker_count),
        Column("RUNTIME", lambda t: Span(t.runtime_version, "muted"), 11, most=24),
        Column("AGE", lambda t: Span(age(t), "muted"), 8, right=True, key=lambda t: -(t.created or 0)),
        Column("IP", lambda t: Span(address(t), "muted"), 10, key=lambda t: natural_key(address(t))),
        Column("~$/H", lambda t: cost_span(state, t), 4, right=True, key=cost_order),
        Column("USE", lambda t: _use(state, t), 2, least=8, key=use_order),
        Column("OWNER", lambda t: _owner(state, t), 6, most=14, key=owner_order, shrinks=True),
        Column("LOCK", lambda t: lock_span(state, t), 7, most=16, shrinks=True),
        Column("ACTIVITY", activity_cell, 0, least=12, most=72, fills=True, key=activity_order),
    ]


def activity(state: FleetState, tpu: Tpu) -> Span:
    """A job comes first, then the run, then whatever the cloud has to say."""
    parts = [*doing(state, tpu), *_strays(state, tpu)]
    tone = next((part.tone for part in reversed(parts) if part.tone != "muted"), "muted")
    return Span(" · ".join(part.text for part in parts), tone)


def listed_state(state: FleetState, tpu: Tpu) -> Span:
    span = state_span(tpu.state)
    return Span(f"{span.text}?", "muted") if state.snapshot.is_stale(tpu) else span


def lock_span(state: FleetState, tpu: Tpu) -> Span:
    if (held := state.holder(tpu)) is None:
        return _UNKNOWN if state.locks_unknown else _NOTHING
    who = first_name(held.user)
    return Span(f"◆ {who}", "violet") if held.alive else Span(f"◇ {who} (dead)", "muted")


def cost_span(state: FleetState, tpu: Tpu) -> Span:
    if (price := state.cost_of(tpu)) is None:
        return _UNKNOWN
    if price.per_hour:
        return Span(price.short)
    return Span(price.short, "muted") if price.own else _NOTHING


def _owner(state: FleetState, tpu: Tpu) -> Span:
    """Cut to its first character, it still marks other people's TPUs."""
    if (owner := state.owner_of(tpu)) is None:
        return _NOTHING
    return Span(" you", "muted") if owner.mine else Span(f"@{first_name(owner.name)}", "violet")


def _strays(state: FleetState, tpu: Tpu) -> list[Span]:
    if not (sample := state.activity_of(tpu)) or not sample.strays or state.change_of(tpu):
        return []
    first, owner = sample.strays[0], state.owner_of(tpu)
    if owner and owner.is_another_at_work:  # no stray, but a run in another home
        return [Span(f"in use by {first.user}: {first.command[:40]}", "violet")]
    return [Span(f"held by {first.user}'s {first.command[:30]}; free ends it", "warn")]


def _use(state: FleetState, tpu: Tpu) -> Span | list[Span]:
    if tpu.phase is not Phase.READY or tpu.is_request:
        return _NOTHING
    sample = state.activity_of(tpu)
    if idle := idle_span(sample):
        return idle
    if sample is None or sample.duty is None:
        return _UNKNOWN
    return [Span(block(sample.duty), "bad" if sample.stalled else "good"), Span(f" {sample.duty:.0f}%")]


# The table of TPUs, with its filter and marks.


class FleetTable(MainTable[Tpu]):
    def __init__(self, state: FleetState) -> None:
        super().__init__(fleet_columns(state, self.dropped), self._row_id, id="fleet")
        self.sorted_by = self.columns[0]
        self.all: list[Tpu] = []
        self.spell_out = True  # the cursor's activity, on the lower border
        self._state = state
        self._built_with: object = None
        self._built_from: tuple[object, ...] = ()
        self._shared: set[Ref] = set()  # names that several rows have

    @property
    def targets(self) -> list[Tpu]:
        """What a key acts on: the marked rows that the filter shows, else the cursor's."""
        return self.marked_rows if self.marks else [self.current] if self.current else []

    def marks_of(self, row: Tpu) -> set[Hashable]:
        """With the id in it, a mark never passes to a newer TPU of the same name."""
        return set() if row.state == ABSENT else {(row.kind, row.zone, row.name, row.id)}

    def dimmed(self, row: Tpu) -> bool:
        return self._state.snapshot.is_stale(row)

    def sort_key(self, row: Tpu) -> Any:
        key = super().sort_key(row)
        return None if key is None else (key, natural_key(row.name), row.zone)

    def bring_into_view(self, tpus: Sequence[Tpu]) -> None:
        """Put the cursor on one of these, since the panes follow it."""
        if tpus and not (self.current and _full_id(self.current) in map(_full_id, tpus)):
            self.select(self._row_id(tpus[0]))

    def update(self) -> None:
        state = self._state
        self.empty = self._why_empty()
        source = (state.snapshot.nodes, state.snapshot.queued, state.stand_ins, state.snapshot.live)
        if source != self._built_from:  # quick, since unchanged rows are the same objects
            self._built_from = source
            self._take(state.tpus())
        elif self._outdated():
            self.rebuild()
        else:
            self.redraw()
        # The column is often too narrow for a whole error, so the cursor's row gets the border as well.
        doing = self._cut_activity(self.current) if self.current and self.spell_out else ""
        title = [(f"TPUs ({self.count_of(len(self.rows), len(self.all))})", "bold")]
        set_border(self, title, self.details, doing)

    def _cut_activity(self, tpu: Tpu) -> str:
        """Empty if its cell has room for it. A cell that stands in for the use column has more to hold."""
        text = activity(self._state, tpu).text
        needed = self.columns[-1].text(tpu) if self.dropped("USE") else text
        return text if cell_len(needed) > self.filling_width else ""

    def _outdated(self) -> bool:
        """Whether a sample or a babysitter may have changed which rows show, or their order."""
        by_samples = self.sorted_by is not None and self.sorted_by.title in BY_SAMPLES
        return (
            by_samples or depends_on_use(self.query_text)
        ) and self._built_with != self._state.use_revision

    def _row_id(self, tpu: Tpu) -> object:
        """The name alone where it can be, so that the cursor stays with a TPU through a recreate."""
        return _full_id(tpu) if self._shared and tpu.ref in self._shared else tpu.ref

    def _take(self, tpus: list[Tpu]) -> None:
        names = Counter((tpu.zone, tpu.name) for tpu in tpus)
        shared = {Ref(*name) for name, rows in names.items() if rows > 1}
        was, changed = self.current, shared ^ self._shared
        self.all, self._shared = tpus, shared
        self.rebuild()
        if was and was.ref in changed and _full_id(was) in map(_full_id, tpus):
            self.select(self._row_id(was))
            self.redraw()

    def rebuild(self) -> None:
        self.empty = self._why_empty()
        self._built_with = self._state.use_revision
        fits = matcher(self.query_text, self._state.use_of)
        self.show(list(filter(fits, self.all)) if self.query_text else self.all)

    def _why_empty(self) -> list[Paragraph]:
        state = self._state
        if self.all and self.query_text:
            return [Span("No TPU fits this filter.", "plain bold"), with_keys("`esc` clears it.")]
        if problem := state.problem:
            trying = with_keys("Trying again by itself; `ctrl+r` tries now.")
            if not state.session.settings.project:
                trying = with_keys("`ctrl+o` chooses a project here.")
            return [Span(problem.message, "bad bold"), Span(""), Span(problem.hint), Span(""), trying]
        if not state.snapshot.live:
            return [Span("Asking Google for your TPUs…", "muted")]
        return [
            Span(f"No TPUs here in {state.session.settings.project}.", "plain bold"),
            Span(""),
            with_keys("Press `n` to create one, or `u` to restore one that you deleted."),
        ]


def _full_id(tpu: Tpu) -> tuple[object, ...]:
    return tpu.ref, tpu.kind, tpu.queued_resource
