"""The panes that are tables: chips, jobs and reservations."""

import re
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tpu_tui.model import Phase, Tpu
from tpu_tui.ops.records.statuses import UNFINISHED
from tpu_tui.remote.telemetry.readings import Usage, diagnose, percent_used
from tpu_tui.reservations.reservation import Reservation
from tpu_tui.text import short_duration, time_left
from tpu_tui.ui.flows.action import Action, ActionScreen, WhyNot
from tpu_tui.ui.flows.lazy import lock_flows, tpu_flows
from tpu_tui.ui.panes.pane import Pane, not_ready
from tpu_tui.ui.spans import Paragraph, Span, with_keys, worker_tone
from tpu_tui.ui.state.feeds import HISTORY, ChipRow, Feed
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.widgets.looks import JOB_LOOKS, block, blocks
from tpu_tui.ui.widgets.table import Column, Table, fold_mark

if TYPE_CHECKING:  # the first frame needs no job
    from tpu_tui.ops.records.journal import Job

# The dock's tables: chips, jobs and reservations.


def jobs_table(title: Callable[["Job"], list[Span]]) -> Table["Job"]:
    def status(job: "Job") -> Span:
        symbol, tone = JOB_LOOKS[job.status]
        return Span(f"{symbol} {job.status}", tone)

    def took(job: "Job") -> Span:
        seconds = max(progress.took for progress in job.tasks)
        return Span(short_duration(seconds), "muted")

    table = Table["Job"](
        [
            Column("JOB", title, most=40),
            Column("STATUS", status),
            Column("ID", lambda job: Span(job.id, "muted"), 2),
            Column("AGE", lambda job: Span(_since(job.created), "muted"), 1, right=True),
            Column("TOOK", took, 3, right=True),
            Column("DETAIL", lambda job: Span(job.detail), least=24, fills=True),
        ],
        lambda job: job.id,
        id="jobs",
    )
    table.empty = [
        Span("No jobs yet.", "plain bold"),
        Span("Changes run here, and outlive the terminal.", "muted"),
    ]
    return table


def reservations_table() -> Table[Reservation]:
    def state(held: Reservation) -> Span:
        if held.kind == "watch":
            return Span("◉ watching", "good") if held.alive else Span("○ lapsed", "warn")
        if held.alive:
            return Span("● alive" if held.pid else "● held", "good")
        return Span("✗ dead" if held.pid else "✗ expired", "bad")

    def expiry(held: Reservation) -> Span:
        left = held.expires and held.expires - held.now()
        return Span(f"in {time_left(left)}" if left and left > 0 else "–", "muted")

    table = Table[Reservation](
        [
            Column("TPU", lambda held: Span(held.name, "plain bold"), most=32),
            Column("HOLDER", lambda held: Span(held.user, "violet"), most=28),
            Column("SEEN BY", lambda held: Span("the team" if held.shared else "this machine", "muted"), 3),
            Column("STATE", state),
            Column("AGE", lambda held: Span(short_duration(held.now() - held.since), "muted"), 1, right=True),
            Column("EXPIRES", expiry, 1),
            Column("PID", lambda held: Span(str(held.pid or "–"), "muted"), 2, right=True),
            Column(
                "NOTE OR COMMAND",
                lambda held: Span(held.remark or _brief(held.command)),
                least=16,
                fills=True,
            ),
        ],
        lambda held: held.id,
        id="reservations",
    )
    table.empty = [Span("Nothing is reserved.", "plain bold"), with_keys("Press `L` on a TPU to lock it.")]
    return table


