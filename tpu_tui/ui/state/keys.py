"""What a row or a job's task is about. A name alone does not say: a node and a queued resource can
share one, and two requests can ask for the same node."""

from typing import NamedTuple

from tpu_tui.model import Key, Ref, Scope, Tpu
from tpu_tui.ops.records.plan import Create, Delete, Power, Task, WaitReady, Watch


class FeedKey(NamedTuple):
    """A node, with the request that provides it. Its log is the same one before and after it exists."""

    tpu: Key
    request: str


def row_keys(scope: Scope, tpu: Tpu) -> tuple[Key, ...]:
    """A job is about a row if it is about any of these."""
    own = Key(scope, tpu.kind, tpu.ref)
    if not tpu.queued_resource:
        return (own,)
    request = Key(scope, "queued_resource", Ref(tpu.zone, tpu.queued_resource))
    return (request, own) if tpu.kind == "node" else (request,)  # a stand-in bears its node's name


def task_keys(scope: Scope, task: Task) -> set[Key]:
    keys = set()
    for step in task.steps:
        if isinstance(step, Delete | Power | Watch):
            keys.add(Key(scope, step.target.kind, step.target.ref))
        elif isinstance(step, Create):
            keys.update(Key(scope, spec.kind, spec.ref) for spec in step.specs)
        elif isinstance(step, WaitReady) and step.queue:
            keys.add(Key(scope, "queued_resource", Ref(task.ref.zone, step.queue)))
    return keys or {Key(scope, "node", ref) for ref in task.claims}


def feed_key(scope: Scope, tpu: Tpu) -> FeedKey:
    if tpu.kind == "node":
        return FeedKey(Key(scope, "node", tpu.ref), tpu.queued_resource)
    request = tpu.queued_resource or tpu.name
    if len(tpu.node_names) == 1:
        return FeedKey(Key(scope, "node", Ref(tpu.zone, tpu.node_names[0])), request)
    return FeedKey(Key(scope, tpu.kind, tpu.ref), request)
