"""What a task has sent to the cloud, as its journal holds it. A resume trusts these and nothing else."""

from dataclasses import dataclass
from typing import TypeVar

from tpu_tui import codec
from tpu_tui.model import Json

F = TypeVar("F")


@dataclass(frozen=True)
class Attempt:
    """A create that may have reached Google."""

    zone: str
    first: float  # when it was first, and last, on its way
    last: float
    operation: str = ""  # once Google is known to have accepted it
    failed: bool = False  # it surely made no TPU, though a dead resource may be left
    id: str | None = None  # of what it made, if that has since failed or gone missing


@dataclass(frozen=True)
class Created:
    zone: str
    id: str


@dataclass(frozen=True)
class Deleting:
    """A delete that may have reached Google."""

    id: str
    operation: str = ""
    finished: bool = False


@dataclass(frozen=True)
class Started:
    """A deploy has succeeded on every worker."""

    start: str  # empty if it has no run command


@dataclass(frozen=True)
class Kept:
    """A watch has ended, and has left this TPU up against its terms."""

    id: str
    why: str
    time: float  # by Google's clock


Fact = Attempt | Created | Deleting | Started | Kept
TYPES = {"attempt": Attempt, "created": Created, "deleting": Deleting, "started": Started, "kept": Kept}


def read_fact(wanted: type[F], facts: Json, key: str) -> F | None:
    return codec.decode(wanted, facts[key]) if facts.get(key) else None


def stored(facts: Json) -> Json:
    """Typed facts as plain tables. One that no longer holds is an empty table."""
    return {key: _table(value) if key in TYPES else value for key, value in facts.items()}


def _table(fact: Fact | Json | None) -> Json:
    return {key: value for key, value in codec.encode(fact or {}).items() if key != "type"}
