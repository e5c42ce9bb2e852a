"""Creating a TPU: the command, its flags and presets."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import click

from tpu_tui.cli.common import (
    GLOBAL_FLAGS,
    Callback,
    FlagGroups,
    GroupedCommand,
    command,
    emit,
    force_option,
    format_option,
    say,
)
from tpu_tui.cli.jobs import plan_options
from tpu_tui.cli.lifecycle import planning, retry_options
from tpu_tui.cloud.compute import machines
from tpu_tui.cloud.sources import usual_api
from tpu_tui.errors import BadInput
from tpu_tui.model import FLEX_START
from tpu_tui.ops.planning.create_fields import FIELDS, CreateField, CreateOptions
from tpu_tui.ops.planning.create_options import normalized, preset
from tpu_tui.ops.planning.new_tpu import plan_create, save_preset, unused_name
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.records.plan import Plan
from tpu_tui.ops.session import Session
from tpu_tui.settings import Settings, store_setting

# The flags that describe a new TPU, for every command that makes one. They are gcloud's.


_Decorator = Callable[[Callback], Callback]
_SCHEDULING_HELP = {
    "spot": "Cheap, and can be preempted at any time.",
    "preemptible": "The older kind of spot, which ends within 24 hours.",
    "reserved": "Use the project's reserved capacity.",
    "on-demand": "Full price. The default, unless a preset or setting says otherwise.",
}
_WITH_ALPHA = "Leave it out, or create this one with: gcloud alpha compute tpus"
_IN_GCLOUD = (
    "Put it in a gcloud configuration (gcloud config set {} ...), and choose that with --configuration."
)
_FOLLOWS_FROM_TYPE = "Leave it out: it follows from the type."
_LIST_IT = "Leave it out, and afterwards run: tpu-tui list --format json"
# gcloud's flags that we cannot honour, each with the next step.
_REFUSED = {
    "--autocheckpoint-enabled": _WITH_ALPHA,
    "--workload-type": _WITH_ALPHA,
    "--network-config": "For one network, use --network, --subnetwork and --internal-ips.",
    "--account": _IN_GCLOUD.format("account"),
    "--impersonate-service-account": _IN_GCLOUD.format("auth/impersonate_service_account"),
    "--access-token-file": _IN_GCLOUD.format("auth/access_token_file"),
    "--billing-project": _IN_GCLOUD.format("billing/quota_project"),
    "--flags-file": "Keep the flags in a preset, and use --preset.",
    "--format": _LIST_IT,
    "--flatten": _LIST_IT,
    "--trace-token": "Leave it out.",
    "--accelerator-topology": "Write it as --topology.",
    "--workload-policy": "Give the slice's --topology, and its policy is made for it.",
    "--template": "Give the template's settings as flags, and one is made for the slice.",
    "--network-interface": "Use --network, --subnetwork and --internal-ips.",
    "--disk": "Write it as --data-disk source=PATH,mode=read-only.",
    "--create-disk": "Use --boot-disk-size. Create any other disk first, and name it with --data-disk.",
    "--boot-disk-kms-key": "Write it as --boot-disk kms-key=KEY.",
    "--boot-disk-type": _FOLLOWS_FROM_TYPE,
    "--threads-per-core": _FOLLOWS_FROM_TYPE,
    "--termination-time": "Give the time from its start, with --max-run-duration.",
}
# The flags of `gcloud compute instances create` that we have under another name, or set by ourselves.
_COMPUTE_FLAGS = {
    "--machine-type": ("MACHINE", "Compute Engine's name for the type; with --topology, a slice of them."),
    "--image-family": ("FAMILY", "Compute Engine's way to give --version."),
    "--image": ("NAME", "The same, for one image."),
    "--image-project": ("ID", "The project that holds the image."),
    "--maintenance-policy": None,
    "--instance-termination-action": None,
    "--reservation-affinity": None,
}
_ALSO_SPELLED = {
    "subnetwork": "--subnet",
    "valid_until_duration": "--request-valid-for-duration",
    "internal_ips": "--no-address",
}
# These change nothing about the TPU, so a line that has them still works.
_IGNORED_SWITCHES = (
    "--no-async",
    "--no-quiet",
    "--no-autocheckpoint-enabled",
    "--user-output-enabled",
    "--no-user-output-enabled",
)
# For --help. A flag that comes earlier there is not listed again.
TPU_FLAGS = (
    "--race", "--preset", "--size", "--version", "--on-demand", "--reserved", "--reservation", "--flex-start",
    "--max-run-duration", "--node-count", "--valid-until-duration", "--labels", "--data-disk",
    "--service-account", "--internal-ips", "--api", "--retry", "--retry-randomness",
)  # fmt: skip
RARE_FLAGS = (
    "--runtime-version",
    "--preemptible",
    *(field.flag for field in FIELDS.values()),
    *_COMPUTE_FLAGS,
)


def create_flags(function: Callback) -> Callback:
    """Adds the flags. The command takes them as `**flags` for `create_options_from`, and also takes `yes`."""
    for option in reversed(list(_options())):
        function = option(function)
    return function


def create_options_from(settings: Settings, flags: Mapping[str, Any]) -> CreateOptions:
    """The preset, if one is named, under the flags. Other keys of `flags` are ignored."""
    written = {key: flags.get(_argument(field)) for key, field in FIELDS.items()}
    given = {key: _value(FIELDS[key], value) for key, value in written.items() if value}
    for key, flag in _ALSO_SPELLED.items():
        if (value := flags[f"other_{key}"]) and given.setdefault(key, value) != value:
            raise BadInput(f"{flag} and {FIELDS[key].flag} cannot be combined.", "Keep one of them.")
    chosen = [how for how in _SCHEDULING_HELP if flags[how.replace("-", "_")]]
    if len(chosen) > 1:
        raise BadInput(f"--{chosen[0]} and --{chosen[1]} cannot be combined.", "Keep one of them.")
    zone = settings.zone if settings.origins.get("zone") == "flag" else ""
    options = CreateOptions(**given, zone=zone, scheduling="".join(chosen))
    if runtime := flags["runtime_version"]:
        if options.version not in ("", runtime):
            raise BadInput("--version and --runtime-version cannot be combined.", "Keep one of them.")
        # Only gcloud's queued-resources create has both this spelling and a count.
        options = replace(options, version=runtime, queued=options.queued or options.node_count > 0)
    options = _with_image(_with_machine(options, flags["machine_type"]), settings, flags)
    if flags["preset_name"]:
        options = preset(settings, flags["preset_name"]).overlaid(options)
    options = _switched_off(options, settings, flags)
    _require_as_we_set(options, settings, flags)
    return options


def _with_machine(options: CreateOptions, machine: str | None) -> CreateOptions:
    if not machine:
        return options
    if clash := options.given().keys() & {"accelerator_type", "type", "size"}:
        hint = "Keep --machine-type. For a slice of those machines, add its --topology."
        raise BadInput(f"--machine-type and {FIELDS[min(clash)].flag} cannot be combined.", hint)
    wanted = machines.type_of(machine.lower(), options.topology.strip().lower())
    return _in_compute(replace(options, accelerator_type=wanted), "--machine-type")


def _with_image(options: CreateOptions, settings: Settings, flags: Mapping[str, Any]) -> CreateOptions:
    image, family, project = flags["image"], flags["image_family"], flags["image_project"]
    if not (image or family or project):
        return options
    if sum(map(bool, (image, family, options.version))) > 1 or not (image or family):
        raise BadInput("That does not name one image.", "Give one of --image-family, --image and --version.")
    if image and "compute" not in (options.api, usual_api(options.accelerator_type)):
        hint = f"For Compute Engine, add --api compute. {_WITH_ALPHA}"
        raise BadInput("tpu-tui cannot honour gcloud's --image in the Cloud TPU API.", hint)
    name = image or family
    # Without a project, gcloud looks in ours. It would not find Google's TPU images there.
    project = project or (machines.IMAGE_PROJECT if name.startswith("ubuntu-accel-") else settings.project)
    path = name if "/" in name else f"projects/{project}/global/images/{'family/' if family else ''}{name}"
    return _in_compute(replace(options, version=machines.runtime_of(path)), "--image-family or --image")


def _in_compute(options: CreateOptions, flag: str) -> CreateOptions:
    if options.api.lower() not in ("", "compute"):
        raise BadInput(f"Only Compute Engine takes {flag}.", "Leave --api out.")
    return replace(options, api="compute")


def _require_as_we_set(options: CreateOptions, settings: Settings, flags: Mapping[str, Any]) -> None:
    """These have one right value, so a line that gives it still works."""
    said = {flag: flags[flag[2:].replace("-", "_")] for flag, shown in _COMPUTE_FLAGS.items() if not shown}
    if not any(said.values()):
        return
    scheduling = normalized(options).scheduling or settings.scheduling
    ours = {
        "--maintenance-policy": "TERMINATE",
        "--instance-termination-action": "STOP" if scheduling == "spot" else "DELETE",
        "--reservation-affinity": "specific" if scheduling == "reserved" else "any",
    }
    for flag, value in said.items():
        if value and value.lower() != ours[flag].lower():
            message = f"When the scheduling is {scheduling}, tpu-tui always uses {flag}={ours[flag]}."
            raise BadInput(message, "Write that, or leave it out.")


def _switched_off(options: CreateOptions, settings: Settings, flags: Mapping[str, Any]) -> CreateOptions:
    """A --no-... flag undoes what a preset or a setting says."""
    off: dict[str, Any] = {
        key: False for key, field in FIELDS.items() if flags.get(_argument(field)) is False
    }
    scheduling = normalized(options).scheduling or settings.scheduling
    if flags.get(scheduling) is False or ("flex_start" in off and scheduling == FLEX_START):
        options = options.overlaid(CreateOptions(scheduling="on-demand"))
    options = replace(options, **off)
    if "queued" in off and options.queueing_flags:
        raise BadInput(
            f"--no-queued and {options.queueing_flags[0]} cannot be combined.", "Keep one of them."
        )
    return options


def _argument(field: CreateField) -> str:
    """Prefixed, as a command's other arguments can have the same names: the planner has a `version` too."""
    return f"tpu_{field.key}"


