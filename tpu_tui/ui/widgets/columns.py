"""The fleet table's columns. A state is a word and a symbol first, and a colour second."""

from tpu_tui.fleet.details import address, age
from tpu_tui.model import DEAD_STATES, QUEUE_STATES, Tpu
from tpu_tui.text import natural_key
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.fleet import ABSENT, FleetState
from tpu_tui.ui.widgets.table import Column

_PASSING = ("PROVISIONING", "REPAIRING", "RESTARTING", "REIMAGING", "SUSPENDING", "HIDING", "UNHIDING")
_LOOKS = {
    **dict.fromkeys(("READY", "ACTIVE"), ("●", "good")),
    **dict.fromkeys(("CREATING", "STARTING"), ("◐", "accent")),
    **dict.fromkeys(("STOPPING", "DELETING", *_PASSING), ("◐", "warn")),
    **dict.fromkeys(QUEUE_STATES, ("◌", "violet")),
    **dict.fromkeys(DEAD_STATES, ("✗", "bad")),
    **dict.fromkeys(("STOPPED", "HIDDEN"), ("■", "muted")),
    ABSENT: ("○", "muted"),
}
JOB_LOOKS = {
    "running": ("▸", "accent"),
    "done": ("✓", "good"),
    "failed": ("✗", "bad"),
    "interrupted": ("!", "warn"),
    "cancelled": ("■", "muted"),
    "pending": ("·", "muted"),
}


def state_span(state: str, count: int | None = None) -> Span:
    symbol, tone = _LOOKS.get(state, ("?", "warn"))
    word = "WAITING" if state == "WAITING_FOR_RESOURCES" else state
    return Span(f"{symbol} {word}" if count is None else f"{symbol} {count} {word.lower()}", tone)


def fleet_columns(board: FleetState) -> list[Column[Tpu]]:
    def state(tpu: Tpu) -> Span:
        span = state_span(tpu.state)
        return Span(f"{span.text}?", "muted") if board.snapshot.is_stale(tpu) else span

    def reservation(tpu: Tpu) -> Span:
        if (held := board.holder(tpu)) is None:
            return Span("")
        return Span(f"◆ {held.user}", "violet") if held.alive else Span(f"◇ {held.user} (dead)", "muted")

    return [
        Column("NAME", lambda t: Span(t.name, "plain bold"), 0, most=32, key=lambda t: natural_key(t.name)),
        Column("ZONE", lambda t: Span(t.zone, "muted"), 3),
        Column("TYPE", lambda t: Span(t.accelerator_type), 1, key=lambda t: natural_key(t.accelerator_type)),
        Column("STATE", state, 0, least=12, key=lambda t: t.state),
        Column("HEALTH", _health, 2, least=9),
        Column("SCHED", lambda t: Span(t.scheduling, "teal" if t.interruptible else "muted"), 5),
        Column("VMS", lambda t: Span(str(t.worker_count or "")), 8, right=True, key=lambda t: t.worker_count),
        Column("RUNTIME", lambda t: Span(t.runtime_version, "muted"), 10, most=24),
        Column("AGE", lambda t: Span(age(t), "muted"), 7, right=True, key=lambda t: -(t.created or 0)),
        Column("IP", lambda t: Span(address(t), "muted"), 9, key=lambda t: natural_key(address(t))),
        Column("LOCK", reservation, 6, most=16),
        Column("ACTIVITY", lambda t: activity(board, t), 0, least=12, fills=True),
    ]


def _health(tpu: Tpu) -> Span:
    """Health is left over from life on a dead TPU, so it is shown only for a READY one."""
    if tpu.health is None or tpu.state != "READY":
        return Span("–", "muted")
    if tpu.health == "HEALTHY":
        return Span("✓ healthy", "good")
    return Span(f"▲ {tpu.health.removeprefix('UNHEALTHY_').lower()}", "warn")


def activity(board: FleetState, tpu: Tpu) -> Span:
    """A job comes first, then the run, then whatever the cloud has to say."""
    if change := board.change_of(tpu):
        job, progress = change
        symbol, tone = JOB_LOOKS[progress.status]
        if progress.status == "running":
            count = f"{progress.step + 1}/{len(progress.task.steps)}"
            return Span(f"{symbol} {count} {progress.activity}", tone)
        return Span(f"{symbol} {job.plan.action} {progress.status}. {progress.message}".strip(". "), tone)
    parts = []
    if board.snapshot.live and board.snapshot.is_stale(tpu):
        parts.append(Span("stale", "warn"))
    if watch := board.watch_of(tpu):
        times = f" ↻{watch.progress.recoveries}" if watch.progress.recoveries else ""
        running = watch.progress.status == "running"
        parts.append(Span(f"◉ watched{times}", "teal") if running else Span("! watch interrupted", "warn"))
    if run := board.run_of(tpu):
        parts.append(run)
    elif tpu.state in QUEUE_STATES:
        parts.append(Span(f"queued for {age(tpu)}", "muted"))
    elif tpu.detail:
        parts.append(Span(tpu.detail, "muted"))
    tone = next((part.tone for part in reversed(parts) if part.tone != "muted"), "muted")
    return Span(" · ".join(part.text for part in parts), tone)
