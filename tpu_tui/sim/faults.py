"""Failures on order, in the service's words."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from tpu_tui.sim.compute import verbs as compute
from tpu_tui.sim.records import PROJECT_NUMBER, ApiError, Json, Reply, Request, invalid
from tpu_tui.sim.storage import verbs as storage
from tpu_tui.sim.tpu.resources import Resource

# Each way in which the service says no, in its own words.


CAPACITY = (
    "stockout",
    "stockout_insufficient",
    "stockout_disguised",
    "stockout_suspending",
    "reservation_too_small",
    "reservation_exhausted",
    "preempted_during_create",
)
# These come only after a create has been accepted, as its operation's error.
IN_OPERATION = (
    *CAPACITY,
    "queue_permission",
    "tenant_project",
    "addresses",
    "no_reservation",
    "quota_exhausted",
    "quota_exhausted_zero",
)
OF_CREATES = (*IN_OPERATION, "quota", "quota_zero", "quota_region", "quota_region_zero")


def refusals(project: str, zone: str, verb: str) -> dict[str, ApiError]:
    return _shortages(zone) | _quotas(zone) | _denials(project, zone, verb) | _passing_troubles()


def _shortages(zone: str) -> dict[str, ApiError]:
    internal = ApiError("INTERNAL", "an internal error has occurred")
    reserved = "Insufficient reserved capacity. Contact customer support to increase your reservation."
    return {
        "stockout": ApiError(
            "RESOURCE_EXHAUSTED",
            f'There is no more capacity in the zone "{zone}"; you can try in another zone where Cloud TPU '
            "Nodes are offered (see https://cloud.google.com/tpu/docs/regions)",
        ),
        "stockout_insufficient": ApiError("RESOURCE_EXHAUSTED", "Insufficient capacity."),
        "stockout_disguised": internal,
        "stockout_suspending": internal,
        "reservation_too_small": ApiError("FAILED_PRECONDITION", reserved),
        "reservation_exhausted": ApiError("RESOURCE_EXHAUSTED", reserved),
        "preempted_during_create": invalid("Cloud TPU received a bad request while in state PREEMPTED"),
        # No report gives the code of these two.
        "no_reservation": ApiError("NOT_FOUND", "Reservation not found"),
        "addresses": ApiError("RESOURCE_EXHAUSTED", "You have reached IN_USE_ADDRESSES limit."),
    }


def exceeded(limit: int, scope: str, place: str, quota: str = "TPUPod") -> ApiError:
    text = (
        f"Quota limit '{quota}PerProjectPer{scope.title()}ForTPUAPI' has been exceeded. "
        f"Limit: {limit} in {scope} {place}."
    )
    violation = {"subject": f"project:{PROJECT_NUMBER}", "description": text}
    return ApiError("RESOURCE_EXHAUSTED", text, QuotaFailure={"violations": [violation]})


def _quotas(zone: str) -> dict[str, ApiError]:
    def exhausted(limit: int) -> ApiError:
        text = f"Quota 'TPUPodPerProjectPerZoneForTPUAPI' exhausted. Limit {limit} in zone {zone}"
        return ApiError("RESOURCE_EXHAUSTED", text)

    region = zone.rpartition("-")[0]
    return {
        "quota": exceeded(32, "zone", zone),
        "quota_zero": exceeded(0, "zone", zone),
        "quota_region": exceeded(32, "region", region),
        "quota_region_zero": exceeded(0, "region", region),
        "quota_exhausted": exhausted(32),
        "quota_exhausted_zero": exhausted(0),
    }


def _denials(project: str, zone: str, verb: str) -> dict[str, ApiError]:
    def denied(message: str, **details: Json) -> ApiError:
        return ApiError("PERMISSION_DENIED", message, **details)

    def because(reason: str) -> Json:
        metadata = {"service": "tpu.googleapis.com", "consumer": f"projects/{project}"}
        return {"reason": reason, "domain": "googleapis.com", "metadata": metadata}

    return {
        "unauthenticated": ApiError(
            "UNAUTHENTICATED",
            "Request had invalid authentication credentials. Expected OAuth 2 access token, login cookie or "
            "other valid authentication credential.",
        ),
        "insufficient_scopes": denied(
            "Request had insufficient authentication scopes.",
            ErrorInfo=because("ACCESS_TOKEN_SCOPE_INSUFFICIENT"),
        ),
        "permission": denied(
            f"Permission 'tpu.nodes.{verb}' denied on 'projects/{project}/locations/{zone}'"
        ),
        "read_permission": denied(f"Read access to project '{project}' was denied"),
        "queue_permission": denied(
            f"User does not have permission to submit requests into this queue in location {zone}."
        ),
        "api_disabled": denied(
            f"Cloud TPU API has not been used in project {project} before or it is disabled. Enable it by "
            "visiting https://console.developers.google.com/apis/api/tpu.googleapis.com/overview"
            f"?project={project} then retry.",
            ErrorInfo=because("SERVICE_DISABLED"),
        ),
        "zone_unavailable": denied(f"Location {zone} is not found or access is unauthorized."),
        "location_policy": denied(
            f"Permission denied on 'locations/{zone}' (or it may not exist).",
            ErrorInfo=because("LOCATION_POLICY_VIOLATED"),
        ),
    }


def _passing_troubles() -> dict[str, ApiError]:
    return {
        "rate_limit": ApiError(
            "RESOURCE_EXHAUSTED",
            "Quota exceeded for quota metric 'API requests' and limit 'API requests per minute' of service "
            f"'tpu.googleapis.com' for consumer 'project_number:{PROJECT_NUMBER}'.",
        ),
        "outage": ApiError("UNAVAILABLE", "The service is currently unavailable."),
        "busy": ApiError("ABORTED", "unable to queue the operation"),
        "tenant_project": ApiError("ABORTED", "Failed to perform tenant project creation"),
    }


# Failures on order: which call each one strikes, and how often.


_CREATES = ("create", "create_queued")
_CHANGES = (*_CREATES, "delete", "start", "stop", "patch", "delete_queued")
_READS = ("list", "get", "guest_attributes", "list_queued", "get_queued", "operation", "catalog")
_API_CALLS = (*_CHANGES, *_READS, "project", "oslogin")
VERBS = (*_API_CALLS, "token", "impersonate", "quota_limits", "audit", *compute.VERBS, *storage.VERBS)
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
        elif verb == storage.EVERY_VERB and not in_operation:
            verbs = storage.VERBS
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


# Replies that do not come from a well service: a portal's page, JSON of the wrong shape, a mix-up.


PORTAL = Reply(
    200,
    "<!DOCTYPE html><html><head><title>Guest Wi-Fi</title></head>"
    '<body><h1>Sign in to continue</h1><form action="/login"></form></body></html>',
    content_type="text/html; charset=UTF-8",
)
_LISTS: tuple[str, ...] = (
    "nodes",
    "queuedResources",
    "locations",
    "acceleratorTypes",
    "runtimeVersions",
    "guestAttributes",
)
_LISTS += ("items", "managedInstances", "metrics")
_SHAPES: tuple[object, ...] = (
    [],
    {},
    {"name": 7, "state": [], "done": "yes", "error": "none", "access_token": 7} | dict.fromkeys(_LISTS, "x"),
    None,
    {"name": None, "done": True, "error": {"code": "8", "message": []}} | {key: [7] for key in _LISTS},
    "ok",
)
MISSHAPEN = tuple(Reply(200, json.dumps(shape)) for shape in _SHAPES)


def other_than(path: str, resources: Iterable[Resource]) -> Json:
    """Some other resource of the same kind, which is made up if there is none."""
    for resource in resources:
        if resource.path != path:
            return dict(json.loads(resource.encoded()))
    parent = path.rpartition("/")[0]
    name = f"{parent}/someone-elses"
    if parent.endswith("/queuedResources"):
        return {"name": name, "state": {"state": "SUSPENDED"}}
    return {"name": name, "id": "1000000000000000001", "acceleratorType": "v4-8", "state": "PREEMPTED"}
