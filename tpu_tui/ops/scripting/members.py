"""The workers of some TPUs as a launcher needs them, and which of them this machine is."""

import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tpu_tui.cloud import account
from tpu_tui.errors import BadInput, CloudError, TpuTuiError
from tpu_tui.model import Tpu, WorkerIdentity
from tpu_tui.ops.scripting.waiting import Say, status
from tpu_tui.ops.session import Session
from tpu_tui.text import one_line


class ThisVm(NamedTuple):
    """What the metadata server of a TPU VM says about it. Any part but the name may be empty."""

    name: str
    zone: str
    project: str
    worker: str
    ip: str

    def number_in(self, tpu: Tpu) -> int | None:
        """Which worker of this TPU we are. The API's addresses outrank the VM's own idea of its number."""
        if (self.name, self.zone or tpu.zone) != (tpu.name, tpu.zone):
            return None
        numbers = [worker.number for worker in tpu.workers if self.ip in ("", worker.internal_ip)]
        if len(numbers) > 1:
            numbers = [number for number in numbers if str(number) == self.worker]
        return numbers[0] if numbers and self.project in ("", tpu.project) else None


def this_vm() -> ThisVm | None:
    def ask(path: str) -> str:
        return one_line(account.vm_metadata(f"instance/{path}") or "")

    # The VM lives in a project of Google's; only `tpu-env` names the user's.
    text = account.vm_metadata("instance/attributes/tpu-env") or ""
    env = {key: one_line(value) for key, value in re.findall(r"^(\w+): *'?([^'\n]*)", text, re.MULTILINE)}
    name = env.get("NODE_ID") or ask("attributes/instance-id")
    if not name and env:  # in Compute Engine, a slice has its group's name and a single host its own
        name = ask("attributes/created-by").rpartition("/")[2] or ask("name")
    if not name:
        return None
    return ThisVm(
        name=name,
        zone=env.get("ZONE") or ask("zone").rpartition("/")[2],
        project=env.get("CONSUMER_PROJECT_ID", ""),
        worker=ask("attributes/agent-worker-number") or env.get("WORKER_ID", ""),
        ip=ask("network-interfaces/0/ip"),
    )


@dataclass(frozen=True, slots=True)
class LauncherWorker:
    """One worker, as a launcher needs it."""

    rank: int  # across all the TPUs asked for
    tpu: str
    index: int  # within its TPU
    internal_ip: str | None
    external_ip: str | None
    port: int | None
    hostname: str | None
    accelerator_type: str
    zone: str
    runtime_version: str
    architecture: str
    this_machine: bool


def cluster(session: Session, patterns: Sequence[str], warn: Say) -> list[LauncherWorker]:
    here = this_vm()
    if not patterns and here and here.project and session.settings.origins.get("project") != "flag":
        session = Session(replace(session.settings, project=here.project), session.clock)
    tpus = session.find(patterns) if patterns else [_own_tpu(session, here)]
    if unready := [tpu for tpu in tpus if not (tpu.ready and tpu.workers)]:
        lines = [f"{status(tpu)}{', but lists no workers' if tpu.ready else ''}." for tpu in unready]
        names = " ".join(str(tpu.ref) for tpu in unready)
        raise TpuTuiError(f"Not ready: {' '.join(lines)}", f"Wait with: tpu-tui wait {names}")
    if len({(tpu.accelerator_type, tpu.runtime_version) for tpu in tpus}) > 1:
        kinds = "; ".join(f"{tpu.name} is {tpu.accelerator_type} with {tpu.runtime_version}" for tpu in tpus)
        raise TpuTuiError(f"The TPUs differ in type or runtime: {kinds}.", "Name only TPUs that are alike.")
    members: list[LauncherWorker] = []
    own_host = socket.gethostname().partition(".")[0]
    for tpu in tpus:
        own_number = here.number_in(tpu) if here else None
        for worker, identity in zip(tpu.workers, _identities(session, tpu, warn), strict=True):
            members.append(
                LauncherWorker(
                    rank=len(members),
                    tpu=tpu.name,
                    index=worker.number,
                    internal_ip=worker.internal_ip or None,
                    external_ip=worker.external_ip or None,
                    port=None if worker.name else worker.port or None,  # a VM of its own has only sshd's
                    hostname=identity.hostname or worker.name or None,
                    accelerator_type=tpu.accelerator_type,
                    zone=tpu.zone,
                    runtime_version=tpu.runtime_version,
                    architecture="tpu-node" if tpu.legacy else "tpu-vm",
                    this_machine=worker.number == own_number if here else identity.hostname == own_host,
                )
            )
    return members


def _own_tpu(session: Session, here: ThisVm | None) -> Tpu:
    hint = "Name the TPU: tpu-tui workers TPU"
    if here is None:
        raise BadInput("This machine is not a TPU VM.", hint)
    tpu = session.find_one(f"{here.zone}/{here.name}" if here.zone else here.name)
    if tpu.workers and here.number_in(tpu) is None:
        raise TpuTuiError(f"This VM claims to be part of {tpu.ref}, but is not among its workers.", hint)
    return tpu


def _identities(session: Session, tpu: Tpu, warn: Say) -> list[WorkerIdentity]:
    try:
        if not tpu.legacy:
            return session.source(tpu.kind).access().identities(tpu)
    except CloudError as error:
        warn(f"The host names of {tpu.name} are unknown. {error.message}")
    return [WorkerIdentity()] * len(tpu.workers)
