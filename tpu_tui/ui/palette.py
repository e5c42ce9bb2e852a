"""The command palette's view of the action table."""

from collections.abc import Iterator
from functools import partial
from typing import cast

from textual.command import CommandPalette, DiscoveryHit, Hit, Hits, Provider
from textual.content import Content
from textual.types import IgnoreReturnCallbackType

from tpu_tui.ui.actions import ACTIONS
from tpu_tui.ui.boundary import GuardedDialog
from tpu_tui.ui.flows.action import Action, ActionScreen, perform


class ActionProvider(Provider):
    _chosen = False

    async def discover(self) -> Hits:
        for name, line, run in self._entries():
            yield DiscoveryHit(line, run, name)

    async def search(self, query: str) -> Hits:
        matcher = self.matcher(query)
        for name, line, run in self._entries():
            if score := matcher.match(name):
                yield Hit(score, line, run, name)

    def _entries(self) -> Iterator[tuple[str, Content, IgnoreReturnCallbackType]]:
        host = cast(ActionScreen, self.screen)
        for action in ACTIONS:
            if host.pane in action.panes and action.label != "palette":
                reason = action.reason(host)
                line = Content.assemble(
                    (f"{action.shown_keys:10}", "$primary"),
                    (action.help, "dim" if reason else ""),
                    (f"  ({reason})" if reason else "", "dim italic"),
                )
                yield f"{action.label}: {action.help}", line, partial(self._choose, action)

    def _choose(self, action: Action) -> None:
        if not self._chosen:  # Textual would run it again for a repeated Enter or click
            self._chosen = True
            perform(cast(ActionScreen, self.screen), action)


class Palette(GuardedDialog, CommandPalette):
    def __init__(self) -> None:
        super().__init__([ActionProvider], placeholder="Find an action…")
