"""Editing TPUs that are up. The flags are gcloud's."""

from typing import Any

import click

from tpu_tui.cli.common import command, force_option, say, tpus_argument
from tpu_tui.cli.following import plan_options
from tpu_tui.cli.lifecycle import planning
from tpu_tui.errors import Refused
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.planning.update import plan_update
from tpu_tui.ops.planning.update_options import UpdateOptions, edit_of
from tpu_tui.ops.records.plan import Plan


@command("update")
@tpus_argument
@click.option("--update-labels", multiple=True, metavar="K=V,...", help="Add or change labels.")
@click.option("--remove-labels", multiple=True, metavar="K,...", help="Remove labels.")
@click.option(
    "--update-metadata",
    multiple=True,
    metavar="K=V,...",
    help="Add or change metadata. Start with ^;^ to split on ; instead.",
)
@click.option("--remove-metadata", multiple=True, metavar="K,...", help="Remove metadata.")
@click.option("--description", metavar="TEXT", help="A new description.")
@click.option("--attach-disk", multiple=True, metavar="source=D[,mode=M]", help="Repeatable.")
@click.option("--detach-disk", multiple=True, metavar="DISK", help="Repeatable.")
@force_option
@plan_options
@planning
def update(planner: Planner, tpus: tuple[str, ...], **flags: Any) -> Plan | None:
    """Change the labels, metadata, description or data disks of TPUs."""
    edit = edit_of(UpdateOptions(**flags))
    plan = plan_update(planner, planner.session.find(tpus, certain=True), edit)
    if plan.tasks:
        return plan
    if plan.skipped:
        raise Refused("\n".join(skip.message for skip in plan.skipped), plan.skipped[0].hint)
    say("That is how it is already, so there is nothing to do.")
    return None
