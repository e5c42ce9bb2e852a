"""Reading a second API beside the first. Many users lack it, and it must never hold up or hide the rest."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeVar

from tpu_tui.clock import backoff
from tpu_tui.errors import CloudError, Failure
from tpu_tui.fleet.snapshot import ALL_ZONES, unreachable
from tpu_tui.model import Tpu
from tpu_tui.zones import region_of

if TYPE_CHECKING:  # a session loads no API until it is used
    from tpu_tui.cloud.compute.source import Compute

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
