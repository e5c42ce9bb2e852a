"""Reads, with masks, filters and pages."""

import re
from typing import Any

from tpu_tui.sim.compute import errors, groups, machines
from tpu_tui.sim.compute.engine import Engine
from tpu_tui.sim.compute.errors import ComputeError, invalid
from tpu_tui.sim.compute.resources import (
    LINKS,
    PORT_KEY,
    Group,
    Instance,
    Operation,
    Resource,
    last_part,
    region_of,
)
from tpu_tui.sim.records import LOOPBACK, Json, Request, merged

# What a read's query asks for: a field mask, a filter and a page.


Mask = dict[str, "Mask"]  # an empty one keeps everything
_COMPARISON = re.compile(r"""\s*([\w.]+)\s*(!=|=|:|\seq\s|\sne\s)\s*(?:"(.*)"|'(.*)'|([^\s"']+))\s*""")


def parse_mask(text: str) -> Mask:
    """As in `nextPageToken,items/*/instances(name,scheduling/preemptible)`."""
    malformed = ComputeError(400, "invalidParameter", f"Invalid field selection {text}")
    mask: Mask = {}
    open_lists = [mask]
    current, expects_name = mask, True
    for token in re.findall(r"[\w*-]+|\S", text):
        is_name = re.fullmatch(r"[\w*-]+", token) is not None
        if is_name != expects_name:
            raise malformed
        if is_name:
            current = current.setdefault(token, {})
        elif token == "(":
            open_lists.append(current)
        elif token == ")" and len(open_lists) > 1:
            open_lists.pop()
        elif token == ",":
            current = open_lists[-1]
        elif token not in "/.":
            raise malformed
        expects_name = not is_name and token != ")"
    if text and (expects_name or len(open_lists) > 1):
        raise malformed
    return mask


def masked(value: Any, mask: Mask) -> Any:
    if mask and isinstance(value, list):
        return [masked(item, mask) for item in value]
    if not mask or not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        inner = mask.get(key, mask.get("*"))
        if inner is not None and ((part := masked(item, inner)) != {} or not inner):
            kept[key] = part
    return kept


def passes(data: Json, text: str) -> bool:
    """Comparisons joined by AND, OR or brackets side by side. An unknown field matches nothing."""
    text = text.strip()
    if not text:
        return True
    if re.search(r"\s(eq|ne)\s", text) and re.search(r"(^|\()\s*[\w.]+\s*!?=", text):
        raise invalid("filter", text, "Regular expressions cannot be mixed with comparisons.")
    return all(
        any(_compares(data, comparison, text) for comparison in re.split(r"\s+OR\s+", term))
        for term in re.split(r"\s+AND\s+|(?<=\))\s*(?=\()", text)
    )


def page(keys: list[str], query: dict[str, str], most: int) -> tuple[list[str], Json]:
    """The keys to serve, and the reply's token. That holds the last key, so no row is skipped or repeated."""
    size = int(query.get("maxResults", 500))
    if not 0 <= size <= 500:
        raise invalid("maxResults", size, "Must be from 0 to 500.")
    size, last = min(size or 500, most), bytes.fromhex(query.get("pageToken", "")).decode()
    rest = sorted(key for key in keys if key > last)
    return rest[:size], {"nextPageToken": rest[size - 1].encode().hex()} if len(rest) > size else {}


def _compares(data: Json, comparison: str, whole: str) -> bool:
    bare = comparison.lstrip("(").rstrip(")") if whole.startswith("(") else comparison
    if not (match := _COMPARISON.fullmatch(bare)):
        raise invalid("filter", whole, "Invalid list filter expression.")
    value: Any = data
    for key in match[1].split("."):
        value = value.get(key, "") if isinstance(value, dict) else ""
    operator, wanted = match[2].strip(), match[3] or match[4] or match[5] or ""
    if operator in ("eq", "ne"):
        return (re.fullmatch(wanted, str(value)) is not None) == (operator == "eq")
    if operator == ":" and wanted == "*":
        return bool(value != "")
    return (str(value) == wanted) == (operator != "!=")


# Answers the calls that change nothing.


_PARTIAL_BY_DEFAULT_SINCE = "2026-09-01"


