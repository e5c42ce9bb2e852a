"""TPUs that are not there, or not for good, but that a job is bringing up."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tpu_tui.cloud.source import Spec
from tpu_tui.fleet.select import fits
from tpu_tui.model import Tpu
from tpu_tui.ops.records.jobs import Jobs
from tpu_tui.ops.records.journal import Job, Progress
from tpu_tui.ops.records.saved_specs import Saved
from tpu_tui.ops.records.steps import Create, Watch


class Awaited(NamedTuple):
    job: Job
    progress: Progress
    specs: tuple[Spec, ...]  # one for each zone that it may come up in

    @property
    def rows(self) -> list[Tpu]:
        project = self.job.plan.project
        return [replace(Saved(spec, "", 0).as_tpu(project), state="ABSENT") for spec in self.specs]


def awaited(jobs: Jobs, patterns: Sequence[str]) -> list[Awaited]:
    """The unfinished tasks that create, or would recover, a TPU which one of these could mean."""
    going = [(job, progress) for job, progress in jobs.tasks() if progress.unfinished and not progress.stop]
    found = [Awaited(job, progress, specs) for job, progress in going if (specs := _specs(progress))]
    return [each for each in found if any(fits(row, name) for row in each.rows for name in patterns)]


def _specs(progress: Progress) -> tuple[Spec, ...]:
    for step in reversed(progress.task.steps):
        if isinstance(step, Watch):
            zones = dict.fromkeys((progress.place.zone, step.spec.zone, *step.policy.fallback_zones))
            return tuple(step.spec.in_zone(zone) for zone in zones)
        if isinstance(step, Create):
            return step.specs
    return ()
