"""Commands for scripts and sidecars."""

import time
from dataclasses import asdict

import click

from tpu_tui.cli.common import DURATION, command, emit, format_option, say, tpus_argument
from tpu_tui.errors import BadInput
from tpu_tui.ops.scripting import waiting
from tpu_tui.ops.scripting.members import cluster
from tpu_tui.ops.scripting.waiting import WatchedContainer
from tpu_tui.ops.session import Session
from tpu_tui.text import iso_time, one_line

_COLUMNS = (
    *("tpu", "index", "internal_ip", "external_ip", "port", "hostname"),
    *("accelerator_type", "zone", "runtime_version", "architecture"),
)


@command("wait")
@tpus_argument
@click.option("--timeout", type=DURATION, help="Default: the wait_timeout setting, plus time in a queue.")
def wait(session: Session, tpus: tuple[str, ...], timeout: float | None) -> None:
    """Wait until TPUs are ready. Fail at once if one never will be."""
    waiting.wait_until_ready(session, tpus, timeout, say)


@command("workers")
@click.argument("tpus", metavar="[TPU]...", nargs=-1)
@format_option
def workers(session: Session, tpus: tuple[str, ...], format: str) -> None:
    """List the workers of ready TPUs, for a launcher. On a TPU VM, no name means this TPU."""
    members = cluster(session, tpus, say)
    own = next((member for member in members if member.this_machine), None)
    role = {"machine_role": "worker" if own else "coordinator"}
    emit(format, [asdict(member) | role for member in members], _COLUMNS)
    if format == "text":
        say(f"This machine is {f'worker {own.index} of {own.tpu}' if own else 'a remote coordinator'}.")


@command("monitor")
@click.argument("tpu", required=False)
@click.option("--interval", type=DURATION, default="60", show_default=True, help="Time between checks.")
@click.option("--pid", type=int, help="Exit 0 when this process ends.")
@click.option("--pod", help="Exit 0 when a container of this Kubernetes pod ends.")
@click.option("--namespace", help="The pod's namespace. Default: as for kubectl.")
@click.option("--container", help="Default: the pod's only container, or the only one with a TPU.")
def monitor(
    session: Session,
    tpu: str | None,
    interval: float,
    pid: int | None,
    pod: str | None,
    namespace: str | None,
    container: str | None,
) -> None:
    """Log a TPU's health. Exit 1 when it cannot recover, and 0 when the watched work ends."""
    if interval <= 0:
        raise BadInput("--interval must be above zero.", "Write it like 30s.")
    if pod and pid is not None:
        raise BadInput("There is both a process and a pod to watch.", "Give --pid or --pod.")
    if not pod and (namespace or container):
        raise BadInput("--namespace and --container describe a pod.", "Add --pod.")
    if not (pod or tpu):
        raise BadInput("There is no TPU to monitor.", "Name one, or give a --pod whose annotation does.")
    session.settings.require_project()
    process = None if pid is None else waiting.WatchedProcess(pid)
    work = WatchedContainer(pod, namespace, container, session.settings.request_timeout) if pod else process
    waiting.monitor(session, tpu or None, work, interval, _log)


def _log(line: str) -> None:
    click.echo(f"{iso_time(time.time())} {one_line(line)}")
