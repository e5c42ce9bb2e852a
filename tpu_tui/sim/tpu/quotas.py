"""The Cloud TPU API's quota: what a TPU uses, the refusal of too much, and Service Usage's report."""

from typing import NamedTuple

from tpu_tui.sim.catalog import shape_of
from tpu_tui.sim.faults import exceeded
from tpu_tui.sim.records import PROJECT_NUMBER, ApiError, Json, Request, invalid, merged
from tpu_tui.sim.tpu.specs import node_specs_by_name, scheduling_of

_SERVICE = "tpu.googleapis.com"
_PAGE_SIZE = 5
_UNLIMITED = -1
_AMPLE = 100_000  # a zone's limit until one is set; Google's own defaults are far lower
# Limits on counts, which Service Usage does not list here. Google's default for requests is not known.
REQUESTS, ADDRESSES = "queued-resources", "external-addresses"
_COUNTS = {REQUESTS: 20, ADDRESSES: _UNLIMITED}
_SERVING = "tpu-v5s-litepod-serving"
# By metric: the family that it counts, and how its quota's id begins. v2's and v3's are not known.
_METRICS = {
    "tpu-v6e": ("v6e", "TPUV6E{}"),
    "tpu-v5p": ("v5p", "TPUV5P{}"),
    "tpu-v5s-litepod": ("v5litepod", "TPUV5s{}Litepod"),
    _SERVING: ("v5litepod", "TPUV5s{}LitepodServing"),
    "tpu-v4s-pod": ("v4", "TPUV4s{}Pod"),
}
_RATE_METRIC = {
    "metric": f"{_SERVICE}/default_requests",
    "consumerQuotaLimits": [{"unit": "1/min/{project}", "quotaBuckets": [{"effectiveLimit": "10000"}]}],
}


class Use(NamedTuple):
    metric: str
    cores: int


def use_of_node(node: Json) -> Use | None:
    """None for a reservation's, and where the quota's name is not known."""
    shape, scheduling = shape_of(node), node.get("schedulingConfig", {})
    metric = next(
        (name for name, (family, _) in _METRICS.items() if shape and family == shape.family.name), ""
    )
    if not (shape and metric) or scheduling.get("reserved"):
        return None
    if shape.family.name == "v5litepod" and shape.chips <= 8:
        metric = _SERVING
    cheap = scheduling.get("spot") or scheduling.get("preemptible")
    if cheap or scheduling.get("provisioningModel") in ("SPOT", "FLEX_START"):
        metric += "-preemptible"
    return Use(metric, shape.chips * shape.family.units_per_chip)


def use_of_request(request: Json, name: str) -> Use | None:
    nodes = list(node_specs_by_name(request, name).values())
    scheduling = nodes[0].get("schedulingConfig", {}) | scheduling_of(request)
    one = use_of_node(nodes[0] | {"schedulingConfig": scheduling})
    return one and one._replace(cores=one.cores * len(nodes))


class Quotas:
    def __init__(self) -> None:
        self._limits: dict[str, dict[str | None, int]] = {}  # by metric and place; None is the zones' default
        self._counts: dict[str, dict[str | None, int]] = {
            name: {None: most} for name, most in _COUNTS.items()
        }
        for metric in _METRICS:
            self._limits[metric] = {None: _AMPLE}
            self._limits[f"{metric}-preemptible"] = {None: _AMPLE}

    def set(self, metric: str, limit: int, place: str | None) -> None:
        (self._counts.get(metric) or self._limits.setdefault(metric, {None: 0}))[place] = limit

    def allows(self, counted: str, place: str, count: int) -> bool:
        return not 0 <= self.most(counted, place) < count

    def most(self, counted: str, place: str) -> int:
        return self._counts[counted].get(place, self._counts[counted][None])

    def require(self, zone: str, wanted: Use | None, uses: list[tuple[str, Use | None]]) -> None:
        """Both the zone's limit and its region's apply. `uses` is what each zone's TPUs have already."""
        if wanted is None:
            return
        limits, plain = self._limits[wanted.metric], wanted.metric.removesuffix("-preemptible")
        quota = _METRICS[plain][1].format("" if plain == wanted.metric else "Preemptible")
        alike = [(where, use.cores) for where, use in uses if use and use.metric == wanted.metric]
        for scope, place, default in (("zone", zone, limits[None]), ("region", _region(zone), _UNLIMITED)):
            used = sum(cores for where, cores in alike if place in (where, _region(where)))
            if 0 <= (limit := limits.get(place, default)) < used + wanted.cores:
                raise exceeded(limit, scope, place, quota)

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
        known = _METRICS.get(name.removesuffix("-preemptible"))
        supported = sorted(zone for zone, families in zones.items() if not known or known[0] in families)
        regions = sorted(set(map(_region, supported)))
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


def _region(zone: str) -> str:
    return zone.rpartition("-")[0]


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
