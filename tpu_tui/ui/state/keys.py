"""What a row or a job's task is about. A name alone does not say: a node and a queued resource can
share one, and two requests can ask for the same node."""

from typing import NamedTuple

from tpu_tui.model import Key, Ref, Scope, Tpu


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


def feed_key(scope: Scope, tpu: Tpu) -> FeedKey:
    if not tpu.is_request:
        return FeedKey(Key(scope, tpu.kind, tpu.ref), tpu.queued_resource)
    request = tpu.queued_resource or tpu.name
    if len(tpu.node_names) == 1:
        return FeedKey(Key(scope, "node", Ref(tpu.zone, tpu.node_names[0])), request)
    return FeedKey(Key(scope, tpu.kind, tpu.ref), request)
