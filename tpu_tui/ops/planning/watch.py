"""Planning a watch: checking its terms, and saying how it can end."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tpu_tui.cloud.source import Spec
from tpu_tui.errors import BadInput, Refused
from tpu_tui.model import Tpu, split_type
from tpu_tui.ops.costs import dollars, price
from tpu_tui.ops.planning.buckets import BucketNotes
from tpu_tui.ops.planning.planner import Planner, claims_of
from tpu_tui.ops.planning.terms import TERMS
from tpu_tui.ops.records.plan import Plan, RunPolicy, Task, Watch
from tpu_tui.ops.records.saved_specs import Saved
from tpu_tui.ops.workers.checkpoints import parse_folders
from tpu_tui.settings import Settings
from tpu_tui.text import exact_duration, parse_duration, plural

# What a babysitter's plan says that it will do, and every way in which it can end.


_AFTERWARDS = {
    "keep": "leaves the TPU up, and billed",
    "stop": "stops the TPU, unless it is locked or in use, or the results are not home",
    "delete": "deletes the TPU, unless it is locked or in use, or the results are not home",
}


def watch_notes(settings: Settings, watch: Watch) -> list[str]:
    policy, notes = watch.policy, []
    if others := [zone for zone in policy.fallback_zones if zone != watch.spec.zone]:
        tie = watch.spec.tied_to_zone
        zones = ", ".join(others)
        notes.append(f"It cannot come back in {zones}: {tie} ties it." if tie else f"It may move to {zones}.")
        if policy.race and not tie:
            notes.append("A recovery races too, for the type that the run began on.")
    if watch.spec.interruptible and watch.deploy is not None:
        notes.append(_survival_note(settings, policy))
    endings = []
    if watch.deploy is not None:
        endings.append(f"the run has stayed finished for {exact_duration(settings.settle_time)}")
        after = f" after {plural(policy.restarts, 'restart')}" if policy.restarts else ""
        endings.append(f"the run fails{after}, or you kill it")
    if policy.stall_timeout is not None:
        notes.append(f"A log that is silent for {exact_duration(policy.stall_timeout)} is a failed attempt.")
    if policy.max_cost is not None:
        endings.append(f"about {dollars(policy.max_cost)} is spent in all")
    if policy.idle_timeout is not None:
        idle = f"it has been idle, with nobody logged in, for {exact_duration(policy.idle_timeout)}"
        endings += [idle] if watch.deploy is None else []
        notes += [] if watch.deploy is None else [f"After the run, the TPU stays until {idle}."]
    if policy.max_time is not None:
        endings.append(f"it has run, or waited for capacity, for {exact_duration(policy.max_time)}")
    cap = f"{settings.max_recoveries_per_day} recoveries in a day are not enough"
    endings += [cap, *(["its flex-start time is over"] if watch.spec.scheduling == "flex-start" else [])]
    if watch.deploy is None and not policy.may_end_runs:
        notes.append(f"Ends when {'; or when '.join(endings)}.")
    else:
        results = f" and {', '.join(policy.pull)} (to {policy.to})" if policy.pull else ""
        notes.append(f"Ends when {'; or when '.join(endings)}.")
        notes.append(f"Then it brings home the logs{results}, and {_AFTERWARDS[policy.when_done]}.")
    notes.append(
        "It also ends if you cancel it, or the TPU is deleted or replaced. Other trouble is tried again."
    )
    return notes


def _survival_note(settings: Settings, policy: RunPolicy) -> str:
    if policy.pull and settings.max_mirror_gb:
        every, most = exact_duration(settings.mirror_interval), f"{settings.max_mirror_gb:g} GB a day"
        return (
            f"Of its disks, only {', '.join(policy.pull)} will survive a preemption: it is copied here every "
            f"{every}, and put back. Traffic out of Google is billed, so copying pauses past {most}."
        )
    if policy.checkpoints:
        return "Only what the run saves in a bucket will survive a preemption."
    remedy = "raise max_mirror_gb" if policy.pull else "name the checkpoints' folder with --pull"
    return f"Nothing on its disks will survive a preemption. To keep the work, {remedy}."


# Checking what a babysitter is asked to do at a run's end, while someone is still there to be told.


def checked_policy(policy: RunPolicy) -> RunPolicy:
    """With its folder made absolute, since the job outlives the shell. With none, each run gets its own."""
    for term in TERMS:
        if term.parse is parse_duration and getattr(policy, term.key) == 0:
            raise BadInput(f"{term.flag} must be above 0.", f"Write it like {term.shape}.")
    if policy.idle_timeout is not None and policy.when_done == "keep":
        raise BadInput("--idle-timeout says when --when-done applies.", "Add --when-done stop or delete.")
    policy = replace(policy, checkpoints=parse_folders(policy.checkpoints))
    if not policy.pull:
        if policy.to:
            raise BadInput("--to says where --pull puts the results.", "Add --pull PATH.")
        return policy
    from tpu_tui.remote.receipts import RESULTS_FOLDER
    from tpu_tui.remote.transfer.paths import checked_destination

    folder = checked_destination(policy.pull, policy.to or RESULTS_FOLDER)
    return replace(policy, to=str(folder) if policy.to else "")


def with_watch_checked(planner: Planner, task: Task, *, own_folder: bool, home: str = "") -> Task:
    """The task with its watch's notes and claims. Raises if the policy could not be honoured.

    Results with no folder go under `home`, or else the working folder.
    """
    watch = task.steps[-1]
    assert isinstance(watch, Watch)
    session, spec, policy = planner.session, watch.spec, watch.policy
    # The zones of a TPU that is yet to be created have been checked, each for the types that it offers.
    elsewhere = [
        spec.in_zone(zone) for zone in policy.fallback_zones if watch.target.id and zone != spec.zone
    ]
    for each in task.creates or (spec,):
        as_ready = replace(Saved(each, "", 0).as_tpu(session.settings.project), state="READY")
        if policy.when_done == "stop" and (reason := as_ready.why_not_power):
            raise Refused(
                f"{spec.name} could not be stopped at the end: {reason}.", "Use --when-done delete."
            )
    if policy.max_cost is not None:
        _require_prices(session.settings, [*task.creates, spec, *elsewhere])
    if policy.may_end_runs:
        for ref in spec.refs:
            planner.guards.overridden(ref)
    for each in () if spec.tied_to_zone else elsewhere:
        planner.require_offered(each)
        if (
            session.read(each.kind, each.ref)
            and session.key(each.kind, each.ref) not in session.jobs.leaving()
        ):
            raise Refused(f"{each.zone} has another {spec.name}.", "Leave that zone out, or delete that one.")
    to = results_folder(policy, task.ref.name, watch.run, own_folder=own_folder, home=home)
    policy = replace(policy, to=to)
    zones = tuple(dict.fromkeys((spec.zone, *policy.fallback_zones)))  # so that it may also come home
    # Two machines that watch one TPU would undo each other's recoveries.
    taken = planner.guards.other_watches((spec.in_zone(zone).ref for zone in zones), must_know=True)
    watch = replace(watch, takes_over=tuple(filter(None, taken)))
    watch = replace(watch, policy=replace(policy, fallback_zones=zones if len(zones) > 1 else ()))
    claims, notes = claims_of(map(spec.in_zone, zones)), (*task.notes, *watch_notes(session.settings, watch))
    task = replace(
        task,
        steps=(*task.steps[:-1], watch),
        claims=claims,
        overrides=tuple(dict.fromkeys((*task.overrides, *taken.values()))),
    )
    notes += tuple(
        f"Supersedes job {job.id} ({job.plan.action}), which was interrupted. That fetches nothing more."
        for job, _ in session.jobs.superseded_by(task)
    )
    if policy.when_done != "keep":
        notes += tuple(
            f"{lock} While it is, the TPU is kept." for lock in planner.guards.own_locks(spec.refs)
        )
    return replace(task, notes=notes)


def results_folder(policy: RunPolicy, name: str, run_id: str, *, own_folder: bool, home: str) -> str:
    if policy.pull and not policy.to:
        from tpu_tui.remote.receipts import RESULTS_FOLDER

        return os.path.abspath(Path(home, RESULTS_FOLDER, f"{name}-{run_id}"))
    return os.path.join(policy.to, name) if own_folder and policy.pull else policy.to


def _require_prices(settings: Settings, specs: Sequence[Spec]) -> None:
    for spec in specs:
        if price(settings, spec.accelerator_type, spec.scheduling, spec.zone) is None:
            family = split_type(spec.accelerator_type)[0]
            raise Refused(
                f"--max-cost needs a price, and none is known for {spec.accelerator_type} in {spec.zone}.",
                f"Give yours for a chip-hour: tpu-tui config set prices {family}=DOLLARS",
            )


def plan_babysit(planner: Planner, tpus: Sequence[Tpu], interval: float | None, policy: RunPolicy) -> Plan:
    """A policy that is about the run follows the last deploy, with or without --deploy."""
    from tpu_tui.remote.deploys.store import ever_deployed

    policy = checked_policy(policy)
    needs_run = policy.restarts or policy.stall_timeout is not None
    about_run = needs_run or policy.pull or policy.when_done != "keep"
    limits = (policy.max_time, policy.max_cost, policy.idle_timeout)
    if any(limit is not None for limit in limits) and not needs_run:  # a limit alone can end a watch
        about_run = len(ever_deployed(planner.session.settings, tpus)) == len(tpus)
    if about_run and planner.options.deploy is None:
        planner = Planner(planner.session, replace(planner.options, deploy=""), planner.requester)
    plan = planner.babysit(tpus, interval, policy)
    several = len(plan.tasks) + len(plan.skipped) > 1
    buckets = BucketNotes(planner.session)
    tasks = tuple(
        buckets.on_babysit(with_watch_checked(planner, task, own_folder=several)) for task in plan.tasks
    )
    return replace(plan, tasks=tasks)
