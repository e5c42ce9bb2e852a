"""Compute Engine as a `Source`."""

from collections.abc import Sequence

from tpu_tui.clock import Clock
from tpu_tui.cloud.changes import Change, Editable
from tpu_tui.cloud.compute import machines, reader, replies, vms, writer
from tpu_tui.cloud.compute.client import Client
from tpu_tui.cloud.compute.reader import EXPIRY, PREEMPTION, Reader
from tpu_tui.cloud.compute.specs import ComputeSpec
from tpu_tui.cloud.compute.vms import last, scope_of
from tpu_tui.cloud.compute.writer import SshAccess, Writer
from tpu_tui.cloud.failures import SUMMARY_CODE, failure
from tpu_tui.cloud.http import Http
from tpu_tui.cloud.shapes import Reading
from tpu_tui.cloud.source import Access, Operation, Source, Spec
from tpu_tui.errors import CloudError, Failure, Refused
from tpu_tui.model import Kind, Phase, Ref, Tpu, split_type
from tpu_tui.settings import Settings
from tpu_tui.text import natural_key


class Compute(Source):
    kinds: tuple[Kind, ...] = ("instance", "slice")
    renewed = "IP addresses that are not static, host keys, the names of a slice's VMs"
    editable_parts = ("labels", "metadata")

    def __init__(self, settings: Settings, http: Http, clock: Clock) -> None:
        self.settings = settings
        self.project = settings.require_project()
        self._client = Client(settings, http, clock)
        self._reader = Reader(self._client)
        self._writer = Writer(self._client, self._reader)

    def survey(self) -> tuple[list[Tpu], set[str]]:
        """Every TPU, and the zones and regions that did not answer.

        Its kinds can only be told apart by listing them together.
        """
        return self._reader.survey()

    def zones(self) -> list[str]:
        offered, _ = self._client.everywhere("machineTypes", "name,selfLink", machines.NAME_FILTER)
        usable = [each for each in offered if machines.types_made_of({str(each.get("name"))})]
        return sorted({last(scope_of(str(each.get("selfLink")))) for each in usable})

    def accelerator_types(self, zone: str) -> list[str]:
        offered = self._client.items(
            f"zones/{zone}/machineTypes", {"fields": "kind,nextPageToken,items/name"}
        )
        return sorted(machines.types_made_of({str(each.get("name")) for each in offered}), key=natural_key)

    def runtime_versions(self, zone: str) -> list[str]:
        return sorted({family.image for family in machines.FAMILIES.values()})

    def offers_unlisted(self, zone: str, type_or_runtime: str) -> bool:
        family, size = split_type(type_or_runtime)
        if size and family in machines.FAMILIES:  # a slice of an unusual shape is made of the usual machines
            return any(split_type(each)[0] == family for each in self.accelerator_types(zone))
        return self._client.surely(machines.image_path(type_or_runtime), replies.NAMED) is not None

    def read(self, kind: Kind, ref: Ref) -> Reading | None:
        return self._reader.slice(ref) if kind == "slice" else self._reader.instance(ref)

    def members(self, resource: Reading) -> list[Reading]:
        return [resource]

    def capture(
        self, resource: Reading, members: Sequence[Reading], asked: Spec | None, *, sure: bool
    ) -> Spec:
        if resource.tpu.kind == "slice":
            return reader.spec_of_slice(self._client, resource, sure=sure)
        own = asked if isinstance(asked, ComputeSpec) else None
        return reader.spec_of_instance(self._client, resource, own, sure=sure)

    def editable(self, resource: Reading) -> list[Editable]:
        held = vms.members_of(resource.raw) or [resource.raw["template"].get("properties", {})]
        return [Editable(vm.get("labels", {}), vms.metadata_of(vm)) for vm in held]

    def begin(self, change: Change) -> str:
        if change.verb == "create":
            return self._writer.create(change)
        if change.verb not in ("delete", "update"):
            raise Refused(f"Compute Engine cannot {change.verb} a TPU.")
        try:
            found = self.read(change.kind, change.ref)
        except CloudError:  # one refused read must not pass for a refusal of the change
            found = self.read(change.kind, change.ref)
        if found is None or change.target_id not in ("", found.tpu.id):
            raise failure(Failure.NOT_FOUND, str(change.ref), self.project)
        if change.verb == "update":
            return writer.apply_edit(self._client, found.tpu, change.edit)
        return self._writer.delete(found, change.token)

    def poll(self, operation: str, *, creating: bool) -> Operation:
        return self._client.poll(operation, creating=creating)

    def can_delete(self, tpu: Tpu) -> bool:
        return True

    def why_dead(self, resource: Reading) -> CloudError:
        tpu = resource.tpu
        detail = f"{tpu.name} was {tpu.state} as soon as it was created. {tpu.detail}"
        known = self._client.recognised(replies.errors_of(resource.raw)) if tpu.kind == "slice" else None
        return known or failure(Failure.STOCKOUT, detail, self.project)

    def obstacle(self, resource: Reading) -> CloudError | None:
        if resource.tpu.kind != "slice" or resource.tpu.phase is not Phase.QUEUED:
            return None
        errors = replies.errors_of(resource.raw)
        if all(error.get("code") == SUMMARY_CODE for error in errors):  # a lack of quota is only logged
            errors += self._reader.latest_errors(resource.raw)
        return self._client.recognised(errors)  # for an error that we do not know, it keeps its place

    def tidy(self, kind: Kind, ref: Ref) -> None:
        if kind == "slice":
            self._writer.tidy(ref)

    def was_preempted(self, tpu: Tpu) -> bool | None:
        if tpu.kind == "slice":  # Google takes its VMs, and never its group
            return False
        done = {each.get("operationType") for each in self._reader.operations(tpu.zone, "targetId", tpu.id)}
        if done & {"delete", EXPIRY}:
            return False
        return True if PREEMPTION in done else None

    def access(self) -> Access:
        return SshAccess(self._client)
