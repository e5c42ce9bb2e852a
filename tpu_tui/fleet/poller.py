"""Reading both APIs again and again."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from tpu_tui.clock import backoff
from tpu_tui.errors import CloudError, Failure
from tpu_tui.fleet.select import fits
from tpu_tui.fleet.snapshot import ALL_ZONES, Snapshot, unreachable
from tpu_tui.model import Kind, Tpu
from tpu_tui.settings import region_of

if TYPE_CHECKING:  # a session loads no API until it is used
    from tpu_tui.cloud.compute.source import Compute
    from tpu_tui.cloud.tpu_api.source import TpuApi

# Reading a second API beside the first. Many users lack it, and it must never hold up or hide the rest.


T = TypeVar("T")
PATIENCE_SECONDS = 3  # for the second API, once the first has given what is needed
_REFUSALS = (Failure.API_DISABLED, Failure.PERMISSION, Failure.LOGIN, Failure.NOT_FOUND)
_REFUSALS_BELIEVED = 3
_REFUSED_SECONDS = 120
MAX_BACKOFF_SECONDS = 60


def in_background(ask: Callable[[], T]) -> Future[T]:
    """Unlike a pool's thread, this one does not keep the program from ending."""
    reply: Future[T] = Future()

    def answer() -> None:
        try:
            reply.set_result(ask())
        except Exception as error:
            reply.set_exception(error)

    threading.Thread(target=answer, daemon=True).start()
    return reply


class ComputePoller:
    def __init__(self, api: "Compute", zones: Sequence[str], known: Iterable[Tpu]) -> None:
        self.kinds = api.kinds
        self.tpus = tuple(tpu for tpu in known if tpu.kind in api.kinds)
        self.errors: dict[str, CloudError] = {}
        self.answered = False
        self._api, self._chosen = api, zones
        self._reply: Future[tuple[list[Tpu], set[str]]] | None = None
        self._failures = self._refusals = 0
        self._due = 0.0

    def begin(self) -> None:
        """Ask in the background, unless the last request is still out or the API has asked for a rest."""
        if self._reply is None and time.monotonic() >= self._due:
            self._reply = in_background(self._api.survey)

    def end(self, patience: float | None) -> None:
        """Take in the reply. One that is later than `patience` is left for the next poll."""
        self.answered = False
        if (reply := self._reply) is None:
            return
        try:
            self._take(*reply.result(patience))
        except TimeoutError:
            slow = CloudError(
                Failure.OUTAGE, "Compute Engine is slow to answer.", "The other TPUs are up to date."
            )
            self.errors = self.errors if self._refusals else {ALL_ZONES: slow}
            return
        except CloudError as error:
            self._fail(error)
        self._reply = None

    def _take(self, found: list[Tpu], silent: set[str]) -> None:
        kept = [tpu for tpu in self.tpus if silent & {tpu.zone, region_of(tpu.zone)}]
        rows = {(tpu.zone, tpu.kind, tpu.name): tpu for tpu in (*found, *kept)}
        self.tpus = tuple(rows[key] for key in sorted(rows) if not self._chosen or key[0] in self._chosen)
        if self._chosen:
            silent = {zone for zone in self._chosen if silent & {zone, region_of(zone)}}
        self.errors = {place: unreachable(place) for place in silent | {tpu.zone for tpu in kept}}
        self.answered, self._failures, self._refusals = True, 0, 0

    def _fail(self, error: CloudError) -> None:
        self._failures += 1
        self._refusals = self._refusals + 1 if error.kind in _REFUSALS else 0
        if self._refusals >= _REFUSALS_BELIEVED:
            self.tpus, self._due = (), time.monotonic() + _REFUSED_SECONDS
        elif error.kind is Failure.RATE_LIMIT:
            self._due = time.monotonic() + backoff(2, self._failures, MAX_BACKOFF_SECONDS)
        self.errors = {} if self._refusals and not self.tpus else {ALL_ZONES: error}


# Reading the fleet again and again. A zone that fails keeps its rows: unknown is not gone.


_EMPTY_ZONE_SECONDS = 120  # asking every zone at every poll would exhaust the per-minute quota
_PARALLEL_ZONES = 10
_PROBED_ZONES = 4
_WILDCARD_REFUSALS = (Failure.BAD_SPEC, Failure.NOT_FOUND, Failure.ZONE_UNAVAILABLE, Failure.PERMISSION)


