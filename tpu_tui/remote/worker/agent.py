"""Answers calls on standard input, one at a time, until the client hangs up or falls silent."""

from __future__ import annotations

import json
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

from . import processes, wire

# Each call's module, which is compiled only once it is needed. The function has the call's name.
_PLAIN = {
    "survey": "files",
    "lacking": "files",
    "written_since_pull": "outbox",
    "written_by": "outbox",
    "clear_after": "clearing",
    "mark_put_back": "snapshot",
    "start": "runs",
    "stop": "runs",
    "status": "reports",
    "list_logs": "logs",
    "inspect": "host",
    "sample": "host",
    "free": "host",
    "startup": "startup",
    "stacks": "stacks",
    "install_py_spy": "stacks",
}
_TAKING_BYTES = {"sync": "files", "place": "files", "take_files": "landing"}
_GIVING_BYTES = {
    "needed_files": "landing",
    "list_files": "outbox",
    "send_files": "outbox",
    "gone_folders": "outbox",
    "hold": "snapshot",
    "still_holds": "snapshot",
    "measure_held": "snapshot",
    "send_held": "snapshot",
    "make_way": "snapshot",
    "execute": "commands",
    "read_log": "logs",
}


def serve(idle_seconds: int) -> None:
    processes.rename()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    with suppress(EOFError, BrokenPipeError):
        _write(wire.GREETING)
        while True:
            _answer(idle_seconds)
    os._exit(0)  # tidying up would cost a tenth of a short life


def _answer(idle_seconds: int) -> None:
    message_size, payload_size = wire.LENGTHS.unpack(_read(wire.LENGTHS.size, idle_seconds))
    message = json.loads(_read(message_size, idle_seconds))
    payload = wire.Payload(lambda size: _read(size, idle_seconds), payload_size)
    call, arguments = message["call"], message["arguments"]
    try:
        if call in _TAKING_BYTES:
            reply = {"result": _function(_TAKING_BYTES, call)(payload, **arguments)}
        elif call in _GIVING_BYTES:
            reply = {"result": _function(_GIVING_BYTES, call)(_emit, **arguments)}
        else:
            reply = {"result": _function(_PLAIN, call)(**arguments)}
    except (EOFError, BrokenPipeError):
        raise
    except OSError as error:
        reply = {"error": f"{error.strerror}: {error.filename}" if error.filename else str(error)}
    except Exception as error:
        reply = {"error": str(error) if isinstance(error, wire.Problem) else repr(error)}
    payload.discard()
    _write(wire.head(reply, 0))


def _function(modules: dict[str, str], call: str) -> Any:
    return getattr(import_module(f".{modules[call]}", __package__), call)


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