def _value(field: CreateField, given: Any) -> Any:
    if field.key == "accelerator_type":
        return ",".join(given)
    if field.repeated or not isinstance(given, tuple):
        return given
    if len(given) > 1:
        say(f"As in gcloud, only the last {field.flag} counts. Put them all in one, with commas between.")
    return field.parse(given[-1])


def _options() -> Iterator[_Decorator]:
    yield _single("--preset", "preset_name", metavar="P", help="Start from a preset; flags override it.")
    for field in FIELDS.values():
        if field.key == "scheduling":
            yield from _scheduling_options()
        elif field.help:
            yield _option(field)
        if field.key == "version":
            yield _single("--runtime-version", metavar="RUNTIME", help="The same as --version.")
    for flag, shown in _COMPUTE_FLAGS.items():
        yield _single(flag, metavar=shown[0], help=shown[1]) if shown else _single(flag, hidden=True)
    for key, flag in _ALSO_SPELLED.items():
        yield _single(flag, f"other_{key}", is_flag=FIELDS[key].type is bool, hidden=True)
    yield click.option("--verbosity", hidden=True, expose_value=False)
    yield click.option(*_IGNORED_SWITCHES, is_flag=True, hidden=True, expose_value=False)
    for flag in _REFUSED:
        yield click.option(
            flag, is_flag=False, flag_value="", hidden=True, expose_value=False, callback=_refuse
        )


