"""Writes the pages of docs/ that come from the code: make docs. A test checks that they are current."""

import re
from dataclasses import fields
from itertools import groupby
from pathlib import Path

import click

from tpu_tui.cli.common import GroupedCommand, global_options
from tpu_tui.cli.config import as_typed
from tpu_tui.cli.main import SECTIONS, commands_in
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.settings import KEYS, Settings
from tpu_tui.ui.actions import ACTIONS

DOCS = Path(__file__).parents[2] / "docs"
SHARED = {option.name for option in global_options()}
BLOCK = re.compile(r"(<!-- make docs: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def options(params, context):
    records = (param.get_help_record(context) for param in params if isinstance(param, click.Option))
    return table(["Option", "Meaning"], [[f"`{flags}`", text] for flags, text in filter(None, records)])


def describe(command, path):
    context = click.Context(command)
    group = isinstance(command, click.Group)
    own = [param for param in command.params if param.name not in SHARED]
    if not group or command.invoke_without_command:
        usage = " ".join([path, *(piece for param in own for piece in param.get_usage_pieces(context))])
        yield f"### `{usage}`\n\n{' '.join(command.help.split())}\n"
        if isinstance(command, GroupedCommand):
            for title, params in command.option_groups(context).items():
                listed = [param for param in params if param.name not in {*SHARED, "help"} - {"zone"}]
                if listed:
                    yield f"**{title}**\n\n{options(listed, context)}"
        elif any(isinstance(param, click.Option) for param in own):
            yield options(own, context)
    for child in command.commands.values() if group else ():
        yield from describe(child, f"{path} {child.name}")


def commands():
    parts = ["## Options of every command\n", options(global_options(), click.Context(click.Command("")))]
    for title in SECTIONS:
        parts += [
            f"## {title}\n",
            *(part for command in commands_in(title) for part in describe(command, command.name)),
        ]
    return "\n".join(parts)


def keys():
    return "\n".join(
        f"## {group}\n\n"
        + table(
            ["Key", "Action"],
            [[" ".join(f"`{key}`" for key in a.shown_keys.split()), a.help] for a in actions],
        )
        for group, actions in groupby(ACTIONS, lambda action: action.group)
    )


def settings():
    rows = []
    for name, key in KEYS.items():
        choices = ", ".join(f"`{choice}`" for choice in key.metadata["choices"])
        default = as_typed(getattr(Settings(), name))
        rows.append(
            [f"`{name}`", default and f"`{default}`", key.metadata["doc"] + (choices and f": {choices}")]
        )
    return table(["Key", "Default", "Meaning"], rows)


def presets():
    return ", ".join(f"`{field.name}`" for field in fields(CreateOptions)) + ".\n"


def current(text):
    makers = {maker.__name__: maker for maker in (commands, keys, settings, presets)}
    return BLOCK.sub(lambda block: f"{block[1]}\n{makers[block[2]]()}\n{block[3]}", text)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(current(page.read_text()))
