"""The last listing, for the app's first frame and for shell completion. Losing it costs nothing."""

import json
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path

from tpu_tui import codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Tpu
from tpu_tui.settings import Settings
from tpu_tui.storage import cache_dir, file_key, write_atomic

_FORMAT = 2
_FIELDS = [field.name for field in fields(Tpu)]


@dataclass(frozen=True)
class _Stored:
    time: float | None
    tpus: tuple[Tpu, ...]


def remember_listing(settings: Settings, snapshot: Snapshot) -> None:
    # Row by row, since no other thread runs during a json.dumps, and keys would wait for a large one.
    tpus = snapshot.nodes + snapshot.queued
    rows = ", ".join(json.dumps({name: getattr(tpu, name) for name in _FIELDS}) for tpu in tpus)
    record = f'{{"format": {_FORMAT}, "time": {json.dumps(snapshot.time)}, "tpus": [{rows}]}}'
    with suppress(OSError):
        write_atomic(_path(settings), record.encode())


def recall_listing(settings: Settings) -> Snapshot:
    try:
        stored = codec.read(_Stored, _path(settings), _FORMAT)
    except (OSError, TpuTuiError):
        return Snapshot()
    requests = tuple(tpu for tpu in stored.tpus if tpu.is_request)
    return Snapshot(tuple(tpu for tpu in stored.tpus if not tpu.is_request), requests, time=stored.time)


def _path(settings: Settings) -> Path:
    return cache_dir() / f"{file_key(settings.endpoints.tpu, *settings.zones, settings.project)}.json"
