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
    assert limits["tpu-v6e", "{zone}"] == [(None, "512"), ({"zone": "us-east1-d"}, None)]
    assert limits["tpu-v6e", "{region}"] == [(None, "-1"), ({"region": "europe-west4"}, "64")]
    assert limits["tpu-v5s-litepod-serving-preemptible", "{zone}"] == [(None, "4")]


def test_it_is_refused_only_on_an_order_that_names_it(sim):
    sim.fail("permission")
    assert "metrics" in page(sim)
    sim.fail("permission", "quota_limits")
    assert "serviceusage.quotas.get" in page(sim)["error"]["message"]
