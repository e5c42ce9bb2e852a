"""A keep-alive HTTP server on loopback that starts and stops at once."""

import socket
import socketserver
import ssl
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from email.message import Message
from http.client import responses
from http.server import BaseHTTPRequestHandler
from typing import Any

from tpu_tui.sim.records import LOOPBACK, Reply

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
        body = reply.body.encode()
        head = (
            f"HTTP/1.1 {reply.status} {responses.get(reply.status, '')}\r\n"
            f"Date: {self.date_time_string()}\r\n"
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

    do_GET = do_POST = do_PATCH = do_DELETE = _serve

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are recorded by the API, and the terminal may belong to the app."""