def chips_table() -> Table[ChipRow]:
    def worker(row: ChipRow) -> Span:
        return Span(f"[{row.now.worker}]", worker_tone(row.now.worker))

    def load(row: ChipRow) -> Span:
        return Span("–" if row.now.load is None else f"{row.now.load:.1f}", "muted")

    return Table[ChipRow](
        [
            Column("VM", worker),
            Column("DUTY % BY CHIP", _duties, most=48),
            Column("RECENT", _sparkline, 3, least=HISTORY),
            Column("HBM % BY CHIP", _hbm, most=48),
            Column("HBM", _hbm_total, 5, right=True),
            Column("LOAD", load, 4, right=True),
            Column("MEMORY", lambda row: _share(row.now.memory), 2, right=True),
            Column("DISK", lambda row: _share(row.now.disk), 1, right=True),
            Column("HELD BY", _holders, least=12, most=28, fills=True),
        ],
        lambda row: row.now.worker,
        id="chips",
    )


def _brief(command: str) -> str:
    """Without the program's folder, which would push its arguments out of sight."""
    return re.sub(r"^/\S*/", "", command)


def _since(moment: float) -> str:
    return short_duration(time.time() - moment)


def _gauges(percents: Sequence[float | None], tone: str) -> list[Span]:
    spans = []
    for percent in percents:
        spans += (
            [Span("   –  ", "muted")]
            if percent is None
            else [Span(block(percent), tone), Span(f"{percent:>3.0f}  ")]
        )
    return spans


def _duties(row: ChipRow) -> list[Span]:
    if row.now.chips is None:
        return [Span(row.now.why_no_chips, "muted")]
    return _gauges([chip.duty for chip in row.now.chips], "good")


def _hbm(row: ChipRow) -> list[Span]:
    return _gauges([percent_used(chip.hbm) for chip in row.now.chips or ()], "accent")


def _hbm_total(row: ChipRow) -> Span:
    known = [chip.hbm for chip in row.now.chips or () if chip.hbm]
    used, total = (sum(usage[part] for usage in known) / 2**30 for part in (0, 1))
    return Span(f"{used:.0f}/{total:.0f} GiB" if known else "", "muted")


def _sparkline(row: ChipRow) -> Span:
    return Span(blocks(row.duties), "teal")


def _share(usage: Usage | None) -> Span:
    if (percent := percent_used(usage)) is None:
        return Span("–", "muted")
    return Span(f"▲ {percent:.0f}%", "bad") if percent >= 90 else Span(f"{percent:.0f}%", "muted")


def _holders(row: ChipRow) -> Span:
    if row.now.error:
        return Span(row.now.error, "bad")
    holders = ", ".join(f"{holder.user} {holder.pid} {_brief(holder.command)}" for holder in row.now.holders)
    return Span(holders) if holders else Span("nobody", "muted")


# The pane for chip use, and who holds the chips.


_FLAGS = {"idle": "idle", "stalled": "▲ stalled: silent, and its chips are idle"}


class ChipsPane(Pane):
    id = "chips"
    title = "Chips"
    about_a_tpu = True
    widget: Table[ChipRow]

    def __init__(self) -> None:
        self.widget = chips_table()

    def update(self, state: FleetState, tpu: Tpu | None, feed: Feed | None) -> list[str]:
        self.widget.empty = _why_empty(tpu, feed)
        self.widget.show(feed.chip_rows if feed else [])
        sample = state.activity_of(tpu) if tpu else None
        flag = diagnose(feed.chips, sample.status if sample else None) if feed else None
        return [_FLAGS[flag]] if flag else []

    def move(self, lines: int) -> None:
        self.widget.move(lines)

    def opened(self, host: ActionScreen) -> None:
        if tpu := host.viewed:
            host.worker_feeds.open(tpu)


def _why_empty(tpu: Tpu | None, feed: Feed | None) -> Sequence[Paragraph]:
    if tpu is None or tpu.phase is not Phase.READY or tpu.managed_by:
        return not_ready(tpu)
    if feed and feed.chips_error:
        return [Span(feed.chips_error, "bad")]
    if feed and feed.opened:
        return [Span(f"Asking the workers of {tpu.name}…", "muted")]
    return [with_keys(f"`2` shows the chips of {tpu.name}.")]


# The pane for jobs.


