"""The settings that only v2alpha1 has, and that we carry: flex-start, a node's reservation, boot-disk size.

A body keeps v2's spelling throughout, with these settings added to it.
"""

import copy
from datetime import UTC, datetime

from tpu_tui.model import Json

FLEX_START_MODEL = "FLEX_START"
RESERVATION_BOUND_MODEL = "RESERVATION_BOUND"
SPOT_MODEL = "SPOT"  # `gcloud alpha` can ask for spot by this alone, which v2 need not show
DEFAULT_BOOT_DISK_GB = "100"
_OF_REQUEST = ("provisioningModel", "runDuration")
_OF_NODE = {"schedulingConfig": ("provisioningModel", "reservationName"), "bootDiskConfig": ("diskSizeGb",)}


def nodes_of(body: Json) -> list[Json]:
    """The node that a body is, or those that it asks for."""
    if "tpu" not in body:
        return [body]
    return [wanted.get("node", {}) for wanted in body["tpu"].get("nodeSpec", [])]


def needs_alpha(body: Json) -> bool:
    return body != v2_part(body)


def v2_part(body: Json) -> Json:
    """What v2 would show of it."""
    plain = copy.deepcopy({key: value for key, value in body.items() if key not in _OF_REQUEST})
    for node in nodes_of(plain):
        for group, keys in _OF_NODE.items():
            if node.get(group):
                node[group] = {key: value for key, value in node[group].items() if key not in keys}
                if not node[group]:
                    del node[group]
    return plain


def as_sent(body: Json) -> Json:
    sent = copy.deepcopy(body)
    for wanted in sent.get("tpu", {}).get("nodeSpec", []):
        if "multisliceParams" in wanted:
            wanted["multiNodeParams"] = wanted.pop("multisliceParams")
    return sent


def carried(body: Json, view: Json) -> tuple[Json, Json]:
    """The body with what it can carry of a v2alpha1 view, and the view without that."""
    body, rest = copy.deepcopy(body), copy.deepcopy(view)
    if "tpu" in body:
        _carry_terms(rest, body)
    else:
        _carry_scheduling(rest.get("schedulingConfig", {}), body)
    for node, shown in zip(nodes_of(body), nodes_of(rest), strict=False):
        size = str(shown.get("bootDiskConfig", {}).pop("diskSizeGb", DEFAULT_BOOT_DISK_GB))
        if size not in (DEFAULT_BOOT_DISK_GB, "0"):
            node.setdefault("bootDiskConfig", {})["diskSizeGb"] = size
    return body, rest


def _carry_terms(view: Json, request: Json) -> None:
    model = view.get("provisioningModel")
    if model == SPOT_MODEL:
        request.setdefault("spot", {})
    if model == FLEX_START_MODEL or (model == RESERVATION_BOUND_MODEL and request.get("reservationName")):
        request["provisioningModel"] = view.pop("provisioningModel")
    # An end that has passed cannot be asked for again, and leaving it out would mean the longest run.
    if model == FLEX_START_MODEL and view.get("runDuration") and not _has_passed(view["runDuration"]):
        request["runDuration"] = view.pop("runDuration")
    for node in nodes_of(view):  # the request's own terms decide these
        shown = node.get("schedulingConfig", {})
        if "provisioningModel" in request:
            shown.pop("provisioningModel", None)
            shown.pop("terminationTimestamp", None)
        if request.get("reservationName"):
            shown.pop("reservationName", None)


def _carry_scheduling(shown: Json, node: Json) -> None:
    if shown.get("provisioningModel") == SPOT_MODEL and not node.get("schedulingConfig"):
        node["schedulingConfig"] = {"spot": True}
    if not shown.get("reservationName"):
        return
    scheduling = node.setdefault("schedulingConfig", {})
    scheduling["reservationName"] = shown.pop("reservationName")
    if shown.get("provisioningModel") == RESERVATION_BOUND_MODEL:
        scheduling["provisioningModel"] = shown.pop("provisioningModel")
        shown.pop("terminationTimestamp", None)  # the reservation's own end


def _has_passed(run_duration: Json) -> bool:
    end = run_duration.get("terminationTime")
    return end is not None and datetime.fromisoformat(end) <= datetime.now(UTC)
