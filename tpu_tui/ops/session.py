"""One project and its settings, with the services that work on it. Slow imports wait until needed."""

import socket
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from tpu_tui.cloud import vm
from tpu_tui.errors import BadInput, CloudError, Refused
from tpu_tui.fleet import cache
from tpu_tui.fleet.poller import Poller
from tpu_tui.fleet.select import NoSuchTpu, full_zones, select, split_pattern
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.loading import bulk_import
from tpu_tui.model import Ref, Requester, Tpu
from tpu_tui.ops.records.jobs import Jobs
from tpu_tui.ops.records.saved_specs import SavedSpecs
from tpu_tui.reservations import Pool, Reservations, current_requester
from tpu_tui.settings import Settings

if TYPE_CHECKING:
    from tpu_tui.cloud.tpu_api.client import Cloud


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = replace(settings, zones=full_zones(settings.zones))
        self.jobs = Jobs(settings)
        self.saved = SavedSpecs(settings)

    @cached_property
    def cloud(self) -> "Cloud":
        self.settings.require_project()
        with bulk_import():
            from tpu_tui.cloud.tpu_api.client import Cloud
        return Cloud(self.settings)

    @cached_property
    def pool(self) -> Pool:
        if self.settings.pool:
            return Pool(self.settings.pool)
        if name := vm.metadata("instance/name"):
            return Pool(name, (vm.metadata("instance/zone") or "").rpartition("/")[2])
        return Pool(socket.gethostname().partition(".")[0].lower())

    @cached_property
    def reservations(self) -> Reservations:
        return Reservations(self.settings, self.pool)

    def fleet(self, zones: Sequence[str] = ()) -> Snapshot:
        """One fresh listing. It raises if nothing answered; else `errors` names the zones that did not."""
        snapshot = Poller(self.cloud, zones or self.settings.zones).poll()
        if snapshot.time is None and (problem := snapshot.problem()):
            raise problem
        if not zones and not snapshot.failures:
            cache.remember(self.settings, snapshot)
        return snapshot

    def find(self, patterns: Sequence[str], *, certain: bool = False) -> list[Tpu]:
        """The TPUs meant. With `certain`, not while an unknown zone could hold another of the same name."""
        zones = [split_pattern(pattern)[0] for pattern in patterns]
        snapshot = self.fleet(sorted(set(zones)) if all(zones) else ())
        problem = snapshot.problem()
        if problem and certain:
            hint = f"Name each TPU as ZONE/NAME, or narrow the search with --zone. {problem.hint}"
            raise Refused(f"Cannot be sure which TPU you mean. {problem.message}", hint)
        try:
            found = select(snapshot, patterns)
        except NoSuchTpu as error:
            if problem:
                raise CloudError(problem.kind, f"{error.message} {problem.message}", problem.hint) from error
            raise
        names = {split_pattern(pattern)[1] for pattern in patterns}
        for tpu in found if certain else ():
            if tpu.name not in names and 0 < len(names.intersection(tpu.node_names)) < len(tpu.node_names):
                message = f"The queued resource {tpu.name} has other slices: {', '.join(tpu.node_names)}."
                raise Refused(message, f"Slices go together: choose all of them, or name {tpu.name}.")
        return found

    def find_one(self, pattern: str, *, certain: bool = False) -> Tpu:
        found = self.find([pattern], certain=certain)
        if len(found) > 1:
            names = ", ".join(str(tpu.ref) for tpu in found)
            raise BadInput(f"{pattern!r} fits several TPUs: {names}.", "Name one of them.")
        return found[0]

    def require_writable(self) -> None:
        if self.settings.read_only:
            raise Refused("tpu-tui is in read-only mode.", "Drop --read-only, or the read_only setting.")

    def guard(self, ref: Ref, *, force: bool = False, requester: Requester | None = None) -> None:
        """Raises unless this TPU may be disturbed."""
        self.require_writable()
        if not force:
            self.reservations.check(ref, requester or current_requester())
