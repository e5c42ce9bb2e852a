"""The plans of a babysitter's own jobs."""

from dataclasses import replace

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.execution.context import Work
from tpu_tui.ops.planning.planner import Options, Planner, claims_of, summary_of
from tpu_tui.ops.records.plan import Plan, Task
from tpu_tui.ops.records.saved_specs import Saved
from tpu_tui.ops.records.steps import CallOff, Delete, Redeploy, Watch


class RepairPlans:
    def __init__(self, work: Work, step: Watch) -> None:
        self._work, self._step = work, step

    def first(self) -> Plan:
        """A launch's steps up to its watch."""
        task = self._work.progress.task
        return self._alone(replace(task, steps=task.steps[:-1], notes=(), undo=""))

    def recovery(self, seen: Tpu | None, saved: Saved) -> Plan:
        planner = self._planner()
        if seen:
            plan = planner.recreate([seen], "recover")
        else:
            plan, specs = planner.restore([saved]), planner.with_fallbacks(saved.spec)
            task = replace(plan.tasks[0], steps=planner.bring_up(specs), claims=claims_of(specs))
            plan = replace(plan, tasks=(task,))
        if self._step.deploy is not None:
            self._share_deploy(plan)
        return plan

    def deploy(self, members: list[Tpu], saved: Saved, *, start_only: bool) -> Plan:
        recipe = self._step.deploy or ""
        steps = tuple(Redeploy(member.ref, recipe, start_only, member.kind) for member in members)
        return self._alone(Task(members[0].ref, summary_of(saved.spec), steps, saved.spec.refs))

    def call_off(self, unfinished: Task) -> Plan:
        specs = unfinished.creates
        return self._alone(Task(unfinished.ref, unfinished.summary, (CallOff(specs),), ()))

    def disposal(self, seen: Tpu) -> Plan:
        """Under every guard: nobody is there to override one."""
        if self._step.policy.when_done == "stop":
            return self._planner().power([seen], on=False)
        plan = self._planner().delete([seen])
        task = plan.tasks[0]
        # A final delete would end this very babysitter, with the wrong words.
        steps = tuple(replace(step, final=False) if isinstance(step, Delete) else step for step in task.steps)
        return replace(plan, tasks=(replace(task, steps=steps),))

    def _planner(self) -> Planner:
        step = self._step
        options = Options(
            retry=step.interval,
            commands=step.commands,
            deploy=step.deploy,
            fallback_zones=step.policy.fallback_zones,
        )
        return Planner(self._work.session, options, self._work.job.plan.requester)

    def _alone(self, task: Task) -> Plan:
        return replace(self._work.job.plan, tasks=(task,), skipped=())

    def _share_deploy(self, plan: Plan) -> None:
        """The code must be at hand in whichever zone the TPU comes back."""
        from tpu_tui.ops.workers.frozen import copy_deploy

        home, *others = plan.tasks[0].creates
        try:
            for spec in others:
                for name in spec.node_names:
                    copy_deploy(self._work.settings, Ref(home.zone, name), Ref(spec.zone, name))
        except OSError as error:
            raise TpuTuiError(f"Cannot copy the saved code: {error.strerror}.", "Make room.") from error
