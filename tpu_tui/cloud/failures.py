"""Telling Google's failures apart. Its wording is not guaranteed, so match a code and a short fragment."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tpu_tui.errors import CloudError, Failure
from tpu_tui.model import Json
from tpu_tui.text import one_line


class _Cause(NamedTuple):
    pattern: str
    kind: Failure
    title: str = ""
    hint: str = ""


_TPU_API = "tpu.googleapis.com"
_RPC_TO_HTTP = {3: 400, 5: 404, 6: 409, 7: 403, 8: 429, 9: 400, 10: 409, 11: 400, 12: 501, 16: 401}
_WORDS = {
    Failure.STOCKOUT: ("No capacity", "Add --retry 60, try another --zone, or wait in line with --queued."),
    Failure.QUOTA: ("Quota is used up", "Delete a TPU, or free dead requests with: tpu-tui sweep"),
    Failure.NO_QUOTA: (
        "This project has no quota for that",
        "Change the zone, type or scheduling, or ask for quota in the Google Cloud console.",
    ),
    Failure.RATE_LIMIT: ("Too many requests", "Wait a minute, or raise the refresh_interval setting."),
    Failure.PERMISSION: (
        "Permission denied",
        "Check the project, or have its owner run: gcloud projects add-iam-policy-binding {project} "
        "--member=user:YOUR_EMAIL --role=roles/tpu.admin",
    ),
    Failure.API_DISABLED: (
        "The API is not enabled",
        "Run: gcloud services enable {service} --project={project}",
    ),
    Failure.ZONE_UNAVAILABLE: ("That zone is not open to this project", "See which are: tpu-tui zones"),
    Failure.LOGIN: ("Google refused your login", "Run: gcloud auth application-default login"),
    Failure.BAD_SPEC: ("Google refused the request", "Change the setting that it names, and try again."),
    Failure.WRONG_STATE: ("Not possible in this state", "Look at it with: tpu-tui list"),
    Failure.NOT_FOUND: ("Not found", "See what exists: tpu-tui list"),
    Failure.EXISTS: ("That name is taken", "Pick another, or add --replace to replace a dead TPU."),
    Failure.BUSY: ("Another change is under way", "Try again when it has finished."),
    Failure.ABORTED: ("The create was called off", "Someone may have deleted it, so it was not sent again."),
    Failure.OUTAGE: ("Google's API did not answer", "Check the network, and try again."),
}
# Causes that their words give away, whatever code they come with. A hint replaces the kind's own.
_BY_WORDS = (
    _Cause("submit requests into this queue", Failure.NO_QUOTA),
    _Cause("location_policy_violated|permission denied on 'locations/", Failure.ZONE_UNAVAILABLE),
    _Cause("constraints/gcp.resourcelocations", Failure.ZONE_UNAVAILABLE),
    _Cause(
        "constraints/compute.vmexternalipaccess",
        Failure.BAD_SPEC,
        "Your organization allows no external addresses",
        "Add --internal-ips.",
    ),
    _Cause(
        "constraints/compute.requireshieldedvm",
        Failure.BAD_SPEC,
        "Your organization requires Shielded VMs",
        "Add --shielded-secure-boot.",
    ),
    _Cause(
        "constraints/[a-z]",
        Failure.BAD_SPEC,
        "A policy of your organization forbids that",
        "Change the setting that it names, or ask the organization's administrator for an exception.",
    ),
    _Cause(
        "tenant project creation",
        Failure.OUTAGE,
        "Google's own set-up failed",
        "This passes by itself. Try again in a few minutes.",
    ),
    _Cause(
        "in_use_addresses",
        Failure.QUOTA,
        "The quota of external addresses is used up",
        "Add --internal-ips, or ask for more IN_USE_ADDRESSES quota in the Google Cloud console.",
    ),
    _Cause(
        "reservation not found",
        Failure.NO_QUOTA,
        "This project has no reservation for that",
        "Drop --reserved, or use the zone and type of your reservation.",
    ),
    _Cause(
        "access_token_scope_insufficient|insufficient authentication scopes",
        Failure.LOGIN,
        "Your login lacks the cloud-platform scope",
        "Run: gcloud auth login. To use a VM's own account instead, give the VM the cloud-platform scope.",
    ),
)
# Compute Engine gives reasons, or codes, which say more than its status. Its rate limit is a 403.
_BY_REASON = {
    "ratelimitexceeded": Failure.RATE_LIMIT,
    "userratelimitexceeded": Failure.RATE_LIMIT,
    "resourceoperationrateexceeded": Failure.RATE_LIMIT,
    "accessnotconfigured": Failure.API_DISABLED,
    "permissionserror": Failure.PERMISSION,
    "serviceaccountaccessdenied": Failure.PERMISSION,
    "invalidfieldvalue": Failure.BAD_SPEC,
    "invalidusage": Failure.BAD_SPEC,
    "resourcenotready": Failure.BUSY,
    "resourceinusebyanotherresource": Failure.WRONG_STATE,
    "resourcealreadyexists": Failure.EXISTS,
    "resourcenotfound": Failure.NOT_FOUND,
    "operationcanceledbyuser": Failure.ABORTED,
    "internalerror": Failure.OUTAGE,
}
_NO_CAPACITY = re.compile("resourcepoolexhausted|insufficientcapacity|stockout")
SUMMARY_CODE = "VM_MIN_COUNT_NOT_REACHED"  # it comes before or after its cause, and sometimes alone
# These end up in a command for the user to paste, so nothing but a plain name may match.
_DISABLED_PROJECT = r"(?:'consumer': 'projects/|[?&]project=|in project )([a-z0-9][a-z0-9.:-]*[a-z0-9])"
_DISABLED_SERVICE = r"(?:'service': '|/apis/api/)([a-z0-9.-]+\.googleapis\.com)"


def failure(kind: Failure, detail: str, project: str) -> CloudError:
    title, hint = _WORDS[kind]
    return CloudError(kind, f"{title}: {one_line(detail)}", hint.format(project=project, service=_TPU_API))


@contextmanager
def unless_refused() -> Iterator[None]:
    """For a read that we can do without. Trouble that may pass is still raised."""
    try:
        yield
    except CloudError as error:
        if error.transient:
            raise


def from_reply(status: int, body: Any, project: str) -> CloudError:
    """The failure of a call. `body` is the reply's JSON, or its text when it has none."""
    error = body.get("error") if isinstance(body, dict) else None
    if not isinstance(error, dict) or not isinstance(error.get("message"), str):
        # A proxy's or load balancer's page says nothing about the resource, whatever its status.
        return failure(Failure.OUTAGE, f"HTTP {status}: {str(body)[:200]}", project)
    return _explained(_kind(status, error), error, project)


