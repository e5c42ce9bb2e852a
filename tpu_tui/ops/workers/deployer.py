"""Everything around a deploy: what it may end, taking turns, its run, and remembering."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from tpu_tui import clock
from tpu_tui.errors import Refused, Reserved, TpuTuiError
from tpu_tui.model import Requester, Tpu
from tpu_tui.ops.records import history
from tpu_tui.ops.records.plan import Plan, Redeploy, RunPolicy, Task
from tpu_tui.ops.records.runs import Machine, Run, Runs, RunSpec, Status, new_run_id
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.checkpoints import checkpoint_dir, terms_of_deploy
from tpu_tui.ops.workers.connections import Connections
from tpu_tui.ops.workers.evidence import anothers_work, held_words, start_words, whose
from tpu_tui.ops.workers.finisher import Finisher
from tpu_tui.ops.workers.frozen import (
    Code,
    describing,
    drop_secrets,
    explaining_disk_trouble,
    freeze,
    frozen_code,
    prune,
    storing_code,
)
from tpu_tui.ops.workers.mirror import PutBack
from tpu_tui.ops.workers.setup_logs import keeping_setup
from tpu_tui.remote.deploys.phases import Deploy
from tpu_tui.remote.deploys.progress import DeployResult
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.store import DeployStore, FailedDeploy, Manifest, StoredDeploy
from tpu_tui.remote.deploys.sync import Sync
from tpu_tui.remote.deploys.tree import Tree, is_present, notes, select
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.runs import worker_run
from tpu_tui.remote.ssh.pod import Link, Pod
from tpu_tui.remote.status import RunStatus, Tag, WorkerRun
from tpu_tui.reservations.reservation import host_name, user_name
from tpu_tui.settings import Settings
from tpu_tui.storage import is_locked, lock_file, lock_waits

# Whether a deploy may end what is on a worker, and start its run there.


class Admission:
    """By hand, only another person's work is in the way. With nobody there, all that was not agreed is."""

    def __init__(
        self, session: Session, run: Run, tpu: Tpu, found: list[WorkerRun], *, watched: bool
    ) -> None:
        """What each worker has is added to `found`."""
        self._session, self._run, self._tpu, self._watched = session, run, tpu, watched
        self._found = found
        self.checks_start = watched

    async def before_changes(self, link: Link) -> list[str]:
        """Notes for the user. Raises Refused."""
        worker, spec = await self._read(link), self._run.spec
        if self._watched and not self._found:
            self._run.mark_reached(self._tpu)
        self._found.append(worker)
        anothers = anothers_work(self._session, self._tpu, worker, (await link.connect()).pin.user)
        if self._watched and whose(self._session, self._run, worker) == "foreign":
            raise Refused(f"It has {start_words(worker)}.")
        if anothers and not (spec.force and not self._run.status.starts):
            hint = "" if self._watched else "Ask them, or add --force to go ahead all the same."
            raise Reserved(f"It is in use by {anothers}.", hint)
        known = worker.tag is None or Runs(self._session.settings).has(worker.tag.run)
        notes = [f"This ends {start_words(worker)}."] if worker.alive and not known else []
        if worker.strays and not self._watched:
            notes.append(held_words([stray.words() for stray in worker.strays]))
        return notes

    async def before_start(self, link: Link) -> None:
        """It comes after the setup, which may see to a stray itself."""
        if strays := (await self._read(link)).holders:
            raise Refused(held_words([stray.words() for stray in strays]))

    async def _read(self, link: Link) -> WorkerRun:
        return worker_run(
            link.number, await link.ask("status", devices=self._session.settings.worker_devices)
        )


# Everything around a deploy: waiting, taking turns, the run that it is an attempt of, and remembering.


OnProgress = Callable[[DeployResult], None]


@dataclass(frozen=True)
class Part:
    """One TPU's part in a deploy, and where news of it goes."""

    tpu: Tpu
    log: LogBuffer | None = None
    on_progress: OnProgress | None = None
    retry: FailedDeploy | None = None


