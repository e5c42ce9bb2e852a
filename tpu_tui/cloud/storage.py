"""Cloud Storage, of which only the whereabouts of a bucket are asked."""

from typing import TYPE_CHECKING
from urllib.parse import quote

from tpu_tui.cloud.shapes import WrongShape, parse
from tpu_tui.errors import CloudError, Failure
from tpu_tui.settings import Settings, region_of
from tpu_tui.text import one_line

if TYPE_CHECKING:
    from tpu_tui.cloud.http import Http

_LAYOUT = {"location": str, "locationType": str, "customPlacementConfig": {"dataLocations": [str]}}
_NAMED_PAIRS = {
    "asia1": "asia-northeast1+asia-northeast2",
    "eur4": "europe-north1+europe-west4",
    "eur5": "europe-west1+europe-west2",
    "eur7": "europe-west2+europe-west3",
    "eur8": "europe-west3+europe-west6",
    "nam4": "us-central1+us-east1",
}
MULTI_REGIONS = {"us": "us-", "eu": "europe-", "asia": "asia-"}  # with how their regions' names begin


class Storage:
    def __init__(self, settings: Settings, http: "Http") -> None:
        self._endpoint, self._http = settings.endpoints.storage, http

    def location(self, bucket: str) -> str | None:
        """A region, two joined by `+`, or one of MULTI_REGIONS. None if there is no such bucket."""
        # Unlike the bucket itself, its layout may be read by whoever may list its objects.
        url = f"{self._endpoint}b/{quote(bucket, safe='')}/storageLayout"
        try:
            with self._http.translating():
                layout = parse(self._http.request("GET", url), _LAYOUT)
                if not layout.location:
                    raise WrongShape("it has no location")
        except CloudError as error:
            if error.kind is Failure.NOT_FOUND:
                return None
            if error.kind is Failure.PERMISSION:
                error.hint = (
                    f"Check its name, or ask its owner for roles/storage.objectUser on gs://{bucket}."
                )
            raise
        pair = layout.custom_placement_config.data_locations if layout.location_type == "dual-region" else []
        location = one_line("+".join(sorted(pair)) or layout.location).lower()
        return _NAMED_PAIRS.get(location, location)


def serves(location: str, zone: str) -> bool:
    """Whether a bucket there has its data in the zone's region, or for a multi-region may have."""
    if location in MULTI_REGIONS:
        return zone.startswith(MULTI_REGIONS[location])
    return region_of(zone) in location.split("+")


def location_words(location: str) -> str:
    return (
        f"the {location.upper()} multi-region"
        if location in MULTI_REGIONS
        else location.replace("+", " and ")
    )
