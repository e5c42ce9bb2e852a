"""Answers calls on standard input, one at a time, until the client hangs up or falls silent."""

from __future__ import annotations

import json
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any, Callable

from . import commands, files, host, logs, runs, startup, wire


def _on_demand(module: str, function: str) -> Callable[..., Any]:
    """For what few agents need, since every start would pay to compile it."""

    def call(*given: Any, **named: Any) -> Any:
        return getattr(import_module(f".{module}", __package__), function)(*given, **named)

    return call


_PLAIN: dict[str, Callable[..., Any]] = {
    "survey": files.survey,
    "lacking": files.lacking,
    "start": runs.start,
    "stop": runs.stop,
    "status": runs.status,
    "list_logs": logs.list_logs,
    "inspect": host.inspect,
    "sample": host.sample,
    "free": host.free,
    "startup": startup.status,
}
_TAKING_BYTES: dict[str, Callable[..., Any]] = {
    "sync": files.sync,
    "place": files.place,
    "take_files": _on_demand("inbox", "take_files"),
}
_GIVING_BYTES: dict[str, Callable[..., Any]] = {
    "needed_files": _on_demand("inbox", "needed_files"),
    "list_files": _on_demand("outbox", "list_files"),
    "send_files": _on_demand("outbox", "send_files"),
    "execute": commands.execute,
    "read_log": logs.read_log,
}


def serve(idle_seconds: int) -> None:
    # People clear a TPU by killing everything named python.
    with suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("tpu-tui")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    with suppress(EOFError, BrokenPipeError):
        _write(wire.GREETING)
        while True:
            _answer(idle_seconds)


def _answer(idle_seconds: int) -> None:
    message_size, payload_size = wire.LENGTHS.unpack(_read(wire.LENGTHS.size, idle_seconds))
    message = json.loads(_read(message_size, idle_seconds))
    payload = wire.Payload(lambda size: _read(size, idle_seconds), payload_size)
    call, arguments = message["call"], message["arguments"]
    try:
        if call in _TAKING_BYTES:
            reply = {"result": _TAKING_BYTES[call](payload, **arguments)}
        elif call in _GIVING_BYTES:
            reply = {"result": _GIVING_BYTES[call](_emit, **arguments)}
        else:
            reply = {"result": _PLAIN[call](**arguments)}
    except (EOFError, BrokenPipeError):
        raise
    except OSError as error:
        reply = {"error": f"{error.strerror}: {error.filename}" if error.filename else str(error)}
    except Exception as error:
        reply = {"error": str(error) if isinstance(error, wire.Problem) else repr(error)}
    payload.discard()
    _write(wire.head(reply, 0))


def _read(size: int, idle_seconds: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        signal.alarm(idle_seconds)  # after a silent drop nothing else would end us
        chunk = sys.stdin.buffer.read(min(size - len(data), 1 << 18))
        signal.alarm(0)
        if not chunk:
            raise EOFError
        data += chunk
    return data


def _emit(data: bytes) -> None:
    _write(wire.head({}, len(data)) + data)


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
