"""Checking how a user wants a new TPU scheduled, which can be said in several ways."""

import re
from datetime import timedelta

from tpu_tui.cloud.compute.bodies import OTHER_LIMITS
from tpu_tui.model import FLEX_START, SCHEDULINGS, Api, split_type
from tpu_tui.ops.planning.create_fields import PROVISIONING_MODELS, CreateOptions
from tpu_tui.ops.planning.create_queueing import reservation_host
from tpu_tui.ops.planning.gcloud_syntax import BadCreateOption, parse_span
from tpu_tui.tomlfile import one_of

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
