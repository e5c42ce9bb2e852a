"""Pointing a process at a simulator, and ordering trouble there."""

import json
import re
import site
from collections.abc import Mapping
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from urllib.parse import urlsplit

from tpu_tui.sim import by_name
from tpu_tui.sim.catalog import FAMILIES
from tpu_tui.sim.compute.engine import Engine
from tpu_tui.sim.records import LOOPBACK, ApiError, Json, invalid
from tpu_tui.sim.tpu import incidents

# The variables that point gcloud, google-auth and tpu-tui at a simulator, and at nothing else.


URL_VARIABLE = "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU"
SECRET_VARIABLE = "CLOUDSDK_AUTH_ACCESS_TOKEN"
_CLOSED = f"{LOOPBACK}:9"
_XDG_FOLDERS = {
    "XDG_CONFIG_HOME": ".config",
    "XDG_CACHE_HOME": ".cache",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
    "XDG_RUNTIME_DIR": ".run",
}


def home_at(home: Path) -> dict[str, str]:
    """Makes a home folder, and gives the variables that move a shell into it."""
    for path in _XDG_FOLDERS.values():
        (home / path).mkdir(0o700, parents=True, exist_ok=True)
    folders = {name: str(home / path) for name, path in _XDG_FOLDERS.items()}
    # Packages installed with --user are found through HOME.
    return folders | {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}


def pointing_at(url: str, project: str, account: str, secret: str, root: Path) -> dict[str, str]:
    return {
        # Without these, gcloud and google-auth look for the cloud's metadata server and Google's hosts.
        "GCE_METADATA_HOST": _CLOSED,
        "GCE_METADATA_ROOT": _CLOSED,
        "GCE_METADATA_IP": _CLOSED,
        "NO_GCE_CHECK": "true",
        "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
        "CLOUDSDK_METRICS_ENVIRONMENT": "test",
        "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
        "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
        "CLOUDSDK_COMPUTE_DISABLE_BATCH_REQUEST": "true",
        # The user's own configuration may name a real login, or a proxy.
        "CLOUDSDK_CONFIG": str(root / "gcloud"),
        URL_VARIABLE: url,
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": f"{url}compute/v1/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_OSLOGIN": f"{url}oslogin/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_CLOUDRESOURCEMANAGER": f"{url}crm/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_SERVICEUSAGE": f"{url}serviceusage/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_LOGGING": f"{url}logging/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE": f"{url}storage/v1/",
        "STORAGE_EMULATOR_HOST": url.rstrip("/"),
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_IAMCREDENTIALS": f"{url}iamcredentials/",
        "CLOUDSDK_AUTH_TOKEN_HOST": f"{url}token",
        "CLOUDSDK_CORE_PROJECT": project,
        "CLOUDSDK_CORE_ACCOUNT": account,
        SECRET_VARIABLE: secret,
    }


# Both ends of the route by which another process tells a simulator what trouble to make.


_TIMEOUT = 30


class NoSimulator(Exception):
    """The environment names no simulator that is running and takes its secret."""


class OrderRefused(Exception):
    """The simulator has no such TPU or zone, or not in a state for that."""


def obey(engine: Engine, action: str, order: Json) -> Json:
    if action == "stockout":
        return _stockout(engine, str(order.get("zone")), str(order.get("type", "")), bool(order.get("over")))
    zone, _, name = str(order.get("tpu", "")).rpartition("/")
    try:
        tpu = by_name.target(engine, name, zone or None)
    except KeyError:
        raise ApiError("NOT_FOUND", f"The simulator has no TPU named {order.get('tpu')}.") from None
    except ValueError:
        raise invalid(f"{name} exists in several zones, so name it as ZONE/{name}.") from None
    if not by_name.is_running(engine, tpu):
        raise ApiError("FAILED_PRECONDITION", f"{name} is {tpu.state}, not running.")
    if action == "reboot":
        by_name.reboot(engine, tpu)
    else:
        by_name.preempt(engine, tpu, "PREEMPTED", graceful=bool(order.get("graceful")))
    return {"about": f"{tpu.zone}/{tpu.name}"}


def _stockout(engine: Engine, zone: str, what: str, over: bool) -> Json:
    what = re.sub(r"^v5e\b", "v5litepod", what.lower())
    if zone not in engine.zones:
        raise ApiError("NOT_FOUND", f"The simulator has no zone {zone}.")
    if what and not re.fullmatch(rf"({'|'.join(FAMILIES)}|tpu7x)(-[0-9]+)?", what):
        raise invalid(f"{what} is neither a type, such as v6e-8, nor a family, such as v6e.")
    incidents.stockout(engine.cloud, zone, what, over)
    left = (f"{each or 'every type'} in {place}" for place, each in sorted(engine.cloud.stockouts))
    return {"about": ", ".join(left)}


def send(environment: Mapping[str, str], action: str, tpu: str = "", **order: object) -> str:
    """Give the order to the simulator that `environment` points at.

    Returns the TPU's ZONE/NAME or, for a stockout, all that there is now no capacity for.
    """
    headers = {"Authorization": f"Bearer {environment.get(SECRET_VARIABLE, '')}"}
    try:
        url = urlsplit(environment.get(URL_VARIABLE, ""))
        if url.hostname != LOOPBACK:  # anywhere else, the token is a real one
            raise NoSimulator("This shell does not point at a simulator.")
        with closing(HTTPConnection(LOOPBACK, url.port, timeout=_TIMEOUT)) as connection:
            connection.request("POST", f"/simulator/{action}", json.dumps(order | {"tpu": tpu}), headers)
            reply = connection.getresponse()
            answer = json.load(reply)
        if reply.status == 401:
            raise NoSimulator("The simulator does not know this shell's secret.")
        if reply.status != 200:
            raise OrderRefused(answer["error"]["message"])
        return str(answer["about"])
    except (OSError, HTTPException, ValueError, KeyError, TypeError) as error:
        raise NoSimulator("No simulator answers at this shell's address for it.") from error
