"""The simulator as tests and the demo drive it."""

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tpu_tui.sim import by_name
from tpu_tui.sim.api import Api, HttpServer
from tpu_tui.sim.catalog import FAMILIES
from tpu_tui.sim.cloud import Cloud, find, require_node
from tpu_tui.sim.control import home_at, pointing_at
from tpu_tui.sim.faults import VERBS
from tpu_tui.sim.identity import (
    CLOUD_PLATFORM,
    COLLEAGUE,
    OWNER,
    logins_of,
    write_private,
    write_service_account,
)
from tpu_tui.sim.records import LOOPBACK, Json, merged
from tpu_tui.sim.tpu import incidents
from tpu_tui.sim.tpu.resources import Host
from tpu_tui.sim.workers import machine

if TYPE_CHECKING:
    from tpu_tui.sim.workers.pool import Workers
    from tpu_tui.sim.workers.sshd import Sshd

DEFAULT_ZONE = "us-central2-b"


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
        disk_mb: int | None = None,
    ) -> None:
        """`disk_mb` gives each worker a disk that can be filled. It needs Linux, and `unshare -rm`."""
        super().__init__(Cloud(project, pace, zones))
        self.root = root.resolve()
        self.ca_file = self.root / "ca.pem"  # written once `https_url` is used
        self.project = project
        self.events = self._cloud.events
        self.audit = self._cloud.audit
        self.removals = self._cloud.removals
        self._ssh, self._port, self._disk_mb = ssh, port, disk_mb

    def __enter__(self) -> Self:
        self.root.mkdir(parents=True, exist_ok=True)
        self.root.chmod(0o700)  # it holds keys, and the workers' homes
        with ExitStack() as started:
            if self._ssh:
                from tpu_tui.sim.workers.pool import Workers  # asyncssh is slow to import

                self._cloud.workers = Workers(self.root, self._public_keys, self._disk_mb)
                started.callback(self._cloud.workers.close)
            self._cloud.clock.start()
            started.callback(self._cloud.clock.stop)
            server = HttpServer(self._port, self._respond)
            started.callback(server.stop)
            self._started = started.pop_all()
        self.url = f"http://{LOOPBACK}:{server.port}/"
        self.env = pointing_at(self.url, self.project, OWNER, self._identity.secret, self.root)
        # With no workers, their address would lead to this machine's own sshd.
        self.env |= self._workers.settings if self._ssh else {"TPU_TUI_SSH_PORT": "9"}
        return self

    def __exit__(self, *exception: object) -> None:
        self._started.close()

    @cached_property
    def https_url(self) -> str:
        """The same routes as `url`, behind the certificate in `ca_file`."""
        from tpu_tui.sim.tls import server_context  # slow to import

        server = HttpServer(0, self._respond, server_context(self.ca_file))
        self._started.callback(server.stop)
        return f"https://{LOOPBACK}:{server.port}/"

    def env_of(self, account: str = COLLEAGUE) -> dict[str, str]:
        """Another person's shell: their account, token, SSH login, and the folders for our files."""
        home, logins = self.root / "people" / account, logins_of(account)
        with self._lock:
            env = self.env | pointing_at(
                self.url, self.project, account, self._identity.token_of(account), home
            )
            if self._ssh:
                self._workers.guests.update(logins)
        return env | {"TPU_TUI_SSH_USER": logins[0]} | home_at(home)

    def add_node(
        self,
        name: str,
        zone: str = DEFAULT_ZONE,
        type: str = "v4-8",
        state: str | int | None = "READY",
        **api_fields: Any,
    ) -> Json:
        with self._lock:
            node = incidents.add_node(self._cloud, name, zone, type, api_fields | {"state": state})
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
        spec: Json = {"tpu": {"nodeSpec": [naming | {"node": incidents.node_spec(type, node or {})}]}}
        if spot:
            spec["spot"] = {}
        with self._lock:
            queued = incidents.add_queued(self._cloud, name, zone, spec, state)
            queued.update(copy.deepcopy(api_fields))
            if state == "ACTIVE":
                incidents.add_nodes_of(self._cloud, queued, node or {})
            return copy.deepcopy(queued.data)

    def node(self, name: str, zone: str | None = None) -> Json | None:
        with self._lock:
            found = find(self._cloud.nodes, name, zone)
            return copy.deepcopy(found.data) if found else None

    def nodes(self) -> list[Json]:
        with self._lock:
            return [copy.deepcopy(node.data) for node in self._cloud.nodes.values()]

    def queued(self, name: str, zone: str | None = None) -> Json | None:
        with self._lock:
            found = find(self._cloud.queued, name, zone)
            return copy.deepcopy(found.data) if found else None

    def update_node(self, name: str, zone: str | None = None, **api_fields: Any) -> None:
        with self._lock:
            incidents.edit(self._cloud, require_node(self._cloud, name, zone), api_fields)

    def remove_node(self, name: str, zone: str | None = None) -> None:
        with self._lock:
            incidents.vanish(self._cloud, require_node(self._cloud, name, zone))

    def preempt(
        self, name: str, zone: str | None = None, outcome: str = "PREEMPTED", graceful: bool = False
    ) -> None:
        """`outcome` is PREEMPTED, TERMINATED or "gone". In Compute Engine, the first follows a VM's settings.

        If it is graceful, the workers' processes get SIGTERM, and the node stays READY for a moment.
        """
        with self._lock:
            by_name.preempt(self.compute, by_name.target(self.compute, name, zone), outcome, graceful)

    def reboot(self, name: str, zone: str | None = None) -> None:
        """RESTARTING, then READY with the same id and disks. The workers' processes are killed."""
        with self._lock:
            by_name.reboot(self.compute, by_name.target(self.compute, name, zone))

    def end_flex_start(self, name: str, zone: str | None = None) -> None:
        """Its time is up: the VMs are deleted, and a request is left SUSPENDED, or a slice FAILED."""
        with self._lock:
            by_name.end_flex_start(self.compute, by_name.target(self.compute, name, zone))

    def set_quota(self, metric: str, limit: int, place: str | None = None) -> None:
        """The cores of "tpu-v6e" or the like in a zone or a region, else in any zone. -1 is no limit."""
        with self._lock:
            self._cloud.quotas.set(metric, limit, place)

    def stockout(self, zone: str, type: str = "", *, over: bool = False) -> None:
        """Creates there fail and requests wait, in both APIs. `type` is such as "v6e-8" or "v6e"."""
        with self._lock:
            incidents.stockout(self._cloud, zone, type, over)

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
        """Make the next `times` calls that fit fail; with None, all until `clear_faults`.

        With no verb it spares Compute Engine, and with the verb "compute" it strikes only that.
        The same goes for Cloud Storage, and "storage".
        """
        with self._lock:
            self._cloud.faults.add(fault, verb, name, zone, times, in_operation)

    def clear_faults(self, name: str | None = None) -> None:
        """All of them, or those that were ordered for this name."""
        with self._lock:
            faults = self._cloud.faults
            faults.orders = [order for order in faults.orders if name not in (None, order.name)]

    @contextmanager
    def hold(self, verb: str, zone: str = "") -> Iterator[None]:
        """Keep operations of this verb unfinished; "queue" keeps requests, slices and flex-starts waiting.

        "suspending", "preempt" and "reboot" keep those from reaching their last state.
        A `zone` narrows "queue", a create, and the Cloud TPU API's other changes.
        """
        if verb not in (*VERBS, "queue", "suspending", "preempt", "reboot"):
            raise ValueError(f"unknown verb {verb!r}")
        self._cloud.clock.holds.append(held := f"{verb} {zone}".strip())
        try:
            yield
        finally:
            self._cloud.clock.holds.remove(held)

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
        """The same with --impersonate-service-account, for the login in the file `source`.

        google-auth takes only an https address here, so the client must trust `ca_file`.
        """
        route = f"iamcredentials/v1/projects/-/serviceAccounts/{account}:generateAccessToken"
        login = {
            "type": "impersonated_service_account",
            "service_account_impersonation_url": f"{self.https_url}{route}",
            "source_credentials": json.loads(source.read_text()),
            "delegates": [],
        }
        return write_private(self.root / f"as-{account}.json", login)

    def token(self, account: str = OWNER, scopes: Sequence[str] = (CLOUD_PLATFORM,)) -> str:
        """An access token that lasts until `expire_tokens`."""
        return str(self._identity.issue_token(account, scopes)["access_token"])

    def expire_tokens(self) -> None:
        self._identity.issued_tokens.clear()

    def worker_home(self, name: str, worker: int, zone: str | None = None, account: str = OWNER) -> Path:
        with self._lock:
            return self._sshd(name, worker, zone).machine.home_of(logins_of(account)[0])

    def fill_disk(self, name: str, worker: int, zone: str | None = None) -> None:
        """Writes there fail with ENOSPC until `free_disk`, or until the worker removes files of its own."""
        with self._lock:
            machine.fill_disk(self._sshd(name, worker, zone).machine.disk)

    def free_disk(self, name: str, worker: int, zone: str | None = None) -> None:
        with self._lock:
            machine.free_disk(self._sshd(name, worker, zone).machine.disk)

    def drop_connections(self) -> None:
        """Cut every SSH connection. What the workers are running goes on."""
        with self._lock:
            self._workers.drop_connections()

    def rotate_host_key(self, name: str, worker: int, zone: str | None = None, publish: bool = True) -> None:
        """Without `publish`, guest attributes keep the old key, as if an impostor answered."""
        with self._lock:
            self._sshd(name, worker, zone).rotate_host_key(publish)

    @property
    def _workers(self) -> "Workers":
        if self._cloud.workers is None:
            raise RuntimeError("this simulator was started without ssh=True")
        return self._cloud.workers

    def _sshd(self, name: str, worker: int, zone: str | None) -> "Sshd":
        host, index = by_name.worker(self.compute, name, zone, worker)
        return self._workers.of(host)[index]

    def _public_keys(self, host: Host, user: str) -> list[str]:
        return self._identity.public_keys(user, host.metadata, self.project_metadata)
