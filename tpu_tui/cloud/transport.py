"""The one way out for every request, token refreshes too: bounded in time, and in open sockets."""

import http.client
import io
import threading
import time
from functools import cache
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Timeout

from tpu_tui.settings import Settings

MOST_CONNECTIONS = 24  # a job has a thread for each TPU, and macOS allows a process 256 descriptors


class Transport(HTTPAdapter):
    def __init__(self, settings: Settings) -> None:
        super().__init__(pool_maxsize=MOST_CONNECTIONS)
        self._timeout = settings.request_timeout
        self._slots = threading.Semaphore(MOST_CONNECTIONS)

    def carry(self, session: requests.Session) -> None:
        session.mount("http://", self)
        session.mount("https://", self)
        session.trust_env = False  # or ~/.netrc would replace the token

    def send(self, request: requests.PreparedRequest, *_args: Any, **_options: Any) -> requests.Response:
        with self._slots:
            timeout: Any = Timeout(total=self._timeout)
            route: Any = requests.Session().merge_environment_settings(request.url, {}, None, None, None)
            with super().send(
                request, timeout=timeout, verify=route["verify"], proxies=route["proxies"]
            ) as reply:
                reply.content  # noqa: B018 (read while the slot is held)
        reply.headers.pop("Location", None)  # Google's APIs never redirect, and a portal's page is no answer
        return reply

    def get_connection_with_tls_context(self, *args: Any, **options: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **options)
        pool.ConnectionCls = _with_deadline(type(pool).ConnectionCls)
        return pool


@cache
def _with_deadline(connection: type) -> type:
    return type(connection.__name__, (connection,), {"response_class": _DeadlineResponse})


class _DeadlineResponse(http.client.HTTPResponse):
    """A socket's timeout starts again with every byte. Here it covers the headers and the body together."""

    def __init__(self, sock: Any, *args: Any, **options: Any) -> None:
        super().__init__(sock, *args, **options)
        self.fp = io.BufferedReader(_DeadlineReader(sock, self.fp.detach()))


class _DeadlineReader(io.RawIOBase):
    def __init__(self, sock: Any, stream: Any) -> None:
        self._socket, self._stream = sock, stream
        self._deadline = time.monotonic() + sock.gettimeout()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> Any:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError("timed out")
        self._socket.settimeout(left)
        return self._stream.readinto(buffer)

    def close(self) -> None:
        self._stream.close()
        super().close()
