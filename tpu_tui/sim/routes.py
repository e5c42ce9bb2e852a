"""Which verb a method and a path stand for."""

import json
import re
from email.message import Message
from urllib.parse import parse_qsl, unquote, urlsplit

from tpu_tui.sim.compute import verbs as compute
from tpu_tui.sim.records import Json, Request
from tpu_tui.sim.storage import verbs as storage
from tpu_tui.sim.storage.api import described

_PROJECT = "projects/(?P<project>[^/]+)"
_ZONE = f"/v2(alpha1)?/{_PROJECT}/locations/(?P<zone>[^/]+)"
_NAME = "(?P<name>[^/:]+)"
_ROUTES = [
    (verb, re.compile(pattern))
    for verb, pattern in (
        ("list", f"GET {_ZONE}/nodes"),
        ("get", f"GET {_ZONE}/nodes/{_NAME}"),
        ("create", f"POST {_ZONE}/nodes"),
        ("delete", f"DELETE {_ZONE}/nodes/{_NAME}"),
        ("patch", f"PATCH {_ZONE}/nodes/{_NAME}"),
        ("start", f"POST {_ZONE}/nodes/{_NAME}:start"),
        ("stop", f"POST {_ZONE}/nodes/{_NAME}:stop"),
        ("guest_attributes", f"POST {_ZONE}/nodes/{_NAME}:getGuestAttributes"),
        ("list_queued", f"GET {_ZONE}/queuedResources"),
        ("get_queued", f"GET {_ZONE}/queuedResources/{_NAME}"),
        ("create_queued", f"POST {_ZONE}/queuedResources"),
        ("delete_queued", f"DELETE {_ZONE}/queuedResources/{_NAME}"),
        ("operation", f"GET {_ZONE}/operations/{_NAME}"),
        ("catalog", f"GET /v[12]/{_PROJECT}/locations"),
        ("catalog", f"GET {_ZONE}/(acceleratorTypes|runtimeVersions)(/{_NAME})?"),
        ("project", f"GET /compute/v1/{_PROJECT}"),
        ("oslogin", f"GET /oslogin/v1/users/{_NAME}/loginProfile"),
        ("oslogin", f"POST /oslogin/v1/users/{_NAME}:importSshPublicKey"),
        ("impersonate", f"POST /iamcredentials/v1/projects/-/serviceAccounts/{_NAME}:generateAccessToken"),
        ("control", "POST /simulator/(preempt|reboot|stockout)"),
        ("token", "POST /token"),
        ("audit", "POST /logging/v2/entries:list"),
        (
            "quota_limits",
            f"GET /serviceusage/v1beta1/{_PROJECT}/services/tpu.googleapis.com/consumerQuotaMetrics",
        ),
        *compute.ROUTES,
        *storage.ROUTES,
    )
]


def parse(method: str, target: str, headers: Message, payload: bytes) -> tuple[Request, str | None]:
    """The request, whose verb is "unknown" if no route fits, and the project that it names."""
    url = urlsplit(target)
    query = dict(parse_qsl(url.query))
    verb, parts = "unknown", {}
    for candidate, pattern in _ROUTES:
        if match := pattern.fullmatch(f"{method} {url.path}"):
            verb, parts = candidate, {key: unquote(text) for key, text in match.groupdict().items() if text}
            break
    name = parts.get("name") or query.get("nodeId") or query.get("queuedResourceId")
    if verb == "upload":  # the content itself is not kept with the request
        payload = described(headers, query, payload)
    body = dict(parse_qsl(payload.decode(errors="replace"))) if verb == "token" else _json_object(payload)
    if verb in compute.VERBS and verb.startswith("create_"):
        name = str((body or {}).get("name"))
    elif verb in ("upload", "create_bucket"):
        name = query.get("name") or str((body or {}).get("name", ""))
    request = Request(verb, method, url.path, query, body, name, parts.get("zone"), headers)
    return request, parts.get("project")


def _json_object(payload: bytes) -> Json | None:
    try:
        body = json.loads(payload)
    except ValueError:
        return None
    return body if isinstance(body, dict) else None
