"""Finishing a deploy whose own process has gone, however it went.

A shell in a session of its own waits on a pipe from us, and holds the deploy's locks too. A deploy that ends
or is cancelled kills it. If the pipe closes first, it starts a job, so only then does Python start.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tpu_tui import codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.records.jobs import Jobs
from tpu_tui.ops.records.plan import Plan
from tpu_tui.remote.deploys.progress import DeployResult
from tpu_tui.settings import Settings

_WAIT = 'read -r _; exec "$@"'


class Finisher:
    def __init__(self) -> None:
        self.leaving = False  # this process is about to end, so a deploy that stops now was not cancelled

    @contextmanager
    def covering(
        self, plan: Plan, results: Sequence[DeployResult], folder: Path, locks: Sequence[int]
    ) -> Iterator[None]:
        """`plan` is the job's. It is passed in a file that has no name."""
        with tempfile.TemporaryFile("w+", dir=folder) as file:
            json.dump(codec.encode(plan), file)
            file.seek(0)
            start_job = [sys.executable, "-P", "-m", __name__, str(file.fileno())]
            shell = subprocess.Popen(
                ["/bin/sh", "-c", _WAIT, "tpu-tui", *start_job],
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


if __name__ == "__main__":
    with open(int(sys.argv[1])) as given:
        Jobs(Settings()).start(codec.decode(Plan, json.load(given)))
