"""Looking at every worker, and freeing its chips."""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from tpu_tui.errors import CloudError, TpuTuiError
from tpu_tui.remote.logs.lines import clean, plain
from tpu_tui.remote.logs.traces import Trace, curve
from tpu_tui.remote.runs import GRACE_SECONDS, holders_of, worker_run
from tpu_tui.remote.ssh.pod import Link, Pod
from tpu_tui.remote.status import Holder, LoginRefused, RunStatus, WorkerRun
from tpu_tui.remote.telemetry.metrics import read_chips
from tpu_tui.remote.telemetry.readings import IDLE_DUTY, Activity, Freed, Usage, WorkerChips, diagnose
from tpu_tui.text import one_line

# Reading each worker's chips and host, and freeing the chips.


async def inspect(pod: Pod) -> list[WorkerChips]:
    async def on(link: Link) -> WorkerChips:
        await link.connect()
        host = await link.ask("inspect", devices=pod.settings.worker_devices)
        found = WorkerChips(
            link.number,
            load=host["load"],
            cpus=host["cpus"],
            memory=Usage(*host["memory"]) if host["memory"] else None,
            disk=Usage(*host["disk"]),
            holders=holders_of(link.number, host["holders"]),
        )
        try:
            connection = (await link.connect()).connection
            return replace(
                found, chips=await read_chips(connection, pod.settings.metrics_port, pod.tpu.accelerator_type)
            )
        except TpuTuiError as error:
            return replace(found, error=error.message)

    found, errors = await pod.each(on)
    found |= {number: WorkerChips(number, error=error.message) for number, error in errors.items()}
    return [found[number] for number in sorted(found)]


async def free(pod: Pod, holders: Iterable[Holder]) -> list[Freed]:
    confirmed = list(holders)

    async def on(link: Link) -> Freed:
        await link.connect()
        reply = await link.ask(
            "free",
            devices=pod.settings.worker_devices,
            holders=[(holder.pid, holder.started) for holder in confirmed if holder.worker == link.number],
            lockfile=pod.settings.libtpu_lockfile,
            grace=GRACE_SECONDS,
        )
        return Freed(
            link.number, tuple(reply["ended"]), holders_of(link.number, reply["remaining"]), reply["unlocked"]
        )

    freed, errors = await pod.each(on)
    freed |= {number: Freed(number, error=error.message) for number, error in errors.items()}
    return [freed[number] for number in sorted(freed)]


# One look at all the workers of a TPU. It adds no key, and leaves nothing behind.


WORKER_SECONDS = 15.0
KEPT_LINES = 20
_FIRST_WORKER_SECONDS = 3.0


@dataclass(frozen=True)
class Sample:
    activity: Activity  # with no `idle_since`, which takes earlier samples to tell
    idle: bool | None = None
    held: bool = False  # some process has the chips open
    booted: float = 0.0
    touched: float = 0.0  # the latest trace of a program taking the chips
    last_end: float | None = None  # when the last worker's run ended
    refused: Mapping[int, str] = field(default_factory=dict)  # why, for each worker that refused the login
    reached: bool = False
    talkative: int = 0  # the worker with the longest log
    traced: tuple[WorkerRun, Trace] | None = None  # the log that the curves are from


@dataclass(frozen=True)
class _Reading:
    run: WorkerRun
    chips: WorkerChips
    booted: float = 0.0
    touched: float = 0.0
    size: int = 0
    tail: str = ""
    excerpt: Sequence[tuple[str, int]] = ()


async def take_sample(
    pod: Pod,
    slots: asyncio.Semaphore,
    *,
    keep: bool,
    refused: Mapping[int, str],
    plot: Sequence[str],
    plot_worker: int,
) -> Sample:
    """A worker takes one of `slots` while it is read. Unless `keep`, its connection is then closed.

    Workers in `refused` are not tried.
    """
    first_duty: asyncio.Future[float | None] = asyncio.get_running_loop().create_future()

    async def on(link: Link) -> _Reading:
        reading = None
        async with slots:
            try:
                if link.number in refused:
                    raise LoginRefused(refused[link.number])
                async with asyncio.timeout(WORKER_SECONDS):
                    reading = await _read(pod, link, plot if link.number == plot_worker else (), first_duty)
                return reading
            except TimeoutError as error:
                raise TpuTuiError(f"The worker did not answer in {WORKER_SECONDS:.0f} seconds.") from error
            except (KeyError, TypeError, ValueError) as error:
                raise TpuTuiError("The worker's reply could not be read.") from error
            finally:
                if link is pod.links[0] and not first_duty.done():
                    first_duty.set_result(reading.chips.duty if reading else None)
                if not keep or reading is None:
                    await link.close()

    readings, errors = await pod.each(on)
    refusals = {number: one_line(str(error)) for number, error in errors.items() if _is_refusal(error)}
    for number, error in errors.items():
        reason = refusals.get(number, error.message)
        readings[number] = _Reading(
            WorkerRun(number, "unknown", error=reason), WorkerChips(number, error=reason)
        )
    sample = _combined([readings[number] for number in sorted(readings)], plot)
    return replace(sample, refused=refusals, reached=len(errors) < len(readings))


