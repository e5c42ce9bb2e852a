"""What may be asked of an API that has TPUs, and waiting for its operations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from tpu_tui.clock import Clock
from tpu_tui.cloud.changes import Change, Editable
from tpu_tui.cloud.compute.specs import ComputeSpec
from tpu_tui.cloud.failures import failure
from tpu_tui.cloud.shapes import Reading
from tpu_tui.cloud.tpu_api import specs as tpu_api
from tpu_tui.errors import CloudError, Failure
from tpu_tui.model import Json, Kind, Ref, Tpu, WorkerIdentity
from tpu_tui.settings import Settings

# What the rest of the product may ask of an API that has TPUs.


# Everything needed to create a TPU. The two have the same methods, and their class names are stored.
Spec = tpu_api.Spec | ComputeSpec


@dataclass(frozen=True)
class Operation:
    """What Google says of a change. With neither `done` nor `error`, it says nothing yet."""

    done: bool = False
    error: CloudError | None = None
    created_id: str = ""
    result: Json = field(default_factory=dict)  # the API's own JSON


class Access(Protocol):
    def identities(self, tpu: Tpu) -> list[WorkerIdentity]: ...

    def account_user(self) -> str: ...

    def authorize(self, tpu: Tpu, user: str, public_key: str, *, add: bool) -> str: ...


class Source(Protocol):
    """Every call blocks, has a timeout, and fails with a CloudError.

    The rest needs no connection: a `Spec` matches itself to a reading, and a `Change` gives its gcloud line.
    """

    settings: Settings
    project: str
    renewed: str = "IP addresses and their range, host keys"  # what a recreate cannot keep
    editable_parts: tuple[str, ...] = ("labels", "metadata", "description", "disks")

    def zones(self) -> list[str]: ...

    def accelerator_types(self, zone: str) -> list[str]: ...

    def runtime_versions(self, zone: str) -> list[str]: ...

    def read(self, kind: Kind, ref: Ref) -> Reading | None:
        """None means that the API said there is no such resource, never that the read failed."""

    def read_in_full(self, kind: Kind, ref: Ref) -> Reading | None:
        """With whatever takes further requests to learn."""
        return self.read(kind, ref)

    def editable(self, resource: Reading) -> list[Editable]:
        """One for each place that holds its labels and metadata."""

    def members(self, resource: Reading) -> list[Reading]:
        """The TPU itself or, for a request, those that it owns now."""

    def capture(
        self, resource: Reading, members: Sequence[Reading], asked: Spec | None, *, sure: bool
    ) -> Spec:
        """The spec that would rebuild it. `asked` is what we created it from, if that is known.

        A setting that cannot be read is listed as a possible loss or, with `sure`, raised.
        """

    def begin(self, change: Change) -> str:
        """Send a change, and return the name of its operation."""

    def poll(self, operation: str, *, creating: bool) -> Operation: ...

    def can_delete(self, tpu: Tpu) -> bool:
        """Whether the API takes a delete in this state."""

    def why_dead(self, resource: Reading) -> CloudError:
        """Why a resource died before it was ever ready."""

    def access(self) -> Access:
        """How an SSH key is let in."""

    def offers_unlisted(self, zone: str, type_or_runtime: str) -> bool:
        """Whether something that the lists lack can be had all the same."""
        return False

    def obstacle(self, resource: Reading) -> CloudError | None:
        """Why one that was asked for at once is waiting instead. A request is meant to wait."""
        return None

    def tidy(self, kind: Kind, ref: Ref) -> None:
        """Remove whatever we made for a resource that is not there. It is safe to repeat."""

    def was_preempted(self, tpu: Tpu) -> bool | None:
        """Of one that has vanished: True if Google took it, False if someone deleted it, else None."""
        return None


# Waiting within one call, for a quick change. Jobs have their own, durable, wait.


T = TypeVar("T")
_POLLS_PER_LOOK = 5
_BUSY_TRIES = 10


class Waits:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._project, self._clock = settings.project, clock
        self.pause = min(1.0, settings.poll_interval)

    def tries(self, most: int) -> Iterator[int]:
        """Numbered from 1, with a pause between them."""
        for number in range(1, most + 1):
            yield number
            self._clock.sleep(self.pause)

    def finish(self, poll: Callable[[], Operation], shows: Callable[[], bool], patience: float) -> None:
        """Block until an operation has ended, and raise its error.

        `shows` says whether the resource itself shows the change, which is as good as the operation's end.
        """
        trouble = ""
        for polls, _ in enumerate(self._clock.turns(patience, self.pause), 1):
            try:
                state = poll()
            except CloudError as error:  # which says nothing of the outcome
                state, trouble = Operation(), f" The last error: {error.message}"
            if state.error:
                raise state.error
            if state.done or (polls % _POLLS_PER_LOOK == 0 and _surely(shows)):
                return
        if not shows():
            raise failure(Failure.OUTAGE, f"Google has not finished the change.{trouble}", self._project)

    def until_not_busy(self, write: Callable[[], T], pause: float) -> T:
        """Repeat a write that someone else's got in the way of."""
        for _ in range(_BUSY_TRIES - 1):
            try:
                return write()
            except CloudError as error:
                if error.kind is not Failure.BUSY:
                    raise
            self._clock.sleep(pause)
        return write()


def _surely(shows: Callable[[], bool]) -> bool:
    try:
        return shows()
    except CloudError as error:
        if not error.transient:
            raise
        return False
