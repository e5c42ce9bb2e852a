"""The one way out for every request, token refreshes too: bounded in time, and in open sockets."""

import http.client
import io
import threading
import time
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3.exceptions import HTTPError
from urllib3.util import Timeout

from tpu_tui import clock
from tpu_tui.cloud import trace
from tpu_tui.cloud.network import Network
from tpu_tui.settings import Settings
from tpu_tui.text import one_line

MOST_CONNECTIONS = 24  # a job has a thread for each TPU, and macOS allows a process 256 descriptors


class Transport(HTTPAdapter):
    def __init__(self, settings: Settings, network: Network, *, for_logins: bool = False) -> None:
        super().__init__(pool_maxsize=MOST_CONNECTIONS)
        self._timeout = settings.request_timeout
        self._network = network
        self._for_logins = for_logins
        self._slots = threading.Semaphore(MOST_CONNECTIONS)

    def carry(self, session: requests.Session) -> None:
        session.mount("http://", self)
        session.mount("https://", self)
        session.trust_env = False  # or ~/.netrc would replace the token; Network reads the variables

    def send(self, request: requests.PreparedRequest, *_args: Any, **options: Any) -> requests.Response:
        """Of the caller's options only `cert` counts, which an X.509 external account logs in with."""
        self._network.require_open(str(request.url))
        with self._slots:
            started, outcome, received = time.monotonic(), "", b""
            try:
                reply = self._exchange(request, options.get("cert"))
                outcome, received = str(reply.status_code), reply.content
            except (OSError, ValueError, HTTPError) as error:
                cause = _root_cause(error)
                outcome = f"failed ({one_line(trace.scrubbed(cause))})"
                raise requests.ConnectionError(cause) from error
            finally:
                if trace.is_on():
                    sent = request.body.encode() if isinstance(request.body, str) else request.body or b""
                    seconds = time.monotonic() - started
                    trace.record(
                        str(request.method),
                        str(request.url),
                        sent,
                        outcome,
                        received,
                        seconds,
                        login=self._for_logins,
                    )
        reply.headers.pop("Location", None)  # Google's APIs never redirect, and a portal's page is no answer
        return reply

    def _exchange(self, request: requests.PreparedRequest, cert: Any) -> requests.Response:
        proxy = self._network.proxy_for(str(request.url))
        trace.keep_secret(urlsplit(proxy).password or "")
        timeout: Any = Timeout(total=self._timeout)
        proxies = {"all": proxy} if proxy else {}
        with super().send(
            request, timeout=timeout, verify=self._network.ca_file or True, cert=cert, proxies=proxies
        ) as reply:
            # A login may ask another cloud, and a page that is not JSON is some proxy's.
            is_googles = not self._for_logins and "json" in reply.headers.get("Content-Type", "")
            if is_googles and (date := reply.headers.get("Date")):
                clock.check_against(date)
            reply.content  # noqa: B018 (read while the connection counts as in use)
        return reply

    def get_connection_with_tls_context(self, *args: Any, **options: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **options)
        pool.ConnectionCls = _with_deadline(type(pool).ConnectionCls)
        return pool


def _root_cause(error: BaseException) -> str:
    """The few words at the bottom of the libraries' layers of exceptions."""
    while error.__context__ is not None:
        error = error.__context__
    return trace.without_passwords(str(error))[:300]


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
