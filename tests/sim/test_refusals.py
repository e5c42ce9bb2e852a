"""Google's refusals: as reported in public, as the simulator sends them, and as we understand them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.helpers import until
from tpu_tui.cloud.failures import from_operation, from_reply
from tpu_tui.errors import CloudError, Failure

# The fault, its code, the reported words, and what they mean.
IN_OPERATION = [
    ("stockout", 8, "no more capacity", Failure.STOCKOUT),
    ("stockout_insufficient", 8, "Insufficient capacity", Failure.STOCKOUT),
    ("stockout_disguised", 13, "internal error", Failure.STOCKOUT),
    ("reservation_exhausted", 8, "Insufficient reserved capacity", Failure.STOCKOUT),
    ("reservation_too_small", 9, "Insufficient reserved capacity", Failure.STOCKOUT),
    ("preempted_during_create", 3, "while in state PREEMPTED", Failure.STOCKOUT),
    ("queue_permission", 7, "does not have permission to submit requests into this queue", Failure.NO_QUOTA),
    ("tenant_project", 10, "Failed to perform tenant project creation", Failure.OUTAGE),
    ("no_reservation", 5, "Reservation not found", Failure.NO_QUOTA),
    ("addresses", 8, "You have reached IN_USE_ADDRESSES limit", Failure.QUOTA),
    ("quota_exhausted", 8, "Quota 'TPUPodPerProjectPerZoneForTPUAPI' exhausted. Limit 32 in", Failure.QUOTA),
    (
        "quota_exhausted_zero",
        8,
        "Quota 'TPUPodPerProjectPerZoneForTPUAPI' exhausted. Limit 0 in zone",
        Failure.NO_QUOTA,
    ),
]
ZONAL = "Quota limit 'TPUPodPerProjectPerZoneForTPUAPI' has been exceeded."
REGIONAL = "Quota limit 'TPUPodPerProjectPerRegionForTPUAPI' has been exceeded."
ON_CALL = [
    ("quota", 429, f"{ZONAL} Limit: 32 in zone", Failure.QUOTA),
    ("quota_zero", 429, f"{ZONAL} Limit: 0 in zone", Failure.NO_QUOTA),
    ("quota_region", 429, f"{REGIONAL} Limit: 32 in region us-central2.", Failure.QUOTA),
    ("quota_region_zero", 429, f"{REGIONAL} Limit: 0 in region us-central2.", Failure.NO_QUOTA),
    ("rate_limit", 429, "requests per minute", Failure.RATE_LIMIT),
    ("api_disabled", 403, "SERVICE_DISABLED", Failure.API_DISABLED),
    ("permission", 403, "Permission 'tpu.nodes.create' denied", Failure.PERMISSION),
    ("read_permission", 403, "Read access to project", Failure.PERMISSION),
    ("zone_unavailable", 403, "not found or access is unauthorized", Failure.ZONE_UNAVAILABLE),
    ("location_policy", 403, "Permission denied on 'locations/", Failure.ZONE_UNAVAILABLE),
    ("location_policy", 403, "LOCATION_POLICY_VIOLATED", Failure.ZONE_UNAVAILABLE),
    ("insufficient_scopes", 403, "ACCESS_TOKEN_SCOPE_INSUFFICIENT", Failure.LOGIN),
    ("missing", 404, "was not found", Failure.NOT_FOUND),
    ("busy", 409, "ABORTED", Failure.BUSY),
]


def refused(status, message, **fields):
    return from_reply(status, {"error": {"code": status, "message": message} | fields}, "mine")


@pytest.mark.parametrize(("fault", "code", "words", "kind"), IN_OPERATION)
def test_a_failed_create(sim, api, fault, code, words, kind):
    assert from_operation({"code": code, "message": words}, "p", creating=True).kind is kind
    sim.fail(fault)
    sent = api.finish(api.create("a"))["error"]
    assert sent["code"] == code and words in sent["message"]
    assert from_operation(sent, "p", creating=True).kind is kind


@pytest.mark.parametrize(("fault", "status", "words", "kind"), ON_CALL)
def test_a_refused_call(sim, api, fault, status, words, kind):
    assert refused(status, words).kind is kind
    sim.fail(fault)
    sent = api.create("a")
    assert sent["error"]["code"] == status and words in str(sent).replace("\\'", "'")
    assert from_reply(status, sent, "p").kind is kind


def test_the_remaining_refusals_of_a_change():
    assert refused(409, "already exists").kind is Failure.EXISTS
    assert refused(400, "not supported on pod nodes").kind is Failure.BAD_SPEC
    in_use = {"code": 9, "message": "not supported when state is ACTIVE"}
    assert from_operation(in_use, "p", creating=False).kind is Failure.WRONG_STATE
    assert from_operation({"code": 10, "message": "cancelled"}, "p", creating=True).kind is Failure.ABORTED


@pytest.mark.parametrize("code", [3, 5, 8, 9, 13])
def test_words_whose_code_is_unconfirmed_are_known_under_any(code):
    def failed(message):
        return from_operation({"code": code, "message": message}, "p", creating=True)

    addresses = failed("You have reached IN_USE_ADDRESSES limit")
    assert addresses.kind is Failure.QUOTA and "--internal-ips" in addresses.hint
    assert "--reserved" in failed("Reservation not found").hint


def test_a_missing_scope_blames_no_role():
    hint = refused(403, "Denied.", details=[{"reason": "ACCESS_TOKEN_SCOPE_INSUFFICIENT"}]).hint
    assert "cloud-platform scope" in hint and "roles/" not in hint


@pytest.mark.parametrize(
    ("metadata", "command"),
    [
        (
            {"consumer": "projects/123", "service": "compute.googleapis.com"},
            "compute.googleapis.com --project=123",
        ),
        ({"consumer": "projects/$(reboot)", "service": "; reboot"}, "tpu.googleapis.com --project=mine"),
    ],
)
def test_a_disabled_api_is_enabled_where_the_reply_says(metadata, command):
    error = refused(403, "Disabled.", details=[{"reason": "SERVICE_DISABLED", "metadata": metadata}])
    assert error.hint == f"Run: gcloud services enable {command}"


SCALARS = st.none() | st.booleans() | st.integers(0, 16) | st.floats() | st.text(max_size=4)
ANYTHING = st.recursive(
    SCALARS | st.just("SERVICE_DISABLED {0}"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)
FIELDS = dict.fromkeys(("code", "message", "status", "details"), ANYTHING)


@given(ANYTHING | st.fixed_dictionaries({}, optional=FIELDS), st.sampled_from([400, 403, 404, 409, 429]))
def test_an_error_of_any_shape_is_a_cloud_error(error, status):
    assert isinstance(from_reply(status, {"error": error}, "p"), CloudError)
    assert isinstance(from_operation(error, "p", creating=True), CloudError)


def test_an_unreadable_404_does_not_mean_gone():
    assert from_reply(404, {"error": {"message": []}}, "p").kind is Failure.OUTAGE


def test_a_queued_stockout_can_pass_through_suspending(sim, api):
    def state():
        return sim.queued("q")["state"]

    sim.fail("stockout_suspending")
    with sim.hold("suspending"):
        with sim.hold("create"):
            with sim.hold("queue"):
                assert "error" not in api.finish(api.queue("q"))
                until(lambda: state()["state"] == "WAITING_FOR_RESOURCES")
            until(lambda: state()["state"] == "PROVISIONING")
        until(lambda: state() == {"state": "SUSPENDING", "stateInitiator": "SERVICE"})
    until(lambda: state()["state"] == "FAILED")
    assert (state()["failedData"]["error"]["code"], sim.nodes()) == (13, [])


def test_the_other_forms_of_a_reply(sim, api):
    sim.done_false = sim.hide_health = sim.unreachable_as_paths = sim.tpu_operation_metadata = True
    operation = api.create("a")
    assert operation["done"] is False and operation["metadata"]["@type"].endswith("tpu.v2.OperationMetadata")
    assert "health" not in api.finish(operation)["response"] | api.call("GET", "nodes/a")
    sim.unreachable.add("us-east1-d")
    assert api.call("GET", "nodes", zone="-")["unreachable"] == ["projects/demo-project/locations/us-east1-d"]


def test_a_requests_labels_and_metadata_can_be_hidden(sim, api):
    def shown():
        spec = api.call("GET", "queuedResources/q")["tpu"]["nodeSpec"][0]["node"]
        return [len({"labels", "metadata"} & each.keys()) for each in (spec, api.call("GET", "nodes/q"))]

    sim.add_queued("q", node={"labels": {"a": "b"}, "metadata": {"startup-script": "true"}})
    assert shown() == [2, 2]
    sim.hide_metadata_on_nodes = True
    assert shown() == [2, 0]
    sim.hide_metadata_on_requests = True
    assert shown() == [0, 0]


def test_a_zone_offers_the_families_that_it_is_given(sim, api):
    sim.offer("us-central2-b", "v6e")
    types = api.call("GET", "acceleratorTypes")["acceleratorTypes"]
    assert {each["type"].partition("-")[0] for each in types} == {"v6e"}
    assert "not available" in api.create("a")["error"]["message"]
