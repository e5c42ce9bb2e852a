"""Failures on order, in the service's own words."""

from dataclasses import dataclass

from tpu_tui.sim.errors import ApiError, invalid
from tpu_tui.sim.records import PROJECT_NUMBER, Request

_CREATES = ("create", "create_queued")
_CHANGES = (*_CREATES, "delete", "start", "stop", "patch", "delete_queued")
_READS = ("list", "get", "guest_attributes", "list_queued", "get_queued", "operation", "catalog")
_API_CALLS = (*_CHANGES, *_READS, "project", "oslogin")
VERBS = (*_API_CALLS, "token")

CAPACITY = ("stockout", "stockout_disguised", "reservation_too_small", "preempted_during_create")
_QUOTA = ("quota", "quota_zero")
_NO_REPLY = ("lost_reply", "lost_request")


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
        if fault not in (*_NO_REPLY, *_errors("", "", "")):
            raise ValueError(f"unknown fault {fault!r}")
        in_operation = in_operation or fault in CAPACITY
        if verb is not None and verb not in (_CHANGES if in_operation else VERBS):
            raise ValueError(f"{fault} cannot strike the verb {verb!r}")
        natural = _CREATES if fault in CAPACITY + _QUOTA else _API_CALLS
        self.orders.append(_Order(fault, (verb,) if verb else natural, name, zone, times, in_operation))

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
    return _errors(project, zone or "-", verb.removesuffix("_queued"))[fault]


def _errors(project: str, zone: str, verb: str) -> dict[str, ApiError]:
    def quota(limit: int) -> ApiError:
        text = (
            "Quota limit 'TPUPodPerProjectPerZoneForTPUAPI' has been exceeded. "
            f"Limit: {limit} in zone {zone}."
        )
        violation = {"subject": f"project:{PROJECT_NUMBER}", "description": text}
        return ApiError("RESOURCE_EXHAUSTED", text, QuotaFailure={"violations": [violation]})

    return {
        "stockout": ApiError(
            "RESOURCE_EXHAUSTED",
            f'There is no more capacity in the zone "{zone}"; you can try in another zone where Cloud TPU '
            "Nodes are offered (see https://cloud.google.com/tpu/docs/regions)",
        ),
        "stockout_disguised": ApiError("INTERNAL", "an internal error has occurred"),
        "reservation_too_small": ApiError(
            "FAILED_PRECONDITION",
            "Insufficient reserved capacity. Contact customer support to increase your reservation.",
        ),
        "preempted_during_create": invalid("Cloud TPU received a bad request while in state PREEMPTED"),
        "quota": quota(32),
        "quota_zero": quota(0),
        "rate_limit": ApiError(
            "RESOURCE_EXHAUSTED",
            "Quota exceeded for quota metric 'API requests' and limit 'API requests per minute' of service "
            f"'tpu.googleapis.com' for consumer 'project_number:{PROJECT_NUMBER}'.",
        ),
        "outage": ApiError("UNAVAILABLE", "The service is currently unavailable."),
        "unauthenticated": ApiError(
            "UNAUTHENTICATED",
            "Request had invalid authentication credentials. Expected OAuth 2 access token, login cookie or "
            "other valid authentication credential.",
        ),
        "permission": ApiError(
            "PERMISSION_DENIED",
            f"Permission 'tpu.nodes.{verb}' denied on 'projects/{project}/locations/{zone}'",
        ),
        "api_disabled": ApiError(
            "PERMISSION_DENIED",
            f"Cloud TPU API has not been used in project {project} before or it is disabled. Enable it by "
            "visiting https://console.developers.google.com/apis/api/tpu.googleapis.com/overview"
            f"?project={project} then retry.",
            ErrorInfo={
                "reason": "SERVICE_DISABLED",
                "domain": "googleapis.com",
                "metadata": {"service": "tpu.googleapis.com", "consumer": f"projects/{project}"},
            },
        ),
        "zone_unavailable": ApiError(
            "PERMISSION_DENIED", f"Location {zone} is not found or access is unauthorized."
        ),
        "busy": ApiError("ABORTED", "unable to queue the operation"),
    }
