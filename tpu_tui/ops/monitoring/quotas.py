"""Quota limits beside approximate use, and where a type could be asked for. Quota is not capacity."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from tpu_tui.model import FLEX_START, INTERRUPTIBLE, Phase, Tpu, split_type
from tpu_tui.ops.session import Session
from tpu_tui.settings import region_of
from tpu_tui.text import plural

if TYPE_CHECKING:
    from tpu_tui.cloud.quota import Metric

OTHER_ZONES = "*"
_PREEMPTIBLE = "-preemptible"
_METRICS = {"v6e": "tpu-v6e", "v5p": "tpu-v5p", "v5litepod": "tpu-v5s-litepod", "v4": "tpu-v4s-pod"}
_SERVING = "tpu-v5s-litepod-serving"  # v5e's single hosts have a quota of their own


class Room(NamedTuple):
    """One quota in one zone, in the unit that a type's name counts. A limit of None is no limit."""

    zone: str
    metric: str
    limit: int | None
    used: int
    region_limit: int | None
    region_used: int

    @property
    def spot(self) -> bool:
        return _PREEMPTIBLE in self.metric

    @property
    def left(self) -> int | None:
        """Both limits apply."""
        pairs = ((self.limit, self.used), (self.region_limit, self.region_used))
        return min((max(0, limit - used) for limit, used in pairs if limit is not None), default=None)

    def fits(self, accelerator_type: str, count: int = 1) -> bool:
        return self.left is None or self.left >= split_type(accelerator_type)[1] * count

    @property
    def phrase(self) -> str:
        return "no quota limit" if self.left is None else f"about {plural(self.left, 'core')} left"


class Quotas:
    def __init__(self, metrics: Mapping[str, "Metric"], tpus: Iterable[Tpu]) -> None:
        self._metrics = {name: each for name, each in metrics.items() if each.zonal or each.regional}
        self._used: Counter[tuple[str | None, str]] = Counter()
        self._zones_in_use: set[str] = set()
        for tpu in filter(_holds_quota, tpus):
            metric = metric_of(tpu.accelerator_type, tpu.scheduling)
            size = split_type(tpu.accelerator_type)[1] * max(1, len(tpu.node_names))
            self._used[metric, tpu.zone] += size
            self._used[metric, region_of(tpu.zone)] += size
            self._zones_in_use.add(tpu.zone)

    def room(self, accelerator_type: str, scheduling: str, zone: str) -> Room | None:
        """None if it is not known which quota applies."""
        metric = metric_of(accelerator_type, scheduling)
        return self._room(metric, zone) if metric in self._metrics else None

    def rooms(self, zones: Iterable[str] = ()) -> list[Room]:
        """Each quota in these zones. With none: wherever it is in use, or differs from its default."""
        chosen, found = list(zones), []
        for name, metric in self._metrics.items():
            own = set(metric.zonal.by_place) if metric.zonal else set()
            used = {zone for zone in self._zones_in_use if self._used[name, zone]}
            rooms = [self._room(name, zone) for zone in chosen or own | used]
            found += [room for room in rooms if room.used or room.limit != 0]
        return sorted(found)

    def defaults(self) -> list[Room]:
        """Each quota in any other zone, unless it is 0 there."""
        rooms = [self._room(name, OTHER_ZONES) for name in sorted(self._metrics)]
        return [room for room in rooms if room.left != 0]

    def _room(self, name: str, zone: str) -> Room:
        metric, region = self._metrics[name], region_of(zone)
        return Room(
            zone,
            name,
            limit=_cores(metric.zonal.at(zone)) if metric.zonal else None,
            used=self._used[name, zone],
            region_limit=_cores(metric.regional.at(region)) if metric.regional else None,
            region_used=self._used[name, region],
        )


def look_up(session: Session, tpus: Iterable[Tpu]) -> Quotas:
    """One call, which blocks. `tpus` are a snapshot's rows. It raises TpuTuiError: go on without quota."""
    from tpu_tui.cloud.quota import read_limits

    http = session.cloud.http
    return Quotas(read_limits(session.settings, http), tpus)


def metric_of(accelerator_type: str, scheduling: str) -> str | None:
    """None for reservations, and for types whose quota is Compute Engine's or has no known name."""
    family, size = split_type(accelerator_type)
    metric = _SERVING if family == "v5litepod" and size <= 8 else _METRICS.get(family)
    if metric is None or scheduling == "reserved":
        return None
    return metric + _PREEMPTIBLE if scheduling in (*INTERRUPTIBLE, FLEX_START) else metric


def _holds_quota(tpu: Tpu) -> bool:
    """A dead request still does. Compute Engine's TPUs count against another pool."""
    return tpu.api == "tpu" and (tpu.is_request or tpu.phase not in (Phase.DEAD, Phase.STOPPED))


def _cores(limit: float) -> int | None:
    return None if math.isinf(limit) else int(limit)
