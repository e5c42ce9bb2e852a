"""Serves HTTP, and answers each request."""

import itertools
import json
import socket
import socketserver
import ssl
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from email.message import Message
from http.client import responses
from http.server import BaseHTTPRequestHandler
from typing import Any

from tpu_tui.sim import control, faults, routes
from tpu_tui.sim.cloud import Cloud
from tpu_tui.sim.compute import errors as compute_errors
from tpu_tui.sim.compute.api import ComputeApi
from tpu_tui.sim.compute.console import Console
from tpu_tui.sim.compute.verbs import VERBS as COMPUTE_VERBS
from tpu_tui.sim.faults import ODD, error_for
from tpu_tui.sim.identity import Identity
from tpu_tui.sim.records import (
    LOOPBACK,
    PROJECT_NUMBER,
    ApiError,
    Json,
    Reply,
    Request,
    TokenRefused,
    invalid,
    not_found,
)
from tpu_tui.sim.storage import api as storage_api
from tpu_tui.sim.storage.verbs import VERBS as STORAGE_VERBS
from tpu_tui.sim.tpu import node_calls, queued_calls, quotas
from tpu_tui.sim.tpu.reads import Reads

# Answers one request: credentials, faults, then the read or the change.


_KEPT_REQUESTS = 100_000
_CHANGES = {
    "create": node_calls.create,
    "delete": node_calls.delete,
    "start": node_calls.start,
    "stop": node_calls.stop,
    "patch": node_calls.patch,
    "create_queued": queued_calls.create,
    "delete_queued": queued_calls.delete,
}


class Api(Reads):
    """Its public attributes may be changed at any time."""

    def __init__(self, cloud: Cloud) -> None:
        super().__init__(cloud)
        self.requests: list[Request] = []
        self.on_request: Callable[[Request, str], object] | None = None
        self.latency = 0.0
        self.wildcard = True
        self.api_disabled_in: set[str] = set()  # projects; a call counts against its quota project
        self.compute = Console(cloud)
        self._compute_api = ComputeApi(self.compute, self)
        self._lock = cloud.clock.lock
        self.storage = storage_api.Storage(self._lock)
        self._identity = Identity()
        self._misshapen = itertools.cycle(faults.MISSHAPEN)

    def _respond(self, method: str, target: str, headers: Message, payload: bytes) -> Reply | None:
        """None means that the connection closes with no reply."""
        request, project = routes.parse(method, target, headers, payload)
        with self._lock:
            request = replace(request, account=self._identity.account_of(request))
            if request.verb == "operation" and (operation := self._cloud.operations.get(request.name or "")):
                request = replace(request, name=operation.target_name)
            if request.verb == "compute_operation" and request.name in self.compute.operations:
                request = replace(request, name=self.compute.operations[request.name].target_name)
            self.requests.append(request)
            del self.requests[:-_KEPT_REQUESTS]
        if hook := self.on_request:
            hook(request, "before")
        time.sleep(self.latency)
        self._compute_api.linger(request)
        with self._lock:
            # A stranger cannot use up a fault.
            fault = self._cloud.faults.take(request, in_operation=False) if request.account else None
            reply = self._reply_with(fault, request, project, payload)
        if hook := self.on_request:
            hook(request, "after")
        return reply

    def _reply_with(
        self, fault: str | None, request: Request, project: str | None, payload: bytes
    ) -> Reply | None:
        if fault == "lost_request":
            return None
        if fault == "foreign":
            return faults.PORTAL
        reply = self._reply(request, project, fault, payload)
        match fault:
            case "lost_reply":
                return None
            case "misshapen":
                return next(self._misshapen)
            case "hang" | "trickle" | "trickle_headers":
                return reply._replace(delivery=fault)
        return reply

    def _reply(self, request: Request, project: str | None, fault: str | None, payload: bytes) -> Reply:
        try:
            if request.verb == "token" and fault == "unauthenticated":
                raise TokenRefused("invalid_grant", "Token has been expired or revoked.")
            if fault and fault not in ODD:
                raise _refusal(fault, request, project or self._cloud.project)
            if request.verb != "token":
                self._admit(request, project)
            if request.verb in STORAGE_VERBS:
                return self.storage.answer(request, payload, fault)
            if request.verb in COMPUTE_VERBS:
                answer: Json | str = self._compute_api.answer(request, project, fault)
            else:
                answer = self._answer(request, fault)
        except TokenRefused as refusal:
            return Reply(400, json.dumps(refusal.body))
        except ApiError as error:
            return Reply(error.http_code, json.dumps(error.on_call()))
        return Reply(200, answer if isinstance(answer, str) else json.dumps(answer))

    def _admit(self, request: Request, project: str | None) -> None:
        def refusal(fault: str, about: str | None = project) -> ApiError:
            return _refusal(fault, request, about or self._cloud.project)

        authorization = request.headers.get("Authorization", "")
        if not self._identity.accepts(authorization):
            raise refusal("unauthenticated")
        if not self._identity.has_scope(authorization, request.verb):
            raise refusal("insufficient_scopes")
        if request.verb in COMPUTE_VERBS:
            return  # it has zones and projects of its own
        quota_project = request.headers.get("X-Goog-User-Project", project)
        if request.path.startswith(("/v1/", "/v2")) and quota_project in self.api_disabled_in:
            raise refusal("api_disabled", quota_project)
        if project not in (None, self._cloud.project, PROJECT_NUMBER):
            raise refusal("permission")
        if request.zone == "-":
            if not (self.wildcard and request.verb in ("list", "list_queued")):
                raise invalid("Invalid location '-': this call needs a zone.")
        elif request.zone in self.unreachable:
            raise refusal("outage")
        elif request.zone and request.zone not in self._cloud.zones:
            raise refusal("zone_unavailable")

    def _answer(self, request: Request, fault: str | None) -> Json | str:
        cloud, zone, name, body = self._cloud, request.zone or "", request.name or "", request.body or {}
        collection = "queuedResources" if request.verb.endswith("_queued") else "nodes"
        match request.verb:
            case _ if fault == "missing":
                pass
            case verb if verb in _CHANGES:
                log_outcome = cloud.audit.tpu_call(request, f"{cloud.location(zone)}/{collection}/{name}")
                try:
                    begun = _CHANGES[verb](cloud, request, zone, name)
                except ApiError as error:
                    log_outcome(error.in_operation())
                    raise
                begun.on_end = log_outcome
                begun.stuck, begun.alpha = fault == "stuck", request.alpha
                return self._operation(begun)
            case "operation" if operation := cloud.operations.get(request.path.rpartition("/")[2]):
                operation.stuck |= fault == "stuck"
                return self._operation(operation, stale=fault == "stale")
            case "list" | "list_queued":
                return self._list(request, collection, stale=fault == "stale")
            case "get" | "get_queued" if fault == "other_resource":
                resources = self._resources(collection, stale=False).values()
                return faults.other_than(self._path(request, collection), resources)
            case "get" | "get_queued":
                return self._get(request, collection, stale=fault == "stale")
            case "guest_attributes":
                return self._guest_attributes(body, zone, name)
            case "catalog":
                return self._catalog(request, zone, name)
            case "project":
                return self._project()
            case "quota_limits":
                return cloud.quotas.page(request, cloud.zones)
            case "audit":
                return cloud.audit.page(body)
            case "oslogin" if request.method == "GET":
                return self._identity.login_profile(name)
            case "oslogin":
                return self._identity.import_key(name, body)
            case "token":
                return self._identity.exchange(body)
            case "impersonate":
                return self._identity.impersonate(name, body)
            case "control":
                return control.obey(self.compute, request.path.rpartition("/")[2], body)
        raise not_found(request.path.removeprefix("/v2/").partition(":")[0])


