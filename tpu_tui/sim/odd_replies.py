"""Replies that do not come from a well service: a portal's page, JSON of the wrong shape, a mix-up."""

import json
from collections.abc import Iterable

from tpu_tui.sim.records import Json, Reply
from tpu_tui.sim.resources import Resource

PORTAL = Reply(
    200,
    "<!DOCTYPE html><html><head><title>Guest Wi-Fi</title></head>"
    '<body><h1>Sign in to continue</h1><form action="/login"></form></body></html>',
    content_type="text/html; charset=UTF-8",
)
_LISTS: tuple[str, ...] = (
    "nodes",
    "queuedResources",
    "locations",
    "acceleratorTypes",
    "runtimeVersions",
    "guestAttributes",
)
_LISTS += ("items", "managedInstances", "metrics")
_SHAPES: tuple[object, ...] = (
    [],
    {},
    {"name": 7, "state": [], "done": "yes", "error": "none", "access_token": 7} | dict.fromkeys(_LISTS, "x"),
    None,
    {"name": None, "done": True, "error": {"code": "8", "message": []}} | {key: [7] for key in _LISTS},
    "ok",
)
MISSHAPEN = tuple(Reply(200, json.dumps(shape)) for shape in _SHAPES)


def other_than(path: str, resources: Iterable[Resource]) -> Json:
    """Some other resource of the same kind, which is made up if there is none."""
    for resource in resources:
        if resource.path != path:
            return dict(json.loads(resource.encoded()))
    parent = path.rpartition("/")[0]
    name = f"{parent}/someone-elses"
    if parent.endswith("/queuedResources"):
        return {"name": name, "state": {"state": "SUSPENDED"}}
    return {"name": name, "id": "1000000000000000001", "acceleratorType": "v4-8", "state": "PREEMPTED"}
