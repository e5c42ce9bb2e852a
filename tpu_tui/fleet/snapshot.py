"""What is known of the fleet, now and at the last listing."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path

from tpu_tui import codec
from tpu_tui.errors import CloudError, Failure, TpuTuiError
from tpu_tui.model import Api, Kind, Tpu, api_of
from tpu_tui.settings import Settings
from tpu_tui.storage import cache_dir, file_key, write_atomic

# What is known about a project's TPUs at one moment, and what is not.


ALL_ZONES = "-"


def unreachable(zone: str) -> CloudError:
    return CloudError(Failure.OUTAGE, f"Google could not reach {zone}.", "Try again in a few minutes.")


@dataclass(frozen=True)
class Snapshot:
    nodes: tuple[Tpu, ...] = ()  # every TPU that is no request, from either API
    queued: tuple[Tpu, ...] = ()
    failures: Mapping[tuple[Kind, str], CloudError] = field(default_factory=dict)  # by kind and zone
    time: float | None = None  # of the newest read of nodes that succeeded
    live: bool = False  # False before the first poll: the rows, if any, come from the cache

    @cached_property
    def tpus(self) -> tuple[Tpu, ...]:
        """The rows. A queued resource has one of its own only while it has no node."""
        owners = {(node.zone, node.queued_resource) for node in self.nodes if node.queued_resource}
        return self.nodes + tuple(queued for queued in self.queued if queued.ref not in owners)

    @property
    def errors(self) -> dict[str, CloudError]:
        """Why each zone, or `ALL_ZONES`, is unknown."""
        last_wins = sorted(self.failures, key=lambda key: key[0] == "node")
        return {zone: self.failures[kind, zone] for kind, zone in last_wins}

    def within(self, *apis: Api) -> "Snapshot":
        """With only the failures of these APIs."""
        return replace(self, failures={key: e for key, e in self.failures.items() if api_of(key[0]) in apis})

    def is_stale(self, tpu: Tpu) -> bool:
        return (
            not self.live or (tpu.kind, tpu.zone) in self.failures or (tpu.kind, ALL_ZONES) in self.failures
        )

    def has_all_of(self, zone: str) -> bool:
        """Whether nothing failed there, if it was asked at all."""
        return self.live and not any(failed in (zone, ALL_ZONES) for _, failed in self.failures)

    def problem(self) -> CloudError | None:
        """One error that sums up everything unknown."""
        errors = self.errors
        if ALL_ZONES in errors or not errors:
            return errors.get(ALL_ZONES)
        zones = sorted(errors)
        named = ", ".join(zones[:4]) + (f" and {len(zones) - 4} more" if len(zones) > 4 else "")
        first = max((errors[zone] for zone in zones), key=lambda error: error.transient)
        return CloudError(first.kind, f"Unknown zones: {named}. {first.message}", first.hint)


# The last listing, for the app's first frame and for shell completion. Losing it costs nothing.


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
