"""The Cloud TPU API as a `Source`."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tpu_tui import codec
from tpu_tui.clock import Clock
from tpu_tui.cloud.changes import Change, Editable
from tpu_tui.cloud.failures import failure, from_operation
from tpu_tui.cloud.shapes import Reading, parse
from tpu_tui.cloud.source import Access, Source
from tpu_tui.cloud.source import Spec as AnySpec
from tpu_tui.cloud.ssh_keys import KeyAccess, admits, with_key
from tpu_tui.cloud.tpu_api import alpha, replies, specs
from tpu_tui.cloud.tpu_api.alpha import FLEX_START_MODEL, SPOT_MODEL
from tpu_tui.cloud.tpu_api.calls import Calls
from tpu_tui.cloud.tpu_api.specs import Spec, alpha_only_settings, node_body, queued_body
from tpu_tui.errors import CloudError, Failure, TpuTuiError
from tpu_tui.model import FLEX_START, Json, Kind, Phase, Ref, Tpu, WorkerIdentity, split_type
from tpu_tui.settings import Settings
from tpu_tui.storage import cache_dir, file_key, write_record

# The terms of a TPU that v2 hides: there a flex-start looks on-demand, and a reservation has no name.
#
# Only a TPU that could be hiding some is looked up in v2alpha1. Its terms never change, so what is learnt is
# kept on disk, and later listings need no extra request.


_FORMAT = 1
_MOST_KEPT = 5000
_SECONDS_AFTER_REFUSAL = 300
_SCHEDULINGS = {FLEX_START_MODEL: FLEX_START, SPOT_MODEL: "spot"}
_BEFORE_FLEX_START = ("v2", "v3", "v4")


@dataclass(frozen=True)
class Terms:
    state: str  # when they were read; the end of a run is set only once it has begun
    scheduling: str
    ends: float | None = None
    reservation: str = ""


@dataclass(frozen=True)
class _Stored:
    terms: dict[str, Terms]


def may_hide_terms(tpu: Tpu) -> bool:
    if tpu.scheduling == "reserved":
        return not tpu.is_request  # a request shows its reservation's name
    queued = tpu.is_request or bool(tpu.queued_resource)
    has_flex_start = split_type(tpu.accelerator_type)[0] not in _BEFORE_FLEX_START
    return tpu.scheduling == "on-demand" and queued and has_flex_start


class KnownTerms:
    def __init__(self, settings: Settings, project: str) -> None:
        self._path = cache_dir() / f"terms-{file_key(*settings.scope)}.json"
        self._project = project
        self._lock = threading.Lock()
        self._quiet_until = 0.0

    def applied(self, tpu: Tpu) -> Tpu:
        if (terms := self.of(tpu)) is None:
            return tpu
        reservation = terms.reservation or tpu.reservation
        return replace(tpu, scheduling=terms.scheduling, ends=terms.ends, reservation=reservation)

    def of(self, tpu: Tpu) -> Terms | None:
        with self._lock:
            return self._known.get(_key(tpu))

    def due(self, tpu: Tpu) -> bool:
        terms = self.of(tpu)
        return (terms is None or terms.state != tpu.state) and time.monotonic() >= self._quiet_until

    def learn(self, tpus: Iterable[Tpu], look: Callable[[], Iterable[Any]]) -> CloudError | None:
        """`look` gives v2alpha1's messages for these TPUs, which are of one kind. Returns why it failed."""
        wanted = {_key(tpu): tpu for tpu in tpus}
        try:
            messages = list(look())
        except CloudError as error:
            if not error.transient:
                self._quiet_until = time.monotonic() + _SECONDS_AFTER_REFUSAL
            return error
        kind = next(iter(wanted.values())).kind
        shown = ((replies.from_message(kind, message, self._project), message) for message in messages)
        self._keep({_key(tpu): _terms(tpu, message) for tpu, message in shown if _key(tpu) in wanted})
        return None

    def _keep(self, learnt: dict[str, Terms]) -> None:
        with self._lock:
            if learnt.items() <= self._known.items():
                return
            self._known.update(learnt)
            newest = dict(list(self._known.items())[-_MOST_KEPT:])
            with suppress(OSError):  # losing it costs one request
                write_record(self._path, _FORMAT, codec.encode(_Stored(newest)))

    @cached_property
    def _known(self) -> dict[str, Terms]:
        try:
            return codec.read(_Stored, self._path, _FORMAT).terms
        except (OSError, TpuTuiError):
            return {}


