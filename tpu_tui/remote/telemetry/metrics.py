"""Chip metrics from the TPU runtime's gRPC service, through a port forwarded over our connection."""

import asyncio
import functools
import math
import os
from contextlib import suppress
from statistics import fmean
from typing import Any

import asyncssh

from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.status import ConnectionLost
from tpu_tui.remote.telemetry.readings import Chip, Usage
from tpu_tui.text import one_line

_METHOD = "/tpu.monitoring.runtime.RuntimeMetricService/GetRuntimeMetric"
_DUTY = "tpu.runtime.tensorcore.dutycycle.percent"
_HBM_USED = "tpu.runtime.hbm.memory.usage.bytes"
_HBM_TOTAL = "tpu.runtime.hbm.memory.total.bytes"
_CALL_SECONDS = 10
# Only the fields that we read: name, number and type, with [] for a repeated one.
_MESSAGES = {
    "Request": [("metric_name", 1, "string")],
    "Response": [("metric", 1, "Series")],
    "Series": [("points", 3, "Point[]")],
    "Point": [("attribute", 1, "Attribute"), ("gauge", 3, "Gauge")],
    "Attribute": [("value", 2, "Value")],
    "Value": [("device", 3, "int64")],
    "Gauge": [("as_double", 1, "double"), ("as_int", 2, "int64")],
}


async def read_chips(
    connection: asyncssh.SSHClientConnection, port: int, accelerator_type: str
) -> tuple[Chip, ...] | None:
    """None when no workload is running: the service exists only while one does."""
    try:
        _, probe = await connection.open_connection("localhost", port)
        probe.close()
        listener = await connection.forward_local_port("127.0.0.1", 0, "localhost", port)
    except asyncssh.ChannelOpenError as error:
        if connection.is_closed():
            raise ConnectionLost from error
        if error.code == asyncssh.OPEN_CONNECT_FAILED:
            return None
        raise TpuTuiError("The worker's sshd does not allow port forwarding, which metrics need.") from error
    except (asyncssh.Error, OSError, AssertionError) as error:  # asyncssh asserts if it closes meanwhile
        raise ConnectionLost from error
    try:
        duties, used, totals = await _fetch(listener.get_port())
        if accelerator_type.startswith("tpu7x"):  # it gives a duty cycle for each of a chip's two cores
            duties = [fmean(duties[core : core + 2]) for core in range(0, len(duties), 2)]
        return _by_chip(duties, used, totals)
    finally:
        listener.close()


async def _fetch(port: int) -> list[list[float]]:
    grpc, request, response = await asyncio.to_thread(_libraries)
    loop = asyncio.get_running_loop()

    async def series(name: str) -> list[float]:
        # The blocking client's futures, since grpc.aio is tied to one event loop.
        call, done = method.future(request(metric_name=name), timeout=_CALL_SECONDS), asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(done.set)

        call.add_done_callback(wake)
        await done.wait()
        if call.code() == grpc.StatusCode.NOT_FOUND:  # a workload that has only just started
            return []
        if call.code() != grpc.StatusCode.OK:
            raise TpuTuiError(f"The TPU runtime gave no metrics: {one_line(call.code().value[1])}.")
        points = sorted(call.result().metric.points, key=lambda point: point.attribute.value.device)
        values = [point.gauge.as_double or point.gauge.as_int for point in points]
        return values if all(map(math.isfinite, values)) else []

    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(f"ipv4:127.0.0.1:{port}", options) as channel:
        method = channel.unary_unary(_METHOD, request.SerializeToString, response.FromString)
        return list(await asyncio.gather(*map(series, (_DUTY, _HBM_USED, _HBM_TOTAL))))


def _by_chip(duties: list[float], used: list[float], totals: list[float]) -> tuple[Chip, ...] | None:
    """Duty cycle comes by chip and memory by core, and older chips have two cores."""
    count = len(duties) or len(totals)
    if not count:
        return None
    cores = len(totals) // count if len(used) == len(totals) and len(totals) % count == 0 else 0
    chips = []
    for chip in range(count):
        own = slice(chip * cores, (chip + 1) * cores)
        hbm = Usage(int(sum(used[own])), int(sum(totals[own]))) if cores else None
        chips.append(Chip(float(duties[chip]) if duties else None, hbm))
    return tuple(chips)


@functools.cache
def _libraries() -> tuple[Any, Any, Any]:
    """grpc and our two message classes. They load slowly, and only the chips need them."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # it would write across the app's screen
    import grpc
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="metrics.proto", syntax="proto3")
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for name, number, written in fields:
            kind = written.removesuffix("[]")
            label = kinds.LABEL_OPTIONAL if kind == written else kinds.LABEL_REPEATED
            field = described.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    request, response = (
        message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in ("Request", "Response")
    )
    return grpc, request, response
