"""Small real servers on loopback: canned replies, proxies, and TLS in front of the simulator."""

import datetime
import ipaddress
import json
import os
import select
import socket
import socketserver
import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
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
def _serving(handler):
    with _Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextmanager
def answering(answer):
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

    with _serving(Handler) as port:
        yield port


def _relay(client, port, first=b""):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
        server.sendall(first)
        while True:
            for ready in select.select([client, server], [], [])[0]:
                if not (data := ready.recv(65536)):
                    return
                (server if ready is client else client).sendall(data)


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
            head = head.replace(f"http://{url.netloc}".encode(), b"", 1)
            return _relay(client, url.port, head.replace(b"keep-alive", b"close"))

    with _serving(Handler) as port:
        yield port, seen


@contextmanager
def tls_in_front_of(url, folder):
    """Yields an https URL, and the file of the self-signed certificate that it shows."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key, now, day = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(), datetime.timedelta(1)
    name = x509.Name.from_rfc4514_string("CN=test")
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    (folder / "ca.pem").write_bytes(certificate.public_bytes(Encoding.PEM))
    (folder / "key.pem").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "ca.pem", folder / "key.pem")

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), context.wrap_socket(self.request, server_side=True) as client:
                _relay(client, urlsplit(url).port)

    with _serving(Handler) as port:
        yield f"https://127.0.0.1:{port}/", folder / "ca.pem"
