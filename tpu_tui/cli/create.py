"""Creating a TPU, and the presets that make it short."""

import dataclasses
from typing import Any

import click

from tpu_tui.cli.common import Callback, command, emit, format_option, say
from tpu_tui.cli.following import carry_out, plan_options
from tpu_tui.cli.lifecycle import planner_for, retry_options
from tpu_tui.errors import BadInput
from tpu_tui.ops.planning.create_options import CreateOptions, parse_list, parse_map, preset
from tpu_tui.ops.planning.new_tpu import plan_create, save_preset, unused_name
from tpu_tui.ops.session import Session
from tpu_tui.settings import store_setting

_SCHEDULING_HELP = {
    "spot": "Cheap, and can be preempted at any time.",
    "preemptible": "The older kind of spot, which ends within 24 hours.",
    "reserved": "Use the project's reserved capacity.",
    "on-demand": "Full price. The default, unless a preset or setting says otherwise.",
}
_TEXT_FLAGS = (
    ("--accelerator-type", "TYPE", "Such as v4-32."),
    ("--topology", "AxBxC", "A layout of the chips other than the usual one."),
    ("--version", "RUNTIME", "By default, the usual one for the type."),
    ("--network", "NAME", "The VPC network."),
    ("--subnetwork", "NAME", "The subnetwork."),
    ("--range", "CIDR", "A /29 range for its addresses."),
    ("--tags", "A,B", "Network tags."),
    ("--labels", "K=V,...", "Labels."),
    ("--metadata", "K=V,...", "Metadata. Start with ^;^ to split on ; instead."),
    ("--metadata-from-file", "K=FILE,...", "Metadata read from files."),
    ("--service-account", "EMAIL", "The account that its VMs run as."),
    ("--scopes", "A,B", "That account's scopes."),
    ("--description", "TEXT", "A description."),
    ("--boot-disk", "kms-key=KEY", "Encrypt the boot disk with this key."),
    ("--valid-until-duration", "6h", "With --queued: give up after this long."),
)


def _setting_options(function: Callback) -> Callback:
    options = [click.option(flag, default="", metavar=shape, help=text) for flag, shape, text in _TEXT_FLAGS]
    options += [click.option(f"--{how}", is_flag=True, help=text) for how, text in _SCHEDULING_HELP.items()]
    for option in reversed(options):
        function = option(function)
    return function


@command("create")
@click.argument("name", required=False)
@click.option("--size", type=click.IntRange(1), metavar="N", help="The family setting at this size.")
@click.option("--preset", "preset_name", metavar="P", help="Start from a preset; flags override it.")
@_setting_options
@click.option("--internal-ips", is_flag=True, help="No external addresses.")
@click.option("--data-disk", "data_disks", multiple=True, metavar="source=D[,mode=M]", help="Repeatable.")
@click.option("--shielded-secure-boot", is_flag=True, help="Turn on Secure Boot.")
@click.option("--queued", is_flag=True, help="Wait in Google's queue for capacity.")
@click.option("--node-count", type=click.IntRange(1), metavar="N", help="With --queued: this many slices.")
@click.option("--replace", is_flag=True, help="Replace a dead TPU of this name; accept a living one.")
@retry_options
@plan_options
def create(session: Session, name: str | None, preset_name: str | None, replace: bool, **how: Any) -> None:
    """Create a TPU. Several zones are tried in turn."""
    wishes = _wishes(how, session.settings.zone if session.settings.origins.get("zone") == "flag" else "")
    if preset_name:
        wishes = preset(session.settings, preset_name).overlaid(wishes)
    planner = planner_for(session, how)
    name = name or unused_name(session, _unnarrowed(session).fleet().tpus)
    carry_out(session, plan_create(planner, name, wishes, replace_dead=replace), **how)


def _unnarrowed(session: Session) -> Session:
    """--zone says where to create, but a name that is in use in any zone is taken."""
    if session.settings.origins.get("zones") != "flag":
        return session
    return Session(dataclasses.replace(session.settings, zones=()))


def _wishes(arguments: dict[str, Any], zone: str) -> CreateOptions:
    """Takes the TPU's settings out of the command's arguments."""
    chosen = [how for how in _SCHEDULING_HELP if arguments.pop(how.replace("-", "_"))]
    if len(chosen) > 1:
        raise BadInput(f"--{chosen[0]} and --{chosen[1]} cannot be combined.", "Keep one of them.")
    given = {key: value for key in CreateOptions.__dataclass_fields__ if (value := arguments.pop(key, None))}
    given |= {key: parse_list(given[key]) for key in ("tags", "scopes") if key in given}
    given |= {
        key: parse_map(given[key], key)
        for key in ("labels", "metadata", "metadata_from_file")
        if key in given
    }
    return CreateOptions(**given, zone=zone, scheduling="".join(chosen))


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

COMMANDS = [create, presets]