def _is_refusal(error: TpuTuiError) -> bool:
    """After a refusal the cloud is asked which login to use, and the error can be that it will not say."""
    if isinstance(error, CloudError) and error.transient:
        return False
    return isinstance(error, LoginRefused) or isinstance(error.__context__, LoginRefused)


async def _read(
    pod: Pod, link: Link, plot: Sequence[str], first_duty: "asyncio.Future[float | None]"
) -> _Reading:
    settings = pod.settings
    connection = (await link.connect(quietly=True)).connection

    async def chips() -> WorkerChips:
        # Metrics cost far more than the rest. While the first worker is busy, the pod is not idle.
        if link is not pod.links[0]:
            await asyncio.wait([first_duty], timeout=_FIRST_WORKER_SECONDS)
            if first_duty.done() and (first_duty.result() or 0) >= IDLE_DUTY:
                return WorkerChips(link.number)
        try:
            return WorkerChips(
                link.number, await read_chips(connection, settings.metrics_port, pod.tpu.accelerator_type)
            )
        except TpuTuiError as error:
            return WorkerChips(link.number, error=error.message)

    metrics = asyncio.ensure_future(chips())
    try:
        reply = await link.ask(
            "sample", devices=settings.worker_devices, lockfile=settings.libtpu_lockfile, plot=list(plot)
        )
        reading = _reading(link, reply)
        return replace(reading, chips=replace(await metrics, holders=reading.chips.holders))
    finally:
        metrics.cancel()


def _reading(link: Link, reply: dict[str, Any]) -> _Reading:
    run, skew = worker_run(link.number, reply["run"]), time.time() - reply["now"]
    if run.state in ("lost", "ended") and run.ended is None:  # its last output has to stand for its end
        run = replace(run, ended=time.time() - (run.silent or 0))
    return _Reading(
        run,
        WorkerChips(link.number, holders=holders_of(link.number, reply["holders"])),
        booted=reply["booted"] + skew,
        touched=reply["touched"] + skew if reply["touched"] else 0.0,
        size=reply["run"]["size"],
        tail=reply["tail"],
        excerpt=reply["excerpt"],
    )


def _combined(readings: list[_Reading], plot: Sequence[str]) -> Sample:
    status = RunStatus(tuple(reading.run for reading in readings))
    workers = [reading.chips for reading in readings]
    judged = Activity(time.time(), status)
    ends = [reading.run.ended for reading in readings if reading.run.ended is not None]
    blamed = [reading for reading in readings if judged.run and reading.run.worker == judged.verdict.worker]
    shown = max(blamed or readings, key=lambda reading: (bool(reading.tail.strip()), bool(reading.run.run)))
    if judged.failed:
        failures = (each.ended for each in status.workers if each.state == judged.run and each.ended)
        ended = min(failures, default=None)
    else:
        ended = None if judged.run == "running" else max(ends, default=None)
    cause = shown.run.cause if blamed else ""  # what a crash prints last is seldom its cause
    lines = _last_lines(shown.tail)
    verdict = diagnose(workers, status)
    duty = _duty(workers)
    plotted = max(readings, key=lambda reading: len(reading.excerpt))
    trace = Trace(tuple(plot), offset=plotted.size)
    trace.take(plotted.excerpt, time.time() - (plotted.run.silent or 0))
    curves = {name: curve(name, [(1, trace)]) for name in plot}
    activity = replace(
        judged,
        run_id=shown.run.run,
        command=one_line(shown.run.command),
        started=shown.run.started,
        ended=ended,
        lines=lines,
        last_line=cause or (plain(lines[-1]).strip() if lines else None),
        worker=shown.run.worker,
        curves={name: tuple(point.value for point in points) for name, points in curves.items() if points},
        progress=trace.progress,
        duty=duty,
        stalled=verdict == "stalled",
        error=next((worker.error for worker in workers if worker.error), ""),
    )
    in_use = status.counts["running"] or (duty or 0) >= IDLE_DUTY
    return Sample(
        activity,
        idle=True if verdict == "idle" else False if in_use else None,
        held=any(worker.holders or worker.chips for worker in workers),
        booted=max(reading.booted for reading in readings),
        touched=max(reading.touched for reading in readings),
        last_end=max(ends, default=None),
        talkative=max(readings, key=lambda reading: reading.size).run.worker,
        traced=(plotted.run, trace) if trace.count else None,
    )


def _duty(workers: list[WorkerChips]) -> float | None:
    """Chips that nothing holds count as 0. Held ones that were not read count as those that were."""
    measured = [worker.duty for worker in workers if worker.duty is not None]
    if not measured:
        return 0.0 if all(worker.idle for worker in workers) else None
    reached = [worker for worker in workers if worker.duty is not None or not worker.error]
    unheld = [worker for worker in reached if worker.duty is None and worker.idle]
    if not any(worker.holders for worker in workers):  # then holders cannot be seen, and prove nothing
        unheld = []
    return fmean(measured) * (len(reached) - len(unheld)) / len(reached)


def _last_lines(tail: str) -> tuple[str, ...]:
    cleaned = (clean(line) for line in tail.encode(errors="replace").split(b"\n")[-2 * KEPT_LINES :])
    return tuple(line for line in cleaned if plain(line).strip())[-KEPT_LINES:]
