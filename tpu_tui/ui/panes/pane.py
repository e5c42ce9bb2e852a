"""What every tab of the dock has."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from textual.widget import Widget

from tpu_tui.model import Tpu
from tpu_tui.ui.flows.action import Action, ActionScreen
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.feeds import Feed
from tpu_tui.ui.state.fleet import FleetState

if TYPE_CHECKING:
    from tpu_tui.ui.widgets.runs import RunTable


class Pane(ABC):
    id: ClassVar[str]  # its widget's too
    title: ClassVar[str]  # its tab, and the group of its actions
    actions: ClassVar[tuple[Action, ...]] = ()
    about_a_tpu: ClassVar[bool] = False  # it follows the cursor, and the keys for workers work in it
    widget: Widget
    runs: "RunTable | None" = None  # while that is on screen, in place of the TPUs

    @abstractmethod
    def update(self, state: FleetState, tpu: Tpu | None, feed: Feed | None) -> list[str]:
        """Called at every key and change while shown, so it never waits. Returns words for the border."""

    @abstractmethod
    def move(self, lines: int) -> None: ...

    def opened(self, host: ActionScreen) -> None:  # noqa: B027
        """The user has come to it: the time to start fetching what it shows."""

    @property
    def runs_drawn(self) -> Sequence[str]:
        """The ids of those whose attempts and curves it needs."""
        return ()

    def count(self, state: FleetState) -> int:
        """For its tab; 0 is not shown."""
        return 0

    @property
    def in_use(self) -> bool:
        """While a pane is not, the table may take more of the screen."""
        return True

    @property
    def search(self) -> str:
        return ""

    def find(self, text: str) -> None:  # noqa: B027
        """For a pane with an action that calls `Host.open_search`."""


def not_ready(tpu: Tpu | None) -> list[Span]:
    if tpu is None:
        return [Span("No TPU is selected.", "muted")]
    if tpu.managed_by:
        return [Span(f"{tpu.name} belongs to GKE, so tpu-tui does not log in to it.", "muted")]
    return [Span(f"{tpu.name} is {tpu.state}, so it has no workers to ask.", "muted")]
