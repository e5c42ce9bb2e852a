"""Reading each worker's chips and host, and freeing the chips."""

from collections.abc import Iterable
from dataclasses import replace

from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.runs import GRACE_SECONDS, holders_of
from tpu_tui.remote.ssh.pod import Link, Pod
from tpu_tui.remote.status import Holder
from tpu_tui.remote.telemetry.metrics import read_chips
from tpu_tui.remote.telemetry.readings import Freed, Usage, WorkerChips


async def inspect(pod: Pod) -> list[WorkerChips]:
    async def on(link: Link) -> WorkerChips:
        await link.connect()
        host = await link.ask("inspect", devices=pod.settings.worker_devices)
        found = WorkerChips(
            link.number,
            load=host["load"],
            cpus=host["cpus"],
            memory=Usage(*host["memory"]) if host["memory"] else None,
            disk=Usage(*host["disk"]),
            holders=holders_of(link.number, host["holders"]),
        )
        try:
            connection = (await link.connect()).connection
            return replace(
                found, chips=await read_chips(connection, pod.settings.metrics_port, pod.tpu.accelerator_type)
            )
        except TpuTuiError as error:
            return replace(found, error=error.message)

    found, errors = await pod.each(on)
    found |= {number: WorkerChips(number, error=error.message) for number, error in errors.items()}
    return [found[number] for number in sorted(found)]


async def free(pod: Pod, holders: Iterable[Holder]) -> list[Freed]:
    confirmed = list(holders)

    async def on(link: Link) -> Freed:
        await link.connect()
        reply = await link.ask(
            "free",
            devices=pod.settings.worker_devices,
            holders=[(holder.pid, holder.started) for holder in confirmed if holder.worker == link.number],
            lockfile=pod.settings.libtpu_lockfile,
            grace=GRACE_SECONDS,
        )
        return Freed(
            link.number, tuple(reply["ended"]), holders_of(link.number, reply["remaining"]), reply["unlocked"]
        )

    freed, errors = await pod.each(on)
    freed |= {number: Freed(number, error=error.message) for number, error in errors.items()}
    return [freed[number] for number in sorted(freed)]
