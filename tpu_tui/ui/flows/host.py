"""What an action or its flow may ask of the screen."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

from tpu_tui.model import Tpu
from tpu_tui.ops.session import Session
from tpu_tui.reservations.reservation import Reservation
from tpu_tui.ui.state.listener import Listener
from tpu_tui.ui.state.workers import WorkerFeeds
from tpu_tui.ui.widgets.fleet import FleetTable
from tpu_tui.ui.widgets.log import LogPane
from tpu_tui.ui.widgets.table import Table

if TYPE_CHECKING:  # the first frame needs no dialog and no job
    from tpu_tui.ops.records.journal import Job
    from tpu_tui.ui.screens.dialogs import Dialog

T = TypeVar("T")


class ActionScreen(Listener, Protocol):
    """`state`, `say`, `update` and `spawn` come from `Listener`."""

    worker_feeds: WorkerFeeds
    pane: str  # the id of the one that has the keys
    fleet: FleetTable
    logs: LogPane
    jobs: Table["Job"]
    reservations: Table[Reservation]

    @property
    def targets(self) -> list[Tpu]:
        """For every key that acts on TPUs: the marked rows in view or, with no marks, the cursor's."""

    @property
    def viewed(self) -> Tpu | None:
        """The cursor's TPU, marked or not. It is for looking at, never for acting on."""

    def pane_of(self, kind: type[T]) -> T:
        """The pane of this class, for its own actions."""

    async def ask(self, dialog: "Dialog[T]") -> T | None: ...

    def copy(self, text: str) -> None: ...

    async def hand_over(self, argv: Sequence[str]) -> int | None:
        """Lend the terminal to a program while all else goes on. Its exit code; None if it cannot be lent."""

    async def switch_to(self, open_session: Callable[[], Session], news: str = "") -> None:
        """Replace this host by one for another session, which says `news`. It is a flow's last step.

        Marks, dialogs, feeds and all spawned work end with the old host. If `open_session` raises,
        or the user will not interrupt a deploy, nothing changes.
        """

    def refresh_soon(self) -> None: ...

    def read_local_soon(self) -> None: ...

    def update_soon(self) -> None: ...

    # Getting about

    def move(self, lines: int = 0, pages: int = 0) -> None: ...

    def show_pane(self, pane: str) -> None: ...

    def focus_pane(self, pane: str) -> None: ...

    def show_overview(self) -> None: ...

    def step_pane(self, steps: int) -> None: ...

    def toggle_zoom(self) -> None: ...

    def back(self) -> None: ...

    def open_search(self) -> None: ...

    def toggle_theme(self) -> None: ...

    async def show_help(self) -> None: ...

    def open_palette(self) -> None: ...

    async def leave(self) -> None: ...
