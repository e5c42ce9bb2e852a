"""How capacity is asked for: the price class, and the queue."""

import re
from datetime import UTC, datetime, timedelta

from tpu_tui.cloud.changes import Deadline, Queueing, ReservationHost
from tpu_tui.cloud.compute.specs import OTHER_LIMITS
from tpu_tui.model import FLEX_START, SCHEDULINGS, Api, split_type
from tpu_tui.ops.planning.create_fields import FIELDS, PROVISIONING_MODELS, CreateOptions
from tpu_tui.ops.planning.gcloud_syntax import BadCreateOption, parse_moment, parse_span
from tpu_tui.tomlfile import one_of

# Checking what a user asks of a queued resource.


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


# Checking how a user wants a new TPU scheduled, which can be said in several ways.


_LONGEST_DAYS = {FLEX_START: 7, "spot": 120}
_SHORTEST_SPOT = timedelta(seconds=30)
_BEFORE_FLEX_START = ("v2", "v3", "v4")
_RESERVATION = re.compile(
    r"(?:projects/[\w.:-]+/(?:(?:locations|zones)/(?P<zone>[\w-]+)/)?reservations/)?[a-zA-Z0-9][a-zA-Z0-9-]*",
    re.ASCII,
)


def scheduling_of(options: CreateOptions) -> str:
    """Empty if the scheduling setting is to decide."""
    said = {}
    if options.scheduling:
        scheduling = one_of(options.scheduling, SCHEDULINGS, "scheduling")
        said[scheduling] = f"--{scheduling}"
    if options.best_effort:
        said["spot"] = "--best-effort"
    if options.flex_start:
        said[FLEX_START] = "--flex-start"
    if options.reservation:
        said["reserved"] = "--reservation"
    if host := reservation_host(options):
        said["reserved"] = f"--reservation-host-{host.kind}"
    if options.provisioning_model:
        model = one_of(options.provisioning_model, tuple(PROVISIONING_MODELS), "--provisioning-model")
        if model != "standard" or "reserved" not in said:  # gcloud calls reserved capacity standard too
            said[PROVISIONING_MODELS[model]] = f"--provisioning-model={model}"
    if len(said) > 1:
        first, second, *_ = said.values()
        raise BadCreateOption("scheduling", f"{first} and {second} cannot be combined.", "Keep one of them.")
    never_preempted = options.guaranteed or options.min_duration
    return next(iter(said), "on-demand" if never_preempted else "")


def is_reservation_bound(options: CreateOptions) -> bool:
    bound = options.provisioning_model.strip().lower().replace("_", "-") == "reservation-bound"
    if bound and not options.reservation:
        message = "--provisioning-model=reservation-bound needs the reservation's name."
        raise BadCreateOption("reservation", message, "Add --reservation NAME.")
    return bound


def run_duration(options: CreateOptions, scheduling: str, api: Api) -> timedelta | None:
    if not options.max_run_duration:
        return None
    if scheduling != FLEX_START and (scheduling, api) != ("spot", "compute"):
        message = "--max-run-duration is only for flex-start, and for --spot with --api compute."
        raise BadCreateOption("max_run_duration", message, OTHER_LIMITS)
    duration, days = parse_span(options.max_run_duration, "max_run_duration"), _LONGEST_DAYS[scheduling]
    if duration > timedelta(days=days):
        message = f"A {scheduling} TPU's limit is {days} days at most."
        raise BadCreateOption("max_run_duration", message, f"Give {days}d or less.")
    if scheduling == "spot" and duration < _SHORTEST_SPOT:
        raise BadCreateOption("max_run_duration", "That limit is too short.", "Give 30s or more.")
    return duration


def require_schedulable(accelerator: str, scheduling: str, api: Api) -> None:
    family = split_type(accelerator)[0]
    if scheduling == FLEX_START and api == "tpu" and family in _BEFORE_FLEX_START:
        hint = "Choose a v5litepod, v5p or v6e type, or use --spot."
        raise BadCreateOption("scheduling", f"There is no flex-start for {family}.", hint)


def reservation_of(options: CreateOptions, zones: tuple[str, ...]) -> str:
    if not (name := options.reservation.strip()):
        return ""
    if not (match := _RESERVATION.fullmatch(name)):
        hint = "Give its name, or projects/PROJECT/locations/ZONE/reservations/NAME."
        raise BadCreateOption("reservation", f"{name!r} does not name a reservation.", hint)
    if match["zone"] and zones != (match["zone"],):
        message = f"That reservation is in {match['zone']}, and serves no other zone."
        raise BadCreateOption("reservation", message, f"Use --zone {match['zone']}.")
    return name
