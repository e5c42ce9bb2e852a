import pytest
import requests


def page(sim, token=None):
    service = "v1beta1/projects/demo-project/services/tpu.googleapis.com"
    url = f"{sim.env['CLOUDSDK_API_ENDPOINT_OVERRIDES_SERVICEUSAGE']}{service}/consumerQuotaMetrics"
    headers = {"Authorization": f"Bearer {sim.token()}"}
    return requests.get(url, params={"view": "FULL", "pageToken": token}, headers=headers, timeout=30).json()


def test_limits_come_in_pages_with_defaults_and_without_zeros(sim):
    sim.set_quota("tpu-v6e", 0, "us-east1-d")
    sim.set_quota("tpu-v6e", 64, "europe-west4")
    pages = [page(sim)]
    while token := pages[-1].get("nextPageToken"):
        pages.append(page(sim, token))
    limits = {
        (metric["metric"].partition("/")[2], limit["unit"].rpartition("/")[2]): [
            (bucket.get("dimensions"), bucket.get("effectiveLimit")) for bucket in limit["quotaBuckets"]
        ]
        for each in pages
        for metric in each["metrics"]
        for limit in metric["consumerQuotaLimits"]
    }
    assert len(pages) == 3
    assert limits["tpu-v6e", "{zone}"] == [(None, "100000"), ({"zone": "us-east1-d"}, None)]
    assert limits["tpu-v6e", "{region}"] == [(None, "-1"), ({"region": "europe-west4"}, "64")]
    assert limits["tpu-v5s-litepod-serving-preemptible", "{zone}"] == [(None, "100000")]


def test_it_is_refused_only_on_an_order_that_names_it(sim):
    sim.fail("permission")
    assert "metrics" in page(sim)
    sim.fail("permission", "quota_limits")
    assert "serviceusage.quotas.get" in page(sim)["error"]["message"]


def test_a_zones_limit_and_its_regions_refuse_a_create(sim, api):
    sim.offer("us-central2-c", "v4")
    sim.set_quota("tpu-v4s-pod", 16)
    sim.set_quota("tpu-v4s-pod", 24, "us-central2")
    sim.add_node("off", state="STOPPED")
    assert "error" not in api.finish(api.create("a", acceleratorType="v4-16"))
    refusal = api.create("b")["error"]
    assert (refusal["code"], sim.node("b")) == (429, None)
    assert "PerZoneForTPUAPI' has been exceeded. Limit: 16 in zone us-central2-b" in refusal["message"]
    assert api.call("POST", "nodes/off:start")["error"]["code"] == 429
    elsewhere = api.call("POST", "nodes", api.node(acceleratorType="v4-16"), "us-central2-c", nodeId="c")
    assert "Limit: 24 in region us-central2" in elsewhere["error"]["message"]
    assert "error" not in api.create("spot", schedulingConfig={"spot": True})


@pytest.mark.parametrize("state", ["WAITING_FOR_RESOURCES", "ACTIVE", "SUSPENDED", "FAILED"])
def test_a_request_uses_quota_in_every_state_until_it_is_deleted(sim, api, state):
    sim.set_quota("tpu-v4s-pod-preemptible", 24)
    sim.add_queued("old", state=state, spot=True, node_count=2)
    assert "error" not in api.queue("fits", spot={})
    assert "TPUV4sPreemptiblePod" in api.queue("next", spot={})["error"]["message"]
    api.finish(api.call("DELETE", "queuedResources/old", force="true"))
    assert "error" not in api.queue("next", spot={})