def _key(tpu: Tpu) -> str:
    return f"{tpu.kind}/{tpu.ref}/{tpu.id}"


def _terms(tpu: Tpu, message: Any) -> Terms:
    if tpu.is_request:
        return Terms(tpu.state, _SCHEDULINGS.get(message.provisioning_model, tpu.scheduling))
    config = message.scheduling_config
    ends = config.termination_timestamp.seconds or None
    if config.reservation_name:
        return Terms(tpu.state, "reserved", ends, replies.reservation_name(config.reservation_name))
    # Google's schema has no FLEX_START for a node, so an end may be the only sign of it.
    scheduling = FLEX_START if ends and tpu.scheduling == "on-demand" else tpu.scheduling
    if scheduling == "on-demand":
        scheduling = _SCHEDULINGS.get(config.provisioning_model, scheduling)
    return Terms(tpu.state, scheduling, ends)


# Letting an SSH key in, as gcloud does: through the node's metadata, or OS Login where that is on.


class SshAccess(KeyAccess):
    def __init__(self, cloud: Calls) -> None:
        super().__init__(cloud.settings, cloud.http)
        self._cloud = cloud

    def identities(self, tpu: Tpu) -> list[WorkerIdentity]:
        return self._cloud.identities(tpu)

    def _add_key(self, tpu: Tpu, user: str, public_key: str) -> None:
        def shows_key() -> bool:
            node = self._cloud.node(tpu.ref)
            return node is not None and admits(node.raw.get("metadata", {}), user, public_key)

        def write() -> None:
            # A patch replaces the whole map and has no etag, so it is read afresh each time.
            metadata = self._own_metadata(tpu)
            if admits(metadata, user, public_key):
                return
            body = {"metadata": with_key(metadata, user, public_key)}
            path = self._cloud.node_path(tpu.ref)
            self._cloud.finish(self._cloud.call("PATCH", path, {"updateMask": "metadata"}, body), shows_key)

        self._cloud.waits.until_not_busy(write, self._settings.poll_interval)

    def _own_metadata(self, tpu: Tpu) -> dict[str, str]:
        for _look in range(2):  # one read is not the truth
            node = self._cloud.node(tpu.ref)
            if node and node.tpu.id == tpu.id:
                return dict(node.raw.get("metadata", {}))
        raise TpuTuiError(f"{tpu.name} has been deleted or recreated.", "Look again: tpu-tui list")


# The Cloud TPU API as a `Source`: what its replies mean.


# A queued resource refuses a delete in these states, even with force.
_UNSETTLED = ("CREATING", "PROVISIONING", "SUSPENDING")
_SUSPENDED = ("SUSPENDING", "SUSPENDED")
_INTERNAL = 13


