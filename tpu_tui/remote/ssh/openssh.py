"""The options that make the user's own `ssh` log in, and check the host, as we do."""

import asyncio
import shlex

from tpu_tui.remote.ssh.pod import Opened, Pod


async def options(pod: Pod, worker: int, opened: Opened) -> dict[str, str]:
    pins, route = pod.login.pins, opened.route
    known_hosts = await asyncio.to_thread(pins.known_hosts, worker, opened.pin)
    found = {
        "HostName": route.host,
        "Port": str(route.port),
        "User": opened.pin.user,
        "IdentityFile": _quoted(str(pod.login.keyring.path)),
        "IdentitiesOnly": "yes",
        "HostKeyAlias": pins.alias(worker),
        "UserKnownHostsFile": _quoted(str(known_hosts)),
        "StrictHostKeyChecking": "yes",
        "CheckHostIP": "no",
        "ServerAliveInterval": "15",
    }
    if route.proxy:
        # ssh puts `exec` before the command, which would break a list of commands.
        found["ProxyCommand"] = f"sh -c {shlex.quote(route.proxy)}".replace("%", "%%")
    return found


def shell_argv(alias: str, settings: dict[str, str]) -> list[str]:
    return ["ssh", *(word for key, value in settings.items() for word in ("-o", f"{key}={value}")), alias]


def host_entry(aliases: list[str], settings: dict[str, str]) -> str:
    return "\n".join(
        [f"Host {' '.join(aliases)}", *(f"    {key} {value}" for key, value in settings.items())]
    )


def _quoted(path: str) -> str:
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
