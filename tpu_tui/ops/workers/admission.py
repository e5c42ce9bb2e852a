"""Whether a deploy may end what is on a worker, and start its run there."""

from tpu_tui.errors import Refused, Reserved
from tpu_tui.model import Tpu
from tpu_tui.ops.records.runs import Run, Runs
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.evidence import anothers_work, held_words, start_words, whose
from tpu_tui.remote.runs import worker_run
from tpu_tui.remote.ssh.pod import Link
from tpu_tui.remote.status import WorkerRun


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
