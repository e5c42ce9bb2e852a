"""Setting up and checking a team's bucket. Locks are only as good as its refusal of a stale write."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from tpu_tui.cloud.team_bucket import ROLE, Outraced, TeamBucket
from tpu_tui.errors import CloudError, Failure, TpuTuiError
from tpu_tui.ops.session import Session
from tpu_tui.settings import Settings, full_zones, region_of
from tpu_tui.text import plural, shell_line

T = TypeVar("T")
_FOLDER = "checks/"
_NO_GENERATION = 1  # they are times in microseconds
_PATIENCE, _PAUSE = 10.0, 1.1  # seconds; a name takes one write a second


def gcloud_lines(settings: Settings, bucket: str) -> tuple[str, str]:
    """One makes the bucket, and the other lets a person use it."""
    zones = full_zones(settings.zone) or settings.zones
    make = ["create", bucket, f"--project={settings.project or 'PROJECT'}"]
    make += [f"--location={region_of(zones[0]) if zones else 'us-central1'}", "--uniform-bucket-level-access"]
    make += ["--public-access-prevention", "--soft-delete-duration=0"]  # or each renewal is kept for a week
    grant = ["add-iam-policy-binding", bucket, "--member=user:EMAIL", f"--role={ROLE}"]
    return f"gcloud storage buckets {shell_line(make)}", f"gcloud storage buckets {shell_line(grant)}"


def check(session: Session) -> str:
    """It changes nothing: the bucket is asked only for changes that it must refuse."""
    assert session.reservations.team is not None
    if (view := session.reservations.team.view("fresh")).problem:
        raise view.problem
    if not session.read_only:
        bucket, name = session.team_bucket, _FOLDER + secrets.token_hex(8)
        _require_refused(session, bucket, name, lambda: bucket.put(name, "", _NO_GENERATION))
        _require_refused(session, bucket, name, lambda: bucket.remove(name, _NO_GENERATION))
    held = plural(sum(each.alive for each in view.leases), "live lease")
    return f"{session.settings.team_bucket}, with {held}."


def try_writing(session: Session) -> None:
    """As a lock is taken, contended for, renewed and released."""
    session.require_writable()
    bucket, name = session.team_bucket, _FOLDER + secrets.token_hex(8)
    try:
        first = _patiently(session, lambda: bucket.put(name, "taken", None))
        _require_refused(session, bucket, name, lambda: bucket.put(name, "taken twice", 0))
        renewed = _patiently(session, lambda: bucket.put(name, "renewed", None))
        _require_refused(session, bucket, name, lambda: bucket.put(name, "stale", first.generation))
        _require_refused(session, bucket, name, lambda: bucket.remove(name, first.generation))
        if _patiently(session, lambda: bucket.list(name, most=2)).entries != [renewed]:
            raise _unfit(session, "does not list what was written")
    finally:
        _tidy(session, bucket, name)


def _require_refused(session: Session, bucket: TeamBucket, name: str, change: Callable[[], object]) -> None:
    with suppress(Outraced):
        _patiently(session, change)
        _tidy(session, bucket, name)
        raise _unfit(session, "ignores the condition of a write")


def _tidy(session: Session, bucket: TeamBucket, name: str) -> None:
    with suppress(CloudError, Outraced):
        for entry in bucket.list(name, most=2).entries:
            _patiently(session, partial(bucket.remove, entry.name, entry.generation))


def _patiently(session: Session, call: Callable[[], T]) -> T:
    for _ in session.clock.turns(_PATIENCE, _PAUSE):
        try:
            return call()
        except CloudError as error:
            if error.kind is not Failure.RATE_LIMIT:
                raise
    return call()


def _unfit(session: Session, fault: str) -> TpuTuiError:
    message = f"{session.settings.team_bucket} {fault}, so it cannot hold locks."
    return TpuTuiError(message, "Reach Cloud Storage itself, with no emulator or cache in between.")
