"""The Cloud TPU API's quota limits, as Service Usage reports them. They refuse no create."""

from tpu_tui.sim.errors import ApiError, invalid
from tpu_tui.sim.records import PROJECT_NUMBER, Json, Request, merged

_SERVICE = "tpu.googleapis.com"
_PAGE_SIZE = 5
_UNLIMITED = -1
# By metric: the family that it counts, and a zone's default for on-demand and for spot.
_DEFAULTS = {
    "tpu-v6e": ("v6e", 512, 1536),
    "tpu-v5p": ("v5p", 128, 768),
    "tpu-v5s-litepod": ("v5litepod", 512, 1536),
    "tpu-v5s-litepod-serving": ("v5litepod", 4, 4),
    "tpu-v4s-pod": ("v4", 0, 0),
}
_RATE_METRIC = {
    "metric": f"{_SERVICE}/default_requests",
    "consumerQuotaLimits": [{"unit": "1/min/{project}", "quotaBuckets": [{"effectiveLimit": "10000"}]}],
}


class Quotas:
    def __init__(self) -> None:
        self._limits: dict[str, dict[str | None, int]] = {}  # by metric and place; None is the zones' default
        for metric, (_, on_demand, spot) in _DEFAULTS.items():
            self._limits[metric] = {None: on_demand}
            self._limits[f"{metric}-preemptible"] = {None: spot}

    def set(self, metric: str, limit: int, place: str | None) -> None:
        self._limits.setdefault(metric, {None: 0})[place] = limit

    def page(self, request: Request, zones: dict[str, tuple[str, ...]]) -> Json:
        token = request.query.get("pageToken") or "0"
        if not token.isdecimal():
            raise invalid("Invalid page token.")
        full = request.query.get("view") == "FULL"
        metrics = [_RATE_METRIC, *(self._metric(name, zones, full) for name in sorted(self._limits))]
        end = int(token) + _PAGE_SIZE
        following = str(end) if end < len(metrics) else None
        return merged({"metrics": metrics[int(token) : end]}, {"nextPageToken": following})

    def _metric(self, name: str, zones: dict[str, tuple[str, ...]], full: bool) -> Json:
        known = _DEFAULTS.get(name.removesuffix("-preemptible"))
        supported = sorted(zone for zone, families in zones.items() if not known or known[0] in families)
        regions = sorted({zone.rpartition("-")[0] for zone in supported})
        limits = self._limits[name]
        places = {place: limit for place, limit in limits.items() if place}
        by_zone = {place: limit for place, limit in places.items() if place.count("-") == 2}
        by_region = {place: limit for place, limit in places.items() if place not in by_zone}
        metric = f"{_SERVICE}/{name}"
        parent = f"projects/{PROJECT_NUMBER}/services/{_SERVICE}/consumerQuotaMetrics"
        return {
            "name": f"{parent}/{metric.replace('/', '%2F')}",
            "metric": metric,
            "unit": "1",
            "consumerQuotaLimits": [
                _limit(metric, "region", _UNLIMITED, by_region, regions if full else None),
                _limit(metric, "zone", limits[None], by_zone, supported if full else None),
            ],
        }


def refusal(fault: str, project: str) -> ApiError | None:
    """Service Usage's own words for a fault, where they differ from the Cloud TPU API's."""
    if fault == "permission":
        message = f"Permission 'serviceusage.quotas.get' denied on resource 'projects/{project}'"
        return ApiError("PERMISSION_DENIED", message)
    if fault == "api_disabled":
        message = f"Service Usage API has not been used in project {project} before or it is disabled."
        about = {"service": "serviceusage.googleapis.com", "consumer": f"projects/{project}"}
        info = {"reason": "SERVICE_DISABLED", "domain": "googleapis.com", "metadata": about}
        return ApiError("PERMISSION_DENIED", message, ErrorInfo=info)
    return None


def _limit(
    metric: str, dimension: str, default: int, own: dict[str, int], supported: list[str] | None
) -> Json:
    def bucket(limit: int, dimensions: Json | None) -> Json:
        """A zero is left out, as any default is."""
        values = {"effectiveLimit": limit, "defaultLimit": default}
        return merged({key: str(value) for key, value in values.items() if value}, {"dimensions": dimensions})

    buckets = [bucket(default, None), *(bucket(limit, {dimension: place}) for place, limit in own.items())]
    entry = {"metric": metric, "unit": f"1/{{project}}/{{{dimension}}}", "quotaBuckets": buckets}
    return merged(entry, {"supportedLocations": supported or None})
