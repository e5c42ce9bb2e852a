"""The values and refusals that the simulator's parts pass around."""

import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from email.message import Message
from typing import Any, NamedTuple

# The values that the simulator's parts pass around.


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
    body: str | bytes
    content_type: str = "application/json; charset=UTF-8"
    delivery: str = "at_once"  # or "hang", "trickle" or "trickle_headers"
    headers: tuple[tuple[str, str], ...] = ()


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


# Refusals, in the shapes that the service sends them.


_RPC_AND_HTTP = {
    "INVALID_ARGUMENT": (3, 400),
    "DEADLINE_EXCEEDED": (4, 504),
    "NOT_FOUND": (5, 404),
    "ALREADY_EXISTS": (6, 409),
    "PERMISSION_DENIED": (7, 403),
    "RESOURCE_EXHAUSTED": (8, 429),
    "FAILED_PRECONDITION": (9, 400),
    "ABORTED": (10, 409),
    "INTERNAL": (13, 500),
    "UNAVAILABLE": (14, 503),
    "UNAUTHENTICATED": (16, 401),
}


class ApiError(Exception):
    def __init__(self, status: str, message: str, **details: Json) -> None:
        """Each detail is named after its google.rpc message."""
        super().__init__(message)
        self.status = status
        self.rpc_code, self.http_code = _RPC_AND_HTTP[status]
        typed = [{"@type": f"type.googleapis.com/google.rpc.{kind}"} | body for kind, body in details.items()]
        self._details = {"details": typed} if typed else {}

    def on_call(self) -> Json:
        return {
            "error": {"code": self.http_code, "message": str(self), "status": self.status} | self._details
        }

    def in_operation(self) -> Json:
        return {"code": self.rpc_code, "message": f"{self} [EID: 0x{id(self):x}]"} | self._details


class TokenRefused(Exception):
    """The token service speaks OAuth, whose errors have a shape of their own."""

    def __init__(self, code: str, description: str) -> None:
        super().__init__(description)
        self.body = {"error": code, "error_description": description}


def invalid(message: str) -> ApiError:
    return ApiError("INVALID_ARGUMENT", message)


def not_found(path: str) -> ApiError:
    return ApiError("NOT_FOUND", f"Resource '{path}' was not found", ResourceInfo={"resourceName": path})


def already_exists(path: str) -> ApiError:
    return ApiError(
        "ALREADY_EXISTS", f"Resource '{path}' already exists", ResourceInfo={"resourceName": path}
    )
