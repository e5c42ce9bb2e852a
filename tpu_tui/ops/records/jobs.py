"""All of a user's jobs: starting them detached, finding, cancelling and pruning them."""

import os
import secrets
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tpu_tui import __version__
from tpu_tui.clock import Clock
from tpu_tui.cloud.source import Spec
from tpu_tui.errors import BadInput, Refused, TpuTuiError
from tpu_tui.fleet.select import fits
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Key, Ref, Tpu
from tpu_tui.ops.records import history
from tpu_tui.ops.records.journal import Job, Progress
from tpu_tui.ops.records.plan import Create, Plan, Save, Task, Watch, own_command, restore_command
from tpu_tui.ops.records.saved_specs import Saved
from tpu_tui.ops.records.statuses import UNFINISHED
from tpu_tui.settings import Settings
from tpu_tui.storage import is_locked, lock_file, lock_waits, private_dir, state_dir, unreadable_file

# All of a user's jobs: starting them detached, finding, cancelling and pruning them.


_KEEP_FINISHED = 200
_KEEP_SECONDS = 30 * 86400
_TIDYING_SECONDS = 30


class JobTask(NamedTuple):
    job: Job
    progress: Progress


class Jobs:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folder = state_dir() / "jobs"
        self._known: dict[str, Job] = {}
        self._unreadable: list[TpuTuiError] = []
        self._scanning = threading.Lock()

    def all(self) -> list[Job]:
        """This project's jobs, newest first."""
        return [job for job in self._scan() if job.plan.scope == self._settings.scope]

    def everywhere(self) -> list[Job]:
        """The jobs of every project, newest first."""
        return self._scan()

    def unreadable(self) -> list[TpuTuiError]:
        """What the last `all` had to leave out, whichever project it belongs to."""
        return self._unreadable

    def get(self, job_id: str) -> Job:
        if not job_id.isalnum() or not (self._folder / job_id / "plan.json").is_file():
            raise BadInput(f"There is no job {job_id!r}.", "List them with: tpu-tui jobs")
        return Job(self._folder / job_id).refresh()

    def to_resume(self) -> list[Job]:
        return [job for job in self.all() if job.awaits_resume or job.outdated]

    def tasks(self) -> list[JobTask]:
        """Newest first."""
        return [JobTask(job, progress) for job in self.all() for progress in job.tasks]

    def about(self, *keys: Key) -> list[JobTask]:
        """The tasks that watch, change or bring back one of these very resources, or once did."""
        return [each for each in self.tasks() if not each.progress.keys.isdisjoint(keys)]

    def claiming(self, names: Collection[Ref], *, watching: bool) -> list[JobTask]:
        """The unfinished tasks that watch, or else those that change, whatever has one of these names."""
        return [
            JobTask(job, progress)
            for job, progress in self.tasks()
            if job.plan.watches == watching and progress.unfinished and set(progress.task.claims) & set(names)
        ]

    def leaving(self) -> dict[Key, Job]:
        """What has lost a race that is still taking it back, with that race."""
        return {key: job for job in self.all() for each in job.losers if each.unfinished for key in each.keys}

    def without_losers(self, snapshot: Snapshot) -> Snapshot:
        """A race's winner has its name to itself."""
        leaving = {key.ref for key in self.leaving()}

        def staying(tpus: tuple[Tpu, ...]) -> tuple[Tpu, ...]:
            return tuple(tpu for tpu in tpus if Ref(tpu.zone, tpu.queued_resource or tpu.name) not in leaving)

        return replace(snapshot, nodes=staying(snapshot.nodes), queued=staying(snapshot.queued))

    def race_of(self, progress: Progress) -> Job | None:
        """The last race that this task has begun."""
        with suppress(BadInput):  # its id is written down before it exists
            return self.get(progress.facts.get("race", ""))
        return None

    def superseded_by(self, task: Task) -> list[JobTask]:
        """The interrupted watches of the TPU that this task is to watch."""
        watches = self.claiming(task.claims, watching=True)
        return [
            each
            for each in watches
            if each.progress.status == "interrupted" and each.progress.place in task.claims
        ]

    def was_watched(self, key: Key) -> bool:
        """A watch ends with its run, so the next run on that TPU has none."""
        watches = [progress for job, progress in self.about(key) if job.plan.watches]
        return bool(watches) and not any(progress.unfinished for progress in watches)

    def tell_of_interruptions(self, jobs: Iterable[Job]) -> None:
        """A process that is killed writes no last words, so whoever finds its job does."""
        for job in jobs:
            if job.awaits_resume and not job.interruption_told and (news := interruption_words(job)):
                with suppress(OSError):
                    job.append("interrupted")
                    for place, text in news:
                        history.record(self._settings, "interrupted", place, text)

    def start(self, plan: Plan, job_id: str = "") -> Job:
        with self.created(plan, job_id) as (job, lock):
            _spawn(job, lock)
        return job

    def resume(self, job: Job) -> None:
        """One that an older version is running is taken over. A journal is made to outlast `kill -9`."""
        if job.refresh().outdated:
            _end_runner(job)
        _outlast_runner(job)
        with self.owning(job) as lock:
            _spawn(job, lock)

    @contextmanager
    def created(self, plan: Plan, job_id: str = "") -> Iterator[tuple[Job, int]]:
        """A new job with its lock, taken before anyone can see the job and think it interrupted."""
        self._prune()
        folder = self._folder / (job_id or secrets.token_hex(4))
        try:
            with held(private_dir(folder) / "lock", "Another job has the same id.") as lock:
                yield Job.create(folder, plan), lock
        except OSError as error:
            message = f"Could not write the job's journal in {self._folder}: {error.strerror}."
            raise TpuTuiError(message, "Free some space there, and try again.") from error

    @contextmanager
    def owning(self, job: Job) -> Iterator[int]:
        with held(job.lock_file, f"Job {job.id} is already running.") as lock:
            job.append("start", sync=True)
            yield lock

    def cancel(
        self, job: Job, progress: Progress | None = None, *, because: str = "", saying: str = "Cancelled."
    ) -> None:
        """Ask a job, or one of its tasks, to stop. With `because`, it ends for good and cannot be resumed."""
        if job.plan.race_of:
            self.call_off_race(job)
            return
        for number, each in enumerate(job.tasks):
            if each.status in UNFINISHED and (progress is None or each.task is progress.task):
                status, message = ("done", because) if because else ("cancelled", saying)
                job.append(
                    "stop",
                    number,
                    sync=True,
                    status=status,
                    message=message,
                    hint="" if because else next_step(job, each),
                )
                with suppress(BadInput):
                    self._cancel_work_for(self.get(job.id), number)
        for race in self.all() if any(task.races for task in job.plan.tasks) else ():
            if race.plan.race_of == job.id and race.decided:  # no resume of this job will come for it now
                self.call_off_race(race)
        job.refresh()

    def _cancel_work_for(self, job: Job, number: int) -> None:
        progress = job.tasks[number]
        if race := self.race_of(progress):
            self.call_off_race(race)
            if race.winner is not None and not progress.created:  # it stands, as any TPU that was created
                job.append(
                    "facts", number, sync=True, facts={"created": race.tasks[race.winner].facts["created"]}
                )
        if recovery := progress.facts.get("recovery"):
            self.cancel(self.get(recovery))

    def call_off_race(self, race: Job) -> None:
        """No TPU wins from now on. The others are withdrawn, for which an interrupted race is resumed."""
        if not race.refresh().decided:
            race.append("called_off", sync=True)
        if race.refresh().status == "interrupted" and not self._settings.read_only:
            with suppress(Refused):  # someone else just has
                self.resume(race)

    def _scan(self) -> list[Job]:
        with self._scanning:
            known, unreadable = {}, []
            try:
                names = os.listdir(self._folder)
            except FileNotFoundError:
                names = []
            except OSError as error:
                names, unreadable = [], [unreadable_file(error)]
            for name in names:
                try:
                    known[name] = self._known.get(name) or Job(self._folder / name)
                except TpuTuiError as error:
                    unreadable.append(error)
                except OSError as error:
                    being_written = isinstance(error, FileNotFoundError | NotADirectoryError)
                    if not being_written or os.path.exists(self._folder / name / "events.jsonl"):
                        unreadable.append(unreadable_file(error))
            self._known, self._unreadable = known, unreadable
            return sorted((job.refresh() for job in known.values()), key=lambda job: -job.created)

    def _prune(self) -> None:
        jobs = self._scan()
        going = {job.id for job in jobs if job.status in UNFINISHED}
        finished = [job for job in jobs if going.isdisjoint((job.id, job.plan.race_of))]
        for position, job in enumerate(finished):
            has_kept = any(progress.facts.get("kept") for progress in job.tasks)  # which `status` shows
            idle = time.time() - max(job.created, *(progress.last_active for progress in job.tasks))
            if idle > _KEEP_SECONDS or (position >= _KEEP_FINISHED and idle > 3600 and not has_kept):
                shutil.rmtree(job.folder, ignore_errors=True)