class JointDeploy:
    """One deploy to TPUs that all start, or none does. Results are in the order of the parts."""

    def __init__(self, session: Session, pods: Connections, parts: Sequence[Part]) -> None:
        self._session, self._settings, self._pods = session, session.settings, pods
        self._members = [_Member(session.settings, part) for part in parts]

    async def from_folder(self, recipe: Recipe, finisher: Finisher, *, force: bool) -> list[DeployResult]:
        """As a new run."""
        tree = await asyncio.to_thread(select, recipe, self._settings)
        if await self._wait_until_ready():  # the folder may have changed meanwhile
            tree = await asyncio.to_thread(select, recipe, self._settings)
        async with self._turns() as locks:
            for member in self._members:
                member.log.begin(f"Deploying {recipe.name} to {member.tpu.name}")
            for note in notes(tree):
                self._members[0].log.note(note)
            try:
                return await self._capture_and_send(recipe, tree, finisher, locks, force)
            except (TpuTuiError, asyncio.CancelledError):
                for member in self._members:
                    with suppress(OSError):
                        member.store.remember_unfinished(recipe, tree.variables)
                raise

    async def from_last_deploys(
        self, recipe_name: str | None, *, start_only: bool = False
    ) -> list[DeployResult]:
        """Each gets its own last deploy again, as a new run."""
        await self._wait_until_ready()
        async with self._turns():
            code = {member.tpu.name: await member.last(recipe_name) for member in self._members}
            run = await asyncio.to_thread(self._new_run, code, force=False)
            return await self._send_again(run, code, start_only=start_only, watched=False)

    async def of_run(self, run: Run, *, start_only: bool, watched: bool) -> list[DeployResult]:
        """Another attempt, from the run's own code. If it is `watched`, its controller keeps its record."""
        await self._wait_until_ready()
        async with self._turns():
            code = await asyncio.to_thread(
                lambda: {m.tpu.name: frozen_code(run, m.tpu.name) for m in self._members}
            )
            if not watched:
                await asyncio.to_thread(self._require_latest, run)
            return await self._send_again(run, code, start_only=start_only, watched=watched)

    async def _capture_and_send(
        self, recipe: Recipe, tree: Tree, finisher: Finisher, locks: list[int], force: bool
    ) -> list[DeployResult]:
        async with AsyncExitStack() as stack:
            syncs = []
            for member in self._members:  # they connect while the files are copied
                pod, previous = await self._pods.of(member.tpu), await member.previous(recipe)
                syncs.append(await stack.enter_async_context(member.sync(pod, recipe, previous)))
            with storing_code():
                snapshot = await asyncio.to_thread(self._members[0].store.capture, recipe, tree)
                code = {member.tpu.name: snapshot for member in self._members}
                run = await asyncio.to_thread(self._new_run, code, force=force)
            if run.spec.handed_to and recipe.run:
                self._members[0].log.note(f"Job {run.spec.handed_to} will watch this run, on its own terms.")
            deploys = await self._deploys(run, code, syncs, watched=False, excuse_startup=True)
            plan = _finishing_plan(self._settings, run, [member.tpu for member in self._members])
            try:
                with finisher.covering(plan, [deploy.result for deploy in deploys], run.folder, locks):
                    return await self._carry_out(run, deploys, watched=False)
            except (TpuTuiError, asyncio.CancelledError):
                if not finisher.leaving:
                    drop_secrets(run.folder)
                    with suppress(OSError):
                        run.update(replace(run.status, cancelled=True))
                raise

    async def _send_again(
        self, run: Run, code: Code, *, start_only: bool, watched: bool
    ) -> list[DeployResult]:
        async with AsyncExitStack() as stack:
            syncs: list[Sync | None] = []
            for member in self._members:
                pod, snapshot = await self._pods.of(member.tpu), code[member.tpu.name]
                name, where = snapshot.recipe.name, member.tpu.name
                if start_only:
                    member.log.begin(f"Starting {name} on {where} again")
                    syncs.append(None)
                else:
                    member.log.begin(f"Deploying the saved copy of {name} to {where}")
                    syncs.append(
                        await stack.enter_async_context(member.sync(pod, snapshot.recipe, snapshot.files))
                    )
            put_back = PutBack(run, [await self._pods.of(member.tpu) for member in self._members])
            has_copy = await stack.enter_async_context(put_back.turn())
            deploys = await self._deploys(
                run,
                code,
                syncs,
                watched=watched,
                excuse_startup=False,
                put_back=put_back if has_copy else None,
            )
            return await self._carry_out(run, deploys, watched=watched)

    async def _deploys(
        self,
        run: Run,
        code: Code,
        syncs: Sequence[Sync | None],
        *,
        watched: bool,
        excuse_startup: bool,
        put_back: PutBack | None = None,
    ) -> list[Deploy]:
        """Only a person can decide to go on without the startup script."""
        tag = Tag(run.id, len(run.status.attempts) + 1, run.spec.owner)
        return [
            Deploy(
                await self._pods.of(member.tpu),
                replace(code[member.tpu.name], run=run.id),
                sync,
                tag,
                Admission(self._session, run, member.tpu, member.found, watched=watched),
                member.log,
                member.on_progress,
                checkpoint_dir=checkpoint_dir(run, member.tpu.zone),
                excuse_startup=excuse_startup,
                put_back=partial(put_back.to, member.found) if put_back else None,
            )
            for member, sync in zip(self._members, syncs, strict=True)
        ]

    async def _carry_out(self, run: Run, deploys: list[Deploy], *, watched: bool) -> list[DeployResult]:
        retries = await asyncio.to_thread(lambda: [member.take_retry() for member in self._members])
        async with AsyncExitStack() as stack:
            for member, deploy in zip(self._members, deploys, strict=True):
                await stack.enter_async_context(keeping_setup(self._settings, run, member.log, deploy.result))
            await Deploy.run_together(deploys, retries)
        for member, deploy in zip(self._members, deploys, strict=True):
            member.on_progress(deploy.result)
        await asyncio.to_thread(self._remember, run, deploys, watched)
        return [deploy.result for deploy in deploys]

    def _new_run(self, code: Code, *, force: bool) -> Run:
        """A watch of these TPUs that follows deploys is handed this one."""
        tpu = self._members[0].tpu
        key = self._session.key_of(tpu)
        watches = {job.id: each for job, each in self._session.jobs.about(key) if each.follows_deploys}
        runs, first = Runs(self._settings), next(iter(code.values()))
        before = first.run or next((each.facts.get("run_id", "") for each in watches.values()), "")
        earlier = runs.get(before).spec.terms if runs.has(before) else RunPolicy()
        spec = RunSpec(
            new_run_id(),
            key.ref.name,
            "deploy",
            self._session.owner,
            clock.now(),
            (tpu.zone,),
            tpu.accelerator_type,
            force=force,
            handed_to=next(iter(watches), ""),
            scheduling=tpu.scheduling,
            slices=len(self._members),
            terms=terms_of_deploy(self._session, first.recipe.checkpoints, earlier, tpu.zone),
        )
        run = runs.create(describing(spec, code))
        freeze(run, code)
        run.update(Status(Machine(tpu.id, tpu.zone)))
        return run

    def _require_latest(self, run: Run) -> None:
        last, runs = self._members[0].store.last(), Runs(self._settings)
        if last and runs.has(last.run) and runs.get(last.run).spec.created > run.spec.created:
            raise Refused(f"A later deploy to {self._members[0].tpu.name} has taken the place of this one.")

    def _remember(self, run: Run, deploys: list[Deploy], watched: bool) -> None:
        result, runs = deploys[0].result, Runs(self._settings)
        for member, deploy in zip(self._members, deploys, strict=True):
            member.remember(deploy, watched=watched)
            if deploy.stopped_earlier:
                runs.note_end(RunStatus(tuple(member.found)))
        if watched:
            return
        drop_secrets(run.folder)  # the TPU's last deploy has them, for as long as it is that
        now, why = clock.now(), result.error.message if result.error else ""
        if result.started:
            run.update(run.status.with_attempt(result.start, now))
        elif result.refused:
            shutil.rmtree(run.folder)
        elif why:
            run.update(
                run.status.with_attempt("", now)
                .with_attempt_ended("setup", why, now)
                .over("failed", why, now)
            )
        prune(self._session.jobs)

    async def _wait_until_ready(self) -> bool:
        """Whether there was anything to wait for."""
        waited = False
        for member in self._members:
            ready = await self._pods.when_ready(member.tpu, member.waiting)
            waited = waited or ready is not member.tpu
            member.become(ready)
        return waited

    @asynccontextmanager
    async def _turns(self) -> AsyncIterator[list[int]]:
        """Two deploys at once, say yours and a recovery's, would leave the workers with a mix of both.

        The locks are taken in order, so that two deploys cannot each wait for the other.
        """
        locks = []
        with explaining_disk_trouble(), ExitStack() as stack:
            for member in sorted(self._members, key=lambda member: member.tpu.ref):
                name = member.tpu.name
                refusal = TpuTuiError(f"Another deploy to {name} is still going.", "End it, and try again.")
                locks.append(stack.enter_context(lock_file(member.store.lock_file)))
                for pause in lock_waits(locks[-1], self._settings.wait_timeout, refusal):
                    member.waiting(f"waiting for another deploy to {name}")
                    await asyncio.sleep(pause)
            yield locks


