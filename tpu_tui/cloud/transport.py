"""The one way out for every request: proxies, trust and time limits."""

import http.client
import io
import os
import ssl
import threading
import time
from functools import cache
from typing import Any
from urllib.parse import quote, urlsplit

import requests
from requests.adapters import HTTPAdapter
from requests.utils import get_environ_proxies, select_proxy
from urllib3.exceptions import HTTPError
from urllib3.util import Timeout

from tpu_tui import clock
from tpu_tui.cloud import trace
from tpu_tui.errors import BadInput, CloudError, Failure
from tpu_tui.gcloud_config import GcloudConfig
from tpu_tui.settings import Settings, is_loopback
from tpu_tui.text import one_line

# How a request leaves this machine: by which proxy, trusting which authorities, and whether at all.


_PROXY_SCHEMES = {  # by gcloud's type: without and with name look-ups at the proxy
    "http": ("http", "http"),
    "http_no_tunnel": ("http", "http"),
    "socks4": ("socks4", "socks4a"),
    "socks5": ("socks5", "socks5h"),
}
_OVERRIDES = (
    "auth/token_host",
    *(f"api_endpoint_overrides/{api}" for api in ("compute", "oslogin", "iamcredentials", "storage")),
)
_CLOSED_PORT = "http://127.0.0.1:9"


class Network:
    def __init__(self, settings: Settings) -> None:
        gcloud = GcloudConfig(settings.configuration)
        self.proxy = _gclouds_proxy(gcloud)
        self.ca_file = _ca_file(gcloud)
        self._local_only = is_loopback(settings.endpoints.tpu)
        self._overridden_hosts = {_host(gcloud.value(prop)) for prop in _OVERRIDES} - {""}

    def require_open(self, url: str) -> None:
        """A simulator's user must not reach Google by way of a service that the simulator left out."""
        host = _host(url)
        if self._local_only and host.endswith(".googleapis.com") and host not in self._overridden_hosts:
            raise CloudError(
                Failure.API_DISABLED,
                f"{host} is off, because the TPU endpoint is on this machine.",
                "Override that service too, or unset CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU.",
            )

    def proxy_for(self, url: str) -> str:
        """Empty for a direct connection."""
        proxy = self.proxy or select_proxy(url, get_environ_proxies(url))
        if not proxy:
            return ""
        if "://" not in proxy:
            proxy = f"http://{proxy}"
        # Plain HTTP shows the proxy our token. It is only for this machine, or for a VM's metadata server.
        private = url.startswith("https:") or (is_loopback(url) and is_loopback(proxy))
        return proxy if private else ""

    def gcloud_variables(self) -> dict[str, str]:
        """What keeps a gcloud that we start from Google while that is off. Not all its hosts can be moved."""
        if not self._local_only:
            return {}
        direct = ",".join(["localhost", "127.0.0.0/8", "::1", *self._overridden_hosts])
        return {"https_proxy": _CLOSED_PORT, "no_proxy": direct}


def _gclouds_proxy(gcloud: GcloudConfig) -> str:
    kind, address, port = (gcloud.value(f"proxy/{key}") for key in ("type", "address", "port"))
    if not (kind or address or port):
        return ""
    hint = "Set each with: gcloud config set proxy/KEY VALUE"
    if not (kind and address and port):
        raise BadInput("gcloud's proxy needs all of proxy/type, proxy/address and proxy/port.", hint)
    if kind.lower() not in _PROXY_SCHEMES:
        raise BadInput(f"gcloud's proxy/type is {kind!r}, not one of: {', '.join(_PROXY_SCHEMES)}.", hint)
    if not (port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536):
        raise BadInput(f"gcloud's proxy/port is {port!r}, which is no port.", hint)
    if "/" in address or "@" in address:
        raise BadInput("gcloud's proxy/address must be a host's name or address alone.", hint)
    local_names, remote_names = _PROXY_SCHEMES[kind.lower()]
    rdns = gcloud.value("proxy/rdns").lower() not in ("false", "0", "no", "n", "off")
    user, password = (quote(gcloud.value(f"proxy/{key}"), safe="") for key in ("username", "password"))
    login = f"{user}:{password}@" if user or password else ""
    host = f"[{address.strip('[]')}]" if ":" in address else address
    return f"{remote_names if rdns else local_names}://{login}{host}:{port}"


def _ca_file(gcloud: GcloudConfig) -> str:
    path, origin = gcloud.get("core/custom_ca_certs_file")
    if not path:
        return os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE") or ""
    try:
        if not os.path.isdir(path):
            ssl.create_default_context(cafile=path)
    except OSError as error:
        raise BadInput(
            f"Cannot read certificates from {path}, the core/custom_ca_certs_file of {origin}.",
            "Point it at a PEM file, or run: gcloud config unset core/custom_ca_certs_file",
        ) from error
    return os.path.abspath(path)


def _host(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


# The one way out for every request, token refreshes too: bounded in time, and in open sockets.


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
