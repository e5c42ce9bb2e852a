"""The simulator as tests and the demo drive it."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tpu_tui.sim import schema
from tpu_tui.sim.api import Api
from tpu_tui.sim.catalog import FAMILIES, shape_of
from tpu_tui.sim.cloud import EVERY_FAMILY, Cloud
from tpu_tui.sim.environment import pointing_at
from tpu_tui.sim.faults import VERBS, error_for
from tpu_tui.sim.http_server import HttpServer
from tpu_tui.sim.identity import CLOUD_PLATFORM, OWNER, write_service_account
from tpu_tui.sim.key_files import write_private
from tpu_tui.sim.queued_calls import suspend
from tpu_tui.sim.records import LOOPBACK, Json, merged
from tpu_tui.sim.resources import Node, Resource

if TYPE_CHECKING:
    from tpu_tui.sim.workers import Workers

DEFAULT_ZONE = "us-central2-b"
R = TypeVar("R", bound=Resource)


class Simulator(Api):
    """Serves while it is entered, on threads of its own. Any thread may call it."""

    url: str
    env: dict[str, str]

    def __init__(
        self,
        root: Path,
        *,
        project: str = "demo-project",
        pace: float = 0.0,
        ssh: bool = False,
        zones: list[str] | None = None,
        port: int = 0,
    ) -> None:
        super().__init__(Cloud(project, pace, zones))
        self.root = root.resolve()
        self.project = project
        self.events = self._cloud.events
        self._ssh, self._port = ssh, port

    def __enter__(self) -> Self:
        self.root.mkdir(parents=True, exist_ok=True)
        self.root.chmod(0o700)  # it holds keys, and the workers' homes
        with ExitStack() as started:
            if self._ssh:
                from tpu_tui.sim.workers import Workers  # asyncssh is slow to import

                self._cloud.workers = Workers(self.root, self._public_keys)
                started.callback(self._cloud.workers.close)
            self._cloud.clock.start()
            started.callback(self._cloud.clock.stop)
            server = HttpServer(self._port, self._respond)
            started.callback(server.stop)
            self._started = started.pop_all()
        self.url = f"http://{LOOPBACK}:{server.port}/"
        self.env = pointing_at(self.url, self.project, self._identity.secret, self.root)
        if self._ssh:
            self.env |= self._workers.settings
        return self

    def __exit__(self, *exception: object) -> None:
        self._started.close()

    def add_node(
        self,
        name: str,
        zone: str = DEFAULT_ZONE,
        type: str = "v4-8",
        state: str | int | None = "READY",
        **api_fields: Any,
    ) -> Json:
        with self._lock:
            self._make_room(self._cloud.nodes, name, zone)
            node = self._cloud.add_node(zone, name, _node_spec(type, api_fields))
            self._edit(node, _beyond_spec(api_fields) | {"state": state})
            return copy.deepcopy(node.data)

    def add_queued(
        self,
        name: str,
        zone: str = DEFAULT_ZONE,
        type: str = "v4-8",
        state: str | int = "ACTIVE",
        spot: bool = False,
        node_count: int = 1,
        node_id: str | None = None,
        node: Json | None = None,
        **api_fields: Any,
    ) -> Json:
        slices = {"nodeCount": node_count, "nodeIdPrefix": node_id or name}
        naming: Json = {"multisliceParams": slices} if node_count > 1 else {"nodeId": node_id or name}
        spec: Json = {"tpu": {"nodeSpec": [naming | {"node": _node_spec(type, node or {})}]}}
        with self._lock:
            self._make_room(self._cloud.queued, name, zone)
            queued = self._cloud.add_queued(zone, name, spec | ({"spot": {}} if spot else {}))
            queued.set_state(
                state,
                "SERVICE" if state in ("SUSPENDING", "SUSPENDED") else None,
                error_for("stockout", self.project, zone) if state == "FAILED" else None,
            )
            queued.update(copy.deepcopy(api_fields))
            if state == "ACTIVE":
                for added in self._cloud.add_nodes_of(queued):
                    self._edit(added, {"state": "READY"} | _beyond_spec(node or {}))
            return copy.deepcopy(queued.data)

    def node(self, name: str, zone: str | None = None) -> Json | None:
        with self._lock:
            found = _find(self._cloud.nodes, name, zone)
            return copy.deepcopy(found.data) if found else None

    def nodes(self) -> list[Json]:
        with self._lock:
            return [copy.deepcopy(node.data) for node in self._cloud.nodes.values()]

    def queued(self, name: str, zone: str | None = None) -> Json | None:
        with self._lock:
            found = _find(self._cloud.queued, name, zone)
            return copy.deepcopy(found.data) if found else None

    def update_node(self, name: str, zone: str | None = None, **api_fields: Any) -> None:
        with self._lock:
            self._edit(self._node(name, zone), api_fields)

    def remove_node(self, name: str, zone: str | None = None) -> None:
        with self._lock:
            node = self._node(name, zone)
            self._cloud.interrupt(node)
            self._cloud.remove_node(node)
            if node.owner:
                for _ in suspend(self._cloud, node.owner, "USER", holds=()):
                    pass  # skips each wait

    def preempt(self, name: str, zone: str | None = None, outcome: str = "PREEMPTED") -> None:
        """`name` is a node's or a queued resource's; `outcome` is PREEMPTED, TERMINATED or "gone"."""
        cloud = self._cloud
        with self._lock:
            node = _find(cloud.nodes, name, zone)
            if owner := node.owner if node else _find(cloud.queued, name, zone):
                cloud.clock.advance(suspend(cloud, owner, "SERVICE"))
                return
            node = self._node(name, zone)
            if node.state != "DELETING":
                cloud.interrupt(node, error_for("preempted_during_create", self.project, node.zone))
                if outcome == "gone":
                    cloud.remove_node(node)
                else:
                    cloud.set_state(node, outcome)

    def offer(self, zone: str, *families: str) -> None:
        """Open a zone, with just these accelerator families, such as "v4"."""
        if unknown := set(families) - set(FAMILIES):
            raise ValueError(f"unknown families {sorted(unknown)}")
        with self._lock:
            self._cloud.zones[zone] = families

    def fail(
        self,
        fault: str,
        verb: str | None = None,
        *,
        name: str | None = None,
        zone: str | None = None,
        times: int | None = 1,
        in_operation: bool = False,
    ) -> None:
        """Make the next `times` calls that fit fail; with None, all until `clear_faults`."""
        with self._lock:
            self._cloud.faults.add(fault, verb, name, zone, times, in_operation)

    def clear_faults(self) -> None:
        with self._lock:
            self._cloud.faults.orders.clear()

    @contextmanager
    def hold(self, verb: str) -> Iterator[None]:
        """Keep operations of this verb unfinished; "queue" keeps queued resources waiting.

        "suspending", "preempt" and "reboot" keep those from reaching their last state.
        """
        if verb not in (*VERBS, "queue", "suspending", "preempt", "reboot"):
            raise ValueError(f"unknown verb {verb!r}")
        self._cloud.clock.holds.append(verb)
        try:
            yield
        finally:
            self._cloud.clock.holds.remove(verb)

    def service_account_file(self) -> Path:
        path = self.root / "service-account.json"
        with self._lock:
            write_service_account(path, self.project, f"{self.url}token", self._identity.key_files)
        return path

    def user_file(self, account: str = "user@example.com", quota_project: str | None = None) -> Path:
        """What `gcloud auth application-default login` writes."""
        login = self._identity.key_files.user(account, f"{self.url}token")
        return write_private(
            self.root / f"{account}.json", merged(login, {"quota_project_id": quota_project})
        )

    def impersonation_file(self, account: str, source: Path) -> Path:
        """The same with --impersonate-service-account, for the login in the file `source`."""
        route = f"iamcredentials/v1/projects/-/serviceAccounts/{account}:generateAccessToken"
        login = {
            "type": "impersonated_service_account",
            "service_account_impersonation_url": f"{self.url}{route}",
            "source_credentials": json.loads(source.read_text()),
            "delegates": [],
        }
        return write_private(self.root / f"as-{account}.json", login)

    def token(self, account: str = OWNER, scopes: Sequence[str] = (CLOUD_PLATFORM,)) -> str:
        """An access token that lasts until `expire_tokens`."""
        return str(self._identity.issue_token(account, scopes)["access_token"])

    def expire_tokens(self) -> None:
        self._identity.issued_tokens.clear()

    def worker_home(self, name: str, worker: int, zone: str | None = None) -> Path:
        with self._lock:
            return self._workers.of(self._node(name, zone))[worker].machine.home

    def drop_connections(self) -> None:
        """Cut every SSH connection. What the workers are running goes on."""
        with self._lock:
            self._workers.drop_connections()

    def rotate_host_key(self, name: str, worker: int, zone: str | None = None, publish: bool = True) -> None:
        """Without `publish`, guest attributes keep the old key, as if an impostor answered."""
        with self._lock:
            self._workers.of(self._node(name, zone))[worker].rotate_host_key(publish)

    @property
    def _workers(self) -> "Workers":
        if self._cloud.workers is None:
            raise RuntimeError("this simulator was started without ssh=True")
        return self._cloud.workers

    def _public_keys(self, node: Node, user: str) -> list[str]:
        return self._identity.public_keys(user, node.data.get("metadata", {}), self.project_metadata)

    def _node(self, name: str, zone: str | None) -> Node:
        if (node := _find(self._cloud.nodes, name, zone)) is None:
            raise KeyError(f"no node is named {name}")
        return node

    def _make_room(self, resources: Mapping[tuple[str, str], Resource], name: str, zone: str) -> None:
        if (zone, name) in resources:
            raise ValueError(f"{zone} already has {name}")
        self._cloud.zones.setdefault(zone, EVERY_FAMILY)

    def _edit(self, node: Node, fields: Json) -> None:
        changes = dict.fromkeys(fields) | schema.stored(copy.deepcopy(fields), schema.NODE)
        node.own_endpoints |= "networkEndpoints" in changes
        if "state" in changes:
            self._cloud.set_state(node, changes["state"])
        node.update(changes)
        self._cloud.refresh_endpoints(node)


def _find(resources: Mapping[tuple[str, str], R], name: str, zone: str | None) -> R | None:
    if zone:
        return resources.get((zone, name))
    found = [resource for resource in resources.values() if resource.name == name]
    if len(found) > 1:
        raise ValueError(f"{name} exists in several zones; say which")
    return found[0] if found else None


def _node_spec(accelerator_type: str, fields: Json) -> Json:
    """What gcloud would have sent, with `fields` on top."""
    spec: Json = {"acceleratorType": accelerator_type}
    shape = shape_of(spec)
    spec["runtimeVersion"] = shape.family.runtime if shape else "tpu-ubuntu2204-base"
    if "networkConfigs" not in fields:
        spec["networkConfig"] = {"network": "default", "enableExternalIps": True}
    return dict(schema.stored(merged(spec, copy.deepcopy(schema.settable(fields))), schema.NODE))


def _beyond_spec(fields: Json) -> Json:
    """What no create could ask for: output-only fields, and the removal of a field."""
    settable = schema.settable(fields)
    return {key: value for key, value in fields.items() if value is None or key not in settable}
