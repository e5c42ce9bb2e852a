"""A run's own path in a bucket. It follows from the run's terms and from where it first started."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tpu_tui.cloud.storage import MULTI_REGIONS, Storage, location_words, serves
from tpu_tui.errors import BadInput, CloudError, Refused
from tpu_tui.ops.records.plan import RunPolicy
from tpu_tui.ops.records.runs import Run
from tpu_tui.ops.session import Session
from tpu_tui.settings import bucket_folder, region_of

CHECKPOINTS_VARIABLE = "TPU_CHECKPOINT_DIR"
_MOST_FOLDERS = 16


class Folder(NamedTuple):
    url: str
    location: str  # as `Storage.location` gives it; empty if it could not be read

    @property
    def bucket(self) -> str:
        return self.url.split("/")[2]

    @property
    def words(self) -> str:
        return f"gs://{self.bucket} is in {location_words(self.location) or 'an unknown region'}"

    def of_run(self, name: str, run_id: str) -> str:
        return f"{self.url}/{name}-{run_id}"


def parse_folders(texts: Sequence[str]) -> tuple[str, ...]:
    """Each text is a comma list."""
    folders = [
        bucket_folder(text.strip(), "checkpoints") for text in ",".join(texts).split(",") if text.strip()
    ]
    if texts and not folders:  # as from a variable that is not set
        raise BadInput("--checkpoints names no folder.", "Write it like gs://my-bucket/checkpoints.")
    if len(set(folders)) > _MOST_FOLDERS:
        raise BadInput(f"There are more than {_MOST_FOLDERS} folders for checkpoints.", "Give one a region.")
    return tuple(dict.fromkeys(folders))


def folders_of(terms: RunPolicy) -> list[Folder]:
    return list(map(Folder, terms.checkpoints, terms.checkpoint_locations))


def located(session: Session, terms: RunPolicy) -> RunPolicy:
    """The terms, with where each bucket is. Raises unless each exists, in a place of its own."""
    urls = parse_folders(terms.checkpoints)
    locations = tuple(_location(session.storage, Folder(url, "").bucket, terms.cross_region) for url in urls)
    for location in filter(None, locations):
        if len(same := [url for url, at in zip(urls, locations, strict=True) if at == location]) > 1:
            message = f"{same[0]} and {same[1]} are both in {location_words(location)}."
            raise BadInput(message, "Give one folder for each region.")
    return replace(terms, checkpoints=urls, checkpoint_locations=locations)


def _location(storage: Storage, bucket: str, may_be_unknown: bool) -> str:
    try:
        try:
            location = storage.location(bucket)
        except CloudError:
            location = None
        location = location or storage.location(bucket)  # one read is not the truth
    except CloudError as error:
        if may_be_unknown and not error.transient:  # the TPU's account may have rights that the user lacks
            return ""
        anyway = "" if error.transient else " To go on without knowing, add --cross-region."
        raise Refused(f"Cannot tell where gs://{bucket} is. {error.message}", error.hint + anyway) from error
    if location is None:
        hint = f"Check its name, or make it: gcloud storage buckets create gs://{bucket} --location=REGION"
        raise Refused(f"The bucket gs://{bucket} does not exist.", hint)
    return location


def outside(folders: Sequence[Folder], zones: Iterable[str]) -> list[str]:
    return [zone for zone in zones if not any(serves(folder.location, zone) for folder in folders)]


def too_far(folders: Sequence[Folder], zones: Sequence[str], instead: str) -> Refused:
    where, verb = "; ".join(folder.words for folder in folders), "is" if len(zones) == 1 else "are"
    return Refused(
        f"{', '.join(zones)} {verb} outside the region of the checkpoints: {where}.",
        f"Traffic between regions is billed. {instead}",
    )


def folder_for(terms: RunPolicy, zone: str) -> Folder:
    """For a run that starts in this zone: its region's, else its multi-region's, else the first."""
    return min(
        folders_of(terms),
        key=lambda each: (0, each.location in MULTI_REGIONS) if serves(each.location, zone) else (1, False),
    )


def settled_folder(run: Run) -> Folder | None:
    """None until its command has first started."""
    zone = next((attempt.zone for attempt in run.status.attempts if attempt.start), None)
    return folder_for(run.spec.terms, zone) if zone is not None and folders_of(run.spec.terms) else None


def checkpoint_dir(run: Run, zone: str = "") -> str | None:
    """The run's TPU_CHECKPOINT_DIR. `zone` is where it is about to start; without that it may be unknown."""
    if not (folders := folders_of(run.spec.terms)):
        return None
    if CHECKPOINTS_VARIABLE in run.spec.env:  # the user's own wins, which is how a run goes on from another's
        return run.spec.env[CHECKPOINTS_VARIABLE]
    folder = settled_folder(run) or (folder_for(run.spec.terms, zone) if zone or not folders[1:] else None)
    return folder.of_run(run.spec.name, run.id) if folder else None


def may_recover_in(run: Run, zone: str) -> bool:
    folder = settled_folder(run)
    return not folder or run.spec.terms.cross_region or serves(folder.location, zone)


def terms_of_deploy(session: Session, named: Sequence[str], earlier: RunPolicy, zone: str) -> RunPolicy:
    """For a deploy by hand: the buckets that its recipe has `named`, else those of the run before it."""
    kept = RunPolicy(
        checkpoints=earlier.checkpoints,
        checkpoint_locations=earlier.checkpoint_locations,
        cross_region=earlier.cross_region,
    )
    if parse_folders(named) in ((), kept.checkpoints):
        return kept
    terms = located(session, replace(kept, checkpoints=tuple(named)))
    if outside(folders_of(terms), [zone]) and not terms.cross_region:
        instead = f"Add a bucket in {region_of(zone)} to the recipe, or use: tpu-tui launch --cross-region"
        raise too_far(folders_of(terms), [zone], instead)
    return terms
