"""A keep-alive HTTP server on loopback that starts and stops at once."""

import socket
import socketserver
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from email.message import Message
from http.server import BaseHTTPRequestHandler
from typing import Any

from tpu_tui.sim.records import LOOPBACK

Respond = Callable[[str, str, Message, bytes], tuple[int, str] | None]


class HttpServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 512

    def __init__(self, port: int, respond: Respond) -> None:
        super().__init__((LOOPBACK, port), _Handler)
        self.port: int = self.server_address[1]
        self.respond = respond
        self._connections: set[socket.socket] = set()
        self._stopped = False
        self._thread = threading.Thread(target=self._accept, name="sim-http", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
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
        if not isinstance(sys.exception(), ConnectionError):  # clients may vanish at any point
            super().handle_error(request, client_address)

    def _accept(self) -> None:
        while not self._stopped:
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
        body = reply[1].encode()
        self.send_response(reply[0])
        self.send_header("Content-Type", "application/json; charset=UTF-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PATCH = do_DELETE = _serve

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are recorded by the API, and the terminal may belong to the app."""
