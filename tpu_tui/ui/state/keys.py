"""What a row or a job's task is about. A name alone does not say: a node and a queued resource can
share one, and two requests can ask for the same node."""

from typing import TYPE_CHECKING, NamedTuple

from tpu_tui.model import Key, Kind, Ref, Scope, Tpu

if TYPE_CHECKING:  # the first frame needs no job
    from tpu_tui.ops.records.plan import Plan, Task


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
    return (request,) if tpu.is_request else (request, own)  # a stand-in bears its node's name


def task_keys(plan: "Plan", task: "Task") -> set[Key]:
    from tpu_tui.ops.records.steps import WaitReady

    if keys := plan.keys(task):
        return keys
    # It only waits, for a TPU that already existed.
    requests = [step.queue for step in task.steps if isinstance(step, WaitReady) and step.queue]
    if requests:
        return {Key(plan.scope, "queued_resource", Ref(task.ref.zone, name)) for name in requests}
    kinds: list[Kind] = [step.kind for step in task.steps if isinstance(step, WaitReady)] or ["node"]
    return {Key(plan.scope, kinds[0], ref) for ref in task.claims}


def feed_key(scope: Scope, tpu: Tpu) -> FeedKey:
    if not tpu.is_request:
        return FeedKey(Key(scope, tpu.kind, tpu.ref), tpu.queued_resource)
    request = tpu.queued_resource or tpu.name
    if len(tpu.node_names) == 1:
        return FeedKey(Key(scope, "node", Ref(tpu.zone, tpu.node_names[0])), request)
    return FeedKey(Key(scope, tpu.kind, tpu.ref), request)
