"""Failures on order: which call each one strikes, and how often."""

from dataclasses import dataclass

from tpu_tui.sim.compute import verbs as compute
from tpu_tui.sim.errors import ApiError
from tpu_tui.sim.records import Request
from tpu_tui.sim.refusals import IN_OPERATION, OF_CREATES, refusals

_CREATES = ("create", "create_queued")
_CHANGES = (*_CREATES, "delete", "start", "stop", "patch", "delete_queued")
_READS = ("list", "get", "guest_attributes", "list_queued", "get_queued", "operation", "catalog")
_API_CALLS = (*_CHANGES, *_READS, "project", "oslogin")
VERBS = (*_API_CALLS, "token", "impersonate", "quota_limits", "audit", *compute.VERBS)
EVERY_COMPUTE_VERB = "compute"

# The faults that are no refusal, with the verbs that each waits for if its order names none.
# On another verb, it is used up and changes nothing.
ODD = {
    "lost_request": _API_CALLS,  # the connection closes; nothing is done
    "lost_reply": _API_CALLS,  # the same, but the call takes effect
    "missing": _API_CALLS,  # 404; nothing is done
    "foreign": _API_CALLS,  # 200 with a captive portal's page; nothing is done
    "misshapen": _API_CALLS,  # the call takes effect; 200 with JSON of a wrong shape, another each time
    "hang": _API_CALLS,  # the call takes effect; no reply comes
    "trickle": _API_CALLS,  # the body comes one byte every 0.5 s
    "trickle_headers": _API_CALLS,  # and so do the headers
    "stale": ("get", "get_queued", "list", "list_queued", "operation"),  # as before the latest change
    "other_resource": ("get", "get_queued"),
    "stuck": (*_CHANGES, "operation"),  # the change takes effect; its operation never reports done
}

_ODD_IN_COMPUTE = {
    "stale": (*compute.GETS, *compute.LISTS, "compute_operation"),
    "other_resource": compute.GETS,
    "stuck": (*compute.CHANGES, "compute_operation"),
}


@dataclass
class _Order:
    fault: str
    verbs: tuple[str, ...]
    name: str | None
    zone: str | None
    times: int | None
    in_operation: bool


class Faults:
    def __init__(self) -> None:
        self.orders: list[_Order] = []

    def add(
        self,
        fault: str,
        verb: str | None,
        name: str | None,
        zone: str | None,
        times: int | None,
        in_operation: bool,
    ) -> None:
        if fault not in (*ODD, *refusals("", "", "")):
            raise ValueError(f"unknown fault {fault!r}")
        if in_operation and fault in ODD:
            raise ValueError(f"{fault} cannot be an operation's error")
        in_operation = in_operation or fault in IN_OPERATION
        if verb in (*compute.CREATES, EVERY_COMPUTE_VERB) and fault in OF_CREATES:
            in_operation = True  # there, even a lack of quota shows only afterwards
        verbs: tuple[str, ...]
        if verb is None:  # the Cloud TPU API's, which is polled side by side with Compute Engine
            verbs = _CREATES if fault in OF_CREATES else ODD.get(fault, _API_CALLS)
        elif verb == EVERY_COMPUTE_VERB:
            every = (*compute.VERBS, "project")
            verbs = compute.CREATES if fault in OF_CREATES else _ODD_IN_COMPUTE.get(fault, every)
        elif verb in ((*_CHANGES, *compute.CHANGES) if in_operation else VERBS):
            verbs = (verb,)
        else:
            raise ValueError(f"{fault} cannot strike the verb {verb!r}")
        self.orders.append(_Order(fault, verbs, name, zone, times, in_operation))

    def take(self, request: Request, *, in_operation: bool) -> str | None:
        """Use up the oldest order that fits."""
        for order in self.orders:
            if (
                order.times != 0
                and order.in_operation == in_operation
                and request.verb in order.verbs
                and order.name in (None, request.name)
                and order.zone in (None, request.zone)
            ):
                if order.times is not None:
                    order.times -= 1
                return order.fault
        return None


def error_for(fault: str, project: str, zone: str | None, verb: str = "create") -> ApiError:
    return refusals(project, zone or "-", verb.removesuffix("_queued"))[fault]
