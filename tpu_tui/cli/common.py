"""What every command shares, `--on` included."""

import functools
import json
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import EllipsisType
from typing import Any, NamedTuple, NoReturn

import click

from tpu_tui.cloud import trace
from tpu_tui.errors import BadInput, Refused, TpuTuiError
from tpu_tui.fleet import snapshot
from tpu_tui.model import Json
from tpu_tui.ops.hosting.channel import Channel, Ended, connected, errand, run_on_terminal
from tpu_tui.ops.session import Session
from tpu_tui.settings import full_zones, load_settings
from tpu_tui.storage import state_dir
from tpu_tui.text import one_line, parse_duration, printable

# What every command shares: global options, output and asking.


Callback = Callable[..., Any]
FlagGroups = Mapping[str, Sequence[str | EllipsisType]]
_GLOBALS = ("project", "zone", "configuration", "read_only")
GLOBAL_FLAGS = ("--project", "--configuration", "--read-only", "--log-http", "--help")
_APP_COMMANDS = (None, "top", "demo")

format_option = click.option(
    "--format",
    type=click.Choice(["text", "json"], case_sensitive=False),
    default="text",
    help="How to print.",
)
tpus_argument = click.argument("tpus", nargs=-1, required=True, metavar="TPU...")
yes_option = click.option(
    "--yes", "-y", "--quiet", "-q", "yes", is_flag=True, help="Do not ask. This overrides no guard."
)
dry_run_option = click.option("--dry-run", is_flag=True, help="Change nothing; print a shell script.")
force_option = click.option("--force", is_flag=True, help="Override someone's reservation or ownership.")


class HandedOver(NamedTuple):
    """The context's `obj`, for a command line that was typed on another machine."""

    host: str  # that machine's name for this one


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """A value that one of our own functions reads."""

    name = "value"

    def __init__(self, parse: Callable[[str], Any]) -> None:
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(str(value))
        except BadInput as error:
            self.fail(f"{error.message} {error.hint}", param, ctx)


DURATION = Parsed(parse_duration)  # seconds, from `90` or `4h`


