"""Creating a TPU, and the presets that make it short."""

import dataclasses
from typing import Any

import click

from tpu_tui.cli.common import GLOBAL_FLAGS, FlagGroups, GroupedCommand, command, emit, format_option, say
from tpu_tui.cli.create_flags import RARE_FLAGS, TPU_FLAGS, create_flags, create_options_from
from tpu_tui.cli.following import plan_options
from tpu_tui.cli.lifecycle import planning, retry_options
from tpu_tui.errors import BadInput
from tpu_tui.ops.planning.create_options import preset
from tpu_tui.ops.planning.new_tpu import plan_create, save_preset, unused_name
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.records.plan import Plan
from tpu_tui.ops.session import Session
from tpu_tui.settings import store_setting

# fmt: off
_GROUPS: FlagGroups = {
    "Most used": ("--accelerator-type", "--zone", "--spot", "--queued", "--version", "--preset", "--retry",
                  "--async", "--dry-run", "--yes"),
    "More about the TPU": (*TPU_FLAGS, ...),
    "General": GLOBAL_FLAGS,
    "gcloud's rarer flags": RARE_FLAGS,
}
# fmt: on


@command("create", cls=GroupedCommand, groups=_GROUPS)
@click.argument("name", required=False)
@create_flags
@click.option("--replace", is_flag=True, help="Replace a dead TPU of this name; accept a living one.")
@retry_options
@plan_options
@planning
def create(planner: Planner, name: str | None, replace: bool, **flags: Any) -> Plan:
    """Create a TPU. Several zones are tried in turn."""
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
