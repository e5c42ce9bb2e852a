"""Compute Engine's refusals: a reason and no status on a call, and a string code in an operation."""

import re

from tpu_tui.sim.faults import error_for
from tpu_tui.sim.records import PROJECT_NUMBER, ApiError, Json

EXHAUSTED = "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS"
# A slice's errors begin with this summary, and its cause comes second.
TOO_FEW = {
    "code": "VM_MIN_COUNT_NOT_REACHED",
    "message": "Requested minimum count of VMs could not be created.",
}


class ComputeError(ApiError):
    def __init__(self, http_code: int, reason: str, message: str, code: str | None = None) -> None:
        super().__init__("INTERNAL", message)
        self.http_code, self.reason = http_code, reason
        self.code = code or re.sub("(?=[A-Z])", "_", reason).upper()

    def on_call(self) -> Json:
        entry = {"message": str(self), "domain": "global", "reason": self.reason}
        return {"error": {"code": self.http_code, "message": str(self), "errors": [entry]}}

    def in_operation(self) -> Json:
        return {"code": self.code, "message": str(self)}


class _Disabled(ComputeError):
    """Google's front end sends this one, so it does have a status."""

    def on_call(self) -> Json:
        info = {
            "@type": "type.googleapis.com/google.rpc.ErrorInfo",
            "reason": "SERVICE_DISABLED",
            "domain": "googleapis.com",
            "metadata": {"service": "compute.googleapis.com", "consumer": f"projects/{PROJECT_NUMBER}"},
        }
        return {"error": super().on_call()["error"] | {"status": "PERMISSION_DENIED", "details": [info]}}


def invalid(field: str, value: object, why: str) -> ComputeError:
    message = f"Invalid value for field '{field}': '{value}'. {why}"
    return ComputeError(400, "invalid", message, "INVALID_FIELD_VALUE")


def unsupported(message: str) -> ComputeError:
    return ComputeError(400, "badRequest", message, "UNSUPPORTED_OPERATION")


def not_found(path: str) -> ComputeError:
    return ComputeError(404, "notFound", f"The resource '{path}' was not found", "RESOURCE_NOT_FOUND")


def already_exists(path: str) -> ComputeError:
    message = f"The resource '{path}' already exists"
    return ComputeError(409, "alreadyExists", message, "RESOURCE_ALREADY_EXISTS")


def in_use(path: str, user: str) -> ComputeError:
    message = f"The resource '{path}' is already being used by '{user}'"
    return ComputeError(400, "resourceInUseByAnotherResource", message)


def not_ready(path: str) -> ComputeError:
    return ComputeError(400, "resourceNotReady", f"The resource '{path}' is not ready")


def stale_fingerprint() -> ComputeError:
    return ComputeError(412, "conditionNotMet", "Supplied fingerprint does not match current fingerprint.")


def against_policy(constraint: str, why: str) -> ComputeError:
    """It has the status and the reason of a stale fingerprint."""
    message = f"Constraint constraints/{constraint} violated for project {PROJECT_NUMBER}. {why}"
    return ComputeError(412, "conditionNotMet", message)


def over_quota(limit: int, region: str) -> ComputeError:
    message = f"Quota 'TPUS_PER_TPU_FAMILY' exceeded.  Limit: {limit:.1f} in region {region}."
    return ComputeError(403, "quotaExceeded", message)


def ordered(fault: str, project: str, zone: str | None) -> ApiError:
    """The error that `Simulator.fail` means by this name, in Compute Engine's words."""
    no_room = (
        f"The zone 'projects/{project}/zones/{zone}' does not have enough resources available to fulfill "
        "the request. Try a different zone, or try again later."
    )
    match fault:
        case "stockout" | "stockout_suspending" | "preempted_during_create":
            return ComputeError(503, "zoneResourcePoolExhausted", no_room, EXHAUSTED)
        case "stockout_insufficient":
            return ComputeError(503, "zoneResourcePoolExhausted", no_room)
        case "stockout_disguised":
            return ComputeError(503, "internalError", "Internal error. Please try again.")
        case _ if fault.startswith("quota"):
            return over_quota(0 if fault.endswith("_zero") else 32, (zone or "").rpartition("-")[0])
        case "rate_limit":
            return ComputeError(403, "rateLimitExceeded", "Rate Limit Exceeded")
        case "outage":
            return ComputeError(503, "backendError", "The service is currently unavailable.")
        case "permission" | "read_permission" | "queue_permission":
            message = f"Required 'compute.instances.list' permission for 'projects/{project}'"
            return ComputeError(403, "forbidden", message)
        case "api_disabled":
            message = (
                f"Compute Engine API has not been used in project {project} before or it is disabled. Enable "
                "it by visiting https://console.developers.google.com/apis/api/compute.googleapis.com/"
                f"overview?project={project} then retry."
            )
            return _Disabled(403, "accessNotConfigured", message)
        case "zone_unavailable":
            return invalid("zone", zone, "Unknown zone.")
        case "busy":
            return not_ready(f"projects/{project}/zones/{zone}")
        case "unauthenticated" | "insufficient_scopes":
            return error_for(fault, project, zone)
    other = error_for(fault, project, zone)
    return ComputeError(other.http_code, "badRequest", str(other), other.status)