def _scheduling_options() -> Iterator[_Decorator]:
    for how, text in _SCHEDULING_HELP.items():
        spelling = "--on-demand" if how == "on-demand" else f"--{how}/--no-{how}"
        yield click.option(spelling, is_flag=True, default=None, help=text)


def _option(field: CreateField) -> _Decorator:
    if field.type is bool:
        return click.option(
            f"{field.flag}/--no-{field.flag[2:]}", _argument(field), default=None, help=field.help
        )
    once = field.type in (int, str) and field.key != "accelerator_type"
    option = _single if once else partial(click.option, multiple=True)
    kind = click.IntRange(1) if field.type is int else str
    return option(field.flag, _argument(field), type=kind, metavar=field.shape, help=field.help)


def _single(*names: str, **settings: Any) -> _Decorator:
    """A flag with one value. By itself, click keeps the last of several and says nothing."""

    def only(context: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> Any:
        if len(set(values)) > 1 and not context.resilient_parsing:
            message = f"{names[0]} takes one value, and was given {' and '.join(map(str, values))}."
            raise BadInput(message, "Keep one of them.")
        return values[0] if values else None

    return click.option(*names, multiple=True, callback=only, **settings)


def _refuse(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None and not context.resilient_parsing:
        flag = option.opts[0]
        raise BadInput(f"tpu-tui cannot honour gcloud's {flag}.", _REFUSED[flag])


# Creating a TPU, and the presets that make it short.


# fmt: off
_GROUPS: FlagGroups = {
    "Most used": ("--accelerator-type", "--zone", "--spot", "--queued", "--version", "--preset", "--retry",
                  "--async", "--dry-run", "--yes"),
    "More about the TPU": (*TPU_FLAGS, ...),
    "General": ("--force", *GLOBAL_FLAGS),
    "gcloud's rarer flags": RARE_FLAGS,
}
# fmt: on


@command("create", cls=GroupedCommand, groups=_GROUPS)
@click.argument("name", required=False)
@create_flags
@click.option("--replace", is_flag=True, help="Replace a dead TPU of this name; accept a living one.")
@force_option
@retry_options
@plan_options
@planning
def create(planner: Planner, name: str | None, replace: bool, **flags: Any) -> Plan:
    """Create a TPU. Several zones are tried in turn or, with --race, at once."""
    session = planner.session
    options = create_options_from(session.settings, flags)
    name = name or unused_name(session, _unnarrowed(session).fleet().tpus)
    return plan_create(planner, name, options, replace_dead=replace)


def _unnarrowed(session: Session) -> Session:
    """--zone says where to create, but a name that is in use in any zone is taken."""
    if session.settings.origins.get("zones") != "flag":
        return session
    return Session(dataclasses.replace(session.settings, zones=()))


@command("list")
@format_option
def list_presets(session: Session, format: str) -> None:
    """List the presets."""
    settings = session.settings
    records = [{"name": name} | preset(settings, name).given() for name in settings.presets]
    emit(format, records, ["name", "accelerator_type", "scheduling", "zone", "version"])


@command("save")
@click.argument("name")
@click.argument("tpu")
def save(session: Session, name: str, tpu: str) -> None:
    """Save a TPU's settings as a preset."""
    say(save_preset(session, name, session.find_one(tpu)))


@command("remove")
@click.argument("name")
def remove(session: Session, name: str) -> None:
    """Remove a preset."""
    if name not in session.settings.presets:
        raise BadInput(f"There is no preset {name!r}.", "See those that exist: tpu-tui preset list")
    store_setting(("presets", name), None)


presets = click.Group("preset", [list_presets, save, remove], help="Named sets of create settings.")
