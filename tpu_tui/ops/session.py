"""One project and its settings, with the services that work on it. Slow imports wait until needed."""

import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from tpu_tui.clock import Clock
from tpu_tui.cloud import account
from tpu_tui.cloud.account import known_account
from tpu_tui.cloud.shapes import Reading
from tpu_tui.errors import BadInput, CloudError, Failure, Refused, TpuTuiError
from tpu_tui.fleet.poller import PATIENCE_SECONDS, Poller, in_background
from tpu_tui.fleet.select import NoSuchTpu, fits, is_glob, select, split_pattern
from tpu_tui.fleet.snapshot import Snapshot, recall_listing, remember_listing
from tpu_tui.model import Api, Key, Kind, Ref, Requester, Tpu, api_of
from tpu_tui.read_only import ReadOnlyMode
from tpu_tui.reservations.leases import Leases
from tpu_tui.reservations.registry import Reservations
from tpu_tui.reservations.reservation import Pool, current_requester, short_host_name, user_name
from tpu_tui.settings import Settings, full_zones, stored_setting
from tpu_tui.storage import config_file

if TYPE_CHECKING:
    from tpu_tui.cloud.audit import AuditLog, End
    from tpu_tui.cloud.compute.source import Compute
    from tpu_tui.cloud.source import Source
    from tpu_tui.cloud.sources import Sources
    from tpu_tui.cloud.storage import Storage
    from tpu_tui.cloud.team_bucket import TeamBucket
    from tpu_tui.cloud.tpu_api.source import TpuApi
    from tpu_tui.ops.records.jobs import Jobs
    from tpu_tui.ops.records.saved_specs import SavedSpecs

_MOST_READ_BY_NAME = 4


