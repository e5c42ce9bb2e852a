"""Which run a watch is about: when it begins, when it is resumed, and after a deploy by hand."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tpu_tui.errors import Refused, TpuTuiError
from tpu_tui.fleet.select import fits
from tpu_tui.model import Json, Ref, Tpu
from tpu_tui.ops.execution.work import Work
from tpu_tui.ops.records.journal import Job, Progress
from tpu_tui.ops.records.mirror import hand_on_mirror
from tpu_tui.ops.records.plan import UNSEEN, Plan, Watch
from tpu_tui.ops.records.runs import Machine, Run, Runs, RunSpec, Status
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.frozen import Code, describing, drop_secrets, freeze, storing_code
from tpu_tui.remote.deploys.store import DeployStore

_LOOK_SECONDS = 0.2


def open_run(work: Work, step: Watch) -> Run:
    """The caller holds the claim on the TPU's names."""
    runs = Runs(work.settings)
    _supersede(work)
    if run_id := work.facts.get("run_id"):
        run = runs.get(run_id)
        if run.spec.job != work.job.id:
            raise Refused(
                f"Job {run.spec.job} has taken over run {run.id}.", f"See: tpu-tui jobs show {run.spec.job}"
            )
        run.update(_resumed(run.status))
        if work.progress.kept:
            work.record(kept=None)
        return run
    if step.run and work.job.plan.action == "launch":
        return runs.get(step.run)
    return _from_last_deploy(work, step)


def _resumed(status: Status) -> Status:
    """Whatever stood in the way may have been put right, and more may have been written since the fetch."""
    status = replace(status, cancelled=False, idled=False, collected=False, keep_because="")
    return replace(status, outcome="", why="") if status.outcome == "given_up" else status


def _from_last_deploy(work: Work, step: Watch) -> Run:
    """For `babysit`, and for a watch of journal format 1 or 2, whose code was the TPU's last deploy."""
    job, runs, place = work.job, Runs(work.settings), work.progress.place
    run_id = step.run or (job.id if len(job.tasks) == 1 else f"{job.id}-{work.number}")
    with storing_code():
        code = _last_deploys(work, step) if step.deploy is not None else {}
        if runs.has(run_id):
            run = runs.get(run_id)
        else:
            is_launch, zones = job.plan.action == "launch", step.policy.fallback_zones or (place.zone,)
            about = (work.session.owner, job.created, zones, step.spec.accelerator_type)
            spec = RunSpec(run_id, step.spec.name, "launch" if is_launch else "babysit", *about)
            spec = replace(spec, replaces=(UNSEEN,) if is_launch else ())
            run = runs.create(describing(spec, code) if code else spec)
        freeze(run, code)
    run.watch_by(job.id, step.policy)
    status = Status(
        Machine(step.target.id, place.zone), run.status.attempts, clock_from=work.clock.now(), adopts=True
    )
    status = replace(status, tenures=run.status.tenures, diverged=run.status.diverged)
    run.update(status if step.run else _migrated(work, status))
    return run


def _migrated(work: Work, status: Status) -> Status:
    """Formats 1 and 2 kept the status in the journal's facts."""
    memory, old = work.facts.get("memory") or {}, work.facts.get("run") or {}
    started = old.get("started", work.job.plan.action != "launch")
    start = old.get("id", "") if started else ""
    machine = replace(status.machine, id=memory.get("id", status.machine.id))
    known = {key: memory[key] for key in ("former_id", "was_dead", "unhealthy_since") if key in memory}
    counted: Json = {"clock_from": work.job.created, "owed": "" if started else "deploy"}
    counted |= {key: old[key] for key in (*counted, "setup_error", "restarts", "told_of") if key in old}
    status = replace(
        status,
        machine=replace(machine, **known),
        recoveries=tuple(memory.get("recoveries", ())),
        started=started,
        adopts=started and not start,
        starts=(start,) if start else (),
        **counted,
    )
    if start:
        status = status.with_attempt(start, status.clock_from)
    # Any other end is judged again from the workers, since it may have been a guess.
    ends_for_good = old.get("outcome") == "out_of_time"
    return status.over("out_of_time", old["why"], work.clock.now()) if ends_for_good else status


def _last_deploys(work: Work, step: Watch) -> Code:
    code = {}
    for name in step.spec.node_names:
        store = DeployStore(work.settings, Ref(work.progress.place.zone, name))
        if (snapshot := store.last(step.deploy or None)) is None:
            raise TpuTuiError(f"There is no deploy to {name} to repeat.", f"Run: tpu-tui deploy {name}")
        store.take_in_old_blobs()
        code[name] = snapshot
    return code


