"""Each list beside this file holds what a release added to the interface. Never take a line out of one."""

from pathlib import Path

import click

from tpu_tui.cli.main import cli
from tpu_tui.settings import KEYS


def released(kind):
    lines = (line for path in Path(__file__).parent.glob("*.txt") for line in path.read_text().splitlines())
    found = [words[1:] for words in map(str.split, lines) if words[0] == kind]
    assert found
    return found


def test_every_released_command_and_flag_is_still_there():
    missing = []
    for words in released("tpu-tui"):
        command = cli
        for word in words:
            if command and word.startswith("-"):
                command = any(word in (*param.opts, *param.secondary_opts) for param in command.params)
            elif command:
                command = command.get_command(click.Context(command), word)
        if not command:
            missing.append(words)
    assert not missing


def test_every_released_setting_is_still_there():
    assert {name for (name,) in released("setting")} <= KEYS.keys()
