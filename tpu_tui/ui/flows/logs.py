"""Going back in the log pane: older lines, the previous run, copies, and saving them."""

import os
import time
from contextlib import closing
from pathlib import Path

from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.model import Phase, Tpu
from tpu_tui.ops.ledger.rows import RunRow
from tpu_tui.ops.ledger.team import not_here
from tpu_tui.ops.records.runs import Runs
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.copies import RunCopy, run_copies
from tpu_tui.remote.logs.lines import WHOLE, Extent
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.flows.action import ActionScreen
from tpu_tui.ui.screens.dialogs import Choice, Prompt, entry
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.feeds import MOST_LINES, PastLog, Read, opening

_MOST_CHOICES = 200


class LogFlows:
    def __init__(self, host: ActionScreen, tpu: Tpu | None) -> None:
        self._host, self._tpu, self._pane = host, tpu, host.logs

    async def load_older(self) -> None:
        shown, past = self._pane.buffer, self._pane.past
        if past is None and self._tpu:
            past = self._new(self._reader(self._tpu), "")
        if shown is None or past is None or past.loading:
            return
        if past.full:
            self._host.say(f"The pane holds up to {MOST_LINES:,} lines. ctrl+s saves them all.", "warning")
            return
        past.deepen(shown)
        await self._show(past)

    async def toggle_previous(self) -> None:
        if not await self._close("v") and self._tpu:
            await self._show(self._new(self._reader(self._tpu, previous=True), "previous run", "v"))

    async def show_copy(self) -> None:
        """For a TPU that has no workers to ask; it does nothing if there is no copy."""
        settings, tpu = self._host.state.session.settings, self._tpu
        if tpu is None or not await in_thread(lambda: run_copies(settings, tpu.name)):
            return
        if self._host.viewed and self._host.viewed.ref == tpu.ref and self._pane.past is None:
            await self._show(self._new(self._reader(tpu), "copy"))

    async def show_attempt(self, row: RunRow, number: int | None = None) -> None:
        """By default the latest, which is the live log while the run is on its TPU."""
        if number is None and (self._pane.past or (self._host.runs.run or row).id != row.id):
            return  # an attempt has been chosen since, or the cursor has moved on
        if self._tpu and number in (None, row.attempts):
            self._pane.past = None
            self._host.update()
            return
        session = self._host.state.session

        async def read(log: LogBuffer, extent: Extent) -> None:
            bench = await self._host.worker_feeds.workbench()
            from tpu_tui.ops.workers.run_logs import AttemptLogs

            try:
                if row.elsewhere:
                    raise not_here(row)
                run = await in_thread(lambda: Runs(session.settings).get(row.id))
                await AttemptLogs(session, bench, run).read(log, extent, attempt=number)
            except TpuTuiError as error:
                for line in filter(None, (error.message, error.hint)):
                    log.note(line)

        count = f"attempt {number or row.attempts} of {row.attempts}" if row.attempts else "its setup"
        await self._show(self._new(read, count))

    async def choose_copy(self) -> None:
        if await self._close("c"):
            return
        settings = self._host.state.session.settings
        copies = (await in_thread(lambda: run_copies(settings)))[::-1][:_MOST_CHOICES]
        if not copies:
            self._host.say("No log has been copied home. launch and babysit copy them as they watch.")
            return
        width = max(len(copy.run.ref.name) for copy in copies)
        options = [(_copy_row(copy, width), copy) for copy in copies]
        if (chosen := await self._host.ask(Choice("Logs copied home", options))) is None:
            return

        async def read(log: LogBuffer, extent: Extent) -> None:
            await self._host.worker_feeds.workbench()  # loads the slow modules off the event loop
            from tpu_tui.ops.workers.log_copies import read_copy

            await read_copy(chosen, log, extent=extent)

        lines = opening(chosen.run.workers).lines or 0
        await self._show(PastLog(read, f"copy from {chosen.run.ref.name}", lines, "c"))

    async def save(self) -> None:
        """The whole log, whatever is loaded or filtered."""
        shown, past = self._pane.buffer, self._pane.past
        read = past.read if past else None
        if shown is None:
            return
        if read is None and shown.opened_late and self._tpu:
            read = self._reader(self._tpu)
        name = f"{self._tpu.name if self._tpu else 'run'}-{time.strftime('%Y%m%d-%H%M%S')}.log"
        if (path := await self._host.ask(Prompt("Save the log", {"File": entry(name)}, _new_file))) is None:
            return
        if read is None:
            await in_thread(lambda: shown.save(path))
            self._host.say(f"Saved {path}, with every line that this pane has had.")
            return
        self._host.say("Reading the run's whole log to save it. A long one takes a while.")
        with closing(LogBuffer(1)) as whole:
            await read(whole, WHOLE)
            await in_thread(lambda: whole.save(path))
        self._host.say(f"Saved {path}, with the run's whole log.")

    async def _close(self, key: str) -> bool:
        """Go back from what this key opened. False if that is not what is shown."""
        if self._pane.past is None or self._pane.past.key != key:
            return False
        self._pane.past = None
        self._host.update()
        if self._tpu and self._tpu.phase is not Phase.READY:
            await self.show_copy()
        return True

    def _new(self, read: Read, label: str, key: str = "") -> PastLog:
        return PastLog(read, label, opening(self._tpu.worker_count if self._tpu else 1).lines or 0, key)

    def _reader(self, tpu: Tpu, *, previous: bool = False) -> Read:
        async def read(log: LogBuffer, extent: Extent) -> None:
            bench = await self._host.worker_feeds.workbench()
            from tpu_tui.ops.workers.log_copies import RunLogs

            runs = RunLogs(self._host.state.session, bench, tpu)
            await (runs.previous(log, extent) if previous else runs.latest(log, extent))

        return read

    async def _show(self, past: PastLog) -> None:
        self._pane.past = past
        self._host.update_soon()
        try:
            await past.load()
        except TpuTuiError as error:
            if self._pane.past is past and past.log is None:
                self._pane.past = None
            self._host.say(str(error), "warning")
        self._host.update()


def _copy_row(copy: RunCopy, width: int) -> list[Span]:
    began = time.strftime("%a %d %b %H:%M", time.localtime(copy.run.began))
    return [Span(began, "muted"), Span(copy.run.ref.name.ljust(width)), Span(copy.run.ref.zone, "muted")]


def _new_file(text: str) -> Path:
    if (path := Path(os.path.expanduser(text.strip())).absolute()).exists():
        raise BadInput(f"{path} already exists.", "Choose another name.")
    return path
