"""The last listing, for the app's first frame and for shell completion. Losing it costs nothing."""

import json
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Json, Tpu, Worker
from tpu_tui.settings import Settings
from tpu_tui.storage import cache_dir, file_key, read_record, write_atomic

_FORMAT = 1
_FIELDS = [field.name for field in fields(Tpu)]


def remember(settings: Settings, snapshot: Snapshot) -> None:
    # Row by row, since no other thread runs during a json.dumps, and keys would wait for a large one.
    tpus = snapshot.nodes + snapshot.queued
    rows = ", ".join(json.dumps({name: getattr(tpu, name) for name in _FIELDS}) for tpu in tpus)
    record = f'{{"format": {_FORMAT}, "time": {json.dumps(snapshot.time)}, "tpus": [{rows}]}}'
    with suppress(OSError):
        write_atomic(_path(settings), record.encode())


def recall(settings: Settings) -> Snapshot:
    try:
        record = read_record(_path(settings), _FORMAT)
        tpus = [_tpu(row) for row in record["tpus"]]
        nodes = tuple(tpu for tpu in tpus if tpu.kind == "node")
        return Snapshot(nodes, tuple(tpu for tpu in tpus if tpu.kind != "node"), time=record["time"])
    except (OSError, TpuTuiError, KeyError, TypeError):
        return Snapshot()


def _tpu(row: Json) -> Tpu:
    row["workers"] = tuple(Worker(*worker) for worker in row["workers"])
    row["node_names"] = tuple(row["node_names"])
    return Tpu(**row)


def _path(settings: Settings) -> Path:
    return cache_dir() / f"{file_key(settings.endpoints.tpu, *settings.zones, settings.project)}.json"