def _no_job(*statuses: str) -> WhyNot:
    def why_not(host: ActionScreen) -> str:
        if (job := host.jobs.current) is None:
            return "no job is selected"
        fits = job.status in statuses or job.outdated  # that can be resumed, and cancelled too
        return f"it is {job.status}" if statuses and not fits else ""

    return why_not


class JobsPane(Pane):
    id = "jobs"
    title = "Jobs"
    widget: Table["Job"]
    # fmt: off
    actions = (
        Action(title, ("enter", "d"), "follow", "Follow its steps and commands",
               lambda host: tpu_flows(host).follow(), why_not=_no_job(), footer=1),
        Action(title, ("R",), "resume", "Resume", lambda host: tpu_flows(host).resume(),
               why_not=_no_job("interrupted", "failed", "cancelled"), changes=True, footer=2),
        Action(title, ("x",), "cancel", "Cancel; this deletes only a race's losers",
               lambda host: tpu_flows(host).cancel_job(), why_not=_no_job(*UNFINISHED), footer=3),
        Action(title, ("f", "right", "left"), "its jobs", "Unfold or fold a launch's own jobs",
               lambda host: host.pane_of(JobsPane).toggle_fold(), why_not=_no_job(), footer=4),
    )
    # fmt: on

    def __init__(self) -> None:
        self.widget = jobs_table(self._title)
        self._own: dict[str, list[Job]] = {}  # by the id of the job that they are listed under
        self._owners: dict[str, str] = {}
        self._unfolded: set[str] = set()

    def update(self, state: FleetState, tpu: Tpu | None, feed: Feed | None) -> list[str]:
        ids = {job.id for job in state.jobs}
        above = {job.id: job.listed_under for job in state.jobs if job.listed_under in ids}
        self._owners = {job: above.get(owner, owner) for job, owner in above.items()}  # a recovery can race
        self._own, rows = {}, list["Job"]()
        for job in state.jobs:
            if job.id in above:
                self._own.setdefault(self._owners[job.id], []).append(job)
        for job in state.jobs:
            if job.id not in above:
                rows += [job, *self._own.get(job.id, ())] if job.id in self._unfolded else [job]
        self.widget.show(rows)
        return []

    def toggle_fold(self) -> None:
        if job := self.widget.current:
            owner = self._owners.get(job.id, job.id)
            self._unfolded ^= {owner}
            self.widget.select(owner)

    def _title(self, job: "Job") -> list[Span]:
        own, inner = self._own.get(job.id), job.id in self._owners
        mark = fold_mark(inner=inner, unfolded=job.id in self._unfolded if own else None)
        title = Span(job.plan.title, "plain" if inner else "plain bold")
        return [*([mark] if self._own else []), title, Span(f" +{len(own)}" if own else "", "muted")]

    def move(self, lines: int) -> None:
        self.widget.move(lines)

    def count(self, state: FleetState) -> int:
        return sum(job.status in UNFINISHED and not job.listed_under for job in state.jobs)


# The pane for reservations and locks.


def _no_reservation(host: ActionScreen) -> str:
    return "" if host.reservations.current else "no reservation is selected"


class ReservationsPane(Pane):
    id = "reservations"
    title = "Reservations"
    widget: Table[Reservation]
    # fmt: off
    actions = (
        Action(title, ("e",), "extend", "Extend", lambda host: lock_flows(host).extend(),
               why_not=_no_reservation, footer=1),
        Action(title, ("x", "L"), "release", "Release", lambda host: lock_flows(host).release(),
               why_not=_no_reservation, footer=2),
        Action(title, ("C",), "clean up", "Clean up the dead and expired",
               lambda host: lock_flows(host).clean_up(), footer=3),
    )
    # fmt: on

    def __init__(self) -> None:
        self.widget = reservations_table()

    def update(self, state: FleetState, tpu: Tpu | None, feed: Feed | None) -> list[str]:
        self.widget.show(state.reservations)
        return []

    def move(self, lines: int) -> None:
        self.widget.move(lines)

    def count(self, state: FleetState) -> int:
        return len(state.reservations)