def is_handed_over(work: Work, run: Run, other: str) -> bool:
    """Whether the run `other` is one of the user's deploys that this watch is to see through."""
    runs = Runs(work.settings)
    if other == run.id or not runs.has(other):
        return False
    spec = runs.get(other).spec
    return spec.handed_to == work.job.id or (run.status.adopts and spec.origin == "deploy")


def latest_run(work: Work, step: Watch, run: Run) -> Run:
    """The one that a deploy by hand has put in the place of `run`, if any. It takes over the terms."""
    with storing_code():
        try:
            code = _last_deploys(work, step)
        except TpuTuiError:  # nothing has reached this zone yet
            return run
        handed = [each.run for each in code.values() if is_handed_over(work, run, each.run)]
        later = max(map(Runs(work.settings).get, handed), key=lambda each: each.spec.created, default=run)
        # A deploy with no command ends a run, and is not its successor.
        if later.spec.created <= run.spec.created or (run.spec.command and not later.spec.command):
            return run
        freeze(later, code)
    old, now = run.status, work.clock.now()
    status = Status(old.machine, later.status.attempts, clock_from=old.clock_from if old.started else now)
    status = replace(status, restarts=old.restarts, recoveries=old.recoveries, starts=old.starts)
    # The deploy went to the TPU that was there then, which may have been recreated since.
    on_this_tpu = later.spec.created >= (old.machine.create_time or 0)
    later.watch_by(work.job.id, step.policy)
    later.update(replace(status, owed="" if on_this_tpu else "deploy"))
    if old.starts or not on_this_tpu:  # else it began on a new TPU, without those files
        hand_on_mirror(run, later)
    work.record(run_id=later.id)
    drop_secrets(run.folder)
    run.update(old := old.with_tenure(None, now))
    if not old.outcome:
        run.update(old.over("replaced", f"run {later.id} was deployed in its place", now))
    return later


def _supersede(work: Work) -> None:
    """An interrupted watch of this TPU must never come back, and take this run for its own."""
    jobs, runs = work.session.jobs, Runs(work.settings)
    for job, progress in jobs.superseded_by(work.progress.task):
        if job.created < work.job.created:
            why = f"job {work.job.id} has taken over its TPU"
            jobs.cancel(job, progress, because=f"Ended: {why}.")
            with suppress(OSError, TpuTuiError):
                if not (run := runs.get(progress.facts.get("run_id", ""))).status.outcome:
                    run.update(run.status.over("replaced", why, work.clock.now()))


def remaining(session: Session, job: Job) -> Plan:
    """What a resume would do. It refuses a watch that has seen its run to the end, and has no TPU left."""

    def has_nothing_left(progress: Progress) -> bool:
        watch = progress.task.steps[-1]
        if progress.closed or progress.status != "failed" or not isinstance(watch, Watch):
            return progress.closed
        is_over = (progress.facts.get("run") or {}).get("outcome") not in (None, "", "given_up")
        return (
            is_over
            and session.read(progress.watched_spec.kind, Ref(progress.place.zone, watch.spec.name)) is None
        )

    plan = job.remaining()
    if job.plan.scope == session.settings.scope and all(map(has_nothing_left, job.tasks)):
        raise job.nothing_to_resume
    return plan


def wait_for_first_run(session: Session, pattern: str, say: Callable[[str], None]) -> bool:
    """Until a launch's run has begun, its TPU has no log, or only an earlier run's.

    It waits for each launch that the pattern means. False if some start no run; raises if none does.
    """

    def has_begun(progress: Progress) -> bool:
        return bool((progress.facts.get("run") or {}).get("started"))

    def is_meant(job: Job, progress: Progress) -> bool:
        return any(fits(Tpu(job.plan.project, *ref), pattern) for ref in progress.task.claims)

    awaited = [
        (job, progress)
        for job, progress in session.jobs.tasks()
        if job.plan.action == "launch"
        and progress.status == "running"
        and not has_begun(progress)
        and is_meant(job, progress)
    ]
    failures = []
    for job, progress in awaited:
        name = progress.task.ref.name
        say(f"Waiting for job {job.id} to start the run on {name}.")
        while progress.status == "running" and not has_begun(progress):
            session.clock.sleep(_LOOK_SECONDS)
            job.refresh()
        if not has_begun(progress):
            message = f"The launch of {name} has started no run. {progress.message or 'It was interrupted.'}"
            failures.append(TpuTuiError(message, progress.hint or f"See: tpu-tui jobs show {job.id}"))
    if failures and len(failures) == len(awaited):
        raise failures[0]
    for failure in failures:
        say(failure.message)
    return not failures