def interruption_words(job: Job) -> list[tuple[Ref, str]]:
    """What goes unattended, and may be billed, while a watch or a race lies interrupted."""
    resume, news = f"To go on: tpu-tui jobs resume {job.id}", []
    for progress in job.tasks:
        place = progress.place
        if not progress.unfinished:
            continue
        if job.plan.watches:
            news.append((place, f"Nothing watches {place.name}: its job was interrupted. {resume}"))
        elif progress.facts.get("race") or (job.plan.race_of and progress.keys and progress.attempt):
            news.append(
                (place, f"The race for {place.name} was interrupted, and its losers may be billed. {resume}")
            )
    return news


def next_step(job: Job, progress: Progress) -> str:
    """What a task that stops early leaves the user to do."""
    resume = f"tpu-tui jobs resume {job.id}"
    if progress.facts.get("race") and not progress.created:
        return f"Job {progress.facts['race']} withdraws its requests, unless one has won. To go on: {resume}"
    if job.plan.watches:
        delete = own_command("delete", progress.place, job.plan.project)
        what = "TPU or queued request, if any,"
        if progress.task.races:
            what = "requests are withdrawn. A TPU that has won"
        return f"Its {what} stands, and is billed. To go on: {resume}, or: {delete}"
    if progress.created or (progress.attempt and progress.attempt.operation):
        return f"The create was already sent, and stands. To go on: {resume}"
    saves = [step for step in progress.task.steps if isinstance(step, Save)]
    if saves and progress.deleting:
        restore = restore_command(saves[-1].spec, job.plan.project)
        return f"The delete was already sent; the settings are saved. Run: {resume}, or: {restore}"
    return f"To go on: {resume}"


