"""States, use and activity as words and symbols."""

import math
import time
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING

from tpu_tui import clock
from tpu_tui.fleet.details import age
from tpu_tui.model import DEAD_STATES, QUEUE_STATES, Phase, Tpu
from tpu_tui.ops.records.last_words import event_words
from tpu_tui.remote.telemetry.readings import Activity
from tpu_tui.reservations.reservation import Reservation
from tpu_tui.text import one_line, short_duration, time_left
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.fleet import ABSENT, FleetState, JobTask

if TYPE_CHECKING:  # the first frame needs no run
    from tpu_tui.ops.records.mirror import Mirror

# How states, jobs and events look. Each is a word and a symbol first, and a colour second.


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
    **dict.fromkeys(("run_failed", "failed", "preempted", "terminated", "login", "diverged"), ("✗", "bad")),
    **dict.fromkeys(("stalled", "unwatched", "expired", "mirror_paused"), ("▲", "warn")),
    **dict.fromkeys(("kept", "interrupted", "notify_failed"), ("!", "warn")),
    **dict.fromkeys(("recovered", "run_restarted", "restarted", "reset"), ("↻", "teal")),
    **dict.fromkeys(("created", "started"), ("●", "good")),
    **dict.fromkeys(("deleted", "stopped", "run_killed", "watch_ended"), ("■", "muted")),
    **dict.fromkeys(("run_finished", "finished"), ("✓", "good")),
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


def event_span(event: str, message: str) -> Span:
    words = event_words(event, message)
    symbol, tone = _EVENT_LOOKS.get(words.replace(" ", "_"), ("·", "muted"))
    return Span(f"{symbol} {words}", tone)


# Numbers drawn with characters.


_BLOCKS = "▁▂▃▄▅▆▇"  # no full block, so that rows do not run together


def block(percent: float) -> str:
    return _BLOCKS[max(0, min(int(percent / 100 * len(_BLOCKS)), len(_BLOCKS) - 1))]


def blocks(percents: Sequence[float | None]) -> str:
    return "".join(" " if percent is None else block(percent) for percent in percents)


@lru_cache(64)
def sparkline(values: tuple[float, ...], width: int) -> str:
    shares = _shares(values, min(width, len(values)))
    return blocks([None if share is None else 100 * share for share in shares])


def _shares(values: Sequence[float], count: int) -> list[float | None]:
    """`count` evenly spaced points, each from 0 for the lowest value to 1 for the highest."""
    if not (finite := [value for value in values if math.isfinite(value)]):
        return [None] * count
    low, high = min(finite) / 2, max(finite) / 2  # halved, so that their difference cannot overflow
    shares = [0.5 + 0 * value if low == high else (value / 2 - low) / (high - low) for value in values]
    points = _averaged(shares, count)
    return [max(0.0, min(point, 1.0)) if math.isfinite(point) else None for point in points]


