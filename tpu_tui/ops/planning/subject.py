"""What an action on some rows really applies to: a TPU, or the request that owns them."""

from collections.abc import Sequence
from dataclasses import dataclass

from tpu_tui.cloud.reading import Reading
from tpu_tui.cloud.source import Spec
from tpu_tui.cloud.sources import paths_of_delete
from tpu_tui.errors import Gone, Refused
from tpu_tui.model import Kind, Phase, Ref, Tpu
from tpu_tui.ops.records.saved_specs import capture, is_dead, live_nodes
from tpu_tui.ops.records.steps import Delete, Target, require_same
from tpu_tui.ops.session import Session


@dataclass(frozen=True)
class Subject:
    resource: Reading
    nodes: list[Reading]
    spec: Spec

    @property
    def target(self) -> Target:
        tpu = self.resource.tpu
        return Target(tpu.kind, tpu.ref, tpu.id)

    @property
    def dead(self) -> bool:
        return is_dead(self.resource, self.nodes)

    @property
    def shown(self) -> Tpu:
        return self.nodes[0].tpu if len(self.nodes) == 1 else self.resource.tpu

    def deletion(self, protected: tuple[Ref, ...] = (), *, final: bool = False) -> Delete:
        self.resource.tpu.require_deletable()
        force = self.resource.tpu.is_request and not self.resource.tpu.dead
        return Delete(self.target, self.dead, protected, final, force, also=paths_of_delete(*self.resource))

    @property
    def losses(self) -> tuple[str, ...]:
        if self.dead or not self.nodes or self.resource.tpu.phase is Phase.QUEUED:
            return () if self.dead else ("Its place in the queue.",)
        return ("The boot disks, and whatever is running. Attached data disks stay.",)


def read_subject(session: Session, rows: list[Tpu], *, whole: bool) -> Subject:
    """Read afresh what these rows, which share an owner, stand for. `whole` insists on every slice."""
    first = rows[0]
    source = session.source(first.kind)
    owner = _owner(session, first)
    resource = owner or source.read(first.kind, first.ref)
    if resource is None:
        raise Gone(first.ref)
    resource.tpu.require_unmanaged()
    nodes = live_nodes(source, resource)
    current = {(reading.tpu.kind, reading.tpu.name): reading for reading in (resource, *nodes)}
    for row in rows:
        if found := current.get((row.kind, row.name)):
            require_same(Target(row.kind, row.ref, row.id), found)
        elif not resource.tpu.dead:
            raise Gone(row.ref)
    named = {row.name for row in rows}
    slices = resource.tpu.node_names if resource.tpu.being_created else [node.tpu.name for node in nodes]
    if whole and owner and (siblings := [name for name in slices if name not in named]):
        message = f"{first.name} shares the queued resource {owner.tpu.name} with {', '.join(siblings)}."
        raise Refused(message, f"Slices go together: choose all of them, or name {owner.tpu.name}.")
    return Subject(resource, nodes, capture(source, resource, nodes))


def by_owner(tpus: Sequence[Tpu]) -> list[tuple[Ref, list[Tpu]]]:
    groups: dict[tuple[Kind, Ref], list[Tpu]] = {}
    for tpu in tpus:
        kind = "queued_resource" if tpu.queued_resource else tpu.kind
        groups.setdefault((kind, Ref(tpu.zone, tpu.queued_resource or tpu.name)), []).append(tpu)
    return [(rows[0].ref, rows) for rows in groups.values()]


def _owner(session: Session, row: Tpu) -> Reading | None:
    """Its absence is confirmed, or a slice would be planned for as a node that stands alone."""
    if not row.queued_resource:
        return None
    ref = Ref(row.zone, row.queued_resource)
    return session.read("queued_resource", ref) or session.read("queued_resource", ref)
