"""The Cloud TPU API as a `Source`: what its replies mean."""

from collections.abc import Sequence

from tpu_tui.cloud.failures import failure, from_operation
from tpu_tui.cloud.reading import Reading as Reading
from tpu_tui.cloud.source import Access, Operation, Source
from tpu_tui.cloud.source import Spec as AnySpec
from tpu_tui.cloud.tpu_api.calls import Calls
from tpu_tui.cloud.tpu_api.changes import Change
from tpu_tui.cloud.tpu_api.specs import Spec, alpha_only_settings, node_body, queued_body
from tpu_tui.cloud.tpu_api.ssh_access import SshAccess
from tpu_tui.errors import CloudError, Failure
from tpu_tui.model import Kind, Phase, Ref, Tpu

# A queued resource refuses a delete in these states, even with force.
_UNSETTLED = ("CREATING", "PROVISIONING", "SUSPENDING")
_INTERNAL = 13


class Cloud(Calls, Source):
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
        return Spec(tpu.kind, tpu.zone, tpu.name, body, (*unsupported, *self._alpha_only(tpu, sure)))

    def begin(self, change: Change) -> str:
        return str(self.send(change)["name"])

    def poll(self, operation: str, *, creating: bool) -> Operation:
        state = self.operation(operation)
        if "error" in state:
            return Operation(error=from_operation(state["error"], self.project, creating=creating))
        result = dict(state.get("response", {}))
        return Operation(bool(state.get("done")), created_id=str(result.get("id", "")), result=result)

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

    def _alpha_only(self, tpu: Tpu, sure: bool, tries: int = 2) -> list[str]:
        try:
            return list(alpha_only_settings(self.alpha_view(tpu.kind, tpu.ref)))
        except CloudError as error:
            if error.passing:
                raise
            if tries > 1:
                return self._alpha_only(tpu, sure, tries - 1)
            if error.kind is Failure.NOT_FOUND and self.read(tpu.kind, tpu.ref) is None:
                return []
            if sure:
                raise
            return [f"any setting that only v2alpha1 shows ({error.message})"]