def _averaged(shares: Sequence[float], count: int) -> list[float]:
    edges = [number * len(shares) // count for number in range(count + 1)] if count else []
    groups = ([share for share in shares[a:b] if math.isfinite(share)] for a, b in pairwise(edges))
    return [fmean(group) if group else math.nan for group in groups]


# What a TPU is doing, in words: its job, its babysitter, its run, and what the cloud has to say.


_DOT = Span(" · ", "muted")


def joined(parts: Sequence[Span]) -> list[Span]:
    spans: list[Span] = []
    for part in parts:
        if part.text:
            spans += [_DOT, part] if spans else [part]
    return spans


def doing(state: FleetState, tpu: Tpu, *, terse: bool = False) -> list[Span]:
    """The weightiest first, since the end may be cut. A terse one also stands in for the use column."""
    change, kept = state.change_of(tpu), state.why_kept(tpu)
    if change and not (kept and change.job.plan.watches):
        return [_job(change)]
    parts = [Span(f"! kept. {one_line(kept)}", "warn")] if kept else []
    if state.snapshot.live and state.snapshot.is_stale(tpu):
        parts.append(Span("stale", "warn"))
    watch = state.watch_of(tpu)
    if watch and not watch.progress.watching:
        return [*parts, _job(watch, named=True)]
    if watch:
        parts.append(_watch(watch, terse))
    elif elsewhere := state.team_watch(tpu):
        parts.append(team_watch_span(elsewhere, terse=terse))
    sample = state.activity_of(tpu)
    run = _run(state, tpu, sample)
    idle = idle_span(sample) if terse else None
    if idle and not (sample and sample.failed) and not state.run_of(tpu):
        parts.append(idle)
    parts += run
    if terse and sample and sample.duty is not None and not idle:
        parts.append(Span(f"{sample.duty:.0f}%", "muted"))
    if watch and watch.progress.note:
        parts.append(Span(watch.progress.activity, "warn"))
    if not run and tpu.phase is Phase.QUEUED:
        parts.append(Span(f"queued for {age(tpu)}", "muted"))
    parts += _terms(tpu)
    if not run:
        parts.append(Span(tpu.detail, "muted"))
    return [part for part in parts if part.text]


def team_watch_span(held: Reservation, *, terse: bool = False) -> Span:
    if (since := held.unwatched_since) is not None:
        return Span(f"○ unwatched for {time_left(held.now() - since)}", "warn")
    return Span("◉" if terse else f"◉ watched by {first_name(held.user)}", "violet")


def first_name(account: str) -> str:
    return account.partition("@")[0]


def idle_span(sample: Activity | None) -> Span | None:
    if sample is None or (seconds := sample.idle_seconds) is None:
        return None
    return Span(f"idle {short_duration(seconds)}" if seconds >= 60 else "idle", "warn")


def mirror_spans(mirror: "Mirror") -> list[Span]:
    """How much a preemption would cost now."""
    age = "" if mirror.taken is None else f"{time_left(max(0, clock.now() - mirror.taken))} old"
    return [
        Span(text, tone)
        for text, tone in ((age, "plain"), (mirror.paused and f"paused: {mirror.paused}", "warn"))
        if text
    ]


def _job(change: JobTask, *, named: bool = False) -> Span:
    job, progress = change
    symbol, tone = JOB_LOOKS[progress.status]
    if progress.status == "running":
        lead = f"{job.plan.action}:" if named else f"{progress.step + 1}/{len(progress.task.steps)}"
        return Span(f"{symbol} {lead} {progress.activity}", tone)
    cause = progress.message.removeprefix("Failed: ")
    return Span(f"{symbol} {job.plan.action} {progress.status}. {cause}".strip(". "), tone)


def _watch(watch: JobTask, terse: bool) -> Span:
    if watch.progress.status != "running":
        return Span("! watch interrupted", "warn")
    if watch.job.outdated:
        return Span("! watched by an older version", "warn")
    times = f" ↻{watch.progress.recoveries}" if watch.progress.recoveries else ""
    return Span(f"◉{times}" if terse else f"◉ watched{times}", "teal")


def _run(state: FleetState, tpu: Tpu, sample: Activity | None) -> list[Span]:
    if trouble := state.run_of(tpu):
        return [trouble]
    if sample is None or not (summary := sample.status.summary) or sample.run is None:
        return []
    tone = "bad" if sample.failed else "good" if sample.run == "running" else "plain"
    if sample.stalled:
        summary, tone = f"▲ stalled, {summary}", "bad"
    if (seconds := sample.run_age) is None:
        return [Span(summary, tone)]
    ago = "" if sample.run == "running" else " ago"
    return [Span(summary, tone), Span(short_duration(seconds) + ago, "muted")]


def _terms(tpu: Tpu) -> list[Span]:
    """On what terms the TPU is held, where they are unusual."""
    parts = []
    if tpu.expired:
        parts.append(Span("its time is up", "muted"))
    elif tpu.ends and not tpu.hopeless:
        left = tpu.ends - time.time()
        parts.append(Span(f"{time_left(left)} left", "warn" if left < 3600 else "teal"))
    if tpu.managed_by:
        parts.append(Span(f"GKE cluster {tpu.cluster}".strip(), "violet"))
    if tpu.reservation:
        parts.append(Span(f"reservation {tpu.reservation}", "muted"))
    return parts
