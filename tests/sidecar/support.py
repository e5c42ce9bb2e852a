import subprocess
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.helpers import TPU_TUI, until


class Running:
    """tpu-tui in the background, with both of its outputs in one file."""

    def __init__(self, *args):
        with tempfile.NamedTemporaryFile(dir=".", delete=False) as log:
            self._log = Path(log.name)
            command = [*TPU_TUI, *map(str, args)]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    @property
    def output(self):
        return self._log.read_text()

    def shows(self, words, times=1):
        """Wait for these words, and check that the command goes on."""
        until(lambda: self.output.count(words) >= times or self.process.poll() is not None)
        assert self.process.poll() is None, self.output

    def ends(self, code):
        assert self.process.wait(60) == code, self.output
        assert "Traceback" not in self.output
        return self.output


def reads(sim, verb):
    return sum(request.verb == verb for request in list(sim.requests))


@contextmanager
def serve(answer):
    """`answer(request)` gives a status and text, or None to hang up. Yields HOST:PORT."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if reply := answer(self):
                body = reply[1].encode()
                self.send_response(reply[0])
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def serve_metadata(monkeypatch, instance):
    """Make this machine a Compute Engine VM with these values under `instance/`."""

    def answer(request):
        value = instance.get(request.path.removeprefix("/computeMetadata/v1/instance/"))
        return (200, value) if value and request.headers["Metadata-Flavor"] == "Google" else (404, "")

    with serve(answer) as address:
        monkeypatch.setenv("GCE_METADATA_HOST", address)
        monkeypatch.delenv("NO_GCE_CHECK")
        yield
