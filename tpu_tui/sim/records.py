"""The values that the simulator's parts pass around."""

import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from email.message import Message
from typing import Any, NamedTuple

Json = dict[str, Any]
LOOPBACK = "127.0.0.1"
PROJECT_NUMBER = "482913570246"


@dataclass(frozen=True)
class Request:
    verb: str
    method: str
    path: str
    query: dict[str, str]
    body: Json | None
    name: str | None  # for an operation, the name of its target
    zone: str | None
    headers: Message = field(repr=False)  # looked up in any letter case
    account: str | None = None  # who made it; None if its credentials were not accepted

    @property
    def alpha(self) -> bool:
        return self.path.startswith("/v2alpha1/")


class Reply(NamedTuple):
    status: int
    body: str
    content_type: str = "application/json; charset=UTF-8"
    delivery: str = "at_once"  # or "hang", "trickle" or "trickle_headers"


@dataclass(frozen=True)
class Event:
    what: str
    kind: str
    zone: str
    name: str
    id: str  # a queued resource has none, so its createTime stands in
    state: str | int | None


@dataclass(frozen=True)
class Removal:
    """A delete or a stop that was accepted, with how things stood just before it."""

    verb: str  # "delete" or "stop"
    account: str  # who asked
    kind: str  # "node", "instance", "slice", "group" of single hosts, or a "queued_resource" with no nodes
    zone: str
    name: str
    id: str
    labels: dict[str, str]
    state: str | int | None
    creator: str | None  # None for one that was put in place without a call
    busy: bool  # a process held a chip of one of its workers
    time: float = field(default_factory=time.time)


def timestamp(**offset: float) -> str:
    """Now, or `timedelta(**offset)` from now, with nanoseconds as the API writes them."""
    return (datetime.now(UTC) + timedelta(**offset)).strftime("%Y-%m-%dT%H:%M:%S.%f417Z")


def merged(base: Json, changes: Json) -> Json:
    """`base` with `changes`, where None removes a field."""
    return {key: value for key, value in (base | changes).items() if value is not None}
