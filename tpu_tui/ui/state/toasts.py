"""Noticing what is worth a toast: jobs that end or raise an alert."""

import time
from collections.abc import Iterator

from tpu_tui.ops.records.statuses import UNFINISHED
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.state.listener import Severity

Toast = tuple[str, Severity]
_SEVERITIES: dict[str, Severity] = {
    "recovered": "information",
    "run_finished": "information",
    "failed": "error",
    "run_failed": "error",
    "login": "error",
}


def severity_of(event: str) -> Severity:
    return _SEVERITIES.get(event, "warning")


class Toasts:
    def __init__(self, state: FleetState) -> None:
        self._state = state
        self._since = time.time()
        self._alerts_told: dict[str, int] = {}
        self._statuses: dict[tuple[str, int], str] = {}

    def of_jobs(self) -> Iterator[Toast]:
        before, self._statuses = self._statuses, {}
        for job in self._state.jobs:
            for alert in job.alerts[self._alerts_told.get(job.id, 0) :]:
                self._alerts_told[job.id] = self._alerts_told.get(job.id, 0) + 1
                if alert["time"] > self._since:
                    yield alert["text"], severity_of(alert["what"])
            for number, progress in enumerate(job.tasks):
                self._statuses[job.id, number] = progress.status
                was = before.get(
                    (job.id, number), "running" if job.created > self._since else progress.status
                )
                quiet = job.plan.parent or job.plan.watches  # those speak through alerts
                if was in UNFINISHED and progress.status in ("done", "cancelled") and not quiet:
                    title = f"{job.plan.action.capitalize()} {progress.task.ref.name}: {progress.status}."
                    restorable = job.plan.action == "delete" and progress.task.undo
                    hint = (
                        "Press u to restore it."
                        if restorable and progress.status == "done"
                        else progress.hint
                    )
                    yield f"{title}\n{hint}".strip(), "information"
