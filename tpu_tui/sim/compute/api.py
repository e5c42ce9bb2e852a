"""Answers one admitted request to Compute Engine."""

import re
import uuid
from collections.abc import Callable

from tpu_tui.sim.audit import Outcome
from tpu_tui.sim.compute import bodies, errors, group_calls, instance_calls, reads
from tpu_tui.sim.compute.engine import Engine
from tpu_tui.sim.compute.resources import Group, Operation, Resource, last_part, metadata_values, region_of
from tpu_tui.sim.compute.verbs import GETS, LISTS
from tpu_tui.sim.records import PROJECT_NUMBER, ApiError, Json, Request, merged
from tpu_tui.sim.tpu.reads import Reads

_LONGEST_WAIT = 2.0  # seconds; the service too may answer a wait before the operation is done
_CHANGES: dict[str, Callable[[Engine, Request, str], Operation]] = {
    "create_instance": instance_calls.create,
    "delete_instance": instance_calls.delete,
    "stop_instance": instance_calls.switch,
    "start_instance": instance_calls.switch,
    "reset_instance": instance_calls.reset,
    "set_labels": instance_calls.set_labels,
    "set_metadata": instance_calls.set_metadata,
    "set_deletion_protection": instance_calls.set_deletion_protection,
    "set_disk_auto_delete": instance_calls.set_disk_auto_delete,
    "create_disk": instance_calls.create_disk,
    "delete_disk": instance_calls.delete_disk,
    "create_template": group_calls.create_template,
    "delete_template": group_calls.delete_part,
    "create_policy": group_calls.create_policy,
    "delete_policy": group_calls.delete_part,
    "create_group": group_calls.create,
    "delete_group": group_calls.delete,
    "resize_group": group_calls.resize,
    "update_group": group_calls.update,
}
_AUDITED = {
    "create_instance": "insert",
    "delete_instance": "delete",
    "stop_instance": "stop",
    "start_instance": "start",
    "reset_instance": "reset",
    "set_labels": "setLabels",
    "set_metadata": "setMetadata",
    "set_deletion_protection": "setDeletionProtection",
    "create_group": "insert",
    "delete_group": "delete",
    "resize_group": "resize",
}


class ComputeApi:
    def __init__(self, engine: Engine, shared: Reads) -> None:
        """`shared` holds what both APIs see: the project's metadata, and the zones that are down."""
        self._engine, self._shared = engine, shared

    def linger(self, request: Request) -> None:
        """The pause of a call to an operation's `wait`. The caller must not hold the lock."""
        waits = request.account and request.verb == "compute_operation" and request.method == "POST"
        if waits and (operation := self._engine.operations.get(request.path.split("/")[-2])):
            operation.ended.wait(_LONGEST_WAIT)

    def answer(self, request: Request, project: str | None, fault: str | None) -> Json:
        path = re.sub(r"^/compute/v1/projects/[^/]+", self._engine.root, request.path)
        if request.verb == "get_image":  # images belong to other projects too
            path = request.path.removeprefix("/compute/v1/")
        else:
            self._admit(request, project, path)
        if fault == "missing" or request.verb == "compute_unknown":
            raise errors.not_found(path)
        try:
            mask = reads.parse_mask(request.query.get("fields", ""))
            return dict(reads.masked(self._dispatch(request, path, fault), mask))
        except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
            # Only the fields that matter are modelled, so one of a wrong type shows up here.
            raise errors.ComputeError(400, "invalid", f"Invalid request: {error!r}") from error

    def _admit(self, request: Request, project: str | None, path: str) -> None:
        own, zones = self._engine.cloud.project, self._engine.zones
        if project not in (own, PROJECT_NUMBER):
            raise errors.ordered("permission", project or own, request.zone)
        if request.zone in self._shared.unreachable:
            raise errors.ordered("outage", own, request.zone)
        if request.zone and request.zone not in zones:
            raise errors.ordered("zone_unavailable", own, request.zone)
        region = re.match(r"projects/[^/]+/regions/([^/]+)", path)
        if region and region[1] not in map(region_of, zones):
            raise errors.invalid("region", region[1], "Unknown region.")

    def _dispatch(self, request: Request, path: str, fault: str | None) -> Json:
        engine, shared = self._engine, self._shared
        owner = path.rpartition("/")[0]  # of a path that ends in a method's name
        match request.verb:
            case "compute_operation":
                return self._operation(path.removesuffix("/wait"), fault)
            case "list_members":
                return reads.members(engine, request, owner, engine.page_size)
            case "list_errors":
                return merged({}, {"items": engine.get(owner, Group).errors[::-1] or None})
            case "instance_attributes":
                metadata = shared.project_metadata
                return reads.guest_attributes(engine, request, owner, metadata, shared.publish_host_keys)
            case "get_image":
                image = engine.image(path).data
                return {"image": image} if "/imageFamilyViews/" in path else image
            case "compute_catalog" if last_part(path) in (request.name, request.zone):
                return reads.catalog_entry(engine, path)
            case verb if verb in (*LISTS, "compute_catalog"):
                stale = fault == "stale"
                return reads.listing(engine, request, path, stale, engine.page_size, shared.unreachable)
            case verb if verb in GETS:
                return reads.get(engine, path, fault)
        operation = self._change_once(request, path)
        operation.stuck |= fault == "stuck"
        return reads.shown(engine, operation)

    def _operation(self, path: str, fault: str | None) -> Json:
        operation = self._engine.operations.get(last_part(path))
        if operation is None or operation.path != path:  # it is found only in its own scope
            raise errors.not_found(path)
        operation.stuck |= fault == "stuck"
        if fault == "stale" and operation.earlier:
            return operation.earlier
        return reads.shown(self._engine, operation)

    def _change_once(self, request: Request, path: str) -> Operation:
        """A request id that was seen before gets its first operation again, even if that failed."""
        request_id = request.query.get("requestId")
        if request_id is None:
            return self._change(request, path)
        if not uuid.UUID(request_id).int:
            raise errors.invalid("requestId", request_id, "The zero UUID is not supported.")
        if request_id not in self._engine.by_request_id:
            operation = self._engine.by_request_id[request_id] = self._change(request, path)
            operation.update({"clientOperationId": request_id})
        return self._engine.by_request_id[request_id]

    def _change(self, request: Request, path: str) -> Operation:
        if request.verb == "set_project_metadata":
            return self._set_project_metadata(request)
        if request.verb.startswith("create_"):
            path = f"{path}/{request.name}"
        elif request.method == "POST":
            path = path.rpartition("/")[0]
        try:
            operation = _CHANGES[request.verb](self._engine, request, path)
        except ApiError as error:
            if log_outcome := self._audit(request, path):
                log_outcome(error.in_operation())
            raise
        operation.on_end = self._audit(request, path, operation.data["targetId"])
        return operation

    def _audit(self, request: Request, path: str, id: str = "") -> Outcome | None:
        if (method := _AUDITED.get(request.verb)) is None:
            return None
        agent = request.headers.get("User-Agent", "")
        return self._engine.cloud.audit.compute_call(method, path, id, request.account or "", agent)

    def _set_project_metadata(self, request: Request) -> Operation:
        body = request.body or {}
        bodies.check_metadata(body)
        if body.get("fingerprint") != self._shared.project_fingerprint:
            raise errors.stale_fingerprint()
        self._shared.project_metadata = metadata_values(body)
        project = Resource(f"{self._engine.root}/global/projects/{self._engine.cloud.project}", {})
        return instance_calls.change(self._engine, request, project, "setMetadata", lambda: None)
