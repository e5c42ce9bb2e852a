"""What a TPU is doing, in words: its job, its babysitter, its run, and what the cloud has to say."""

import time
from collections.abc import Sequence

from tpu_tui.fleet.details import age
from tpu_tui.model import Phase, Tpu
from tpu_tui.remote.telemetry.activity import Activity
from tpu_tui.text import one_line, short_duration, time_left
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.fleet import FleetState, JobTask
from tpu_tui.ui.widgets.looks import JOB_LOOKS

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


def idle_span(sample: Activity | None) -> Span | None:
    if sample is None or (seconds := sample.idle_seconds) is None:
        return None
    return Span(f"idle {short_duration(seconds)}" if seconds >= 60 else "idle", "warn")


def _job(change: JobTask, *, named: bool = False) -> Span:
    job, progress = change
    symbol, tone = JOB_LOOKS[progress.status]
    if progress.status == "running":
        lead = f"{job.plan.action}:" if named else f"{progress.step + 1}/{len(progress.task.steps)}"
        return Span(f"{symbol} {lead} {progress.activity}", tone)
    return Span(f"{symbol} {job.plan.action} {progress.status}. {progress.message}".strip(". "), tone)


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
