"""How states, jobs and events look. Each is a word and a symbol first, and a colour second."""

from tpu_tui.model import DEAD_STATES, QUEUE_STATES, Tpu
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.fleet import ABSENT

_PASSING = ("PROVISIONING", "REPAIRING", "RESTARTING", "REIMAGING", "SUSPENDING", "HIDING", "UNHIDING")
_STATE_LOOKS = {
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
_EVENT_LOOKS = {
    **dict.fromkeys(("run_failed", "failed", "preempted", "login"), ("✗", "bad")),
    **dict.fromkeys(("stalled", "stood_down", "unwatched", "expired"), ("▲", "warn")),
    **dict.fromkeys(("kept", "interrupted", "notify_failed"), ("!", "warn")),
    **dict.fromkeys(("recovered", "run_restarted"), ("↻", "teal")),
    **dict.fromkeys(("created", "started"), ("●", "good")),
    **dict.fromkeys(("deleted", "stopped", "run_killed"), ("■", "muted")),
    "run_finished": ("✓", "good"),
    "deployed": ("▸", "accent"),
    "waiting": ("◌", "violet"),
}


def state_span(state: str, count: int | None = None) -> Span:
    symbol, tone = _STATE_LOOKS.get(state, ("?", "warn"))
    word = "WAITING" if state == "WAITING_FOR_RESOURCES" else state
    return Span(f"{symbol} {word}" if count is None else f"{symbol} {count} {word.lower()}", tone)


def health_span(tpu: Tpu) -> Span:
    """Health is left over from life on a dead TPU, so it is shown only for a READY one."""
    if tpu.health is None or tpu.state != "READY":
        return Span("–", "muted")
    if tpu.health == "HEALTHY":
        return Span("✓ healthy", "muted")
    return Span(f"▲ {tpu.health.removeprefix('UNHEALTHY_').lower()}", "warn")


def event_span(event: str) -> Span:
    symbol, tone = _EVENT_LOOKS.get(event, ("·", "muted"))
    return Span(f"{symbol} {event.replace('_', ' ')}", tone)