@contextmanager
def held(path: Path, message: str, hint: str = "See: tpu-tui jobs") -> Iterator[int]:
    """Hold a lock. Readers probe locks for an instant, so one refusal is not yet an answer."""
    with lock_file(path) as lock:
        for pause in lock_waits(lock, 0.5, Refused(message, hint)):
            time.sleep(pause)
        yield lock


@contextmanager
def inherited_lock(job: Job) -> Iterator[None]:
    """Closes a runner's lock at the end, so that its job can be resumed while the process lives on.

    Enter it before any thread starts, since one that looks at the job opens that file too.
    """
    with ExitStack() as stack:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                if os.path.samestat(os.fstat(descriptor), job.lock_file.stat()):
                    stack.callback(os.close, descriptor)
        yield


def _end_runner(job: Job) -> None:
    import psutil  # slow to import, and seldom needed

    with suppress(psutil.NoSuchProcess):
        runner = psutil.Process(job.pid)
        if Path(runner.cmdline()[-1]).name == job.id:
            runner.kill()
    for _ in Clock().turns(10, 0.02):
        if job.refresh().status != "running":
            return


def _outlast_runner(job: Job) -> None:
    """A runner writes the job's end, and then tidies up with the lock still held."""
    for _ in Clock().turns(_TIDYING_SECONDS, 0.02):
        if job.refresh().status == "running" or not is_locked(job.lock_file):
            return


def _spawn(job: Job, lock: int) -> None:
    """The runner inherits the lock, and has its own session, so it outlives the terminal."""
    with open(os.open(job.output_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as output:
        runner = subprocess.Popen(
            [sys.executable, "-P", "-m", "tpu_tui.ops.detached", str(job.folder)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[lock],
            start_new_session=True,
        )
    threading.Thread(target=runner.wait, daemon=True).start()  # or it would linger as a zombie
    job.append("runner", pid=runner.pid, version=__version__)


# TPUs that are not there, or not for good, but that a job is bringing up.


class Awaited(NamedTuple):
    job: Job
    progress: Progress
    specs: tuple[Spec, ...]  # what it may come up as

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
            return tuple(progress.watched_spec.in_zone(zone) for zone in zones)
        if isinstance(step, Create):
            return step.specs
    return ()
