"""How a worker's SSH port is reached."""

import re
import shlex
from dataclasses import dataclass

from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.gcloud_config import GcloudConfig
from tpu_tui.model import Tpu, Worker
from tpu_tui.settings import Settings
from tpu_tui.text import suggestion

IAP = "gcloud compute start-iap-tunnel {hostname} {port} --listen-on-stdin --project={project} --zone={zone}"
_DIRECT_HANDSHAKES = 64
_FIELD = re.compile(r"(?<!\$)\{(\w+)\}|%([hp%])")
_OPENSSH_TOKENS = {"h": "host", "p": "port"}
_PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]*")


@dataclass(frozen=True)
class Route:
    host: str
    port: int
    proxy: str = ""  # a shell command whose standard streams reach the port
    hint: str = ""  # what to try if it leads nowhere


def handshake_limit(settings: Settings) -> int:
    """A bastion refuses a crowd, and each tunnel is a process. Direct ones wait only for round trips."""
    chosen = "ssh_handshakes" in settings.origins or settings.ssh_handshakes != Settings.ssh_handshakes
    relayed = _relay(settings) is not None
    return settings.ssh_handshakes if chosen or relayed else _DIRECT_HANDSHAKES


def _relay(settings: Settings) -> str | None:
    if settings.ssh_route in ("iap", "proxy"):
        return settings.ssh_route
    return "proxy" if settings.ssh_route == "auto" and settings.ssh_proxy_command else None


def route_to(settings: Settings, tpu: Tpu, worker: Worker, hostname: str) -> Route:
    kind = _relay(settings) or settings.ssh_route
    if kind == "auto":
        kind = "external" if worker.external_ip else "internal"
    host = {"external": worker.external_ip, "proxy": worker.external_ip or worker.internal_ip}.get(
        kind, worker.internal_ip
    )
    if not _PLAIN_NAME.fullmatch(host):
        raise TpuTuiError(
            f"{tpu.name} has no {'external ' if kind == 'external' else ''}IP address.",
            "Set ssh_route to internal, iap or proxy: tpu-tui config set ssh_route iap",
        )
    hostname = worker.name or hostname
    fields = {
        "name": tpu.name,
        "zone": tpu.zone,
        "project": tpu.project,
        "worker": str(worker.number),
        "host": host,
        # A worker writes its own guest attributes, so this is not trusted to be a name.
        "hostname": hostname if _PLAIN_NAME.fullmatch(hostname) else "",
        "api_port": str(worker.port),
    }
    port = _fill(settings.ssh_port, fields, "ssh_port")
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise BadInput(f"ssh_port gives {port!r}, which is no port.", "Set it to a number from 1 to 65535.")
    if kind == "proxy" and not settings.ssh_proxy_command:
        raise BadInput("ssh_route is proxy, but there is no command.", "Set ssh_proxy_command.")
    template = {"iap": IAP, "proxy": settings.ssh_proxy_command}.get(kind, "")
    hints = {
        "external": "Check that a firewall rule lets you reach the SSH port, or set ssh_route to iap.",
        "internal": "An internal address works only inside the TPU's network. Else set ssh_route to iap.",
        "iap": "IAP needs gcloud, roles/iap.tunnelResourceAccessor and a firewall rule for 35.235.240.0/20.",
        "proxy": "Check ssh_proxy_command.",
    }
    proxy = _fill(template, fields | {"port": port}, "ssh_proxy_command")
    if kind == "iap":
        proxy = " ".join([proxy, *map(shlex.quote, configuration_flags(settings))])
    return Route(host, int(port), proxy, hints[kind])


def configuration_flags(settings: Settings) -> list[str]:
    """What makes gcloud act as we do. Nothing, for those who have only ever had the default configuration."""
    if settings.configuration == "default" and GcloudConfig().name == "default":
        return []
    return [f"--configuration={settings.configuration}"]


def _fill(template: str, fields: dict[str, str], setting: str) -> str:
    def value(match: re.Match[str]) -> str:
        if match[2] == "%":
            return "%"
        name = match[1] or _OPENSSH_TOKENS[match[2]]
        if name not in fields:
            known = ", ".join(f"{{{field}}}" for field in fields)
            raise BadInput(
                f"{setting} cannot use {match[0]}.", f"{suggestion(name, fields)}It may use {known}."
            )
        if not fields[name]:
            raise TpuTuiError(
                "The worker has not published its host name, which this route needs.",
                "Wait for it to boot, and check that you have the tpu.nodes.get permission.",
            )
        return shlex.quote(fields[name])

    return _FIELD.sub(value, template)
