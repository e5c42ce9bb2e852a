"""Both ends of the route by which another process tells a simulator what trouble to make."""

import json
import re
from collections.abc import Mapping
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

from tpu_tui.sim import by_name, incidents
from tpu_tui.sim.catalog import FAMILIES
from tpu_tui.sim.compute.engine import Engine
from tpu_tui.sim.environment import SECRET_VARIABLE, URL_VARIABLE
from tpu_tui.sim.errors import ApiError, invalid
from tpu_tui.sim.records import LOOPBACK, Json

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