class GroupedCommand(click.Command):
    """Its help lists the flags under titles. `...` stands for those that no group names."""

    def __init__(self, *arguments: Any, groups: FlagGroups, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._groups = groups

    def option_groups(self, context: click.Context) -> dict[str, list[click.Option]]:
        """A flag goes in the first group that names it."""
        left = [
            each for each in self.get_params(context) if isinstance(each, click.Option) and not each.hidden
        ]
        groups: dict[str, list[click.Option]] = {}
        for title, flags in self._groups.items():
            groups[title] = [option for flag in flags for option in left if flag in option.opts]
            left = [option for option in left if option not in groups[title]]
        return {
            title: groups[title] + (left if ... in flags else []) for title, flags in self._groups.items()
        }

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, options in self.option_groups(ctx).items():
            with formatter.section(title):
                formatter.write_dl([record for each in options if (record := each.get_help_record(ctx))])


def global_options() -> list[click.Option]:
    """These work before or after a command's name, so they collect in the context that all levels share."""

    def keep(context: click.Context, option: click.Parameter, value: Any) -> None:
        about_other_machine = isinstance(context.obj, HandedOver) and option.name == "configuration"
        if value and not about_other_machine:
            context.meta[f"tpu_tui.{option.name}"] = value

    def keep_log_http(context: click.Context, option: click.Parameter, value: bool) -> None:
        keep(context, option, value)
        if context.parent and not context.resilient_parsing:
            start_trace(context, context.info_name)

    def keep_zones(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> None:
        keep(context, option, ",".join(values))

    option = functools.partial(click.Option, expose_value=False, callback=keep)
    return [
        option(["--project"], metavar="ID", help="The Google Cloud project."),
        option(
            ["--zone"],
            metavar="ZONES",
            multiple=True,
            callback=keep_zones,
            help="A comma list; short forms such as euw4a work.",
        ),
        option(["--configuration"], metavar="NAME", help="The gcloud configuration to read."),
        option(["--read-only"], is_flag=True, help="Refuse every change."),
        option(["--log-http"], is_flag=True, callback=keep_log_http, help="Trace requests, without secrets."),
    ]


def on_option(help: str = "Show what tpu-tui on this SSH host shows.") -> click.Option:
    def keep(context: click.Context, option: click.Parameter, value: str | None) -> None:
        if value is not None and not isinstance(context.obj, HandedOver):
            context.meta["tpu_tui.on"] = value

    return click.Option(["--on"], metavar="HOST", expose_value=False, callback=keep, help=help)


def start_trace(context: click.Context, command_name: str | None) -> None:
    """If it was asked for. The app has the screen, so its trace goes to a file."""
    if not (context.meta.get("tpu_tui.log_http") or trace.is_inherited()):
        return
    if command_name in _APP_COMMANDS and sys.stdout.isatty():
        path = state_dir() / "http.log"
        trace.start(path)
        say(f"Tracing requests to {path}")
    else:
        trace.start()


def open_session(context: click.Context) -> Session:
    if trace.is_on():
        trace.start()  # again for its jobs' sake: the demo has replaced the environment since
    flags = {name: context.meta.get(f"tpu_tui.{name}") for name in _GLOBALS}
    return Session(load_settings(**flags, zones=full_zones(flags["zone"]) if flags["zone"] else None))


def command(name: str, **settings: Any) -> Callable[[Callback], click.Command]:
    """A command that takes the global options, and whose function gets the Session first."""

    def decorate(function: Callback) -> click.Command:
        @functools.wraps(function)
        def with_session(**arguments: Any) -> Any:
            return function(open_session(click.get_current_context()), **arguments)

        made: click.Command = click.command(name, **settings)(with_session)
        made.params += global_options()
        for parameter in made.params:
            if isinstance(parameter, click.Argument) and parameter.name in ("tpu", "tpus"):
                parameter.shell_complete = _complete_tpu  # type: ignore[method-assign,assignment]
        return made

    return decorate


def emit(
    format: str, records: Sequence[Mapping[str, Any]], columns: Sequence[str], *, fit: bool = False
) -> None:
    """Print every key of the records as JSON, or those in `columns` as a table."""
    if format == "json":
        click.echo(json.dumps(list(records), indent=2))
        return
    values = ([record.get(column) for column in columns] for record in records)
    print_table(columns, [["" if value is None else str(value) for value in row] for row in values], fit=fit)


def print_table(titles: Sequence[str], rows: Sequence[Sequence[str]], *, fit: bool = False) -> None:
    """With `fit`, the last column is cut to fit a terminal."""
    heads = [title.replace("_", " ").upper() for title in titles]
    *columns, last = map(_cleaned, zip(heads, *rows, strict=True))
    widths = [max(map(len, column)) for column in columns]
    if fit and sys.stdout.isatty():
        room = max(len(heads[-1]), shutil.get_terminal_size().columns - sum(widths) - 2 * len(widths))
        last = [cell if len(cell) <= room else f"{cell[: room - 1]}…" for cell in last]
    line = "".join(f"%-{width}s  " for width in widths) + "%s"
    click.echo("\n".join([line % row for row in zip(*columns, last, strict=True)]))


def say(text: str) -> None:
    """Progress and errors go to stderr, so that stdout holds only results."""
    click.echo(printable(text), err=True)


def report(error: TpuTuiError) -> None:
    say(f"Error: {trace.scrubbed(str(error))}")


def confirm(question: str, yes: bool, *, typed: str = "") -> None:
    """Return only if the user agrees, by typing `typed` where that is given."""
    if yes:
        return
    if not sys.stdin.isatty():
        raise BadInput("There is no terminal to ask on.", "Add --yes to go ahead, or --dry-run to look.")
    prompt = f"Type {typed} to go ahead:" if typed else "[y/N]"
    click.echo(printable(f"{question} {prompt} "), nl=False, err=True)
    answer = sys.stdin.readline().strip()
    if not (answer == typed if typed else answer.lower() in ("y", "yes")):
        raise Refused("Cancelled. Nothing was changed.")


def _cleaned(column: Sequence[str]) -> list[str]:
    """Nearly every column is clean already, which one pass over all of it shows."""
    cells = [cell or "-" for cell in column]
    whole = " ".join(cells)
    return cells if one_line(whole) == whole else [one_line(cell) for cell in cells]


def _complete_tpu(context: click.Context, incomplete: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    try:
        tpus = snapshot.recall_listing(open_session(context).settings).tpus
    except TpuTuiError:
        return []
    names = {str(tpu.ref) if "/" in incomplete else tpu.name: tpu for tpu in tpus}
    return [
        CompletionItem(name, help=f"{tpu.accelerator_type} in {tpu.zone}")
        for name, tpu in sorted(names.items())
        if name.startswith(incomplete)
    ]


# `--on HOST`: this machine's end.


SHOWING = (
    "top",
    "jobs",
    "logs",
    "status",
    "history",
    "runs",
    "cost",
)  # with --on, they run there as they were typed


def chosen_host(context: click.Context) -> str | None:
    host: str | None = context.meta.get("tpu_tui.on")
    return host


def refuse_elsewhere(context: click.Context) -> None:
    """Any other command would quietly act from this machine."""
    name, host = context.invoked_subcommand, chosen_host(context)
    if host is not None and name not in (None, "launch", *SHOWING):
        raise BadInput(
            f"{name} does not take --on.",
            "It works with launch, jobs, logs, status, history, runs, cost and the app.",
        )


def offer_on(command: click.Command) -> None:
    """Give a command, and those under it, an --on that runs it on that host."""
    if any(parameter.name == "on" for parameter in command.params):
        return
    run_here = command.callback
    assert run_here

    @functools.wraps(run_here)
    def run(**arguments: Any) -> Any:
        context = click.get_current_context()
        if (host := chosen_host(context)) is None or context.invoked_subcommand:
            return run_here(**arguments)
        show_on(context, host)

    command.callback = run
    command.params.append(on_option())
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            offer_on(subcommand)


def show_on(context: click.Context, host: str) -> NoReturn:
    on_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    asked = errand(host, open_session(context).settings, arguments=sys.argv[1:], terminal=on_terminal)
    if on_terminal:
        sys.exit(run_on_terminal(asked))
    with connected_to(asked) as channel:
        relay_output(channel)
    sys.exit(0)


@contextmanager
def connected_to(asked: Json) -> Iterator[Channel]:
    try:
        with connected(asked) as channel:
            yield channel
    except Ended as ending:
        sys.exit(ending.code)


def relay_output(channel: Channel) -> None:
    for line in channel.lines():
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()