def from_operation(error: Any, project: str, *, creating: bool) -> CloudError:
    """The failure in an operation's `error`, or in a queued resource's."""
    if not _is_status(error):
        return failure(Failure.OUTAGE, f"unreadable error: {str(error)[:200]}", project)
    error = {"code": 2, "message": "The operation failed."} | error
    code, words = error["code"], error["message"].lower()
    kind = _kind(_RPC_TO_HTTP.get(code, 503), error)
    if creating and code in (1, 10):
        kind = Failure.ABORTED
    # A stockout also comes in other words, as an internal error, or as a preemption before it was ready.
    unexplained = code == 8 and "quota" not in words and "per minute" not in words
    if creating and (unexplained or (code == 13 and "internal error" in words) or "state preempted" in words):
        kind = Failure.STOCKOUT
    return _explained(kind, error, project)


def from_codes(errors: Sequence[Json], status: int, project: str, *, creating: bool) -> CloudError:
    """The failure in a Compute Engine operation, whose codes are words."""
    if known := recognised(errors, project, creating=creating):
        return known
    error = {"message": " ".join(map(_words_of, causes_among(errors)))}
    return _explained(_kind(status or 400, error), error, project)


def recognised(errors: Sequence[Json], project: str, *, creating: bool) -> CloudError | None:
    """The most telling of Compute Engine's errors. None if we know none of them."""
    known = []
    for entry in causes_among(errors):
        code, error = entry.get("code", ""), {"message": _words_of(entry)}
        disguised = code == SUMMARY_CODE or (creating and code == "INTERNAL_ERROR")
        kind = Failure.STOCKOUT if disguised else _kind_of_reason(code, _text(error))
        if kind or _cause_in(_text(error)):
            known.append(_explained(kind or Failure.BAD_SPEC, error, project))
    return _most_telling(known)


