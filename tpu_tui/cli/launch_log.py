"""Printing a launch's log from the copies that its job brings home, so that following needs no SSH."""

from tpu_tui.cli.log_printing import printing_log
from tpu_tui.model import Ref
from tpu_tui.ops.records.journal import Job
from tpu_tui.ops.records.plan import specs_of
from tpu_tui.ops.workers.log_copies import CopyReader
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.settings import Settings


class LaunchLog:
    def __init__(self, settings: Settings, job: Job) -> None:
        specs = [spec for task in job.plan.tasks for step in task.steps for spec in specs_of(step)]
        refs = {name: Ref(spec.zone, name) for spec in specs for name in spec.node_names}.values()
        several = len(refs) > 1
        self._readers: list[tuple[CopyReader, LogBuffer]] = [
            (CopyReader(settings, ref, job.created), printing_log(member=ref.name if several else ""))
            for ref in refs
        ]

    def print_news(self) -> None:
        for reader, log in self._readers:
            reader.read(log)

    def finish(self) -> None:
        for reader, log in self._readers:
            reader.finish(log)
