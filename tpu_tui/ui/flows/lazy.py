"""The flows, for action rows. They load the dialogs, which the first frame does not need."""

from typing import TYPE_CHECKING

from tpu_tui.model import Ref
from tpu_tui.ui.flows.action import ActionScreen

if TYPE_CHECKING:
    from tpu_tui.ui.flows.launches import LaunchFlows
    from tpu_tui.ui.flows.runs import RunFlows
    from tpu_tui.ui.flows.tpus import LockFlows, TpuFlows
    from tpu_tui.ui.flows.workers import FileFlows, WorkerFlows


def tpu_flows(host: ActionScreen) -> "TpuFlows":
    from tpu_tui.ui.flows.tpus import TpuFlows

    return TpuFlows(host)


def worker_flows(host: ActionScreen) -> "WorkerFlows":
    from tpu_tui.ui.flows.workers import WorkerFlows

    return WorkerFlows(host)


def lock_flows(host: ActionScreen) -> "LockFlows":
    from tpu_tui.ui.flows.tpus import LockFlows

    return LockFlows(host)


def file_flows(host: ActionScreen) -> "FileFlows":
    from tpu_tui.ui.flows.workers import FileFlows

    return FileFlows(host)


def launch_flows(host: ActionScreen) -> "LaunchFlows":
    from tpu_tui.ui.flows.launches import LaunchFlows

    return LaunchFlows(host)


def run_flows(host: ActionScreen) -> "RunFlows":
    from tpu_tui.ui.flows.runs import RunFlows

    return RunFlows(host)


async def switch_project(host: ActionScreen) -> None:
    from tpu_tui.ui.flows import projects

    await projects.switch_project(host)


async def show_audit(host: ActionScreen, ref: Ref | None) -> None:
    from tpu_tui.ui.screens.sheets import AuditSheet

    if ref:
        await host.ask(AuditSheet(host.state, ref))