def causes_among(errors: Sequence[Json]) -> Sequence[Json]:
    """Less the summary, unless there is nothing else."""
    return [entry for entry in errors if entry.get("code") != SUMMARY_CODE] or errors


def _most_telling(errors: Iterable[CloudError]) -> CloudError | None:
    """What no wait would cure comes first, and then a lack of capacity."""
    return min(errors, key=lambda error: (error.transient, error.kind is Failure.STOCKOUT), default=None)


def _words_of(entry: Json) -> str:
    return str(entry.get("message") or entry.get("code", ""))


def _is_status(error: Any) -> bool:
    if not isinstance(error, dict):
        return False
    return type(error.get("code", 2)) is int and isinstance(error.get("message", ""), str)


def _explained(kind: Failure, error: Json, project: str) -> CloudError:
    """`kind` is what the code suggests. The words may know better."""
    text = _text(error)
    title, hint = _WORDS[kind]
    if cause := _cause_in(text):
        kind = cause.kind
        title, hint = cause.title or _WORDS[kind][0], cause.hint or _WORDS[kind][1]
    service = _TPU_API
    if kind is Failure.API_DISABLED:  # in the quota project, which need not be the TPUs' own
        project = _first(_DISABLED_PROJECT, text) or project
        service = _first(_DISABLED_SERVICE, text) or service
    message = f"{title}: {one_line(error['message'])}"
    return CloudError(kind, message, hint.format(project=project, service=service))


def _cause_in(text: str) -> _Cause | None:
    return next((cause for cause in _BY_WORDS if re.search(cause.pattern, text)), None)


def _first(pattern: str, text: str) -> str | None:
    found = re.search(pattern, text)
    return found[1] if found else None


def _text(error: Json) -> str:
    return f"{error['message']} {error.get('details', '')}".lower()


def _quota_kind(text: str) -> Failure:
    return Failure.NO_QUOTA if re.search(r"limit:? 0(\.0)?\b(?!\.\d)", text) else Failure.QUOTA


def _kind_of_reason(reason: str, text: str) -> Failure | None:
    """A call says `quotaExceeded` where an operation says `QUOTA_EXCEEDED`."""
    reason = reason.replace("_", "").lower()
    if _NO_CAPACITY.search(reason):
        return Failure.STOCKOUT
    if reason == "quotaexceeded":
        return _quota_kind(text)
    if reason == "conditionnotmet":  # also said of an organization's policy, and of a TPU that cannot be
        return Failure.BUSY if "fingerprint" in text else Failure.BAD_SPEC
    return _BY_REASON.get(reason)


def _kind(status: int, error: Json) -> Failure:
    text, entries = _text(error), error.get("errors")
    entries = [each for each in entries if isinstance(each, dict)] if isinstance(entries, list) else []
    kinds = (_kind_of_reason(str(each.get("reason")), text) for each in entries)
    said = _most_telling(CloudError(kind, text) for kind in kinds if kind)
    if said and (status != 429 or not said.transient):
        return said.kind
    if status in (400, 429) and re.search("no more capacity|insufficient (reserved )?capacity", text):
        return Failure.STOCKOUT
    if status == 429:
        if "per minute" in text or "rate_limit_exceeded" in text or "quota" not in text:
            return Failure.RATE_LIMIT
        return _quota_kind(text)
    if status == 403:
        if "service_disabled" in text or "before or it is disabled" in text:
            return Failure.API_DISABLED
        return Failure.ZONE_UNAVAILABLE if "access is unauthorized" in text else Failure.PERMISSION
    if status == 409:
        exists = error.get("status") == "ALREADY_EXISTS" or "already exists" in text
        return Failure.EXISTS if exists else Failure.BUSY
    if status == 400 and "when state is" in text:
        return Failure.WRONG_STATE
    if status in (408, 499) or (status >= 500 and status != 501):
        return Failure.OUTAGE
    if status == 412 and "fingerprint" in text:
        return Failure.BUSY
    return {401: Failure.LOGIN, 404: Failure.NOT_FOUND}.get(status, Failure.BAD_SPEC)
