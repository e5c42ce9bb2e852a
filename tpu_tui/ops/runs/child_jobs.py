"""A controller's changes are jobs of their own, run beside it so that it keeps watching."""

import threading
from contextlib import ExitStack, suppress
from dataclasses import replace

from tpu_tui.cloud.source import Spec
from tpu_tui.errors import CloudError, LocksUnknown, TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.ops.execution.runner import run_job
from tpu_tui.ops.execution.work import Work
from tpu_tui.ops.planning.planner import Options, Planner, summary_of
from tpu_tui.ops.records.journal import Job, Progress
from tpu_tui.ops.records.plan import CallOff, Create, Delete, Plan, Redeploy, Task, Watch, with_labels
from tpu_tui.ops.records.runs import Run
from tpu_tui.ops.records.saved_specs import Saved
from tpu_tui.ops.runs.decision import Stage
from tpu_tui.ops.workers.checkpoints import folder_for, may_recover_in

FIRST = "bring up"
RECOVERY = "recover"


class ChildJob:
    """The one job, if any, that the controller has under way. The journal's `recovery` names it."""

    def __init__(self, work: Work) -> None:
        self._work, self._jobs = work, work.session.jobs
        self._thread: threading.Thread | None = None
        self._last_read = 0
        self.job: Job | None = None
        if job_id := work.facts.get("recovery"):
            with suppress(TpuTuiError):  # pruned while this watch lay interrupted
                self.job = self._jobs.get(job_id)

    @property
    def progress(self) -> Progress | None:
        return self.job.refresh().tasks[0] if self.job else None

    @property
    def action(self) -> str:
        return self.job.plan.action if self.job else ""

    @property
    def disposes(self) -> bool:
        return self.action in ("delete", "stop")

    @property
    def running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def held_up(self) -> bool:
        progress = self.progress
        return progress is not None and bool(progress.until or progress.since or progress.status == "failed")

    @property
    def just_ended(self) -> bool:
        return self._thread is not None and not self._thread.is_alive()

    def has_news(self) -> bool:
        """Whether it has ended, or written anything, since this was last asked."""
        before, self._last_read = self._last_read, self.job.refresh().revision if self.job else 0
        return self.just_ended or before != self._last_read

    @property
    def stage(self) -> Stage:
        if (progress := self.progress) is None:
            return ""
        steps = progress.task.steps
        creating = next((number for number, step in enumerate(steps) if isinstance(step, Create)), -1)
        if progress.step > creating:
            return "finishing"
        return "creating" if progress.step == creating or progress.deleting else "clearing"

    @property
    def past_return(self) -> bool:
        """Of a disposal: whether Google has accepted its delete, or it is about a TPU that never came up."""
        assert self.progress is not None
        sent = self.progress.deleting
        return isinstance(self.progress.task.steps[0], CallOff) or bool(
            sent and (sent.operation or sent.finished)
        )

    def begin(self, plan: Plan, action: str, run: Run) -> None:
        """Its id is written down before it does anything."""
        parent, task = self._work.job, plan.tasks[0]
        steps = tuple(
            replace(step, run=run.id) if isinstance(step, Redeploy) else step for step in task.steps
        )
        plan = replace(plan, tasks=(replace(task, steps=steps),), folder=parent.plan.folder)
        with ExitStack() as ownership:
            created = self._jobs.created(replace(plan, action=action, parent=parent.id, run=run.id))
            job, _ = ownership.enter_context(created)
            self._work.record(recovery=job.id, run_id=run.id)
            self.job = job
            self._run(job, ownership.pop_all())

    def resume(self) -> None:
        assert self.job is not None
        with ExitStack() as ownership:
            ownership.enter_context(self._jobs.owning(self.job))
            self._run(self.job, ownership.pop_all())

    def take_result(self) -> Progress | None:
        """How the job came out, once for each time that it was run."""
        if not self.just_ended:
            return None
        self._thread = None
        return self.progress

    def drop(self) -> None:
        """End the job, and forget it. A recovery counts once it has brought the TPU back."""
        recovered = self.action == RECOVERY and self.stage == "finishing"
        self._work.record(recovery=None, recovered=self._work.progress.recoveries + recovered)
        self.cancel("It is no longer needed.")
        self.job = None

    def cancel(self, because: str = "") -> None:
        if self.job and not self.job.refresh().tasks[0].stop:
            self._jobs.cancel(self.job, because=because)
        if self._thread:
            self._thread.join()
            self._thread = None

    def _run(self, job: Job, ownership: ExitStack) -> None:
        def run() -> None:
            with ownership:
                run_job(self._work.session, job)

        self._thread = threading.Thread(target=run, name=f"job-{job.id}")
        self._thread.start()


