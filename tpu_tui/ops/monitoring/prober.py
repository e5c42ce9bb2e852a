"""Sampling TPUs over SSH, within bounds. It loads the SSH library, so it is imported only when needed."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.monitoring.idleness import IdleMemory
from tpu_tui.ops.monitoring.owners import Owners
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.connections import Connections
from tpu_tui.ops.workers.curve_feed import keep_sampled
from tpu_tui.remote.deploys.store import latest_recipe
from tpu_tui.remote.logs.metrics import DEFAULT_NAMES
from tpu_tui.remote.ssh.keys import Keyring
from tpu_tui.remote.ssh.login import Pins
from tpu_tui.remote.telemetry.readings import Activity
from tpu_tui.remote.telemetry.sampling import take_sample
from tpu_tui.text import one_line

MAX_WORKERS_AT_ONCE = 64
_SAVE_SECONDS = 120


class Probe(NamedTuple):
    activity: Activity
    reached: bool = False


class _Refusal(NamedTuple):
    reasons: Mapping[int, str]  # by worker
    logins: list[int | None]  # see `_logins`


class _Plot(NamedTuple):
    names: Sequence[str] = ()
    worker: int = 0
    run_id: str | None = None  # the run that these were chosen for


class Prober:
    def __init__(self, session: Session, keyring: Keyring | None) -> None:
        self._session, self._settings = session, session.settings
        self._connections = Connections(session, None, keyring)
        self._memory = IdleMemory(session.settings)
        self._owners = Owners(session)
        self._slots = asyncio.Semaphore(MAX_WORKERS_AT_ONCE)
        self._refusals: dict[tuple[Ref, str], _Refusal] = {}
        self._plots: dict[Ref, _Plot] = {}
        self._kept: dict[Ref, tuple[str, int]] = {}  # the start and size of the log whose curve was stored
        self._saved_at = -float("inf")

    async def probe(self, tpu: Tpu, *, keep: bool = False, curves: bool = False) -> Probe:
        """Never raises for the TPU's sake: the reason is in `error`."""
        refusal = self._refusals.get((tpu.ref, tpu.id))
        refused = refusal.reasons if refusal and refusal.logins == self._logins(tpu) else {}
        try:
            pod = await self._connections.of(tpu, quietly=True)
            plot = await self._plot(tpu) if curves else _Plot()
            sample = await take_sample(
                pod, self._slots, keep=keep, refused=refused, plot=plot.names, plot_worker=plot.worker
            )
        except TpuTuiError as error:
            return Probe(Activity(time.time(), error=one_line(str(error))))
        finally:
            if not keep:
                await self.hang_up(tpu)
        users = self._owners.note(tpu, sample.activity.status.workers, self._login(tpu, sample.activity))
        activity = replace(sample.activity, idle_since=self._memory.idle_since(tpu, sample), users=users)
        if curves and plot.run_id in (None, activity.run_id):
            # Often only one worker prints, and it need not be the first.
            worker = plot.worker if activity.curves else sample.talkative
            self._plots[tpu.ref] = _Plot(plot.names, worker, activity.run_id)
        elif curves:
            self._plots.pop(tpu.ref, None)
        if sample.traced:
            printer, trace = sample.traced
            if self._kept.get(tpu.ref) != (printer.run, trace.offset):
                self._kept[tpu.ref] = printer.run, trace.offset
                await asyncio.to_thread(keep_sampled, self._session, tpu, printer, trace)
        if sample.refused:
            self._refusals[tpu.ref, tpu.id] = _Refusal(sample.refused, self._logins(tpu))
        else:
            self.forget_refusal(tpu)
        return Probe(activity, sample.reached)

    def forget_refusal(self, tpu: Tpu) -> None:
        self._refusals.pop((tpu.ref, tpu.id), None)

    async def hang_up(self, tpu: Tpu) -> None:
        await self._connections.drop(tpu)

    async def save_now_and_then(self) -> None:
        if (
            self._memory.unsaved or self._owners.unsaved
        ) and time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self._saved_at = time.monotonic()
            await asyncio.to_thread(self._save)

    async def close(self) -> None:
        await self._connections.close()
        if self._memory.unsaved or self._owners.unsaved:
            await asyncio.to_thread(self._save)

    def _save(self) -> None:
        self._memory.save()
        self._owners.save()

    def _login(self, tpu: Tpu, activity: Activity) -> str:
        """Ours. It is read only if there are processes to tell from our own."""
        with suppress(TpuTuiError):
            if activity.strays and (pin := Pins(self._settings, tpu).get(activity.strays[0].worker)):
                return pin.user
        return ""

    def _logins(self, tpu: Tpu) -> list[int | None]:
        """When each worker's pin was written. Only a login writes one, so a change means that a key works."""
        pins, times = Pins(self._settings, tpu), []
        for worker in tpu.workers:
            written = None
            with suppress(OSError):
                written = pins.path(worker.number).stat().st_mtime_ns
            times.append(written)
        return times

    async def _plot(self, tpu: Tpu) -> _Plot:
        """Reading a deploy's record is slow, so it is read once for each run."""
        return self._plots.get(tpu.ref) or _Plot(await asyncio.to_thread(self._plot_names, tpu))

    def _plot_names(self, tpu: Tpu) -> Sequence[str]:
        recipe = None
        with suppress(TpuTuiError, OSError):
            recipe = latest_recipe(self._settings, tpu.ref)
        return recipe.plot if recipe and recipe.plot else DEFAULT_NAMES
