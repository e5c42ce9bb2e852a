"""Checking what a user asks of a queued resource."""

import re
from datetime import UTC, datetime, timedelta

from tpu_tui.cloud.blueprint import Deadline, Queueing, ReservationHost
from tpu_tui.model import FLEX_START
from tpu_tui.ops.planning.create_fields import FIELDS, CreateOptions
from tpu_tui.ops.planning.gcloud_syntax import BadCreateOption, parse_moment, parse_span

MOST_SLICES = 256


def checked_name(name: str, key: str) -> str:
    if not re.fullmatch(r"[a-z]([a-z0-9_-]{0,61}[a-z0-9])?", name):
        hint = "Start with a lower-case letter; use letters, digits and hyphens, 63 at most."
        raise BadCreateOption(key, f"{name!r} cannot be a TPU's name.", hint)
    return name


def at_most_one(options: CreateOptions, *keys: str) -> str:
    """The one of these keys that is given, if any."""
    given = [key for key in keys if getattr(options, key)]
    if len(given) > 1:
        first, second = (FIELDS[key].flag for key in given[:2])
        raise BadCreateOption(given[1], f"{first} and {second} cannot be combined.", "Keep one of them.")
    return "".join(given)


def queueing_of(options: CreateOptions, scheduling: str) -> Queueing | None:
    """None if the TPU is wanted at once."""
    if not 0 <= options.node_count <= MOST_SLICES:
        message = f"{options.node_count} is not a number of slices."
        raise BadCreateOption("node_count", message, f"Give 2 to {MOST_SLICES}.")
    if not options.queued:
        # By itself a count could mean several separate TPUs, so it is no request to queue.
        if options.node_count:
            raise BadCreateOption("node_count", "--node-count is only for queued resources.", "Add --queued.")
        return None
    if scheduling == "preemptible":
        raise BadCreateOption("scheduling", "A queued resource cannot be preemptible.", "Use --spot.")
    guaranteed = options.guaranteed or bool(options.min_duration)
    if guaranteed and scheduling in ("spot", FLEX_START):
        message = f"--guaranteed and --{scheduling} cannot be combined."
        raise BadCreateOption("guaranteed", message, "Keep one of them.")
    after, until = _window(options)
    return Queueing(
        slices=max(1, options.node_count),
        node_name=_node_name(options),
        valid_after=after,
        valid_until=until,
        guaranteed=guaranteed,
        min_duration=parse_span(options.min_duration, "min_duration") if options.min_duration else None,
        reservation_host=reservation_host(options),
    )


def reservation_host(options: CreateOptions) -> ReservationHost | None:
    hosts = {
        "reservation_host_project": ReservationHost("project", options.reservation_host_project),
        "reservation_host_folder": ReservationHost("folder", options.reservation_host_folder),
        "reservation_host_organization": ReservationHost(
            "organization", options.reservation_host_organization
        ),
    }
    if not (key := at_most_one(options, *hosts)):
        return None
    at_most_one(options, key, "reservation")
    host = hosts[key]
    if not re.fullmatch(r"[\w.:-]+", host.id):
        raise BadCreateOption(key, f"{host.id!r} is not a {host.kind}'s id.", "Give the id or number alone.")
    return host


def _node_name(options: CreateOptions) -> str:
    sliced = options.node_count > 1
    if options.node_id and sliced:
        hint = "Name the slices with --node-prefix."
        raise BadCreateOption("node_id", "--node-id and --node-count cannot be combined.", hint)
    if options.node_prefix and not sliced:
        hint = "Add --node-count with 2 or more, or name one node with --node-id."
        raise BadCreateOption("node_prefix", "--node-prefix is only for several slices.", hint)
    key = "node_prefix" if sliced else "node_id"
    name = getattr(options, key)
    return checked_name(name, key) if name else ""


def _window(options: CreateOptions) -> tuple[Deadline | None, Deadline | None]:
    after_key = at_most_one(options, "valid_after_duration", "valid_after_time")
    until_key = at_most_one(options, "valid_until_duration", "valid_until_time")
    after, until = _deadline(options, after_key), _deadline(options, until_key)
    now = datetime.now(UTC)
    start, end = (now + each if isinstance(each, timedelta) else each for each in (after, until))
    if end and end <= max(now, start or now):
        message = f"With this {FIELDS[until_key].flag}, the request would expire before it could start."
        raise BadCreateOption(until_key, message, "Give a later end.")
    return after, until


def _deadline(options: CreateOptions, key: str) -> Deadline | None:
    if not key:
        return None
    text = getattr(options, key)
    return parse_moment(text, key) if key.endswith("_time") else parse_span(text, key)
