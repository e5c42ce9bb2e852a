"""A TPU as records and as labelled lines, for `list`, `describe` and the describe view."""

import json
import time
from typing import Any

from tpu_tui.model import Json, Tpu
from tpu_tui.text import iso_time, printable, short_duration

Section = tuple[str, list[tuple[str, str]]]


def age(tpu: Tpu) -> str:
    return short_duration(time.time() - tpu.created) if tpu.created else ""


def address(tpu: Tpu) -> str:
    return next((worker.external_ip or worker.internal_ip for worker in tpu.workers), "")


def record(tpu: Tpu, owner: str) -> Json:
    """Scripts depend on these keys."""
    return {
        "name": tpu.name,
        "zone": tpu.zone,
        "project": tpu.project,
        "kind": tpu.kind,
        "id": None if tpu.is_request else tpu.id,
        "state": tpu.state,
        "health": tpu.health,
        "detail": tpu.detail or None,
        "accelerator_type": tpu.accelerator_type,
        "runtime_version": tpu.runtime_version,
        "scheduling": tpu.scheduling,
        "workers": tpu.worker_count,
        "chips": tpu.chips,
        "create_time": iso_time(tpu.created),
        "ip": address(tpu) or None,
        "labels": dict(tpu.labels),
        "queued_resource": tpu.queued_resource or None,
        "api": tpu.api,
        "managed_by": tpu.managed_by or None,
        "owner": owner or None,
    }


def sections(tpu: Tpu, raw: Json) -> list[Section]:
    """`raw` is the API's own JSON, or empty if that has yet to be read."""
    from tpu_tui.cloud.sources import particulars  # the first frame needs no API

    more = particulars(tpu.kind, raw)
    overview = {
        "Zone": tpu.zone,
        "State": tpu.state,
        "Health": "" if tpu.is_request else tpu.health or "not reported",
        "Detail": tpu.detail,
        "Type": tpu.accelerator_type and f"{tpu.accelerator_type}, {tpu.chips} chips",
        "Runtime": tpu.runtime_version,
        "Scheduling": tpu.scheduling,
        "Reservation": tpu.reservation,
        "Ends": iso_time(tpu.ends),
        "GKE cluster": tpu.cluster,
        "Created": tpu.created and f"{iso_time(tpu.created)}, {age(tpu)} ago",
        "Queued resource": tpu.queued_resource,
        "Asks for": ", ".join(tpu.node_names),
        "Labels": ", ".join(f"{key}={value}" for key, value in tpu.labels.items()),
    }
    workers = [
        (str(w.number), f"{w.internal_ip}  {w.external_ip or 'no external IP'}  {w.name}".rstrip())
        for w in tpu.workers
    ]
    found: dict[str, Any] = {
        tpu.name: (overview | more.settings).items(),
        **more.sections,
        "Workers": workers,
    }
    return [
        (title, [(printable(label), printable(str(value))) for label, value in lines if value])
        for title, lines in found.items()
        if lines
    ]


def raw_text(raw: Json) -> str:
    return json.dumps(raw, indent=2)
