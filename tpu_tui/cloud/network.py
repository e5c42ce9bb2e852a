"""How a request leaves this machine: by which proxy, trusting which authorities, and whether at all."""

import os
import ssl
from urllib.parse import quote, urlsplit

from requests.utils import get_environ_proxies, select_proxy

from tpu_tui.errors import BadInput, CloudError, Failure
from tpu_tui.gcloud_config import GcloudConfig
from tpu_tui.settings import Settings, is_loopback

_PROXY_SCHEMES = {  # by gcloud's type: without and with name look-ups at the proxy
    "http": ("http", "http"),
    "http_no_tunnel": ("http", "http"),
    "socks4": ("socks4", "socks4a"),
    "socks5": ("socks5", "socks5h"),
}
_OVERRIDES = (
    "auth/token_host",
    *(f"api_endpoint_overrides/{api}" for api in ("compute", "oslogin", "iamcredentials")),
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
