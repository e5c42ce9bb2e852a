"""Small real servers on loopback: canned replies, and proxies."""

import json
import os
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from multiprocessing.connection import wait
from pathlib import Path
from urllib.parse import urlsplit


def configure_gcloud(text, name="default"):
    path = Path(os.environ["CLOUDSDK_CONFIG"]) / "configurations" / f"config_{name}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512


@contextmanager
def _serving(handler, tls=None):
    with _Server(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextmanager
def answering(answer, tls=None):
    """Yields its port. `answer(request)` gives a status and a body: text, or anything else as JSON."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def respond(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = answer(self)
            data = (body if isinstance(body, str) else json.dumps(body)).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST = do_DELETE = do_PATCH = respond

        def log_message(self, *_):
            pass

    with _serving(Handler, tls) as port:
        yield port


def _relay(client, port, first=b"", origin=b""):
    """`origin` is taken out of each request line, as an HTTP proxy does."""
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
        server.sendall(first.replace(origin, b"", 1))
        while True:
            for ready in wait([client, server]):
                if not (data := ready.recv(65536)):
                    return
                if ready is server:
                    client.sendall(data)
                else:
                    server.sendall(data.replace(origin, b"", 1))


@contextmanager
def proxy():
    """An HTTP and SOCKS5 proxy to loopback alone. Yields its port, and how each connection began."""
    seen = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            client = self.request
            head = client.recv(65536)
            seen.append(head.decode("latin-1"))
            if head.startswith(b"\x05"):
                client.sendall(b"\x05\x00")
                port = int.from_bytes(client.recv(512)[-2:])
                client.sendall(b"\x05\x00\x00\x01" + bytes(6))
                return _relay(client, port)
            method, target, _ = head.decode().split(" ", 2)
            url = urlsplit(f"//{target}" if method == "CONNECT" else target)
            if url.hostname != "127.0.0.1":
                return client.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")
            if method == "CONNECT":
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                return _relay(client, url.port)
            return _relay(client, url.port, head, f"http://{url.netloc}".encode())

    with _serving(Handler) as port:
        yield port, seen
