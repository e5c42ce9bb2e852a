"""The Cloud TPU API as a `Source`: what its replies mean."""

from collections.abc import Sequence
from contextlib import suppress

from tpu_tui.clock import Clock
from tpu_tui.cloud.change import Change
from tpu_tui.cloud.edit import Editable
from tpu_tui.cloud.failures import failure, from_operation
from tpu_tui.cloud.reading import Reading
from tpu_tui.cloud.shapes import parse
from tpu_tui.cloud.source import Access, Source
from tpu_tui.cloud.source import Spec as AnySpec
from tpu_tui.cloud.tpu_api import alpha, patches, replies
from tpu_tui.cloud.tpu_api.calls import Calls
from tpu_tui.cloud.tpu_api.specs import Spec, alpha_only_settings, node_body, queued_body
from tpu_tui.cloud.tpu_api.ssh_access import SshAccess
from tpu_tui.cloud.tpu_api.terms import KnownTerms, may_hide_terms
from tpu_tui.errors import CloudError, Failure
from tpu_tui.model import FLEX_START, Json, Kind, Phase, Ref, Tpu
from tpu_tui.settings import Settings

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
        return [patches.editable(resource.raw)]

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
