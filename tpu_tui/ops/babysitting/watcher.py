"""Watching one TPU: look, decide, act, and look again. Only a decision, or the user, ends it."""

import time
import traceback
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, assert_never

from tpu_tui import codec
from tpu_tui.clock import awake
from tpu_tui.errors import CloudError, Failure, Gone, Reserved, TpuTuiError
from tpu_tui.model import is_request
from tpu_tui.ops.babysitting.ending import Ending, results_folder
from tpu_tui.ops.babysitting.goal import (
    Order,
    Rules,
    RunMemory,
    RunSight,
    World,
    on_new_tpu,
    on_started,
    reconcile,
)
from tpu_tui.ops.babysitting.looks import Lookout
from tpu_tui.ops.babysitting.repair import Repair
from tpu_tui.ops.babysitting.repair_plans import RepairPlans
from tpu_tui.ops.babysitting.troubles import Troubles
from tpu_tui.ops.babysitting.verdict import Memory, Policy, Sight
from tpu_tui.ops.execution.context import Stopped, Work
from tpu_tui.ops.records.facts import Created
from tpu_tui.ops.records.journal import LOGIN_NOTE, Progress
from tpu_tui.ops.records.plan import Create, Redeploy, Step, Watch

if TYPE_CHECKING:
    from tpu_tui.ops.babysitting.run_watch import RunWatch

_COLLECT_TRIES = 8
_DISPOSALS = {"delete": "deleted", "stop": "stopped"}


def babysit(work: Work, step: Step) -> str:
    if not isinstance(step, Watch):
        return ""  # a launch's earlier steps are its first repair, so that it is watched from the start
    with closing(_Babysitter(work, step)) as babysitter:
        ending = babysitter.watch()
    return ending.announce(work, step)


