"""The flows, for action rows. They load the dialogs, which the first frame does not need."""

from typing import TYPE_CHECKING

from tpu_tui.ui.flows.host import Host

if TYPE_CHECKING:
    from tpu_tui.ui.flows.files import FileFlows
    from tpu_tui.ui.flows.launches import LaunchFlows
    from tpu_tui.ui.flows.locks import LockFlows
    from tpu_tui.ui.flows.tpus import TpuFlows
    from tpu_tui.ui.flows.workers import WorkerFlows


def tpu_flows(host: Host) -> "TpuFlows":
    from tpu_tui.ui.flows.tpus import TpuFlows

    return TpuFlows(host)


def worker_flows(host: Host) -> "WorkerFlows":
    from tpu_tui.ui.flows.workers import WorkerFlows

    return WorkerFlows(host)


def lock_flows(host: Host) -> "LockFlows":
    from tpu_tui.ui.flows.locks import LockFlows

    return LockFlows(host)


def file_flows(host: Host) -> "FileFlows":
    from tpu_tui.ui.flows.files import FileFlows

    return FileFlows(host)


def launch_flows(host: Host) -> "LaunchFlows":
    from tpu_tui.ui.flows.launches import LaunchFlows

    return LaunchFlows(host)


async def switch_project(host: Host) -> None:
    from tpu_tui.ui.flows import projects

    await projects.switch_project(host)
