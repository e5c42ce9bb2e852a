"""Watching one TPU, and running a recovery job whenever the verdict calls for one."""

import asyncio
import time
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from tpu_tui import codec
from tpu_tui.errors import BadInput, CloudError, Failure, Gone, Refused, TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.ops.babysitting.verdict import GONE, Memory, Policy, Sight, decide
from tpu_tui.ops.execution.context import READ_ONLY_NOTE, Work
from tpu_tui.ops.execution.runner import run_job
from tpu_tui.ops.planning.planner import Options, Planner
from tpu_tui.ops.records.journal import LOGIN_NOTE, Job
from tpu_tui.ops.records.plan import Create, Delete, Step, Watch
from tpu_tui.ops.records.saved_specs import Saved, capture, is_dead, live_nodes

if TYPE_CHECKING:
    from tpu_tui.cloud.tpu_api.client import Reading
    from tpu_tui.ops.workers.workbench import Workbench


def babysit(work: Work, step: Step) -> str:
    assert isinstance(step, Watch)
    with closing(_Babysitter(work, step)) as babysitter:
        reason = babysitter.watch()
    work.alert("stood_down", f"Stopped watching {work.progress.task.ref.name}: {reason}.")
    return f"Stood down: {reason}."


class _Babysitter:
    def __init__(self, work: Work, step: Watch) -> None:
        self._work = work
        self._step = step
        self._session = work.session
        self._name = work.progress.task.ref.name
        self._memory = codec.decode(Memory, work.facts.get("memory")) or Memory(step.target.id)
        resumed = self._last_saved() if work.facts else None
        self._saved = resumed or Saved(step.spec, step.target.id, time.time())
        self._saved_from: object = None
        self._seen: Tpu | None = None
        self._read_error: CloudError | None = None
        self._loop = asyncio.Runner()
        self._workbench: Workbench | None = None

    def _last_saved(self) -> Saved | None:
        with suppress(TpuTuiError):
            return self._session.saved.get(self._step.target.ref, self._step.target.kind)
        return None

    def close(self) -> None:
        if self._workbench:
            self._loop.run(self._workbench.close())
        self._loop.close()

    def watch(self) -> str:
        """Returns why it stood down."""
        work = self._work
        while True:
            if recovery := work.facts.get("recovery"):
                self._resume(recovery)
            else:
                memory, verdict = decide(self._memory, self._look(), self._policy(), time.time())
                self._remember(memory)
                work.pause(0)  # a delete through tpu-tui has its own, better, words
                if verdict.action == "stand_down":
                    return verdict.reason
                if verdict.action == "recover" and self._session.read_only:
                    work.note(READ_ONLY_NOTE)
                elif verdict.action == "recover":
                    self._recover(verdict.reason)
                else:
                    needs_login = self._read_error and self._read_error.kind is Failure.LOGIN
                    work.note(LOGIN_NOTE if needs_login else verdict.reason)
            work.pause(self._step.interval)

    def _policy(self) -> Policy:
        spec, settings = self._saved.spec, self._work.settings
        queued = spec.kind == "queued_resource"
        return Policy(
            spec.interruptible, queued, settings.max_recoveries_per_day, settings.recreate_unhealthy_after
        )

    def _look(self) -> Sight:
        cloud, target = self._work.cloud, self._step.target
        try:
            found = cloud.read(target.kind, target.ref)
            nodes = live_nodes(cloud, found) if found else []
            sight = self._sight(found, nodes) if found else Sight(GONE, self._memory.id)
            if (sight.state, sight.id) != ("READY", self._memory.id):
                sight = self._with_our_jobs(sight)
            if found and sight.state != "DELETING" and (sight.id == self._memory.id or sight.ours):
                self._keep_spec(found, nodes)
        except CloudError as error:
            if error.kind is Failure.LOGIN and self._work.progress.note != LOGIN_NOTE:
                self._work.alert("login", f"Cannot watch {self._name}. {error}")
            self._read_error = error
            return Sight(None)
        self._read_error, self._seen = None, found.tpu if found else None
        return (
            replace(sight, run=self._run_state([n.tpu for n in nodes])) if sight.state == "READY" else sight
        )

    def _sight(self, found: "Reading", nodes: list["Reading"]) -> Sight:
        tpu = found.tpu
        state = tpu.state
        if state == "ACTIVE" and nodes:
            ready = all(node.tpu.state == "READY" for node in nodes)
            state = nodes[0].tpu.state if ready or is_dead(found, nodes) else state
        by_user = tpu.ended_by_user and state in ("SUSPENDING", "SUSPENDED")
        return Sight(state, tpu.id, any(node.tpu.unhealthy for node in nodes), by_user)

    def _with_our_jobs(self, sight: Sight) -> Sight:
        """The journals tell a recreate made through tpu-tui from somebody else's delete."""
        claims = set(self._work.progress.task.claims)
        tasks = [
            progress
            for job in self._session.jobs.all()
            for progress in job.tasks
            if job.plan.action != "babysit" and not claims.isdisjoint(progress.task.claims)
        ]
        fact = "deleting" if sight.id == self._memory.id else "created"
        rebuilding = [p for p in tasks if any(isinstance(step, Create) for step in p.task.steps)]
        ours = any(progress.facts.get(fact, {}).get("id") == sight.id for progress in rebuilding)
        # An interrupted job may have created it without having written the id down yet.
        unsure = any(p.status == "interrupted" and p.facts.get("attempt") for p in rebuilding)
        busy = any(p.status == "running" for p in tasks) or (unsure and fact == "created" and not ours)
        ending = [p for p in tasks if any(isinstance(step, Delete) and step.final for step in p.task.steps)]
        ended = any(p.facts.get("deleting", {}).get("id") == sight.id for p in ending)
        by_user = sight.ended_by_user or (ended and sight.state in (GONE, "DELETING"))
        return replace(sight, ours=ours, busy=busy, ended_by_user=by_user)

    def _keep_spec(self, found: "Reading", nodes: list["Reading"]) -> None:
        """A spot node can vanish between two looks, so its latest settings are always on disk."""
        if (source := [found.raw, *(node.raw for node in nodes)]) != self._saved_from:
            try:
                spec = capture(self._work.cloud, found, nodes, sure=True)
            except CloudError as error:
                if error.passing:
                    raise
                return  # the last spec that was read whole stands
            self._saved = Saved(spec, found.tpu.id, time.time())
            self._session.saved.save(self._saved.spec, found.tpu.id)
            self._saved_from = source

    def _run_state(self, nodes: list[Tpu]) -> Literal["", "over", "failed"]:
        if self._step.deploy is None:
            return ""
        from tpu_tui.ops.workers.workbench import Workbench

        self._workbench = self._workbench or Workbench(self._session)
        with suppress(TpuTuiError):  # workers that cannot be reached say nothing about the run
            statuses = [self._loop.run(self._workbench.status(node)) for node in nodes]
            if all(status.ended for status in statuses):
                return "failed" if any(status.counts["failed"] for status in statuses) else "over"
        return ""

    def _recover(self, reason: str) -> None:
        work, step = self._work, self._step
        options = Options(retry=step.interval, commands=step.commands, deploy=step.deploy)
        planner = Planner(self._session, options, work.job.plan.requester)
        try:
            plan = planner.recreate([self._seen], "recover") if self._seen else planner.restore([self._saved])
        except (CloudError, Refused) as error:
            if isinstance(error, CloudError) and not error.passing:
                raise
            note = f"cannot recover yet: {error.message}"
            if isinstance(error, Refused) and note != work.progress.note and not isinstance(error, Gone):
                work.alert("failed", f"{self._name}: {note}")
            work.note(note)
            return
        plan = replace(plan, action="recover", parent=work.job.id, folder=work.job.plan.folder)
        with self._session.jobs.created(plan) as (job, _):
            recent = self._memory.recoveries[-work.settings.max_recoveries_per_day :]
            self._remember(replace(self._memory, recoveries=(*recent, time.time())), recovery=job.id)
            work.alert("preempted", f"{self._name} is {reason}; bringing it back.")
            self._run(job)

    def _resume(self, job_id: str) -> None:
        try:
            job = self._session.jobs.get(job_id)
        except BadInput:  # pruned while this babysitter lay interrupted
            self._work.record(recovery=None)
            return
        with suppress(Refused), self._session.jobs.owning(job):  # the user may be resuming it already
            self._run(job)

    def _run(self, job: Job) -> None:
        work = self._work
        work.note("recovering")
        work.pause(0)
        run_job(self._session, job)
        work.pause(0)
        result = job.refresh().tasks[0]
        if result.status == "cancelled":
            work.record(recovery=None)
            raise TpuTuiError("Stood down: its recovery was cancelled.", result.hint)
        if result.status == "failed" and (result.failure != "final" or result.facts.get("created")):
            work.alert("failed", f"The recovery of {self._name} did not finish. {result.message}")
        if result.status != "done" and result.failure in ("passing", ""):
            return  # it is resumed after the next pause, so that its commands and deploy still happen
        if created := result.facts.get("created"):
            memory = Memory(created["id"], recoveries=self._memory.recoveries)
            self._remember(memory, recovery=None, recovered=work.progress.recoveries + 1)
            if result.status == "done":
                work.alert("recovered", f"{self._name} is back.")
        elif result.failure == "refused":  # the cloud has moved on, so look at it again
            work.record(recovery=None)
        else:
            raise TpuTuiError(f"Stood down: the recovery failed. {result.message}", result.hint)

    def _remember(self, memory: Memory, **facts: object) -> None:
        if memory != self._memory or facts or not self._work.facts:
            self._work.record(memory=codec.encode(memory), **facts)
            self._memory = memory
