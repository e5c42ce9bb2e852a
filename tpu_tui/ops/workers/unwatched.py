"""A babysitter ends with the run that it watches, so the next run on that TPU has none."""

from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.records.statuses import UNFINISHED
from tpu_tui.ops.session import Session


def was_watched(session: Session, tpu: Tpu) -> bool:
    """Whether this TPU has had a babysitter, and has none now. It blocks."""
    names = {tpu.ref, Ref(tpu.zone, tpu.queued_resource)}
    statuses = set()
    for job in session.jobs.all():
        if not job.plan.watches:
            continue
        for progress in job.tasks:
            watched = {key.ref for key in job.plan.keys(progress.task)}.union(progress.task.claims)
            if watched & names:
                statuses.add(progress.status)
    return bool(statuses) and statuses.isdisjoint(UNFINISHED)