class Session:
    def __init__(self, settings: Settings, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()
        self.settings = replace(settings, zones=full_zones(settings.zones))
        self._read_only = ReadOnlyMode(settings)
        self._reservations: Reservations | None = None
        self._choosing = threading.Lock()

    @cached_property
    def jobs(self) -> "Jobs":
        from tpu_tui.ops.records.jobs import Jobs

        return Jobs(self.settings)

    @cached_property
    def saved(self) -> "SavedSpecs":
        from tpu_tui.ops.records.saved_specs import SavedSpecs

        return SavedSpecs(self.settings)

    @cached_property
    def _sources(self) -> "Sources":
        from tpu_tui.cloud.sources import Sources

        return Sources(self.settings, self.clock)

    def source(self, kind: Kind) -> "Source":
        return self._sources.of(kind)

    def api(self, name: Api) -> "Source":
        return self._sources.named(name)

    @property
    def kinds(self) -> list[Kind]:
        """Those of the APIs that are in reach."""
        return self._sources.kinds

    def read(self, kind: Kind, ref: Ref) -> Reading | None:
        return self.source(kind).read(kind, ref)

    def key_of(self, tpu: Tpu) -> Key:
        """A request stands for its nodes."""
        if tpu.queued_resource:
            return self.key("queued_resource", Ref(tpu.zone, tpu.queued_resource))
        return self.key(tpu.kind, tpu.ref)

    def key(self, kind: Kind, ref: Ref) -> Key:
        return Key(self.settings.scope, kind, ref)

    @cached_property
    def cloud(self) -> "TpuApi":
        """The Cloud TPU API, for what is about no resource in particular."""
        return self._sources.tpu_api

    @property
    def compute(self) -> "Compute":
        return self._sources.compute

    @property
    def audit(self) -> "AuditLog":
        return self._sources.audit

    @property
    def storage(self) -> "Storage":
        return self._sources.storage

    @property
    def team_bucket(self) -> "TeamBucket":
        """Only if that setting names one."""
        return self._sources.team_bucket(self.settings.team_bucket)

    def follow_team_bucket(self) -> str:
        """Take up that setting as it is now, and return it: a watch or the app may stay open for days."""
        with self._choosing:
            if self.settings.origins.get("team_bucket", str(config_file())) == str(config_file()):
                with suppress(TpuTuiError):  # someone is editing the file, so its last word stands
                    if (folder := stored_setting("team_bucket") or "") != self.settings.team_bucket:
                        self.settings, self._reservations = replace(self.settings, team_bucket=folder), None
            return self.settings.team_bucket

    def how_it_ended(
        self, kind: Kind, ref: Ref, created: float | None, related: Sequence[str] = ()
    ) -> "End | None":
        """The first end of a TPU that has gone or is going; None if the audit log has no evidence.

        `created` is by Google's clock. `related` is `audit.related_names(tpu)`, without which an end
        that was logged under another name may be missed.
        Raises CloudError if the log cannot be read.
        """
        return self.audit.how_it_ended(kind, ref, created, related)

    @cached_property
    def owner(self) -> str:
        """Who we are to other people: the Google account where one is known, else `user@host`."""
        return known_account(self.settings) or _local_name()

    def is_me(self, owner: str) -> bool:
        return owner.lower() in (self.owner.lower(), _local_name().lower())

    @cached_property
    def pool(self) -> Pool:
        if self.settings.pool:
            return Pool(self.settings.pool)
        if name := account.vm_metadata("instance/name"):
            return Pool(name, (account.vm_metadata("instance/zone") or "").rpartition("/")[2])
        return Pool(socket.gethostname().partition(".")[0].lower())

    @property
    def reservations(self) -> Reservations:
        self.follow_team_bucket()
        with self._choosing:
            self._reservations = self._reservations or Reservations(self.settings, self.pool, self._leases())
            return self._reservations

    def _leases(self) -> Leases | None:
        if not ((folder := self.settings.team_bucket) and self.settings.project):
            return None
        account = known_account(self.settings)
        is_person = bool(account) and not account.endswith(".gserviceaccount.com")
        user = account if is_person else _local_name()
        return Leases(lambda: self._sources.team_bucket(folder), user, is_person=is_person)

    def poller(self, zones: Sequence[str] = (), known: Snapshot | None = None) -> Poller:
        """For every API. One that is given what is `known` is meant to be polled again and again."""
        beside = self.compute if self._sources.compute_is_on else None
        return Poller(self.cloud, zones or self.settings.zones, known, beside)

    def fleet(self, zones: Sequence[str] = (), sought: Sequence[str] = ()) -> Snapshot:
        """One fresh listing. It raises if nothing answered; else `errors` names the zones that did not."""
        snapshot = self.poller(zones).poll(sought=sought)
        if snapshot.time is None and (problem := snapshot.problem()):
            raise problem
        if not zones and not snapshot.failures:
            remember_listing(self.settings, snapshot)
        if not zones:
            from tpu_tui.ops.records.uptime import note_listing

            note_listing(self.settings, snapshot)
        return snapshot

    def find(self, patterns: Sequence[str], *, certain: bool = False) -> list[Tpu]:
        """The TPUs meant. With `certain`, not while an unknown zone could hold another of the same name."""
        if named := self._read_by_name(patterns):
            return named
        zones = [split_pattern(pattern)[0] for pattern in patterns]
        snapshot = self.fleet(sorted(set(zones)) if all(zones) else (), patterns)
        problem = snapshot.problem()
        if problem and certain and (doubt := self._doubt(snapshot, patterns)):
            hint = f"Name each TPU as ZONE/NAME, or narrow the search with --zone. {doubt.hint}"
            raise Refused(f"Cannot be sure which TPU you mean. {doubt.message}", hint)
        if (
            not any(zones)
            and len({tpu.zone for tpu in snapshot.tpus if any(fits(tpu, p) for p in patterns)}) > 1
        ):
            snapshot = self.jobs.without_losers(snapshot)
        try:
            found = select(snapshot, patterns)
        except NoSuchTpu as error:
            if problem:
                raise CloudError(problem.kind, f"{error.message} {problem.message}", problem.hint) from error
            raise
        names = {split_pattern(pattern)[1] for pattern in patterns}
        for tpu in found:
            some_slices = 0 < len(names.intersection(tpu.node_names)) < len(tpu.node_names)
            if certain and some_slices and tpu.name not in names:
                message = f"The queued resource {tpu.name} has other slices: {', '.join(tpu.node_names)}."
                raise Refused(message, f"Slices go together: choose all of them, or name {tpu.name}.")
        return found

    def named(
        self, refs: Sequence[Ref], needed: Api | None = None
    ) -> tuple[list[Tpu], dict[Api, CloudError]]:
        """Whatever has these names, of any kind, and why an API did not say.

        An API is not waited out if another one is `needed`, or has already given a TPU for each name.
        """
        sources = {kind: self.source(kind) for kind in self.kinds}
        reads = [
            (kind, in_background(partial(sources[kind].read, kind, ref))) for kind in sources for ref in refs
        ]
        found: list[Tpu] = []
        troubles: dict[Api, CloudError] = {}
        for kind, read in reads:
            api = api_of(kind)
            if api in troubles:
                continue
            optional = api != needed if needed else {tpu.ref for tpu in found if tpu.api != api} >= set(refs)
            try:
                if reading := read.result(PATIENCE_SECONDS if optional else None):
                    found.append(reading.tpu)
            except TimeoutError:
                troubles[api] = CloudError(Failure.OUTAGE, "Google is slow to answer.")
            except CloudError as error:
                troubles[api] = error
        return found, troubles

    def find_one(self, pattern: str, *, certain: bool = False) -> Tpu:
        found = self.find([pattern], certain=certain)
        if len(found) > 1:
            names = ", ".join(str(tpu.ref) for tpu in found)
            raise BadInput(f"{pattern!r} fits several TPUs: {names}.", "Name one of them.")
        return found[0]

    @property
    def read_only(self) -> bool:
        return self._read_only.is_on()

    def require_writable(self) -> None:
        self._read_only.require_off()

    def guard(self, *refs: Ref, force: bool = False, requester: Requester | None = None) -> None:
        """Raises unless these TPUs may be disturbed now."""
        self.require_writable()
        if refs and not force:
            reservations, requester = self.reservations, requester or current_requester()
            for ref in refs:  # one listing of the team's leases serves them all
                reservations.check(ref, requester, "fresh" if ref == refs[0] else "recent")

    def _doubt(self, snapshot: Snapshot, patterns: Sequence[str]) -> CloudError | None:
        """One API's trouble holds up work on the other's TPUs only if it was last seen with a match."""
        rows = (*snapshot.tpus, *recall_listing(self.settings).tpus)
        apis = {tpu.api for tpu in rows if any(fits(tpu, pattern) for pattern in patterns)}
        return snapshot.within(*apis).problem() if apis else snapshot.problem()

    def _read_by_name(self, patterns: Sequence[str]) -> list[Tpu]:
        """TPUs given as ZONE/NAME, with no listing. Empty whenever a listing could say something else."""
        refs = list(dict.fromkeys(Ref(*split_pattern(pattern)) for pattern in patterns))
        if not 0 < len(refs) <= _MOST_READ_BY_NAME:
            return []
        if not all(ref.zone and ref.name.strip(".") and not is_glob(ref.name) for ref in refs):
            return []
        found, troubled = self.named(refs)
        known = recall_listing(self.settings).tpus if troubled else ()
        if any(tpu.api in troubled and tpu.ref in refs for tpu in (*found, *known)):
            return []
        requests = tuple(tpu for tpu in found if tpu.is_request)
        rows = Snapshot(tuple(tpu for tpu in found if not tpu.is_request), requests).tpus
        plain = [row.ref for row in rows] == refs and not any(row.is_request for row in rows)
        return list(rows) if plain else []


def _local_name() -> str:
    return f"{user_name()}@{short_host_name()}"
