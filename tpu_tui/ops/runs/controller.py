"""Seeing one run through: look, decide, act, and look again. Only a decision, or the user, ends it."""

import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, assert_never

from tpu_tui import clock
from tpu_tui.clock import backoff
from tpu_tui.cloud.shapes import Reading
from tpu_tui.errors import Gone, TpuTuiError
from tpu_tui.model import DEAD_STATES, QUEUE_STATES, Phase, Ref, Tpu, is_request
from tpu_tui.ops.execution.runner import run_job
from tpu_tui.ops.execution.work import Stopped, Work
from tpu_tui.ops.records.curves import read_latest
from tpu_tui.ops.records.journal import Job, Progress
from tpu_tui.ops.records.mirror import preemption_cost
from tpu_tui.ops.records.plan import RUN_LABEL, CallOff, Power, Redeploy, RunPolicy, Step
from tpu_tui.ops.records.runs import Machine, Run, Runs, Status, Tenure
from tpu_tui.ops.runs.child_jobs import FIRST, RECOVERY, ChildJob, ChildPlans
from tpu_tui.ops.runs.decision import (
    GONE,
    Order,
    Rules,
    TpuSight,
    World,
    decide,
    is_hung,
    is_spent,
    judge_tpu,
    on_new_tpu,
    on_started,
    reopened,
    with_recovery,
)
from tpu_tui.ops.runs.lease import WatchLease
from tpu_tui.ops.runs.observer import IdleTimer, Observer
from tpu_tui.ops.runs.opening import is_handed_over, latest_run, open_run
from tpu_tui.ops.runs.reporting import Ending, Reporter, Retries
from tpu_tui.ops.runs.sweep import Lane, Sweep, settle_mirror
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.evidence import Locks, RunSight, locks_on, sight_of
from tpu_tui.ops.workers.frozen import drop_secrets, prune
from tpu_tui.remote.deploys.store import DeployStore
from tpu_tui.remote.status import WorkerRun

if TYPE_CHECKING:
    from tpu_tui.ops.runs.workers import Workers

_NOUNS = {RECOVERY: "recovery", FIRST: "launch"}
_SHORTEST_REST = 1.0  # each is twice the last, up to the interval
_CALM = 30  # looks


def watch_job(session: Session, job: Job) -> None:
    """Run a launch or a babysitter. The caller holds the job's lock."""
    sweep = Sweep(session, job.refresh())

    def watch(work: Work, _step: Step) -> str:
        with WatchLease(work) as lease:
            return Controller(work, sweep, lease).see_through()

    run_job(session, job, watch)
    sweep.close()
    prune(session.jobs, at_once=True)