def _refusal(fault: str, request: Request, project: str) -> ApiError:
    """Each service has its own words."""
    if request.verb in COMPUTE_VERBS or request.verb == "project":
        return compute_errors.ordered(fault, project, request.zone)
    if request.verb in STORAGE_VERBS:
        return storage_api.refusal(fault, request, project)
    if request.verb == "quota_limits" and (error := quotas.refusal(fault, project)):
        return error
    return error_for(fault, project, request.zone, request.verb)


# A keep-alive HTTP server on loopback that starts and stops at once.


Respond = Callable[[str, str, Message, bytes], Reply | tuple[int, str] | None]
_SECONDS_A_BYTE = 0.5


class HttpServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 512

    def __init__(self, port: int, respond: Respond, tls: ssl.SSLContext | None = None) -> None:
        super().__init__((LOOPBACK, port), _Handler)
        if tls:  # each handshake waits for its connection's own thread
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.port: int = self.server_address[1]
        self.respond = respond
        self._connections: set[socket.socket] = set()
        self.stopped = threading.Event()
        self._thread = threading.Thread(target=self._accept, name="sim-http", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self.stopped.set()
        socket.create_connection((LOOPBACK, self.port)).close()  # wakes the accepting thread
        self._thread.join()
        self.server_close()
        for connection in self._connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connections.add(request)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError | ssl.SSLError):  # clients vanish, or distrust us
            super().handle_error(request, client_address)

    def _accept(self) -> None:
        while not self.stopped.is_set():
            self.handle_request()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: HttpServer

    def _serve(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        payload = self.rfile.read(length)
        whole = len(payload) == length
        reply = self.server.respond(self.command, self.path, self.headers, payload) if whole else None
        if reply is None:
            self.close_connection = True
            return
        self._send(Reply(*reply))

    def _send(self, reply: Reply) -> None:
        body = reply.body.encode() if isinstance(reply.body, str) else reply.body
        more = "".join(f"{name}: {value}\r\n" for name, value in reply.headers)
        head = (
            f"HTTP/1.1 {reply.status} {responses.get(reply.status, '')}\r\n"
            f"Date: {self.date_time_string()}\r\n{more}"
            f"Content-Type: {reply.content_type}\r\nContent-Length: {len(body)}\r\n\r\n"
        ).encode()
        match reply.delivery:
            case "hang":
                self.rfile.read()  # returns once either side closes the connection
                self.close_connection = True
            case "trickle":
                self.wfile.write(head)
                self._trickle(body)
            case "trickle_headers":
                self._trickle(head + body)
            case _:
                self.wfile.write(head + body)

    def _trickle(self, data: bytes) -> None:
        for byte in data:
            self.wfile.write(bytes([byte]))
            if self.server.stopped.wait(_SECONDS_A_BYTE):
                return

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are recorded by the API, and the terminal may belong to the app."""
