"""The `tpu-tui` command."""

import importlib
import importlib.util
import sys

import click

from tpu_tui import __version__
from tpu_tui.cli.common import global_options, report
from tpu_tui.errors import TpuTuiError


@click.group(invoke_without_command=True, params=[*global_options()])
@click.version_option(__version__)
def cli() -> None:
    """Run Google Cloud TPUs from a terminal."""


for _name in ("workbench", "reservations", "sidecar"):
    if importlib.util.find_spec(f"tpu_tui.cli.{_name}"):
        for _command in importlib.import_module(f"tpu_tui.cli.{_name}").COMMANDS:
            cli.add_command(_command)


def main() -> None:
    try:
        cli(prog_name="tpu-tui")
    except TpuTuiError as error:
        report(error)
        sys.exit(error.exit_code)
