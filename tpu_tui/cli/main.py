"""The `tpu-tui` command."""

import importlib
import sys
from collections.abc import Iterator

import click

from tpu_tui import __version__
from tpu_tui.cli import app
from tpu_tui.cli.common import global_options, report
from tpu_tui.errors import TpuTuiError

SECTIONS = {
    "The app": ("app",),
    "Looking": ("fleet",),
    "Changing": ("create", "lifecycle", "jobs"),
    "Workers": ("workbench",),
    "Scripts": ("sidecar",),
    "Reservations": ("reservations",),
    "Set-up": ("config",),
}


def commands_in(*titles: str) -> Iterator[click.Command]:
    """Modules load as they are reached, so the app's start does not pay for the other commands."""
    for title in titles:
        for module in SECTIONS[title]:
            yield from importlib.import_module(f"tpu_tui.cli.{module}").COMMANDS


class _Sectioned(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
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
    params=[*global_options()],
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
@click.pass_context
def cli(context: click.Context) -> None:
    """Run Google Cloud TPUs from a terminal. With no command, it opens the app.

    A TPU is a name, ZONE/NAME, the number that ends its name, or a glob.
    """
    if context.invoked_subcommand is None:
        context.invoke(app.top)


def main() -> None:
    try:
        cli(prog_name="tpu-tui")
    except TpuTuiError as error:
        report(error)
        sys.exit(error.exit_code)
    except OSError as error:
        report(
            TpuTuiError(
                f"{error.filename or 'A file'}: {error.strerror}.", "Check its permissions and the disk."
            )
        )
        sys.exit(1)
