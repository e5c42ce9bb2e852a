import re
import shlex
from itertools import takewhile

import click
import pytest

from tests.tools.reference import DOCS, current
from tpu_tui.cli.main import cli

PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_is_current_and_its_links_and_commands_exist(page):
    text = page.read_text()
    assert text == current(text), "run: make docs"
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for line in re.findall(r"^tpu-tui (.*)", "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)), re.M):
        command, words = cli, shlex.split(line.rstrip("\\"), comments=True)
        words = list(takewhile(lambda word: word not in ("--", "|", "&", "&&", ">"), words))
        while words and isinstance(command, click.Group) and not words[0].startswith("-"):
            command = command.get_command(None, words.pop(0))
        known = {flag for param in command.params for flag in param.opts}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line
