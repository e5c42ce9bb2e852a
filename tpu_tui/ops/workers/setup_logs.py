"""Keeping what a deploy prints, since it leaves no log on the workers."""

import asyncio
import threading
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.ops.records.runs import Run
from tpu_tui.remote.deploys.progress import DeployResult
from tpu_tui.remote.logs.buffer import Line, LogBuffer
from tpu_tui.remote.logs.copies import CopyWriter, setup_id
from tpu_tui.remote.logs.lines import Piece, plain
from tpu_tui.settings import Settings

_WRITE_SECONDS = 2
_MOST_UNWRITTEN = 10_000  # lines of one worker's; of a flood, the end is kept


@asynccontextmanager
async def keeping_setup(
    settings: Settings, run: Run, log: LogBuffer, result: DeployResult
) -> AsyncIterator[None]:
    """Around one TPU's part in a deploy. A second try at the same attempt adds to the first."""
    assert result.tpu is not None
    copy = _SetupCopy(settings, result.tpu, run.id, len(run.status.attempts) + 1)

    async def write_now_and_then() -> None:
        while True:
            await asyncio.sleep(_WRITE_SECONDS)
            await asyncio.to_thread(copy.write)

    log.on_deploy_lines = copy.hold
    writing = asyncio.ensure_future(write_now_and_then())
    try:
        yield
    finally:
        log.on_deploy_lines = None
        writing.cancel()
        if not result.refused:
            await asyncio.to_thread(copy.finish, result)


class _SetupCopy:
    """It never raises: a full disk must not stop a deploy."""

    def __init__(self, settings: Settings, tpu: Tpu, run: str, attempt: int) -> None:
        self._writer, self._name = CopyWriter(settings, tpu), f"0-{setup_id(run, attempt)}"
        self._tag = {"run": run, "attempt": attempt}
        self._last_words: dict[int, str] = {}
        self._unwritten = defaultdict[int, deque[tuple[bytes, float]]](lambda: deque(maxlen=_MOST_UNWRITTEN))
        self._writing, self._began = threading.Lock(), time.time()

    def hold(self, lines: list[Line]) -> None:
        now, worker = time.time(), lines[0].worker or 0
        if words := [text for line in lines if not line.note and (text := plain(line.text).strip())]:
            self._last_words[worker] = words[-1]
        self._unwritten[worker].extend((f"{line.text}\n".encode(), now) for line in lines)

    def write(self) -> None:
        for worker in list(self._unwritten):
            if self._unwritten[worker]:
                self._add(worker, "running")

    def finish(self, result: DeployResult) -> None:
        if any(worker.error and worker.phase == "setup" for worker in result.workers):
            for worker in result.workers:
                self._add(worker.worker, "failed" if worker.error else "killed", worker.code)
        elif self._unwritten:
            self.write()
            self._writer.forget_old_tpus()

    def _add(self, worker: int, state: str, code: int | None = None) -> None:
        with self._writing, suppress(TpuTuiError):
            held = self._unwritten[worker]
            lines = [held.popleft() for _ in range(len(held))]
            start = end = self._writer.copied(worker, self._name) or 0
            sizes = {}  # by time
            for data, at in lines:
                sizes[at] = end = end + len(data)
            marks = [(size, at) for at, size in sizes.items()]
            data, age = b"".join(data for data, _ in lines), time.time() - self._began
            report = {"tag": self._tag, "cause": self._last_words.get(worker, "")}
            piece = Piece(self._name, start, data, marks, end, state, code, age=age, report=report)
            self._writer.add(worker, piece)
