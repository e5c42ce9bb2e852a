"""Each list beside this file holds a release's commands, flags, names and arguments. Never edit one."""

import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import click
import pytest

from tpu_tui._moved import MOVED
from tpu_tui.cli.main import cli

ROOT = Path(__file__).parents[2]
LINES = [
    line.split() for path in Path(__file__).parent.glob("*.txt") for line in path.read_text().splitlines()
]


def test_every_released_command_and_flag_is_still_there():
    missing = []
    for words in (line[1:] for line in LINES if line[0] == "tpu-tui"):
        command = cli
        for word in words:
            if word.startswith("-"):
                command = next((param for param in command.params if word in param.opts), None)
            elif command:
                command = command.get_command(click.Context(command), word)
        if command is None:
            missing.append(words)
    assert not missing


def test_every_released_name_takes_its_old_arguments_at_its_old_path():
    broken = []
    for place, *arguments in (line for line in LINES if line[0] != "tpu-tui"):
        module, _, dotted = place.partition(":")
        value = importlib.import_module(module)
        try:
            for name in dotted.split("."):
                is_field = name in getattr(value, "__dataclass_fields__", ())
                value = None if is_field else getattr(value, name)
            if inspect.isfunction(value) or inspect.isclass(value):
                _call_shape(value, arguments)
        except (AttributeError, AssertionError) as error:
            broken.append(f"{place}: {error}")
    assert not broken, "\n".join(broken)


def _call_shape(function, released):
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a class whose constructor is built in
        parameters = []
    assert set(released) <= {each.name for each in parameters}, "an argument has gone"
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    kept = [name for name in released if name in positional]
    assert positional[: len(kept)] == kept, "its arguments have changed places"
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    needed = {each.name for each in parameters if each.default is each.empty and each.kind not in variadic}
    assert needed <= set(released), "it needs a new argument"


def test_an_old_path_is_the_present_module_even_when_imported_first():
    program = """
import tpu_tui.remote.handshake
from tpu_tui.ops import codec
from tpu_tui.ops.wishes import Wishes
import tpu_tui.codec, tpu_tui.remote.ssh.handshake, tpu_tui.ops.planning.create_options as present
assert tpu_tui.remote.handshake is tpu_tui.remote.ssh.handshake and codec is tpu_tui.codec
assert Wishes is present.CreateOptions
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("folder", ["tpu_tui", "tests"])
def test_our_own_code_uses_only_the_present_paths(folder):
    old = [f"tpu_tui.{place}{end}" for place in MOVED if ":" not in place for end in (" ", ".", "\n")]
    sources = [path for path in (ROOT / folder).rglob("*.py") if path != Path(__file__)]
    texts = {path: path.read_text() for path in sources}
    assert not [(path, place) for path, text in texts.items() for place in old if place in text]
