"""The TPU runtime's gRPC metrics service, with its few messages written out by hand."""

import math
import os
import random
import shutil
import struct
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tpu_tui.sim.workers.machine import Machine

_SERVICE = "tpu.monitoring.runtime.RuntimeMetricService"
_DUTY_CYCLE = b"tpu.runtime.tensorcore.dutycycle.percent"
_HBM_USED = b"tpu.runtime.hbm.memory.usage.bytes"
_HBM_TOTAL = b"tpu.runtime.hbm.memory.total.bytes"
_NAMES = (_DUTY_CYCLE, _HBM_USED, _HBM_TOTAL)


class MetricsService:
    def __init__(self, machine: Machine) -> None:
        # Otherwise gRPC writes to stderr, which may be the app's screen, whenever a worker forks.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
        import grpc

        self._machine = machine
        self._codes = grpc.StatusCode
        methods = {
            "GetRuntimeMetric": grpc.unary_unary_rpc_method_handler(self._get),
            "ListSupportedMetrics": grpc.unary_unary_rpc_method_handler(_list_supported),
        }
        handler = grpc.method_handlers_generic_handler(_SERVICE, methods)
        self._server = grpc.server(ThreadPoolExecutor(1), handlers=[handler])
        # Other users of this computer could read a port. A socket's path must be short, so not under TMPDIR.
        self._folder = tempfile.mkdtemp(prefix="tpu-tui-", dir="/tmp")
        self.socket = f"{self._folder}/metrics"
        self._server.add_insecure_port(f"unix:{self.socket}")
        self._server.start()

    def stop(self) -> None:
        self._server.stop(None)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _get(self, request: bytes, context: Any) -> bytes:
        if not self._machine.chips_in_use():
            context.abort(self._codes.UNAVAILABLE, "The runtime has exited.")
        name = next((name for name in _NAMES if _nested(1, name) in request), b"")
        if not name:
            context.abort(self._codes.NOT_FOUND, "No such metric.")
        metrics = [_metric(device, gauge) for device, gauge in enumerate(self._gauges(name))]
        return _nested(1, _nested(1, name), *metrics)

    def _gauges(self, name: bytes) -> list[bytes]:
        shape = self._machine.shape
        cores = range(shape.chips_per_worker * shape.family.devices_per_chip)
        if name == _DUTY_CYCLE:
            devices = cores if shape.family.name == "tpu7x" else range(shape.chips_per_worker)
            percents = (88 + 10 * self._wave(device) for device in devices)
            return [_varint(1 << 3 | 1) + struct.pack("<d", percent) for percent in percents]
        total = shape.family.device_gib * 2**30 * 0.96  # the runtime keeps a little for itself
        shares = (0.78 + 0.04 * self._wave(core) if name == _HBM_USED else 1 for core in cores)
        return [_integer(2, int(total * share)) for share in shares]

    def _wave(self, device: int) -> float:
        """From -1 to 1: a slow swell that the pod shares, and each device's own ripple."""
        phase = random.Random(f"{self._machine.hostname}/{device}").uniform(0, math.tau)
        return 0.6 * math.sin(time.time() / 7) + 0.4 * math.sin(time.time() / 1.3 + phase)


def _list_supported(request: bytes, context: Any) -> bytes:
    return b"".join(_nested(1, _nested(1, name)) for name in _NAMES)


def _metric(device: int, gauge: bytes) -> bytes:
    attribute = _nested(1, _nested(1, b"device-id"), _nested(2, _integer(3, device)))
    return _nested(3, attribute, _nested(2, _integer(1, int(time.time()))), _nested(3, gauge))


def _nested(field: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return _varint(field << 3 | 2) + _varint(len(body)) + body


def _integer(field: int, value: int) -> bytes:
    return _varint(field << 3) + _varint(value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