def get(engine: Engine, path: str, fault: str | None) -> Json:
    if fault == "other_resource":
        collection = path.split("/")[-2]
        others = [each for each in _collection(engine, collection, stale=False).items() if each[0] != path]
        return others[0][1] if others else Resource(f"{path.rpartition('/')[0]}/someone-elses", {}).data
    if fault != "stale":
        return shown(engine, engine.get(path, Resource))
    resource = engine.resources.get(path) or engine.departed.get(path)
    if resource is None or resource.earlier is None:
        raise errors.not_found(path)
    return resource.earlier


def shown(engine: Engine, resource: Resource) -> Json:
    data = resource.data
    if isinstance(resource, Operation) and resource.stuck:
        return resource.earlier or data
    if resource.collection == "disks" and engine.path_of(data.get("sourceImage", "")) not in engine.images:
        return merged(data, {"sourceImage": None})
    if isinstance(resource, Group) and _has_no_topology_yet(engine, resource):
        return data | {"status": merged(data["status"], {"appliedAcceleratorTopologies": None})}
    if not isinstance(resource, Instance):
        return data
    if resource.state in ("PENDING", "TERMINATED", "STOPPED", "SUSPENDED"):
        interfaces = [_without_ephemeral_address(each) for each in data.get("networkInterfaces", ())]
        return data | {"networkInterfaces": interfaces}
    if engine.cloud.workers and (ports := engine.cloud.workers.ports(resource)):
        items = [*data["metadata"].get("items", ()), {"key": PORT_KEY, "value": str(ports[0])}]
        return data | {"metadata": data["metadata"] | {"items": items}}
    return data


def listing(engine: Engine, request: Request, path: str, stale: bool, most: int, silent: set[str]) -> Json:
    """A list of one scope or of all. `silent` holds the zones that do not answer."""
    parent, _, collection = path.rpartition("/")
    found = _collection(engine, collection, stale)
    found = {key: data for key, data in found.items() if passes(data, request.query.get("filter", ""))}
    if parent.endswith("/aggregated"):
        return _aggregated(engine, request, collection, found, most, silent)
    keys, token = page([key for key in found if key.startswith(f"{path}/")], request.query, most)
    return (
        merged({"id": path, "selfLink": LINKS + path}, {"items": [found[key] for key in keys] or None})
        | token
    )


def members(engine: Engine, request: Request, path: str, most: int) -> Json:
    """In the order of their names, which says nothing of the workers' order."""
    group = engine.get(path, Group)
    existing = {member.name: member for member in group.members}
    waiting = group.state == "ACTIVATING" or group.obstacle is not None
    names, token = page(group.member_names if waiting else list(existing), request.query, most)
    entries = []
    for name in names:
        entry: Json = {"instance": groups.member_link(group, name), "name": name, "currentAction": "CREATING"}
        entry["version"] = {"instanceTemplate": group.template.link}
        if member := existing.get(name):
            entry |= {"id": member.id, "instanceStatus": member.state}
            if not waiting:
                entry["currentAction"] = "DELETING" if member.deleting else "NONE"
        if group.obstacle:
            entry["lastAttempt"] = {"errors": {"errors": groups.errors_of(group)}}
        entries.append(entry)
    return merged(token, {"managedInstances": entries or None})


def guest_attributes(
    engine: Engine, request: Request, path: str, project: dict[str, str], keys: bool
) -> Json:
    instance, workers = engine.get(path, Instance), engine.cloud.workers
    if (project | instance.metadata).get("enable-guest-attributes", "").lower() != "true":
        raise errors.ComputeError(403, "forbidden", "Guest attributes endpoint access is disabled.")
    asked = request.query.get("queryPath", "")
    if not (keys and workers and workers.ports(instance) and "hostkeys/ssh-ed25519".startswith(asked)):
        raise errors.not_found(f"{asked} of type Guest Attribute")
    item = {"namespace": "hostkeys", "key": "ssh-ed25519", "value": workers.of(instance)[0].published_key}
    return {"kind": "compute#guestAttributes", "queryPath": asked, "queryValue": {"items": [item]}}


