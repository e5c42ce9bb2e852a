"""The dock's tables: chips, jobs and reservations."""

import re
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tpu_tui.remote.telemetry.readings import Usage, percent_used
from tpu_tui.reservations.reservation import Reservation
from tpu_tui.text import short_duration, time_left
from tpu_tui.ui.spans import Span, with_keys, worker_tone
from tpu_tui.ui.state.workers import HISTORY, ChipRow
from tpu_tui.ui.widgets.charts import block, blocks
from tpu_tui.ui.widgets.looks import JOB_LOOKS
from tpu_tui.ui.widgets.table import Column, Table

if TYPE_CHECKING:  # the first frame needs no job
    from tpu_tui.ops.records.journal import Job


def jobs_table() -> Table["Job"]:
    def status(job: "Job") -> Span:
        symbol, tone = JOB_LOOKS[job.status]
        return Span(f"{symbol} {job.status}", tone)

    def took(job: "Job") -> Span:
        seconds = max(progress.took for progress in job.tasks)
        return Span(short_duration(seconds), "muted")

    table = Table["Job"](
        [
            Column("JOB", lambda job: Span(job.plan.title, "plain bold"), most=36),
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
        if held.alive:
            return Span("● alive" if held.pid else "● held", "good")
        return Span("✗ dead" if held.pid else "✗ expired", "bad")

    def expiry(held: Reservation) -> Span:
        left = held.expires and held.expires - time.time()
        return Span(f"in {time_left(left)}" if left and left > 0 else "–", "muted")

    table = Table[Reservation](
        [
            Column("TPU", lambda held: Span(held.name, "plain bold"), most=32),
            Column("HOLDER", lambda held: Span(held.user, "violet")),
            Column("STATE", state),
            Column("AGE", lambda held: Span(_since(held.since), "muted"), 1, right=True),
            Column("EXPIRES", expiry, 1),
            Column("PID", lambda held: Span(str(held.pid or "–"), "muted"), 2, right=True),
            Column(
                "NOTE OR COMMAND", lambda held: Span(held.note or _brief(held.command)), least=16, fills=True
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