class Poller:
    def __init__(
        self,
        cloud: "TpuApi",
        zones: Sequence[str] = (),
        known: Snapshot | None = None,
        beside: "Compute | None" = None,
    ) -> None:
        self._interval = cloud.settings.refresh_interval
        self._on_screen = known is not None
        known = known or Snapshot()
        self._survey = ComputePoller(beside, zones, known.nodes) if beside else None
        self._nodes = _Collection(cloud, "node", zones, known.nodes)
        self._queued = _Collection(cloud, "queued_resource", zones, known.queued)
        self._time = known.time
        self._failed_polls = 0

    def poll(self, also: Iterable[str] = (), sought: Sequence[str] = ()) -> Snapshot:
        """`also` names zones where something is happening, to be read even if they were empty.

        A slow second API is not waited out for a table on screen, nor once the first has all `sought`.
        """
        busy = set(also)
        if self._survey:
            self._survey.begin()
        with ThreadPoolExecutor(1) as pool:
            queued = pool.submit(self._queued.refresh, busy)
            answered = self._nodes.refresh(busy)
            queued.result()
        failures = {
            (collection.kind, zone): error
            for collection in (self._nodes, self._queued)
            for zone, error in collection.errors.items()
        }
        throttled = any(e.kind is Failure.RATE_LIMIT for e in failures.values())
        self._failed_polls = 0 if answered and not throttled else self._failed_polls + 1
        tpus = self._nodes.tpus()
        if survey := self._survey:
            rows = (*tpus, *self._queued.tpus())
            has_all = bool(sought) and all(any(fits(row, name) for row in rows) for name in sought)
            survey.end(PATIENCE_SECONDS if self._on_screen or has_all else None)
            if survey.answered and survey.tpus:
                answered = True
                if not tpus and all(error.kind is Failure.API_DISABLED for error in failures.values()):
                    failures, self._failed_polls = {}, 0  # a project may well use only the second API
            failures |= {
                (kind, zone): error for kind in survey.kinds for zone, error in survey.errors.items()
            }
            tpus += survey.tpus
        self._time = time.time() if answered else self._time
        return Snapshot(tpus, self._queued.tpus(), failures, self._time, live=True)

    @property
    def delay(self) -> float:
        """Seconds until the next poll is due."""
        return max(self._interval, backoff(self._interval, self._failed_polls + 1, MAX_BACKOFF_SECONDS))


class _Collection:
    """The nodes, or the queued resources, of every zone."""

    def __init__(self, cloud: "TpuApi", kind: Kind, zones: Sequence[str], known: Iterable[Tpu]) -> None:
        self.kind = kind
        self.errors: dict[str, CloudError] = {}
        self._cloud = cloud
        self._chosen = list(zones)
        self._every_zone: list[str] = []  # filled once `locations/-` has been refused
        self._rows = _by_zone(tpu for tpu in known if tpu.kind == kind)
        self._read_at: dict[str, float] = {}

    def tpus(self) -> tuple[Tpu, ...]:
        return tuple(tpu for zone in sorted(self._rows) for tpu in self._rows[zone])

    def refresh(self, busy: set[str]) -> bool:
        """Whether anything answered."""
        if self._chosen:
            return self._read_zones(self._chosen)
        try:
            if not self._every_zone and self._read_at_once():
                return True
        except CloudError as error:
            self.errors = {ALL_ZONES: error}
            return False
        overdue = time.monotonic() - _EMPTY_ZONE_SECONDS
        often = busy | self.errors.keys() | {zone for zone, rows in self._rows.items() if rows}
        due = [z for z in self._every_zone if z in often or self._read_at.get(z, overdue) <= overdue]
        return self._read_zones(due)

    def _read_at_once(self) -> bool:
        try:
            found, silent = self._listing_at_once()
        except CloudError as error:
            if error.kind not in _WILDCARD_REFUSALS:
                raise
            zones = self._cloud.zones()
            self._require_some_zone(zones, error)
            self._every_zone = zones
            return False
        kept = [tpu for zone in silent for tpu in self._rows.get(zone, [])]
        self._rows = _by_zone({tpu.ref: tpu for tpu in (*kept, *found)}.values())
        self.errors = {zone: unreachable(zone) for zone in silent}
        return True

    def _listing_at_once(self) -> tuple[list[Tpu], list[str]]:
        try:
            return self._cloud.listing(self.kind, ALL_ZONES)
        except CloudError as error:
            if error.kind not in _WILDCARD_REFUSALS:
                raise
        return self._cloud.listing(self.kind, ALL_ZONES)  # one refusal is not worth a hundred calls a poll

    def _require_some_zone(self, zones: Sequence[str], refusal: CloudError) -> None:
        """A few zones, far apart, tell a refused wildcard from a refused user without asking them all."""
        for zone in zones[:: max(1, len(zones) // _PROBED_ZONES)]:
            probe = self._read_zone(zone)
            if not isinstance(probe, CloudError) or probe.kind in (Failure.ZONE_UNAVAILABLE, Failure.OUTAGE):
                return
            refusal = probe
        raise refusal

    def _read_zones(self, zones: Sequence[str]) -> bool:
        with ThreadPoolExecutor(_PARALLEL_ZONES) as pool:
            results = list(pool.map(self._read_zone, zones))
        self.errors = {}
        for zone, result in zip(zones, results, strict=True):
            self._read_at[zone] = time.monotonic()
            if not isinstance(result, CloudError):
                self._rows[zone] = result
            elif result.kind is not Failure.ZONE_UNAVAILABLE or self._chosen or self._rows.get(zone):
                self.errors[zone] = result
        return not zones or len(self.errors) < len(zones)

    def _read_zone(self, zone: str) -> list[Tpu] | CloudError:
        try:
            found, silent = self._cloud.listing(self.kind, zone)
        except CloudError as error:
            return error
        return unreachable(zone) if silent else found


def _by_zone(tpus: Iterable[Tpu]) -> dict[str, list[Tpu]]:
    rows: dict[str, list[Tpu]] = {}
    for tpu in tpus:
        rows.setdefault(tpu.zone, []).append(tpu)
    return rows
