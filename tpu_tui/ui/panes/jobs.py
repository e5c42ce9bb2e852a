"""The pane for jobs."""

from typing import TYPE_CHECKING

from tpu_tui.model import Tpu
from tpu_tui.ops.records.statuses import UNFINISHED
from tpu_tui.ui.flows.action import Action, WhyNot
from tpu_tui.ui.flows.host import ActionScreen
from tpu_tui.ui.flows.lazy import tpu_flows
from tpu_tui.ui.panes.pane import Pane
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.state.workers import Feed
from tpu_tui.ui.widgets.panes import jobs_table
from tpu_tui.ui.widgets.table import Table

if TYPE_CHECKING:  # the first frame needs no job
    from tpu_tui.ops.records.journal import Job


def _no_job(*statuses: str) -> WhyNot:
    def why_not(host: ActionScreen) -> str:
        if (job := host.jobs.current) is None:
            return "no job is selected"
        fits = job.status in statuses or job.outdated  # that can be resumed, and cancelled too
        return f"it is {job.status}" if statuses and not fits else ""

    return why_not


class JobsPane(Pane):
    id = "jobs"
    title = "Jobs"
    widget: Table["Job"]
    # fmt: off
    actions = (
        Action(title, ("enter", "d"), "follow", "Follow its steps and commands",
               lambda host: tpu_flows(host).follow(), why_not=_no_job(), footer=1),
        Action(title, ("R",), "resume", "Resume", lambda host: tpu_flows(host).resume(),
               why_not=_no_job("interrupted", "failed", "cancelled"), changes=True, footer=2),
        Action(title, ("x",), "cancel", "Cancel; this never deletes",
               lambda host: tpu_flows(host).cancel_job(), why_not=_no_job(*UNFINISHED), footer=3),
    )
    # fmt: on

    def __init__(self) -> None:
        self.widget = jobs_table()

    def update(self, state: FleetState, tpu: Tpu | None, feed: Feed | None) -> list[str]:
        self.widget.show(state.jobs)
        return []

    def move(self, lines: int) -> None:
        self.widget.move(lines)

    def count(self, state: FleetState) -> int:
        return sum(job.status in UNFINISHED for job in state.jobs)
