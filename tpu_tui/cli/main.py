"""The tpu-tui command."""

import importlib
import io
import os
import sys
from contextlib import suppress

import click

from tpu_tui import __version__
from tpu_tui.cli import app, common
from tpu_tui.cli.common import global_options, on_option, report, start_trace
from tpu_tui.errors import TpuTuiError
from tpu_tui.gcloud_config import anchor_path_variables
from tpu_tui.loading import bulk_import

# Standard streams that are closed, full or not UTF-8.


def mend_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        stream = getattr(sys, name)
        if stream is None:
            # This takes the free descriptor too, which a journal or a lock would otherwise get.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")


def drop_unwritable() -> None:
    """Or Python would fail once more, and loudly, when it flushes them at exit."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


# The `tpu-tui` command.


# The commands of each module, under the titles of --help. A command loads only its own module.
SECTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "The app": {"app": ("top", "demo", "sim")},
    "Looking": {
        "fleet": ("list", "describe", "zones", "types", "versions"),
        "status": ("status", "quota"),
        "history": ("history",),
        "runs": ("runs", "cost"),
    },
    "Changing": {
        "launch": ("launch",),
        "create": ("create", "preset"),
        "lifecycle": (
            "start",
            "stop",
            "delete",
            "recreate",
            "reimage",
            "restore",
            "sweep",
            "babysit",
            "update",
        ),
        "jobs": ("jobs",),
    },
    "Workers": {
        "deploy": ("deploy",),
        "workers": ("run", "logs", "kill", "ssh", "ssh-config", "chips", "stacks", "free"),
        "files": ("push", "pull", "forward"),
    },
    "Scripts": {"sidecar": ("wait", "workers", "monitor")},
    "Reservations": {
        "reservations": ("reserve", "release", "cleanup", "with-tpu", "lock", "unlock", "reservations")
    },
    "Set-up": {"config": ("config", "doctor", "team", "completion", "service")},
}
_MODULES = {name: module for section in SECTIONS.values() for module in section for name in section[module]}
_MODULES["handover"] = "launch"  # only --on runs it, so no section lists it


def commands_in(*titles: str) -> list[click.Command]:
    return [_load(name) for title in titles for names in SECTIONS[title].values() for name in names]


def _load(name: str) -> click.Command:
    with bulk_import():
        found = vars(importlib.import_module(f"tpu_tui.cli.{_MODULES[name]}")).values()
    command = next(each for each in found if isinstance(each, click.Command) and each.name == name)
    if name in common.SHOWING:
        common.offer_on(command)
    return command


class _Sectioned(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _MODULES:
            return _load(cmd_name)
        for command in commands_in(*SECTIONS):
            self.add_command(command)  # for click's "did you mean"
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
    common.refuse_elsewhere(context)
    if context.invoked_subcommand is None:
        if (host := common.chosen_host(context)) is not None:
            common.show_on(context, host)
        start_trace(context, None)
        context.invoke(app.top)


def main() -> None:
    mend_streams()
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
        drop_unwritable()


def _fail(error: TpuTuiError) -> None:
    with suppress(OSError):  # stderr itself may be the trouble
        report(error)
    sys.exit(error.exit_code)


def _local_trouble(error: OSError) -> TpuTuiError:
    if isinstance(error, FileNotFoundError) and not error.filename:  # as os.getcwd() raises it
        return TpuTuiError("The working folder has been removed.", "Change to another with cd.")
    what = error.filename or "Cannot read or write"
    return TpuTuiError(f"{what}: {error.strerror or error}.", "Check the permissions and the disk.")