class _Babysitter:
    def __init__(self, work: Work, step: Watch) -> None:
        self._work, self._step = work, step
        self._name = work.progress.task.ref.name
        self._is_launch = work.job.plan.action == "launch"
        self._memory = codec.decode(Memory, work.facts.get("memory")) or Memory(step.target.id)
        fresh = RunMemory(work.job.created, not self._is_launch, "deploy" if self._is_launch else "")
        self._run = codec.decode(RunMemory, work.facts.get("run")) or fresh
        self._lookout, self._plans = Lookout(work, step), RepairPlans(work, step)
        self._repair, self._troubles = Repair(work), Troubles(work, step.interval)
        self._reason = ""  # what the last turn was waiting for
        self._read_error = CloudError(Failure.OUTAGE, "")
        self._in_a_hurry = False

    def close(self) -> None:
        with suppress(OSError):
            self._repair.cancel()
        if "_workers" in vars(self):
            self._workers.close()

    def watch(self) -> Ending:
        while True:
            self._in_a_hurry = False
            try:
                if ending := self._turn():
                    return ending
            except Stopped:
                raise
            except Gone:
                pass  # the cloud moved on while we planned
            except (TpuTuiError, OSError) as error:
                self._troubles.failed(f"{self._name}: {getattr(error, 'message', error)} Trying again.")
            except Exception as error:
                traceback.print_exc()
                self._troubles.failed(f"{self._name}: tpu-tui has a bug: {error!r}. Trying again.")
            self._rest()

    def _turn(self) -> Ending | None:
        self._troubles.note_gap()
        if self._is_launch and not self._work.facts:
            self._repair.begin(self._plans.first(), "bring up", **self._memories())
        if ending := self._tend_repair():
            return ending
        if self._repair.job and self._repair.job.plan.action in _DISPOSALS:
            return None
        world = self._look()
        memory, run, order = reconcile(self._memory, self._run, world, self._rules(), time.time())
        self._work.pause(0)  # a delete through tpu-tui has its own, better, words
        self._in_a_hurry = run.outcome != self._run.outcome
        self._remember(memory, run)
        self._explain(order, world)
        return None if order.action != "stand_down" and self._troubles.backing_off else self._obey(order)

    def _obey(self, order: Order) -> Ending | None:
        lookout, plans = self._lookout, self._plans
        match order.action:
            case "wait":
                pass
            case "stand_down":
                return Ending(order.reason, self._run.outcome, wound_up=False)
            case "recover":
                self._recover(order.reason)
            case "deploy" | "start":
                plan = plans.deploy(lookout.members, lookout.saved, start_only=order.action == "start")
                self._repair.begin(plan, "restart")
            case "cancel_repair":
                self._repair.drop()
                self._in_a_hurry = True
            case "call_off":
                assert self._repair.progress is not None
                plan = plans.call_off(self._repair.progress.task)
                self._repair.cancel("Its time is up.")
                self._repair.begin(plan, "delete")
            case "collect":
                return self._collect()
            case "dispose":
                return self._dispose()
            case _:
                assert_never(order.action)
        return None

    def _rules(self) -> Rules:
        spec, settings, policy = self._lookout.saved.spec, self._work.settings, self._step.policy
        cap, unhealthy_after = settings.max_recoveries_per_day, settings.recreate_unhealthy_after
        return Rules(
            tpu=Policy(spec.interruptible, is_request(spec.kind), cap, unhealthy_after),
            run=policy,
            follows_run=self._step.deploy is not None,
            may_kill=self._is_launch or policy.may_end_runs,
            settle_time=settings.settle_time,
            first_deploy_time=settings.wait_timeout,
        )

    def _look(self) -> World:
        stage, read_only = self._repair.stage, self._work.session.read_only
        if stage in ("clearing", "creating"):  # that job is reading the cloud, and knows what it has sent
            return World(Sight(None), RunSight("unknown"), stage, read_only)
        self._adopt_new_tpu()
        sight, run = self._read_cloud(), RunSight()
        if self._step.deploy is not None and sight.state is not None:
            up = sight.state == "READY" and sight.id == self._memory.id
            self._workers.copy_logs_of(self._lookout.members if up else [])
            if up and not stage:
                not_before = self._work.job.created if self._is_launch else 0
                run = self._workers.look(self._lookout.members, not_before)
        return World(sight, run, stage, read_only)

    def _read_cloud(self) -> Sight:
        try:
            sight = self._lookout.look(self._memory.id)
        except CloudError as error:
            if error.kind is Failure.LOGIN:
                self._troubles.report("login", "login", f"Cannot watch {self._name}. {error}")
            self._read_error = error
            return Sight(None)
        self._troubles.over("login")
        return sight

    def _explain(self, order: Order, world: World) -> None:
        """Keep the reason for a wait in view, and notify when something happens or a wait drags on."""
        self._reason = order.reason
        if world.tpu.state is None and world.repair in ("", "finishing"):
            error = self._read_error
            self._reason = LOGIN_NOTE if error.kind is Failure.LOGIN else f"cannot read it. {error.message}"
        elif world.tpu.unhealthy and order.action == "wait":
            self._reason = order.reason or "it is unhealthy"
        if order.event:
            again = "; starting it again" if order.event == "run_restarted" else ""
            self._work.alert(order.event, f"{self._name}: {order.reason}{again}.")
        waiting_for = self._repair_words() or self._reason
        told_already = self._reason == LOGIN_NOTE or world.run.state in ("stalled", "crashed")
        if not waiting_for:
            self._troubles.over("waiting")
        elif not told_already:
            patience = 0 if "read-only" in waiting_for else self._work.settings.wait_timeout
            self._troubles.report("waiting", "waiting", f"{self._name}: {waiting_for}.", after=patience)

    def _rest(self) -> None:
        until = awake() + (0 if self._in_a_hurry else self._step.interval)
        while True:
            self._show_progress()
            self._work.pause(min(0.1 if self._repair.running else 1, max(0, until - awake())))
            if awake() >= until or self._repair.just_ended:
                return

    def _repair_words(self) -> str:
        progress = self._repair.progress if self._repair.running else None
        return (progress.note or progress.task.steps[progress.step].activity) if progress else ""

    def _show_progress(self) -> None:
        work, job = self._work, self._repair.job
        progress = self._repair.progress if self._repair.running else None
        first = progress is not None and job is not None and job.plan.action == "bring up"
        step = progress.step if progress and first else len(work.progress.task.steps) - 1
        if step != work.progress.step:
            with suppress(OSError):  # it is only for show
                work.job.append("step", work.number, step=step)
            work.job.refresh()
        if progress and job:
            words = self._repair_words()
            recovering = job.plan.action == "recover" and words != LOGIN_NOTE
            text = progress.note if first else f"recovering: {words}" if recovering else words
            work.note(text, until=progress.until, since=progress.since)
        else:
            work.note(self._troubles.last_failure or self._reason)

    def _recover(self, reason: str) -> None:
        if self._repair.job:  # its TPU has died already
            self._repair.drop(**self._counted())
        plan = self._plans.recovery(self._lookout.seen, self._lookout.latest_spec(self._memory.id))
        recent = self._memory.recoveries[-self._work.settings.max_recoveries_per_day :]
        memory = replace(self._memory, recoveries=(*recent, time.time()))
        self._work.alert("preempted", f"{self._name} is {reason}; bringing it back.")
        self._repair.begin(plan, "recover", memory=codec.encode(memory))
        self._memory = memory

    def _tend_repair(self) -> Ending | None:
        repair = self._repair
        if result := repair.take_result():
            self._work.pause(0)
            return self._take_in(result)
        if repair.job and not repair.running and not self._troubles.backing_off:
            repair.resume()
        return None

    def _take_in(self, result: Progress) -> Ending | None:
        """A repair has stopped: it is done, or needless, or is tried again from where it got to."""
        repair = self._repair
        assert repair.job is not None
        action, stage = repair.job.plan.action, repair.stage
        if result.status == "cancelled" or result.failure == "called_off" or result.stop:
            repair.drop()
            why = result.message if result.failure == "called_off" else "its recovery was cancelled"
            return Ending(why.rstrip("."), wound_up=False, failed=True, hint=result.hint)
        if action in _DISPOSALS:
            return self._disposed(result, _DISPOSALS[action])
        if stage == "finishing":
            self._adopt_new_tpu()
        if result.status == "done":
            self._run = on_started(self._run, time.time())
            repair.drop(**self._counted(), **self._memories())
            self._troubles.succeeded()
            if action == "recover":
                self._work.alert("recovered", f"{self._name} is back.")
            return None
        worth_resuming = result.status != "failed" or result.failure == "passing"
        if action == "bring up" and stage != "finishing" and not worth_resuming:
            return Ending(result.message.rstrip("."), wound_up=False, failed=True, hint=result.hint)
        in_deploy = isinstance(result.task.steps[result.step], Redeploy)
        unsent = result.attempt is None or result.attempt.failed
        if in_deploy and result.failure == "final" and not self._run.started:
            self._run = replace(self._run, setup_error=result.message.rstrip("."))
            repair.drop(**self._memories())
            return None
        if stage == "finishing" and (in_deploy or not worth_resuming):  # the next look says what is owed
            repair.drop(**self._counted())
        elif result.failure == "refused" and unsent:  # the cloud has moved on, so look at it again
            repair.drop()
        self._troubles.failed(f"The {_noun(action)} of {self._name} did not finish. {result.message}")
        return None

    def _adopt_new_tpu(self) -> None:
        progress = self._repair.progress
        if progress is None or (created := progress.created) is None or created.id == self._memory.id:
            return
        specs = next(step.specs for step in progress.task.steps if isinstance(step, Create))
        with suppress(TpuTuiError):  # the next look saves it
            self._lookout.adopt(next(spec for spec in specs if spec.zone == created.zone), created.id)
        memory = Memory(created.id, recoveries=self._memory.recoveries, former_id=self._memory.id)
        self._remember(
            memory, on_new_tpu(self._run, self._rules()), created=Created(created.zone, created.id)
        )
        self._troubles.succeeded()

    def _counted(self) -> dict[str, int]:
        """The fact that says one more recovery has brought the TPU back, if this repair has."""
        job = self._repair.job
        recovered = job is not None and job.plan.action == "recover" and self._repair.stage == "finishing"
        return {"recovered": self._work.progress.recoveries + 1} if recovered else {}

    def _collect(self) -> Ending | None:
        policy, run, members = self._step.policy, self._run, self._lookout.members
        self._work.note("bringing the results home")
        try:
            missing = self._fetch()
        except (TpuTuiError, OSError) as error:
            if self._troubles.failures + 1 < _COLLECT_TRIES:
                raise
            return Ending(run.why, run.outcome, kept_because=str(getattr(error, "message", error)))
        if missing and run.outcome == "finished":
            return Ending(run.why, run.outcome, kept_because=f"No worker has {', '.join(missing)}.")
        fetched = [path for path in policy.pull if path not in missing] if members else []
        self._remember(self._memory, replace(run, collected=True), fetched=fetched)
        self._troubles.succeeded()
        self._in_a_hurry = True
        return None

    def _fetch(self) -> list[str]:
        """Stop what is left of the run, and bring its logs and results home. Returns the paths not found."""
        policy, members = self._step.policy, self._lookout.members
        if self._step.deploy is None and not policy.pull:
            return []
        if self._rules().may_kill and self._run.outcome != "finished":
            self._workers.stop_run(members)
        try:
            self._workers.bring_logs_home(members)
        except TpuTuiError:
            if policy.when_done != "keep":  # else they are safe where they are
                raise
        return (
            self._workers.pull(members, policy.pull, results_folder(self._work, self._step))
            if policy.pull
            else []
        )

    def _dispose(self) -> Ending | None:
        run, seen, how = self._run, self._lookout.seen, self._step.policy.when_done
        if how == "keep" or seen is None or (how == "stop" and seen.hopeless):
            return Ending(run.why, run.outcome, fate="" if seen else "gone")
        if run.outcome == "killed":
            return Ending(run.why, run.outcome, kept_because="Whoever killed the run may still need it.")
        try:
            self._repair.begin(self._plans.disposal(seen), how)
        except Reserved as error:
            return Ending(run.why, run.outcome, kept_because=error.message)
        return None

    def _disposed(self, result: Progress, fate: str) -> Ending | None:
        if result.status == "done":
            return Ending(self._run.why, self._run.outcome, fate=fate)
        if (
            result.failure == "refused" and not result.deleting
        ):  # planning it again says what stands in the way
            self._repair.drop()
        self._troubles.failed(f"{self._name} could not be {fate} yet. {result.message}")
        return None

    def _memories(self) -> dict[str, object]:
        return {"memory": codec.encode(self._memory), "run": codec.encode(self._run)}

    def _remember(self, memory: Memory, run: RunMemory, **facts: object) -> None:
        if (memory, run) != (self._memory, self._run) or facts or not self._work.facts:
            self._work.record(memory=codec.encode(memory), run=codec.encode(run), **facts)
            self._memory, self._run = memory, run

    @cached_property
    def _workers(self) -> "RunWatch":
        from tpu_tui.ops.babysitting.run_watch import RunWatch  # SSH is slow to import

        return RunWatch(self._work)


def _noun(action: str) -> str:
    return {"recover": "recovery", "bring up": "launch"}.get(action, action)
