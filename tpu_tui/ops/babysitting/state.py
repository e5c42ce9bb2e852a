"""What one babysitter remembers, and what it has to hand."""

from functools import cached_property
from typing import TYPE_CHECKING

from tpu_tui import codec
from tpu_tui.model import is_request
from tpu_tui.ops.babysitting.goal import Rules, RunMemory
from tpu_tui.ops.babysitting.looks import Lookout
from tpu_tui.ops.babysitting.repair import Repair
from tpu_tui.ops.babysitting.repair_plans import RepairPlans
from tpu_tui.ops.babysitting.troubles import Troubles
from tpu_tui.ops.babysitting.verdict import Memory, Policy
from tpu_tui.ops.execution.context import Work
from tpu_tui.ops.records.steps import Watch

if TYPE_CHECKING:
    from tpu_tui.ops.babysitting.run_watch import RunWatch


class WatchState:
    def __init__(self, work: Work, step: Watch) -> None:
        self.work, self.step = work, step
        self.name = work.progress.task.ref.name
        self.is_launch = work.job.plan.action == "launch"
        self.memory = codec.decode(Memory, work.facts.get("memory")) or Memory(step.target.id)
        fresh = RunMemory(
            work.job.created, started=not self.is_launch, owed="deploy" if self.is_launch else ""
        )
        self.run = codec.decode(RunMemory, work.facts.get("run")) or fresh
        self.lookout, self.plans = Lookout(work, step), RepairPlans(work, step)
        self.repair, self.troubles = Repair(work), Troubles(work, step.interval)

    @property
    def rules(self) -> Rules:
        spec, settings, policy = self.lookout.saved.spec, self.work.settings, self.step.policy
        cap, unhealthy_after = settings.max_recoveries_per_day, settings.recreate_unhealthy_after
        return Rules(
            tpu=Policy(spec.interruptible, is_request(spec.kind), cap, unhealthy_after),
            run=policy,
            follows_run=self.step.deploy is not None,
            may_kill=self.is_launch or policy.may_end_runs,
            settle_time=settings.settle_time,
            first_deploy_time=settings.wait_timeout,
        )

    @property
    def as_facts(self) -> dict[str, object]:
        return {"memory": codec.encode(self.memory), "run": codec.encode(self.run)}

    def remember(self, memory: Memory, run: RunMemory, **facts: object) -> None:
        if (memory, run) != (self.memory, self.run) or facts or not self.work.facts:
            self.work.record(memory=codec.encode(memory), run=codec.encode(run), **facts)
            self.memory, self.run = memory, run

    @cached_property
    def workers(self) -> "RunWatch":
        from tpu_tui.ops.babysitting.run_watch import RunWatch  # SSH is slow to import

        return RunWatch(self.work)

    def close(self) -> None:
        try:
            self.repair.cancel()
        finally:
            if "workers" in vars(self):
                self.workers.close()