class Controller:
    """It does the whole task: a launch's steps before the watch are its first job."""

    def __init__(self, work: Work, sweep: Sweep, lease: WatchLease) -> None:
        step = work.progress.task.watch
        self._work, self._step, self._name = work, step, work.progress.task.ref.name
        self._clock, self._lease = work.clock, lease
        self._is_launch = work.job.plan.action == "launch"
        self._run = open_run(work, step)
        self._observer = Observer(work, step, self._status.machine)
        self._child, self._plans = ChildJob(work), ChildPlans(work, step)
        self._sweep, self._lane = sweep, Lane(work, step, sweep, self._observer) if step.queue else None
        self._idle_timer = IdleTimer(step.interval)
        self._calm_looks = _CALM  # since the workers last had news
        self._all_answered = self._clock.now()
        self._dumped = ("", False)  # the start whose stacks were last saved, and whether it had timed out
        self._last_up = ""  # the id of the TPU, if the last read showed it ready
        self._retries = Retries(work, step.interval)
        self._reporter = Reporter(work, self._child, self._retries)

    def see_through(self) -> str:
        try:
            ending = self._watch()
        finally:
            with suppress(OSError):
                self._child.cancel()
            if "_workers" in vars(self):
                self._workers.close()
            stop, now = (self._work.progress.stop or {}).get("status"), self._clock.now()
            status = self._status.with_tenure(None, now)
            with suppress(OSError):  # "done" is the user's delete, which ends the run too
                self._run.update(
                    status.with_attempt_ended("cancelled", "", now) if stop == "done" else status
                )
            in_turn = self._lane.close() if self._lane else None
            if not (stop == "cancelled" and self._last_up and self._status.open_attempt):  # else it runs on
                settle_mirror(self._work.session, self._run, final=False)
        return ending.announce(self._work, self._run, in_turn)

    @property
    def _status(self) -> Status:
        return self._run.status

    @property
    def _terms(self) -> RunPolicy:
        return self._run.spec.terms

    @property
    def _follows_run(self) -> bool:
        return self._step.deploy is not None and self._run.spec.origin != "stand-in"

    @cached_property
    def _workers(self) -> "Workers":
        from tpu_tui.ops.runs.workers import Workers  # SSH is slow to import

        return Workers(self._work)

    @property
    def _rules(self) -> Rules:
        spec, settings, terms = self._observer.saved.spec, self._work.settings, self._terms
        return Rules(
            terms,
            spec.interruptible,
            queued=is_request(spec.kind),
            follows_run=self._follows_run,
            may_kill=self._is_launch or terms.may_end_runs,
            max_recoveries_per_day=settings.max_recoveries_per_day,
            unhealthy_after=settings.recreate_unhealthy_after,
            settle_time=settings.settle_time,
            wait_timeout=settings.wait_timeout,
            has_command=bool(self._run.spec.command),
        )

    def _remember(self, status: Status) -> None:
        """The journal gets what a job's screens show of it."""
        if status.outcome != self._status.outcome:
            self._retries.succeeded()  # the end has tries of its own
            if self._lane:
                self._lane.note_end(self._run, status)
        self._run.update(status)
        shown = {key: getattr(status, key) for key in ("started", "seen", "restarts", "outcome")}
        if shown != self._work.facts.get("run"):
            self._work.record(run=shown, run_id=self._run.id)

    # The loop.

    def _watch(self) -> Ending:
        while True:
            before = self._milestones
            try:
                if ending := self._turn():
                    return ending
            except Stopped:
                raise
            except Gone:
                pass  # the cloud moved on while we planned
            except (TpuTuiError, OSError) as error:
                self._retries.failed(f"{self._name}: {getattr(error, 'message', error)} Trying again.")
            except Exception as error:
                traceback.print_exc()
                self._retries.failed(f"{self._name}: tpu-tui has a bug: {error!r}. Trying again.")
            self._rest(at_once=before != self._milestones)

    @property
    def _milestones(self) -> tuple[object, ...]:
        """When one of these changes, the next look comes at once."""
        status = self._status
        hurried = status.seen if self._lane else ""
        return self._run.id, status.machine.id, status.outcome, status.collected, hurried

    def _turn(self) -> Ending | None:
        child, retries = self._child, self._retries
        retries.note_gap()
        self._lease.confirm()
        self._note_divergence()
        if self._is_launch and not self._work.facts:
            child.begin(self._plans.first(), FIRST, self._run)
        if ending := self._tend_child():
            return ending
        if child.disposes:
            self._reporter.waiting()
            return None
        world = self._look()
        if child.just_ended:  # during the look, and what it did must not be lost to a recovery
            return None
        if self._changes_run(world):
            return None
        status, order = decide(self._status, world, self._rules, self._clock.now())
        gives_up_on_it = world.tpu.state == GONE and order.action in ("stand_down", "dispose")
        if gives_up_on_it and self._work.confirm(self._observer.kind, self._observer.ref, self._is_its_tpu):
            return None  # the reads that missed it were wrong
        if order.action in ("recover", "change_machine", "deploy", "start") and not retries.backing_off:
            self._lease.confirm(afresh=True)
        self._work.pause(0)  # a delete through tpu-tui has its own, better, words
        self._remember(status)
        if order == Order("wait") and not (world.stage or status.owed or status.outcome):
            retries.succeeded()  # all is well, whoever made it so
        self._reporter.decided(self._run, order, world, self._observer.error)
        self._tend_mirror(order, world)
        is_a_try = order.action not in ("stand_down", "keep", "cancel_job")
        return None if is_a_try and retries.backing_off else self._obey(order, world)

    def _note_divergence(self) -> None:
        if not self._status.diverged and (words := read_latest(self._run.folder).diverged):
            self._remember(replace(self._status, diverged=words))
            self._work.alert("diverged", f"{self._name}: in run {self._run.id}, {words}.")

    def _is_its_tpu(self, found: Reading | None) -> bool:
        return found is not None and found.tpu.id == self._status.machine.id

    def _changes_run(self, world: World) -> bool:
        if self._lane is None or world.read_only:
            return False
        about_tpu = judge_tpu(self._status.machine, world.tpu, self._rules, self._clock.now())[1]
        is_lost = about_tpu.action == "recover"
        if is_lost or world.stage == "creating":  # its copy may be about to go to another TPU
            self._workers.mirror(self._run, [])
        return self._turn_to(self._lane.next_run(self._run, world, is_lost=is_lost))

    def _turn_to(self, run: Run) -> bool:
        if changed := run is not self._run:
            if self._child.action == "restart":  # of the run that has left
                self._child.drop()
            self._run = run
            self._retries.succeeded()
            self._remember(self._status)
        return changed

    def _rest(self, *, at_once: bool) -> None:
        """After news from the workers, rests begin short. But a read that lags gets time to pass."""
        machine, interval, began = self._status.machine, self._step.interval, self._clock.awake()
        in_doubt = bool(machine.doubt and not machine.was_dead)
        shortest = min(_SHORTEST_REST, interval)
        self._calm_looks += 1
        seconds = 0 if at_once else interval if in_doubt else backoff(shortest, self._calm_looks, interval)
        stage, cancel_asked = self._child.stage, self._run.asked_to_cancel

        def should_look() -> bool:
            has_news = "_workers" in vars(self) and self._workers.news.is_set() and not in_doubt
            if has_news and self._clock.awake() - began >= shortest:
                self._calm_looks = 0
                return True
            return self._child.just_ended or self._run.asked_to_cancel != cancel_asked

        while True:
            self._reporter.show_progress()
            left = max(0, began + seconds - self._clock.awake())
            self._work.pause(left, or_until=lambda: self._child.has_news() or should_look())
            if self._clock.awake() >= began + seconds or should_look() or self._child.stage != stage:
                return

    # Looking.

    def _look(self) -> World:
        observer, session, stage = self._observer, self._work.session, self._child.stage
        world = World(TpuSight(None), stage=stage, held_up=self._child.held_up, read_only=session.read_only)
        if stage in ("clearing", "creating"):  # that job is reading the cloud, and knows what it has sent
            if stage == "creating":
                self._remember(self._status.with_tenure(None, self._clock.now()))
            return self._with_own_facts(world)
        if "_workers" in vars(self):
            self._workers.news.clear()
        self._adopt_new_tpu()
        tpu = observer.look(self._status.machine)
        if tpu.state is not None:
            if tpu.state == "READY" and tpu.id != self._last_up:
                self._retries.succeeded()  # what it took to get the TPU does not count against the run
            self._last_up = tpu.id if tpu.state == "READY" else ""
            self._remember(self._status.with_tenure(self._tenure(tpu), self._clock.now()))
        run, terms = self._look_at_run(tpu) if tpu.state is not None else RunSight(), self._terms
        may_end_it = bool(self._status.outcome) and terms.when_done != "keep"
        may_be_idle = terms.idle_timeout is not None and not run.verdict.alive
        locks_matter = may_end_it or may_be_idle or run.verdict.no_chips
        locks = locks_on(session, observer.saved.spec.refs) if locks_matter else Locks()
        return replace(
            self._with_own_facts(world),
            tpu=tpu,
            run=run,
            locks=locks.holders,
            locks_unknown=locks.unknown,
            untouched=not self._run.has_touched(observer.members),
            trouble=self._retries.last_failure,
            out_of_tries=self._retries.out_of_tries,
            idle_for=self._idle_timer.after(run, bool(locks.holders), self._clock.now()),
        )

    def _with_own_facts(self, world: World) -> World:
        spent = self._sweep.spent(self._run) if self._terms.max_cost is not None else 0
        world = replace(
            world, clock_checked=clock.is_checked(), cancel_asked=self._run.asked_to_cancel, spent=spent
        )
        if self._lane is None:
            return world
        others_wait = self._lane.others_wait(out_of_money=is_spent(world, self._terms))
        others_wait &= self._follows_run  # a stand-in that is over has nothing to hand on
        return replace(world, others_wait=others_wait, unsettled=bool(self._lane.unsettled))

    def _tenure(self, tpu: TpuSight) -> Tenure | None:
        spec, machine = self._observer.saved.spec, self._status.machine
        ended = tpu.state in (GONE, "STOPPED", *DEAD_STATES, *QUEUE_STATES, "CREATING", "DELETING")
        if tpu.id != machine.id or (ended and not tpu.some_up):
            return None
        what = (spec.name, spec.zone, spec.accelerator_type, spec.scheduling)
        return Tenure(tpu.id, *what, self._clock.now(), slices=len(spec.node_names))

    def _look_at_run(self, tpu: TpuSight) -> RunSight:
        """A watch that follows no run looks only at its end, or for idleness."""
        follows = self._follows_run
        ending = bool(self._status.outcome) or self._terms.idle_timeout is not None
        if not (follows or (ending and self._terms.may_end_runs)):
            return RunSight()
        is_ours, members = tpu.id == self._status.machine.id, self._members_up
        self._workers.copy_logs_of(members if follows and is_ours and tpu.state == "READY" else [])
        if self._child.stage or not (is_ours and members and (ending or tpu.state == "READY")):
            return RunSight()
        if (statuses := self._workers.read(members, log_in=ending and self._rules.may_kill)) is None:
            return RunSight(deploying=True)
        self._take_in_deploys([worker for status in statuses for worker in status.workers])
        sight = sight_of(self._work.session, self._run, members, statuses)
        if not (follows and sight.verdict.state == "running" and sight.whose == "ours"):
            return sight
        now = self._clock.now()
        if sight.verdict.complete:
            self._all_answered = now
        else:  # one that does not answer may be the one that prints
            silent = min(sight.verdict.silent, now - self._all_answered)
            sight = replace(sight, verdict=replace(sight.verdict, silent=silent))
        stalled = self._workers.is_stalled(members, statuses)
        hung = is_hung(self._status, sight.verdict, self._terms, now)
        dump = (sight.verdict.start if stalled or hung else "", hung)
        if dump[0] and dump != self._dumped and not self._status.outcome:
            self._workers.save_stacks(self._run, members)
        self._dumped = dump
        return replace(sight, stalled=stalled)

    @property
    def _members_up(self) -> list[Tpu]:
        return [tpu for tpu in self._observer.members if not (tpu.dead or tpu.being_created)]

    def _take_in_deploys(self, workers: Sequence[WorkerRun]) -> None:
        """A deploy by hand replaces the run, and stays watched. One of another recipe only stays watched."""
        unknown = {
            worker.run: worker.tag.run
            for worker in workers
            if worker.tag and worker.run not in self._status.starts
        }
        handed = [start for start, run in unknown.items() if is_handed_over(self._work, self._run, run)]
        if handed and self._follows_run:
            self._catch_up_with_deploys()
            self._remember(on_started(reopened(self._status), handed, self._clock.now()))

    def _adopt_new_tpu(self) -> None:
        progress, machine = self._child.progress, self._status.machine
        if (
            progress is None
            or (created := progress.created) is None
            or created.id in (machine.id, machine.former_id)
        ):
            return
        with suppress(TpuTuiError):  # the next look saves it
            self._observer.adopt(progress.spec_of(created), created.id)
        self._work.record(created=created)
        new = Machine(created.id, created.zone, created_by_run=True, former_id=machine.id, name=machine.name)
        self._remember(on_new_tpu(self._status, new, self._follows_run, self._clock.now()))
        self._last_up = created.id
        self._retries.succeeded()

    def _tend_mirror(self, order: Order, world: World) -> None:
        status = self._status
        if self._step.policy.pull and self._rules.interruptible and self._work.settings.max_mirror_gb:
            going = status.open_attempt and status.starts and not (status.owed or world.stage)
            is_up = order.action == "wait" and world.tpu.state in ("READY", None)
            self._workers.mirror(self._run, self._members_up if going and is_up else [])

    # Acting.

    def _obey(self, order: Order, world: World) -> Ending | None:
        child, observer = self._child, self._observer
        match order.action:
            case "wait":
                pass
            case "recover":
                self._recover(order.reason)
            case "change_machine":
                if self._terms.pull and self._status.starts:
                    self._workers.mirror_now(self._run, self._members_up)
                self._remember(replace(self._status, changed_machine=True))
                self._recover(order.reason, however_healthy=True)
            case "hand_on":
                assert self._lane is not None
                leave = self._lane.hand_on if world.tpu.state == "READY" else self._lane.give_up_tpu
                self._turn_to(leave(self._run))
            case "deploy" | "start":
                if self._catch_up_with_deploys():
                    return None
                self._clear_the_way()
                start_only = self._status.owed == "start"
                plan = self._plans.deploy(observer.members, observer.saved, start_only=start_only)
                child.begin(plan, "restart", self._run)
            case "cancel_job":
                child.drop()
            case "call_off":
                assert child.progress is not None
                if said := child.progress.facts.get("last_error"):
                    self._remember(replace(self._status, remarks=(f"The last error: {said}",)))
                plan = self._plans.call_off(child.progress.task)
                child.cancel()
                child.begin(plan, "delete", self._run)
            case "fetch":
                self._remember(self._workers.fetch(self._run, self._members_up))
            case "collect":
                self._collect(world)
            case "try_again":
                raise TpuTuiError(order.reason)
            case "dispose":
                return self._dispose()
            case "keep":
                return Ending(self._status.why, kept_because=order.reason)
            case "stand_down":
                return self._stand_down(order.reason, world.tpu)
            case _:
                assert_never(order.action)
        return None

    def _clear_the_way(self) -> None:
        if last := (status := self._status).machine.uncleared:
            intact = self._workers.clear_after(Runs(self._work.settings).get(last), self._members_up)
            machine = replace(status.machine, uncleared="")
            self._remember(replace(status, machine=machine, owed=status.owed if intact else "deploy"))

    def _catch_up_with_deploys(self) -> bool:
        """Whether one has replaced the run since the last look."""
        before = self._run
        if self._follows_run and not self._lane:
            if self._terms.pull:
                self._workers.mirror(before, [])  # its copy may change hands
            self._run = latest_run(self._work, self._step, before)
        if self._run is not before:
            settle_mirror(self._work.session, before, final=True)
        return self._run is not before

    def _recover(self, reason: str, *, however_healthy: bool = False) -> None:
        if progress := self._child.progress:  # its TPU has died already
            if progress.started and progress.started.start:
                self._remember(on_started(self._status, [progress.started.start], self._clock.now()))
            self._child.drop()
        self._catch_up_with_deploys()
        saved = self._observer.latest_spec(self._status.machine.id)
        plan = self._plans.recovery(self._run, self._observer.seen, saved, however_healthy=however_healthy)
        now = self._clock.now()
        self._remember(with_recovery(self._status.with_attempt_ended("preempted", reason, now), now))
        self._child.begin(plan, RECOVERY, self._run)
        self._work.alert("preempted", f"{self._name} is {reason}; bringing it back.")

    def _stand_down(self, reason: str, sight: TpuSight) -> Ending:
        if sight.deleted_by:
            self._work.alert("deleted", f"{self._name} was deleted by {sight.deleted_by}.", notify_user=False)
        if sight.id == self._status.machine.id and sight.state not in (GONE, "DELETING"):
            return Ending(reason, fate=str(sight.state))
        self._close(deleted=False)
        return Ending(reason)

    # The end: its logs and results come home, and only then does the TPU go.

    def _collect(self, world: World) -> None:
        self._work.note("bringing the results home")
        try:
            home = self._status
            if not world.untouched and (self._follows_run or self._terms.may_end_runs):
                home = self._workers.bring_home(self._run, self._members_up, world, self._rules)
            self._remember(replace(home, collected=True))
        except (TpuTuiError, OSError) as error:
            if not world.out_of_tries:
                raise
            why = str(getattr(error, "message", error))
            self._remember(replace(self._status, collected=True, keep_because=why))
        else:
            self._retries.succeeded()

    def _dispose(self) -> Ending | None:
        """An ending, unless a job has begun to stop or delete the TPU."""
        seen, how, why = self._observer.seen, self._terms.when_done, self._status.why
        if seen is None:
            self._close(deleted=False)
            return Ending(why, fate="gone")
        if how == "keep" or (how == "stop" and seen.phase is not Phase.READY):
            return Ending(why, fate="still up, and billed" if seen.phase is Phase.READY else seen.state)
        self._child.begin(self._plans.disposal(seen), how, self._run)
        return None

    def _close(self, *, deleted: bool) -> None:
        """With its TPU gone for good, nothing can need the run's secrets."""
        if self._status.outcome == "given_up" and not deleted:
            return  # the user may restore the TPU, or resume this job
        settle_mirror(self._work.session, self._run, final=True)
        self._work.record(closed=True)
        drop_secrets(self._run.folder)
        zones = {self._step.spec.zone, *self._step.policy.fallback_zones}
        for ref in (Ref(zone, name) for zone in zones for name in self._step.spec.node_names):
            store = DeployStore(self._work.settings, ref)
            store.mark_deleted()
            if self._is_launch:
                store.forget({self._run.id, self._step.run, *self._step.queue})

    # Our own jobs: each is done, or needless, or tried again from where it got to.

    def _tend_child(self) -> Ending | None:
        child = self._child
        if result := child.take_result():
            self._work.pause(0)
            return self._take_in(result)
        if (progress := child.progress) is None or child.running or self._retries.backing_off:
            return None
        unfinished = progress.status != "done"
        if unfinished and child.disposes and not child.past_return:
            child.drop()  # someone may have started a run since, so the next look decides afresh
        elif unfinished and isinstance(progress.task.steps[progress.step], Redeploy):
            self._adopt_new_tpu()
            child.drop()  # it may have started the run already; the next look says what is owed
        elif child.disposes or child.stage != "finishing" or self._is_still_there:
            child.resume()
        return None

    @property
    def _is_still_there(self) -> bool:
        """Whether the last look showed our TPU. A job's later steps go by name, and would take a namesake."""
        return self._observer.seen is not None and self._observer.seen.id == self._status.machine.id

    def _take_in(self, result: Progress) -> Ending | None:
        child, action = self._child, self._child.action
        if child.stage == "finishing":
            self._adopt_new_tpu()
        if result.status == "cancelled" or result.failure == "called_off" or result.stop:
            if action != FIRST or child.stage == "finishing":  # else a resume asks for the TPU again
                child.drop()
            why = (
                result.message
                if result.failure == "called_off"
                else f"its {_NOUNS.get(action, action)} was cancelled"
            )
            return Ending(why.rstrip("."), failed=True, hint=result.hint)
        if result.status != "done":
            return self._take_in_failure(result)
        if child.disposes:
            if action == "delete":
                self._close(deleted=True)
            never_came = isinstance(result.task.steps[0], CallOff) and not result.deleting
            fate = "no longer asked for" if never_came else "deleted" if action == "delete" else "stopped"
            return Ending(self._status.why, fate=fate)
        start = result.started.start if result.started else ""
        # One of format 1 or 2 deploys as a new run, which a look finds.
        if child.job and child.job.plan.run and (result.started or not self._lane):
            self._remember(on_started(self._status, [start] if start else [], self._clock.now()))
        child.drop()
        self._retries.succeeded()
        cost = preemption_cost(self._run) if start else ""
        if action == RECOVERY:
            self._work.alert("recovered", f"{self._name} is back. {cost}".strip())
        elif cost:
            self._work.alert("recovered", f"{self._run.spec.name} is going again. {cost}", notify_user=False)
        return None

    def _take_in_failure(self, result: Progress) -> Ending | None:
        child, action, step = self._child, self._child.action, result.task.steps[result.step]
        final = result.status == "failed" and result.failure != "passing"
        nothing_asked_for = not result.created and (result.attempt is None or result.attempt.failed)
        if (
            action == FIRST
            and final
            and child.stage != "finishing"
            and (nothing_asked_for or result.failure == "refused")
        ):
            return Ending(result.message.rstrip("."), failed=True, hint=result.hint)
        if isinstance(step, CallOff) and final:
            found = [self._work.read(spec.kind, spec.ref) for spec in step.specs]
            child.drop()
            if ours := [
                each.tpu for each in found if each and each.tpu.labels.get(RUN_LABEL) == self._run.id
            ]:
                return Ending(self._status.why, kept_because=result.message, kept_id=ours[0].id, failed=True)
            return Ending(f"{self._status.why}. {result.message}".rstrip("."), failed=True, hint=result.hint)
        if isinstance(step, Redeploy) and result.failure == "final":
            now, why = self._clock.now(), result.message.rstrip(".")
            status = self._status.with_attempt("", now).with_attempt_ended("setup", why, now)
            # Once a setup has been seen to work, a failure of it may well pass.
            self._remember(status if status.started else replace(status, setup_error=why))
            if not status.started:
                child.drop()
                return None
        tpu_is_up = (
            child.stage == "finishing"
            and not isinstance(step, Power)
            and (isinstance(step, Redeploy) or final)
        )
        cloud_moved_on = result.failure == "refused" and not result.created and not isinstance(step, Power)
        if (tpu_is_up or cloud_moved_on) and not child.disposes:  # the next look says what is still owed
            child.drop()
        self._retries.failed(
            f"The {_NOUNS.get(action, action)} of {self._name} did not finish. {result.message}"
        )
        return None
