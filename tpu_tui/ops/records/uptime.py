"""When each TPU was seen up, and idle, for `cost`. Noting never raises, and everything blocks.

`open.json` holds the spans that the next look may lengthen. A closed one is a line of its month's file.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from tpu_tui import clock, codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet.owners import OWNER_LABEL
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Phase, Tpu
from tpu_tui.settings import Settings
from tpu_tui.storage import file_key, lock_file, lock_waits, state_dir, write_atomic

FORMAT = 1
LONG_GAP = 3600.0  # seconds between two looks
_NOTED_EVERY = 60.0  # seconds, while nothing changes
_KEPT_SECONDS = 400 * 86400
_LOCK_PATIENCE = 1.0


class Span(NamedTuple):
    kind: Literal["listed", "up", "down", "idle"]  # "listed" is about the project, and has no TPU
    began: float
    seen: float  # when it last held
    zone: str = ""
    name: str = ""  # of the TPU, or of the request that owns it
    accelerator_type: str = ""
    scheduling: str = ""
    share: float = 1.0  # of its VMs that were billed
    owner: str = ""  # as a launch's label spells it
    unsure: bool = False  # it can be stopped, and was long out of sight
    over_by: float | None = None  # when it was first seen not to hold


@dataclass(frozen=True)
class _Open:
    spans: dict[str, Span]


def note_listing(settings: Settings, fleet: Snapshot) -> None:
    def after(before: Mapping[str, Span], now: float) -> dict[str, Span]:
        shown = {zone: covers(settings, fleet, zone) for zone in {span.zone for span in before.values()}}
        spans = {key: span for key, span in before.items() if not shown[span.zone]}
        for tpu in fleet.nodes:
            if (key := _key(tpu)) in before and f"idle {key}" in before and tpu.phase is Phase.READY:
                spans[f"idle {key}"] = before[f"idle {key}"]
            if not fleet.is_stale(tpu) and tpu.phase is not Phase.UNKNOWN:
                spans[key] = _lengthened(before.get(key), tpu, now)
            elif key in before:
                spans[key] = before[key]
        listed = before.get("listed")
        goes_on = listed and now - listed.seen < LONG_GAP
        return spans | {"listed": Span("listed", listed.began if listed and goes_on else now, now)}

    if fleet.live and fleet.time is not None:
        _update(settings, after)


def note_idle(settings: Settings, idle: Mapping[Tpu, tuple[float, float]]) -> None:
    """Since when, and until when, each is known to have been idle."""

    def after(before: Mapping[str, Span], now: float) -> dict[str, Span]:
        spans = dict(before)
        for tpu, (since, until) in idle.items():
            old = before.get(key := f"idle {_key(tpu)}")
            began = old.began if old and since <= old.seen else since
            spans[key] = _about(tpu, Span("idle", began, until))
        return spans

    if idle:
        _update(settings, after)


def read(settings: Settings, since: float) -> list[Span]:
    """A line that is torn, or in a newer format, is left out."""
    spans = list(_read_open(settings).values())
    for path in folder(settings).glob("*.jsonl"):
        with suppress(OSError):
            if path.stat().st_mtime >= since - LONG_GAP:
                spans += _closed_in(path)
    return [span for span in dict.fromkeys(spans) if span.kind != "down"]


def folder(settings: Settings) -> Path:
    return state_dir() / "uptime" / file_key(*settings.scope)


def _key(tpu: Tpu) -> str:
    return f"{tpu.ref}/{tpu.id}"


def covers(settings: Settings, fleet: Snapshot, zone: str) -> bool:
    """Whether a TPU of this zone that the listing lacks is not there."""
    return fleet.has_all_of(zone) and (not settings.zones or zone in settings.zones)


def _lengthened(old: Span | None, tpu: Tpu, now: float) -> Span:
    share = tpu.billed_share
    if not share:
        return _about(tpu, Span("down", old.began if old and old.kind == "down" else now, now))
    last = old.seen if old else min(tpu.created or now, now)
    unsure = not tpu.why_not_power and now - last > LONG_GAP
    if old and old.kind == "up" and (old.share, old.unsure) == (share, unsure):
        return old._replace(seen=now)
    return _about(tpu, Span("up", last, now, share=share, unsure=unsure))


def _about(tpu: Tpu, span: Span) -> Span:
    return span._replace(
        zone=tpu.zone,
        name=tpu.queued_resource or tpu.name,
        accelerator_type=tpu.accelerator_type,
        scheduling=tpu.scheduling,
        owner=tpu.labels.get(OWNER_LABEL, ""),
    )


def _update(settings: Settings, after: Callable[[Mapping[str, Span], float], dict[str, Span]]) -> None:
    with suppress(OSError, TpuTuiError), lock_file(folder(settings) / "lock") as lock:
        for pause in lock_waits(lock, _LOCK_PATIENCE, TpuTuiError("The record of uptime is locked.")):
            time.sleep(pause)
        before, now = _read_open(settings), clock.now()
        spans = after(before, now)
        closed = {key: old for key, old in before.items() if key not in spans or spans[key][:2] != old[:2]}
        if closed or any(
            key not in before or span.seen - before[key].seen > _NOTED_EVERY for key, span in spans.items()
        ):
            _append(
                settings,
                [_closed(old, spans.get(key), now) for key, old in closed.items() if old.kind != "down"],
            )
            write_atomic(
                folder(settings) / "open.json", json.dumps({"format": FORMAT, "spans": spans}).encode()
            )


def _closed(old: Span, new: Span | None, now: float) -> Span:
    return old._replace(over_by=old.seen if new and new.kind == old.kind else now)


def _read_open(settings: Settings) -> dict[str, Span]:
    try:
        return codec.read(_Open, folder(settings) / "open.json", FORMAT).spans
    except (OSError, TpuTuiError):
        return {}


def _append(settings: Settings, spans: Iterable[Span]) -> None:
    if not (lines := "".join(f"\n{json.dumps([FORMAT, span])}" for span in spans)):
        return
    path = folder(settings) / time.strftime("%Y-%m.jsonl", time.gmtime())
    if not path.exists():
        for old in path.parent.glob("*.jsonl"):
            if time.time() - old.stat().st_mtime > _KEPT_SECONDS:
                old.unlink()
        path.touch(0o600)
    with path.open("a") as file:
        file.write(lines)


def _closed_in(path: Path) -> Iterator[Span]:
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, TypeError, RecursionError):
            version, span = json.loads(line)
            if version <= FORMAT and span:
                yield codec.decode(Span, span)