class TpuApi(Calls, Source):
    def __init__(self, settings: Settings, clock: Clock) -> None:
        super().__init__(settings, clock)
        self._terms = KnownTerms(settings, self.project)

    def listing(self, kind: Kind, zone: str) -> tuple[list[Tpu], list[str]]:
        tpus, unreachable = super().listing(kind, zone)
        if due := [tpu for tpu in tpus if may_hide_terms(tpu) and self._terms.due(tpu)]:
            where = due[0].zone if len({tpu.zone for tpu in due}) == 1 else zone
            self._terms.learn(due, lambda: self.alpha_listing(kind, where))
        return [self._terms.applied(tpu) for tpu in tpus], unreachable

    def read(self, kind: Kind, ref: Ref) -> Reading | None:
        if (found := super().read(kind, ref)) is None:
            return None
        tpu = found.tpu
        # Whether such a request is brought back depends on whether it was a flex-start.
        has_ended = tpu.is_request and tpu.scheduling == "on-demand" and tpu.state in _SUSPENDED
        if (has_ended or may_hide_terms(tpu)) and self._terms.due(tpu):
            error = self._terms.learn([tpu], lambda: [self.alpha_message(kind, ref)])
            if error and error.transient and has_ended and self._terms.of(tpu) is None:
                raise error
        return Reading(self._terms.applied(tpu), found.raw)

    def read_in_full(self, kind: Kind, ref: Ref) -> Reading | None:
        """With the settings that we carry through v2alpha1, if that answers."""
        if (found := super().read(kind, ref)) is None:
            return None
        tpu, raw = found
        with suppress(CloudError):
            view = self.alpha_view(kind, ref)
            self._terms.learn([tpu], lambda: [parse(view, replies.ALPHA_RESOURCES[kind])])
            raw = alpha.carried(raw, view)[0]
        return Reading(self._terms.applied(tpu), raw)

    def members(self, resource: Reading) -> list[Reading]:
        tpu = resource.tpu
        if not tpu.is_request:
            return [resource]
        found = []
        for name in tpu.node_names:
            node = self.node(Ref(tpu.zone, name))
            if node is None and tpu.phase is Phase.READY:  # it ought to be there
                node = self.node(Ref(tpu.zone, name))
            if node and node.tpu.queued_resource == tpu.name:
                found.append(node)
        return found

    def capture(
        self, resource: Reading, members: Sequence[Reading], asked: AnySpec | None, *, sure: bool
    ) -> Spec:
        tpu = resource.tpu
        if tpu.is_request:
            parent = f"projects/{self.project}/locations/{tpu.zone}"
            ours = asked if isinstance(asked, Spec) else None
            body, unsupported = queued_body(resource.raw, parent, [node.raw for node in members], ours)
        else:
            body, unsupported = node_body(resource.raw), []
        body, alpha_only = self._with_alpha(tpu, body, sure)
        return Spec(tpu.kind, tpu.zone, tpu.name, body, (*unsupported, *alpha_only), alpha.needs_alpha(body))

    def editable(self, resource: Reading) -> list[Editable]:
        return [specs.editable(resource.raw)]

    def begin(self, change: Change) -> str:
        return str(self.send(change)["name"])

    def can_delete(self, tpu: Tpu) -> bool:
        return not (tpu.is_request and tpu.state in _UNSETTLED)

    def why_dead(self, resource: Reading) -> CloudError:
        tpu = resource.tpu
        if tpu.ended_by_user:
            return failure(Failure.ABORTED, f"someone ended the queued resource {tpu.name}.", self.project)
        if tpu.state != "FAILED":
            return failure(
                Failure.STOCKOUT, f"{tpu.name} was {tpu.state} as soon as it was created.", self.project
            )
        reported = resource.raw["state"].get("failedData", {}).get("error", {})
        if reported.get("code") == _INTERNAL:  # how a queue reports a stockout, in whatever words
            return failure(Failure.STOCKOUT, tpu.detail or f"{tpu.name} failed.", self.project)
        error = from_operation(reported, self.project, creating=True)
        if error.kind in (Failure.BAD_SPEC, Failure.EXISTS) or reported.get("code") in (None, 4):
            message = f"The queued resource {tpu.name} is FAILED. {tpu.detail}".strip()
            return CloudError(Failure.WRONG_STATE, message, "Clear it away with: tpu-tui sweep")
        return error

    def tidy(self, kind: Kind, ref: Ref) -> None:
        """We make nothing beside a node or its request."""
        return

    def access(self) -> Access:
        return SshAccess(self)

    def _with_alpha(self, tpu: Tpu, body: Json, sure: bool, tries: int = 2) -> tuple[Json, list[str]]:
        """The body with the settings that only v2alpha1 shows, and those of them that it cannot carry."""
        try:
            body, rest = alpha.carried(body, self.alpha_view(tpu.kind, tpu.ref))
            return body, list(alpha_only_settings(rest))
        except CloudError as error:
            if error.transient:
                raise
            if tries > 1:
                return self._with_alpha(tpu, body, sure, tries - 1)
            if error.kind is Failure.NOT_FOUND and self.read(tpu.kind, tpu.ref) is None:
                # It has just gone, and must not come back at a higher price.
                return body, [FLEX_START] if tpu.scheduling == FLEX_START else []
            if sure:
                raise
            return body, [f"any setting that only v2alpha1 shows ({error.message})"]