def is_deploying(settings: Settings, tpus: Iterable[Tpu]) -> bool:
    """Whether any process of this user's is deploying to one of these."""
    return any(is_locked(DeployStore(settings, tpu.ref).lock_file) for tpu in tpus)


def _finishing_plan(settings: Settings, run: Run, tpus: Sequence[Tpu]) -> Plan:
    steps = tuple(Redeploy(tpu.ref, kind=tpu.kind, run=run.id) for tpu in tpus)
    task = Task(tpus[0].ref, tpus[0].accelerator_type, steps, tuple(tpu.ref for tpu in tpus))
    requester = Requester(user_name(), host_name())
    return Plan(
        "deploy", settings.project, settings.endpoints, requester, (task,), (), settings.configuration
    )


class _Member:
    def __init__(self, settings: Settings, part: Part) -> None:
        self._settings, self._retry = settings, part.retry
        self.found: list[WorkerRun] = []  # what its workers had before
        self.log = part.log or LogBuffer(1, keep_file=False)
        self.on_progress: OnProgress = part.on_progress or (lambda result: None)
        self.become(part.tpu)

    def become(self, tpu: Tpu) -> None:
        """A request gives way to its node, which may have another name."""
        self.tpu, self.store = tpu, DeployStore(self._settings, tpu.ref)

    def waiting(self, reason: str) -> None:
        self.on_progress(DeployResult(waiting=reason))

    async def last(self, recipe_name: str | None) -> StoredDeploy:
        if snapshot := await asyncio.to_thread(self.store.last, recipe_name):
            return snapshot
        what, name = f"The recipe {recipe_name} has not" if recipe_name else "Nothing has", self.tpu.name
        raise TpuTuiError(f"{what} been deployed to {name}.", f"Run: tpu-tui deploy {name}")

    async def previous(self, recipe: Recipe) -> Manifest:
        stored = await asyncio.to_thread(self.store.history)
        for problem in stored.problems:
            self.log.note(f"{problem.message} The next deploy of that recipe replaces it.")
        return stored.files_of(recipe.name)

    def sync(self, pod: Pod, recipe: Recipe, previous: Manifest) -> "aclosing[Sync]":
        return aclosing(Sync(pod, self.store, recipe, previous, partial(is_present, recipe)))

    def take_retry(self) -> FailedDeploy | None:
        return self._retry if self._retry == self.store.take_failure() else None

    def remember(self, deploy: Deploy, *, watched: bool) -> None:
        snapshot, result = deploy.snapshot, deploy.result
        if result.ok and not deploy.only_starts:
            self.store.remember(snapshot)
            message = f"Deployed {snapshot.recipe.name}: {snapshot.shown_run or 'no run command'}"
            history.record(self._settings, "deployed", self.tpu.ref, message)
        elif not (result.ok or result.refused or watched) and result.attempt:
            self.store.remember_failure(result.attempt)
            self.store.remember_unfinished(snapshot.recipe, snapshot.variables, snapshot.run)