def catalog_entry(engine: Engine, path: str) -> Json:
    entries = _collection(engine, path.split("/")[-2], stale=False)
    if path not in entries:
        raise errors.not_found(path)
    return entries[path]


def _has_no_topology_yet(engine: Engine, group: Group) -> bool:
    """Until its first try for capacity has had an answer, nothing in its status says that it is a slice."""
    waits = group.state == "ACTIVATING" and all(member.state == "PENDING" for member in group.members)
    return waits and (engine.hide_waiting_topology or group.obstacle is None)


def _collection(engine: Engine, collection: str, stale: bool) -> dict[str, Json]:
    """By path."""
    match collection:
        case "zones":
            return {f"{engine.root}/zones/{zone}": _zone(engine, zone) for zone in engine.zones}
        case "machineTypes":
            return _machine_types(engine)
        case "operations":
            return {each.path: shown(engine, each) for each in engine.operations.values()}
        case "instanceGroups":
            return {
                engine.path_of(group.data["instanceGroup"]): _instance_group(group)
                for group in engine.every(Group)
            }
    if stale:
        known = (engine.departed | engine.resources).values()
        return {each.path: each.earlier for each in known if each.collection == collection and each.earlier}
    return {
        each.path: shown(engine, each) for each in engine.resources.values() if each.collection == collection
    }


def _aggregated(
    engine: Engine, request: Request, collection: str, found: dict[str, Json], most: int, silent: set[str]
) -> Json:
    dated = request.headers.get("X-Goog-Api-Version", "") >= _PARTIAL_BY_DEFAULT_SINCE
    if dated and "returnPartialSuccess" in request.query:
        raise errors.invalid("returnPartialSuccess", "true", "This version of the API has no such parameter.")
    if silent and not dated and request.query.get("returnPartialSuccess", "").lower() != "true":
        raise errors.ordered("outage", engine.cloud.project, None)

    def scope_of(path: str) -> str:
        return path.rsplit("/", 2)[0].split("/", 2)[2]

    def warning(code: str, scope: str, text: str) -> Json:
        return {"warning": {"code": code, "message": text, "data": [{"key": "scope", "value": scope}]}}

    unreachable = [f"zones/{zone}" for zone in sorted(silent)]
    keys, token = page([key for key in found if scope_of(key) not in unreachable], request.query, most)
    items: Json = {}
    for key in keys:
        items.setdefault(scope_of(key), {collection: []})[collection].append(found[key])
    scopes = [f"zones/{zone}" for zone in engine.zones]
    if collection not in ("instances", "machineTypes"):
        scopes += [f"regions/{region_of(zone)}" for zone in engine.zones]
    for scope in scopes:
        text = f"There are no results for scope '{scope}' on this page."
        items.setdefault(scope, warning("NO_RESULTS_ON_PAGE", scope, text))
    for scope in unreachable:
        items[scope] = warning("UNREACHABLE", scope, f"The scope '{scope}' is unreachable.")
    reply = {"id": f"{engine.root}/aggregated/{collection}", "items": items}
    return merged(reply, {"unreachables": unreachable or None}) | token


def _zone(engine: Engine, zone: str) -> Json:
    parent = LINKS + engine.root
    links = {"selfLink": f"{parent}/zones/{zone}", "region": f"{parent}/regions/{region_of(zone)}"}
    return {"kind": "compute#zone", "name": zone, "status": "UP"} | links


def _machine_types(engine: Engine) -> dict[str, Json]:
    found = {}
    for zone, families in engine.zones.items():
        for name in machines.offered(families):
            path = f"{engine.root}/zones/{zone}/machineTypes/{name}"
            found[path] = {
                "kind": "compute#machineType",
                "name": name,
                "zone": zone,
                "selfLink": LINKS + path,
            }
    return found


def _instance_group(group: Group) -> Json:
    link = group.data["instanceGroup"]
    return {
        "kind": "compute#instanceGroup",
        "name": last_part(link),
        "selfLink": link,
        "size": len(group.members),
    }


def _without_ephemeral_address(interface: Json) -> Json:
    access = [
        merged(each, {"natIP": None}) if each.get("natIP") == LOOPBACK else each
        for each in interface.get("accessConfigs", ())
    ]
    return merged(interface, {"accessConfigs": access or None})
