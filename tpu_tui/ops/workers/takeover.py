"""The process that finishes an abandoned deploy (see `standby`). It has inherited that deploy's locks."""

import asyncio
import pickle
import sys

from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.records import history
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.connections import Connections
from tpu_tui.ops.workers.deployer import JointDeploy, Part
from tpu_tui.ops.workers.standby import OUTPUT, Handover
from tpu_tui.remote.deploys.store import DeployStore
from tpu_tui.remote.logs.buffer import LogBuffer, prefix
from tpu_tui.remote.logs.view import Line


async def finish(handover: Handover) -> None:
    settings = handover.settings
    parts = [Part(tpu, _printing_log(tpu.name)) for tpu in handover.tpus]
    pods = Connections(Session(settings), None)
    try:
        results = await JointDeploy(settings, pods, parts).take_over(handover.snapshot)
        errors = [result.error for result in results]
    except TpuTuiError as error:
        errors = [error] * len(parts)
    finally:
        await pods.close()
    output = DeployStore(settings, handover.tpus[0].ref).folder / OUTPUT
    for tpu, failure in zip(handover.tpus, errors, strict=True):
        if failure:
            print(f"{tpu.name}: {failure}")
            history.record(settings, "deploy_failed", tpu.ref, f"See {output}. {failure.message}")


def _printing_log(name: str) -> LogBuffer:
    def show(lines: list[Line]) -> None:
        print(*(prefix(line.worker, name) + line.text for line in lines), sep="\n", flush=True)

    return LogBuffer(1, keep_file=False, on_lines=show)


if __name__ == "__main__":
    with open(int(sys.argv[1]), "rb") as file:
        given = pickle.load(file)
    asyncio.run(finish(given))
