"""The Cloud TPU API's quota limits, from Service Usage."""

import re
from dataclasses import dataclass, field
from typing import Any

from tpu_tui.cloud.http import Http
from tpu_tui.cloud.shapes import WrongShape, integer, map_of, parse
from tpu_tui.errors import TpuTuiError
from tpu_tui.gcloud_config import GcloudConfig
from tpu_tui.settings import Settings, checked_endpoint, is_loopback, region_of

_ENDPOINT = "https://serviceusage.googleapis.com/"
_SERVICE = "tpu.googleapis.com"
_MOST_PAGES = 50
# The service also limits its calls, and the number of its queued resources and the like.
_OF_CORES = re.compile(r"tpu[-_]?v?[0-9]", re.IGNORECASE)
_HELD_AT_ONCE = re.compile(r"1(/\{\w+\})+")  # a rate has a time in it, as in 1/min/{project}
_BUCKET = {"effectiveLimit": integer, "dimensions": map_of(str)}
_LIMIT = {"unit": str, "quotaBuckets": [_BUCKET]}
_PAGE = {"metrics": [{"metric": str, "consumerQuotaLimits": [_LIMIT]}], "nextPageToken": str}


@dataclass
class Limit:
    """Cores, in each zone or in each region. Infinite means unlimited."""

    default: float = 0
    by_place: dict[str, float] = field(default_factory=dict)

    def at(self, place: str) -> float:
        return self.by_place.get(place, self.by_place.get(region_of(place), self.default))


@dataclass
class Metric:
    zonal: Limit | None = None
    regional: Limit | None = None


def read_limits(settings: Settings, http: Http) -> dict[str, Metric]:
    """By the metric's short name, such as `tpu-v6e`."""
    url = f"{_endpoint(settings)}v1beta1/projects/{settings.project}/services/{_SERVICE}/consumerQuotaMetrics"
    metrics: dict[str, Metric] = {}
    params = {"view": "FULL"}
    with http.translating():
        for _ in range(_MOST_PAGES):
            page = parse(http.request("GET", url, params), _PAGE, may_be_empty=True)
            for listed in page.metrics:
                if _OF_CORES.match(name := listed.metric.removeprefix(f"{_SERVICE}/")):
                    metrics[name] = _metric(listed)
            if not page.next_page_token:
                return metrics
            params["pageToken"] = page.next_page_token
        raise WrongShape("its pages do not end")


def _metric(listed: Any) -> Metric:
    metric = Metric()
    for limit in listed.consumer_quota_limits:
        if not _HELD_AT_ONCE.fullmatch(limit.unit):
            continue
        if "{zone}" in limit.unit:
            metric.zonal = _limit(limit)
        elif "{region}" in limit.unit:
            metric.regional = _limit(limit)
    return metric


def _limit(listed: Any) -> Limit:
    limit = Limit()
    for bucket in listed.quota_buckets:
        cores = float("inf") if bucket.effective_limit < 0 else bucket.effective_limit
        if place := bucket.dimensions.get("zone") or bucket.dimensions.get("region"):
            limit.by_place[place] = cores
        elif not bucket.dimensions:
            limit.default = cores
    return limit


def _endpoint(settings: Settings) -> str:
    url, origin = GcloudConfig(settings.configuration).get("api_endpoint_overrides/serviceusage")
    if url:
        return checked_endpoint(url, origin).rstrip("/") + "/"
    if is_loopback(settings.endpoints.tpu):
        raise TpuTuiError(
            "Quota is off, since the TPU endpoint is on this machine and Service Usage's is not.",
            "Set CLOUDSDK_API_ENDPOINT_OVERRIDES_SERVICEUSAGE.",
        )
    return _ENDPOINT
