"""A controller's dealings with the workers. They have an event loop of their own, so logs keep flowing."""

import asyncio
import posixpath
import threading
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Group, Tpu
from tpu_tui.ops.execution.work import Work
from tpu_tui.ops.records.runs import Run, Status
from tpu_tui.ops.runs.decision import Rules, World, must_stop_run
from tpu_tui.ops.runs.reporting import lacking_words
from tpu_tui.ops.workers.clearing import clear_after
from tpu_tui.ops.workers.deployer import is_deploying
from tpu_tui.ops.workers.groups import each_member
from tpu_tui.ops.workers.log_copies import copy_logs
from tpu_tui.ops.workers.mirror import Mirroring
from tpu_tui.ops.workers.results import fetch_results, written_by
from tpu_tui.ops.workers.stacks import dump_text
from tpu_tui.ops.workers.workbench import Workbench
from tpu_tui.remote.runs import kill_run
from tpu_tui.remote.status import RunStatus, combined, verdict
from tpu_tui.remote.telemetry.readings import STALL_SECONDS, diagnose
from tpu_tui.storage import write_atomic
from tpu_tui.text import exact_duration

T = TypeVar("T")
_MOST_NAMED = 3  # of the files that a run wrote


class Workers:
    def __init__(self, work: Work) -> None:
        self._work = work
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="workers", daemon=True)
        self._thread.start()
        self._bench = Workbench(work.session)
        self._was_stalled = False
        self.news = threading.Event()  # a connection has dropped, or a run has ended
        self._copying: dict[Tpu, Future[None]] = {}
        self._mirroring = Mirroring(work.session, self._bench.pod, partial(work.alert, "mirror_paused"))

    def close(self) -> None:
        self.copy_logs_of([])
        wait([asyncio.run_coroutine_threadsafe(self._mirroring.stop(), self._loop)])
        wait([asyncio.run_coroutine_threadsafe(self._bench.close(), self._loop)], timeout=5)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def read(self, members: Sequence[Tpu], *, log_in: bool = False) -> list[RunStatus] | None:
        """None while a deploy is changing them."""
        if is_deploying(self._work.settings, members):
            return None
        statuses = self._wait(self._bench.statuses(members, log_in=log_in))
        return None if is_deploying(self._work.settings, members) else statuses

    def is_stalled(self, members: Sequence[Tpu], statuses: Sequence[RunStatus]) -> bool:
        if any((status.silent or 0) < STALL_SECONDS for status in statuses):
            self._was_stalled = False
        else:
            with suppress(TpuTuiError):
                chips = [self._wait(self._bench.chips(tpu)) for tpu in members]
                self._was_stalled = all(
                    diagnose(*pair) == "stalled" for pair in zip(chips, statuses, strict=True)
                )
        return self._was_stalled

    def copy_logs_of(self, members: Sequence[Tpu]) -> None:
        """Keep copying the logs of these, and of no others."""
        for tpu, copying in list(self._copying.items()):
            if tpu not in members or copying.done():
                self._copying.pop(tpu).cancel()
        for tpu in set(members) - self._copying.keys():
            work = copy_logs(self._bench, tpu, follow=True, on_news=self.news.set)
            self._copying[tpu] = asyncio.run_coroutine_threadsafe(work, self._loop)

    def mirror(self, run: Run, members: Sequence[Tpu]) -> None:
        """Keep copying the --pull paths of the run's latest start from these. With none, stop."""
        self._wait(self._mirroring.follow(run, members))

    def mirror_now(self, run: Run, members: Sequence[Tpu]) -> None:
        self._wait(self._mirroring.copy_now(run, members))

    def _stop(self, members: Sequence[Tpu], starts: Sequence[str]) -> None:
        """On all slices at once, since they may save together. Any other start is left alone."""

        async def stop(tpu: Tpu) -> None:
            self._bench.require_changeable(tpu)
            for start in starts:
                await kill_run(await self._bench.pod(tpu), grace=self._work.settings.stop_grace, only=start)

        if problems := self._wait(each_member(Group(tuple(members)), stop)).problems:
            raise problems[0]

    def bring_home(self, run: Run, members: Sequence[Tpu], world: World, rules: Rules) -> Status:
        """Stop what is left of a run that is over, and fetch its logs and results. Gives its status then."""
        status, terms, sight = run.status, rules.terms, world.run
        never_ran_here = bool(status.owed) and not (status.starts or sight.starts)
        if never_ran_here and (sight.verdict.complete or terms.when_done == "keep"):
            return status
        if stopping := must_stop_run(status, world, rules):
            self._work.note("stopping the run")
            self._stop(members, list(dict.fromkeys((*sight.starts, *status.starts[-1:]))))
        try:
            for tpu in members if rules.follows_run else ():
                self._wait(copy_logs(self._bench, tpu, follow=False))
        except TpuTuiError:
            if terms.when_done != "keep":  # else they are safe where they are
                raise
        status = self.fetch(run, members) if terms.pull else status
        if stopping and verdict(self.read(members) or []).cut:
            grace = exact_duration(self._work.settings.stop_grace)
            cut = (
                f"It was still at work {grace} after TERM and was killed, so its last save may be cut short."
            )
            status = replace(status, remarks=(*status.remarks, cut))
        return replace(status, keep_because=self._what_is_left_behind(run, status, members))

    def _what_is_left_behind(self, run: Run, status: Status, members: Sequence[Tpu]) -> str:
        """A path that is lacking may be a slip of the pen, with the results elsewhere."""
        if not (lacking := lacking_words(status)):
            return ""
        if status.outcome != "finished" and run.spec.terms.when_done == "keep":
            return ""
        if wrote := self._written_elsewhere(run, status.brought, members):
            return f"{lacking} The run wrote {wrote}."
        return lacking if status.outcome == "finished" else ""

    def fetch(self, run: Run, members: Sequence[Tpu]) -> Status:
        """The run's status, with what has come home and what is lacking on every slice."""
        spec, terms = run.spec, run.spec.terms
        sliced = len(self._work.progress.task.watch.spec.node_names) > 1
        # What an earlier run left at those paths comes too, if it would otherwise go with the TPU.
        only_new = spec.origin == "launch" and terms.when_done != "delete"
        fetches = [
            self._wait(
                fetch_results(
                    self._bench,
                    tpu,
                    terms.pull,
                    Path(terms.to, tpu.name if sliced else ""),
                    folder=spec.folder,
                    run=run.id,
                    only_new=only_new,
                )
            )
            for tpu in members
        ]
        lacking = [
            path for path in terms.pull if all(path in (*each.missing, *each.empty) for each in fetches)
        ]
        return replace(
            run.status,
            fetched=True,
            brought=tuple(path for path in terms.pull if path not in lacking),
            missing=tuple(path for path in lacking if all(path in each.missing for each in fetches)),
            empty=tuple(path for path in lacking if any(path in each.empty for each in fetches)),
            remarks=tuple(dict.fromkeys(note for each in fetches for note in each.notes)),
        )

    def _written_elsewhere(self, run: Run, brought: Sequence[str], members: Sequence[Tpu]) -> str:
        """Some of what the run wrote outside its --pull paths, in words."""
        found = [
            self._wait(written_by(self._bench, tpu, folder=run.spec.folder, run=run.id)) for tpu in members
        ]
        home = {posixpath.normpath(path) for path in brought}
        # It names one file under each name in the folder, so only a whole one of those can be ruled out.
        paths = [path for each in found for path in each if path.partition("/")[0] not in home]
        distinct = list(dict.fromkeys(paths))
        return ", ".join(distinct[:_MOST_NAMED]) + (" and more" if len(distinct) > _MOST_NAMED else "")

    def save_stacks(self, run: Run, members: Sequence[Tpu]) -> None:
        """With the run's latest attempt. Where there are none to be had, the file says why."""
        try:
            text = self._wait(dump_text(self._bench, members))
        except TpuTuiError as error:
            text = f"{error.message}\n{error.hint}\n"
        with suppress(OSError):
            write_atomic(run.stacks_file(len(run.status.attempts)), text.encode())

    def clear_after(self, last: Run, members: Sequence[Tpu]) -> bool:
        """Take what it wrote out of the next run's way. Whether its code and setup are left as they were."""
        terms, all_is_home = last.spec.terms, not last.status.keep_because
        may_go = {"pulled_may_go": all_is_home, "rest_may_go": all_is_home and terms.when_done == "delete"}

        async def clear(tpu: Tpu) -> bool:
            pod = await self._bench.pod(tpu)
            intact, errors = await pod.each(
                lambda link: clear_after(link, last, terms.pull, last.spec.folder, **may_go)
            )
            if errors:
                raise combined(f"Cannot clear away what run {last.id} wrote on {tpu.name}", errors)
            return all(intact.values())

        intact = [self._wait(clear(tpu)) for tpu in members]
        return all(intact)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Cancelling the job ends the work at once."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            while not wait([future], timeout=0.25).done:
                self._work.pause(0)
            return future.result()
        finally:
            future.cancel()
