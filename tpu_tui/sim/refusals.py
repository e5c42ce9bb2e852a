"""Each way in which the service says no, in its own words."""

from tpu_tui.sim.errors import ApiError, invalid
from tpu_tui.sim.records import PROJECT_NUMBER, Json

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
