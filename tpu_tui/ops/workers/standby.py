"""Finishing a deploy whose own process has gone, however it went.

A shell in a session of its own waits on a pipe from us, and holds the deploy's locks too. A deploy that ends
or is cancelled kills it. If the pipe closes first, it becomes `takeover`, so only then does Python start.
"""

import asyncio
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.remote.deploys.progress import DeployResult
from tpu_tui.remote.deploys.store import StoredDeploy
from tpu_tui.settings import Settings

OUTPUT = "takeover.log"
_WAIT = 'read -r _; umask 077; output=$1; shift; exec "$@" >"$output" 2>&1'


@dataclass(frozen=True)
class Handover:
    """It is passed in a file that has no name, so no other program or version ever reads it."""

    settings: Settings
    tpus: tuple[Tpu, ...]
    snapshot: StoredDeploy


class Standby:
    def __init__(self) -> None:
        self.leaving = False  # this process is about to end, so a deploy that stops now was not cancelled

    @contextmanager
    def covering(
        self, handover: Handover, results: Sequence[DeployResult], folder: Path, locks: Sequence[int]
    ) -> Iterator[None]:
        with tempfile.TemporaryFile(dir=folder) as file:
            pickle.dump(handover, file)
            file.seek(0)
            takeover = [sys.executable, "-P", "-m", "tpu_tui.ops.workers.takeover", str(file.fileno())]
            shell = subprocess.Popen(
                ["/bin/sh", "-c", _WAIT, "tpu-tui", os.fspath(folder / OUTPUT), *takeover],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[file.fileno(), *locks],
                start_new_session=True,
            )
        on_purpose = False
        try:
            yield
            on_purpose = True
        except (asyncio.CancelledError, KeyboardInterrupt, TpuTuiError):
            on_purpose = True
            raise
        finally:
            if all(result.ok for result in results) or (on_purpose and not self.leaving):
                shell.kill()
                shell.communicate()
            else:
                threading.Thread(target=shell.communicate, daemon=True).start()  # closes the pipe
