"""Chip metrics, holders, and freeing the chips."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import psutil
import pytest
from tpu_info.proto import tpu_metric_service_pb2 as messages
from tpu_info.proto import tpu_metric_service_pb2_grpc as stubs

from tests.remote.support import alive, pids_in, workbench
from tests.support.helpers import eventually
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.status import Holder, RunStatus, WorkerRun
from tpu_tui.remote.telemetry.readings import Chip, Usage, WorkerChips, diagnose

HOLD = "exec 3<~/dev/accel0; touch ~/tmp/libtpu_lockfile; echo $$ >~/pid; exec sleep 600"


class Runtime(stubs.RuntimeMetricServiceServicer):
    """Two chips of two cores each, listed out of order."""

    def __init__(self):
        self.failure = None
        self.series = {
            "tpu.runtime.tensorcore.dutycycle.percent": {1: 0.0, 0: 87.5},
            "tpu.runtime.hbm.memory.usage.bytes": {3: 4, 1: 2, 0: 1, 2: 3},
            "tpu.runtime.hbm.memory.total.bytes": dict.fromkeys(range(4), 2**34),
        }

    def GetRuntimeMetric(self, request, context):
        if self.failure:
            context.abort(self.failure, "no")
        response = messages.MetricResponse()
        for device, value in self.series[request.metric_name].items():
            metric = response.metric.metrics.add()
            metric.attribute.value.int_attr = device
            setattr(metric.gauge, "as_int" if isinstance(value, int) else "as_double", value)
        return response


async def test_metrics_from_googles_stubs_through_real_openssh(openssh, pod, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    runtime, server = Runtime(), grpc.server(ThreadPoolExecutor(2))
    stubs.add_RuntimeMetricServiceServicer_to_server(runtime, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        async with workbench(metrics_port=port) as bench:
            workers = await bench.chips(pod)
            expected = (Chip(87.5, Usage(3, 2**35)), Chip(0.0, Usage(7, 2**35)))
            assert [worker.chips for worker in workers] == [expected] * 8
            assert 0 < workers[0].disk.used < workers[0].disk.total
            assert 0 < workers[0].memory.used < workers[0].memory.total

            runtime.series["tpu.runtime.tensorcore.dutycycle.percent"] = {}
            assert (await bench.chips(pod))[0].duty is None
            runtime.failure = grpc.StatusCode.INTERNAL
            assert "gave no metrics" in (await bench.chips(pod))[0].error
            server.stop(None).wait()
            assert {(worker.chips, worker.error) for worker in await bench.chips(pod)} == {(None, "")}
    finally:
        server.stop(None)


async def test_forbidden_forwarding_is_not_mistaken_for_no_workload(openssh, pod, bench):
    openssh.stop()
    openssh.start("AllowTcpForwarding no")
    worker = (await bench.chips(pod))[0]
    assert worker.error
    assert worker.disk


async def test_free_ends_only_the_confirmed_holders_and_then_removes_the_lock(ssh_sim, pair, bench, project):
    homes = [ssh_sim.worker_home("pod", worker) for worker in (0, 1)]
    assert diagnose(await bench.chips(pair), await bench.status(pair)) == "idle"
    assert (await bench.deploy(pair, Recipe(source=project, run=HOLD))).ok
    await eventually(lambda: all(pids_in(home / "pid") for home in homes))
    pids = [int(*pids_in(home / "pid")) for home in homes]
    await eventually(lambda: psutil.Process(pids[0]).cmdline() == ["sleep", "600"])

    workers = await bench.chips(pair)
    assert all(len(worker.chips) == 4 and worker.duty > 50 for worker in workers)
    first, second = (holder for worker in workers for holder in worker.holders)
    assert [first.pid, second.pid] == pids
    assert first.user == subprocess.check_output(["id", "-un"], text=True).strip()
    assert "sleep 600" in first.command

    recycled, innocent = replace(second, started="1"), replace(first, pid=os.getpid())
    freed = await bench.free(pair, [first, recycled, innocent])
    assert [(one.ended, one.lock_removed, one.ok) for one in freed] == [
        ((pids[0],), True, True),
        ((), False, False),
    ]
    assert [alive(pid) for pid in pids] == [False, True]
    assert [(home / "tmp/libtpu_lockfile").exists() for home in homes] == [False, True]
    assert [worker.chips is None for worker in await bench.chips(pair)] == [True, False]


BUSY, QUIET = WorkerChips(0, (Chip(90.0, None),)), WorkerChips(1, (Chip(0.0, None),))
UNMEASURED = WorkerChips(0, holders=(Holder(0, 1, "1", "ada", "python"),))


@pytest.mark.parametrize(
    ("workers", "state", "silent", "verdict"),
    [
        ([QUIET, WorkerChips(0)], "finished", 5, "idle"),
        ([QUIET, WorkerChips(0)], "running", 5, None),
        ([QUIET, WorkerChips(0)], "running", 900, "stalled"),
        ([QUIET, BUSY], "running", 900, None),
        ([QUIET, UNMEASURED], "running", 900, None),
        ([QUIET, WorkerChips(0, error="unreachable")], "none", None, None),
    ],
)
def test_idle_pods_and_stalled_runs(workers, state, silent, verdict):
    assert diagnose(workers, RunStatus((WorkerRun(0, state, silent=silent),))) == verdict
