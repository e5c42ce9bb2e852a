"""The command palette's view of the action table."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, cast

from textual.command import DiscoveryHit, Hit, Hits, Provider
from textual.content import Content
from textual.types import IgnoreReturnCallbackType

from tpu_tui.ui.actions import ACTIONS

if TYPE_CHECKING:
    from tpu_tui.ui.main import MainScreen


class ActionProvider(Provider):
    async def discover(self) -> Hits:
        for name, line, run in self._entries():
            yield DiscoveryHit(line, run, name)

    async def search(self, query: str) -> Hits:
        matcher = self.matcher(query)
        for name, line, run in self._entries():
            if score := matcher.match(name):
                yield Hit(score, line, run, name)

    def _entries(self) -> Iterator[tuple[str, Content, IgnoreReturnCallbackType]]:
        screen = cast("MainScreen", self.screen)
        for action in ACTIONS:
            if screen.pane in action.panes and action.label != "palette":
                reason = action.reason(screen)
                line = Content.assemble(
                    (f"{action.shown_keys:10}", "$primary"),
                    (action.help, "dim" if reason else ""),
                    (f"  ({reason})" if reason else "", "dim italic"),
                )
                yield f"{action.label}: {action.help}", line, partial(screen.perform, action)
