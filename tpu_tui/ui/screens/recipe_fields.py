"""The fields that edit a recipe, which the deploy and launch dialogs share. No secret is ever drawn."""

import os
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.highlighter import Highlighter
from rich.text import Text
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Input, Select

from tpu_tui.errors import BadInput
from tpu_tui.remote.deploys.environment import not_set
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.secrecy import MASK, looks_secret
from tpu_tui.text import printable
from tpu_tui.ui.screens.dialogs import entry, field

_FIELDS = {
    "source": ("Source", "a folder on this machine"),
    "dest": ("Destination", "under ~ on each worker; by default the folder's name"),
    "setup": ("Setup", "runs on every worker first"),
    "run": ("Run", "starts on every worker, detached"),
    "env": ("Environment", "LR=3e-4 HF_TOKEN; a name alone has this shell's value"),
}
# Its quotes may still be open, since it is being typed.
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)=((?:'[^']*'?|"[^"]*"?|\\.|[^\s'"])+)""")


class RecipeFields:
    def __init__(self, recipes: dict[str, Recipe]) -> None:
        self._recipes = recipes
        self._recipe = next(iter(recipes.values()))
        options = [(Content(printable(label)), label) for label in recipes]
        self._select = Select(options, allow_blank=False, id="recipe", compact=True)
        self._masker = _Masker(self._recipe)
        self._inputs: dict[str, Input] = {}
        for key, (_, hint) in _FIELDS.items():
            self._inputs[key] = entry(self._text(key), hint, id=key)
            self._inputs[key].highlighter = self._masker

    def chooser(self) -> Widget:
        return field("Recipe", self._select)

    def rows(self, *keys: str) -> list[Widget]:
        return [field(_FIELDS[key][0], self._inputs[key]) for key in keys or _FIELDS]

    def follow_choice(self) -> None:
        """Fill the fields from the chosen recipe, if that is another."""
        if (chosen := self._recipes[str(self._select.value)]) is not self._recipe:
            self._recipe = self._masker.recipe = chosen
            for key, widget in self._inputs.items():
                widget.value = self._text(key)

    def recipe(self) -> Recipe:
        """Raises BadInput. What has not been edited is kept exactly, though one line cannot show it so."""
        edits: dict[str, Any] = {
            key: widget.value for key, widget in self._inputs.items() if widget.value != self._text(key)
        }
        if "env" not in edits:
            return self._recipe.override(**edits)
        edits["env"] = self._variables(edits["env"])
        return replace(self._recipe, env={}).override(**edits)

    def _variables(self, text: str) -> dict[str, str]:
        try:
            words = shlex.split(text)
        except ValueError as error:
            raise BadInput(
                "The environment has an open quote.", "Write it like A=1 B='two words'."
            ) from error
        shown, variables = self._shown_env(), {}
        for word in words:
            name, has_value, value = word.partition("=")
            if not has_value:
                if name not in os.environ:
                    raise not_set([name])
                value = os.environ[name]
            elif value == shown.get(name):
                value = self._recipe.env[name]
            variables[name] = value
        return variables

    def _shown_env(self) -> dict[str, str]:
        plain = self._recipe.plain_env
        return {name: _on_one_line(plain[name]) if name in plain else MASK for name in self._recipe.env}

    def _text(self, key: str) -> str:
        if key == "env":
            pairs = self._shown_env().items()
            return " ".join(
                f"{name}={value if value == MASK else shlex.quote(value)}" for name, value in pairs
            )
        value = getattr(self._recipe, key) or ""
        if isinstance(value, Path) and value.is_relative_to(Path.home()):
            value = "~" / value.relative_to(Path.home())
        return _on_one_line(str(value).strip())


class _Masker(Highlighter):
    """Draws a dot for each character of a secret value, so that the cursor stays in its place."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def highlight(self, text: Text) -> None:
        def hidden(match: re.Match[str]) -> str:
            name, value = match.groups()
            secret = name in self.recipe.secrets or looks_secret(name.replace("-", "_"), value)
            return f"{name}={'•' * len(value)}" if secret else match[0]

        text.plain = _ASSIGNMENT.sub(hidden, text.plain)


def _on_one_line(text: str) -> str:
    return printable(text).replace("\n", "; ")
