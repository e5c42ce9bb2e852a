"""The `tpu-tui` command."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress

import click

from tpu_tui import __version__
from tpu_tui.cli import app, on_host, streams
from tpu_tui.cli.common import global_options, on_option, report, start_trace
from tpu_tui.errors import TpuTuiError
from tpu_tui.gcloud_config import anchor_path_variables

SECTIONS = {
    "The app": ("app",),
    "Looking": ("fleet", "status", "quota"),
    "Changing": ("launch", "create", "lifecycle", "update", "jobs"),
    "Workers": (
        "workbench",
        "files",
    ),
    "Scripts": ("sidecar",),
    "Reservations": ("reservations",),
    "Set-up": (
        "config",
        "service",
    ),
}


def commands_in(*titles: str) -> Iterator[click.Command]:
    """Modules load as they are reached, so the app's start does not pay for the other commands."""
    for title in titles:
        for module in SECTIONS[title]:
            for command in importlib.import_module(f"tpu_tui.cli.{module}").COMMANDS:
                if command.name in on_host.SHOWING:
                    on_host.offer_on(command)
                yield command


class _Sectioned(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name == "handover":  # only --on runs it, so no section lists it
            from tpu_tui.cli.handover import handover

            return handover
        for command in commands_in(*SECTIONS):
            self.add_command(command)  # for click's "did you mean"
            if command.name == cmd_name:
                return command
        return None

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [str(command.name) for command in commands_in(*SECTIONS)]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title in SECTIONS:
            with formatter.section(title):
                formatter.write_dl([(f"{c.name:12}", c.get_short_help_str(100)) for c in commands_in(title)])


@click.group(
    cls=_Sectioned,
    params=[*global_options(), on_option()],
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
@click.pass_context
def cli(context: click.Context) -> None:
    """Run Google Cloud TPUs from a terminal. With no command, it opens the app.

    A TPU is a name, ZONE/NAME, the number that ends its name, or a glob.
    """
    on_host.refuse_elsewhere(context)
    if context.invoked_subcommand is None:
        if (host := on_host.chosen_host(context)) is not None:
            on_host.show_on(context, host)
        start_trace(context, None)
        context.invoke(app.top)


def main() -> None:
    streams.mend()
    try:
        anchor_path_variables()
        cli(prog_name="tpu-tui")
    except TpuTuiError as error:
        _fail(error)
    except OSError as error:
        _fail(_local_trouble(error))
    except RuntimeError:
        if os.path.expanduser("~") != "~":
            raise
        _fail(TpuTuiError("This user has no home folder.", "Set HOME to a folder that you can write to."))
    finally:
        streams.drop_unwritable()


def _fail(error: TpuTuiError) -> None:
    with suppress(OSError):  # stderr itself may be the trouble
        report(error)
    sys.exit(error.exit_code)


def _local_trouble(error: OSError) -> TpuTuiError:
    if isinstance(error, FileNotFoundError) and not error.filename:  # as os.getcwd() raises it
        return TpuTuiError("The working folder has been removed.", "Change to another with cd.")
    what = error.filename or "Cannot read or write"
    return TpuTuiError(f"{what}: {error.strerror or error}.", "Check the permissions and the disk.")
