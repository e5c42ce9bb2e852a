"""The `tpu-tui` command."""

import sys

import click

from tpu_tui import __version__
from tpu_tui.cli import app, config, create, fleet, jobs, lifecycle, reservations, sidecar, workbench
from tpu_tui.cli.common import global_options, report
from tpu_tui.errors import TpuTuiError

SECTIONS = {
    "The app": app.COMMANDS,
    "Looking": fleet.COMMANDS,
    "Changing": [*create.COMMANDS, *lifecycle.COMMANDS, *jobs.COMMANDS],
    "Workers": workbench.COMMANDS,
    "Scripts": sidecar.COMMANDS,
    "Reservations": reservations.COMMANDS,
    "Set-up": config.COMMANDS,
}


class _Sectioned(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:12}", each.get_short_help_str(100)) for each in commands])


@click.group(
    cls=_Sectioned,
    commands=[command for commands in SECTIONS.values() for command in commands],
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