class ChildPlans:
    def __init__(self, work: Work, step: Watch) -> None:
        self._work, self._step = work, step

    def first(self) -> Plan:
        """A launch's steps up to its watch."""
        task = self._work.progress.task
        return self._alone(replace(task, steps=task.steps[:-1], notes=(), undo=""))

    def recovery(self, run: Run, seen: Tpu | None, saved: Saved, *, however_healthy: bool = False) -> Plan:
        planner = self._planner(run, saved.spec)
        plan = planner.recover(seen, saved)
        if self._work.job.plan.action != "launch" and not self._step.policy.may_end_runs:
            return plan  # it never ends the TPU, so that comes back exactly as it was
        steps = tuple(with_labels(step, run.id, run.spec.owner) for step in plan.tasks[0].steps)
        if however_healthy:
            steps = tuple(replace(s, only_if_unhealthy=False) if isinstance(s, Delete) else s for s in steps)
        return replace(plan, tasks=(replace(plan.tasks[0], steps=steps),))

    def deploy(self, members: list[Tpu], saved: Saved, *, start_only: bool) -> Plan:
        recipe = self._step.deploy or ""
        steps = tuple(Redeploy(member.ref, recipe, start_only, member.kind) for member in members)
        return self._alone(Task(members[0].ref, summary_of(saved.spec), steps, saved.spec.refs))

    def call_off(self, unfinished: Task) -> Plan:
        return self._alone(Task(unfinished.ref, unfinished.summary, (CallOff(unfinished.creates),), ()))

    def disposal(self, seen: Tpu) -> Plan:
        """Under every guard: nobody is there to override one."""
        planner = Planner(self._work.session, Options(for_watch=True), self._work.job.plan.requester)
        if self._step.policy.when_done == "stop":
            return planner.power([seen], on=False)
        plan = planner.delete([seen])
        task = plan.tasks[0]
        # A final delete would end this very watch, with the wrong words.
        steps = tuple(replace(step, final=False) if isinstance(step, Delete) else step for step in task.steps)
        return replace(plan, tasks=(replace(task, steps=steps),))

    def _planner(self, run: Run, spec: Spec) -> Planner:
        step, session = self._step, self._work.session
        others = [zone for zone in step.policy.fallback_zones if zone != spec.zone and not spec.tied_to_zone]
        others = [zone for zone in others if may_recover_in(run, zone)]
        if step.queue and step.policy.checkpoints and not step.policy.cross_region:  # for the run that it had
            own = folder_for(step.policy, spec.zone)
            others = [zone for zone in others if folder_for(step.policy, zone) == own]
        if not step.target.id:  # the run asked for its TPU, and not every zone may have every type
            asked = self._work.progress.task.creates
            offering = {each.zone for each in asked if each.accelerator_type == spec.accelerator_type}
            others = [zone for zone in others if zone in offering]
        others = [zone for zone in others if not self._is_watched_elsewhere(spec.in_zone(zone))]
        if not step.policy.race:  # a race waits for its own loser to go, and passes over any other namesake
            others = [zone for zone in others if not self._name_is_taken(spec.in_zone(zone))]
        options = Options(
            retry=step.interval,
            commands=step.commands,
            deploy=None if step.queue else step.deploy,  # which run is next is not known yet
            fallback_zones=tuple(others),
            race=step.policy.race,
        )
        return Planner(session, options, self._work.job.plan.requester)

    def _is_watched_elsewhere(self, spec: Spec) -> bool:
        with suppress(LocksUnknown):  # recovering goes on
            return self._work.session.reservations.other_watch(spec.ref) is not None
        return False

    def _name_is_taken(self, spec: Spec) -> bool:
        with suppress(CloudError):  # the create will meet that, and knows what to make of it
            return self._work.session.read(spec.kind, spec.ref) is not None
        return False

    def _alone(self, task: Task) -> Plan:
        return replace(self._work.job.plan, tasks=(task,), skipped=(), sweep=(), totals=())
