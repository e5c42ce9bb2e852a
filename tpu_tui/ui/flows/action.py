"""An action, and what it may ask of the screen."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from tpu_tui.model import Phase, Tpu
from tpu_tui.ops.session import Session
from tpu_tui.reservations.reservation import Reservation
from tpu_tui.ui.background import explained
from tpu_tui.ui.state.feeds import Listener, Spawned, WorkerFeeds
from tpu_tui.ui.state.fleet import ABSENT
from tpu_tui.ui.widgets.fleet import FleetTable
from tpu_tui.ui.widgets.log import LogPane
from tpu_tui.ui.widgets.table import MainTable, Table

if TYPE_CHECKING:  # the first frame needs no dialog and no job
    from tpu_tui.ops.records.journal import Job
    from tpu_tui.ui.screens.dialogs import Dialog
    from tpu_tui.ui.widgets.runs import RunTable

# What an action or its flow may ask of the screen.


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
    def runs(self) -> "RunTable": ...

    @property
    def table(self) -> MainTable[Any]:
        """Whichever of the two is on screen."""

    @property
    def targets(self) -> list[Tpu]:
        """For every key that acts on TPUs: the marked rows in view or, with no marks, the cursor's.

        Among the runs, it is only the TPU that the cursor's run is going on.
        """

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


# One thing that a key does, and the checks that say why it cannot be done now.


WhyNot = Callable[[ActionScreen], str]
PANES_OF_GROUP: dict[str, tuple[str, ...]] = {}  # filled by the action table, which knows the panes
_KEY_NAMES = {
    "slash": "/",
    "exclamation_mark": "!",
    "question_mark": "?",
    "escape": "esc",
    "down": "↓",
    "up": "↑",
    "left": "←",
    "right": "→",
    "pagedown": "pgdn",
    "pageup": "pgup",
}


@dataclass(frozen=True)
class Action:
    group: str  # its heading in the help, which decides where its keys work
    keys: tuple[str, ...]
    label: str  # unique; short enough for the footer
    help: str
    run: Callable[[ActionScreen], object]  # may return a coroutine
    why_not: WhyNot = lambda _: ""
    changes: bool = False  # read-only mode forbids it
    footer: int = 0  # its place in the footer; 0 for none

    @property
    def panes(self) -> tuple[str, ...]:
        return PANES_OF_GROUP[self.group]

    @property
    def shown_keys(self) -> str:
        return " ".join(_KEY_NAMES.get(key, key) for key in self.keys)

    def reason(self, host: ActionScreen) -> str:
        """Why it is unavailable now; empty if it is available. The runner enforces; this only explains."""
        if self.changes and (reason := read_only(host)):
            return reason
        return self.why_not(host)


def perform(host: ActionScreen, action: Action) -> Spawned | None:
    """Returns the flow that it started, if the action has one."""
    if reason := action.reason(host):
        host.say(f"Cannot {action.label}: {reason}.", "warning")
    elif inspect.iscoroutine(flow := action.run(host)):
        return host.spawn(_see_through(host, flow))
    else:
        host.update()
    return None


async def _see_through(host: ActionScreen, flow: Awaitable[object]) -> None:
    """The user asked for this, so its failure stays on screen until it has been read."""
    try:
        await flow
    except Exception as error:
        from tpu_tui.ui.screens.dialogs import Notice

        await host.ask(Notice(explained(error)))


def read_only(host: ActionScreen) -> str:
    return "tpu-tui is in read-only mode" if host.state.read_only else ""


def no_target(check: Callable[[Tpu], str] = lambda _: "") -> WhyNot:
    """An action is available if any of its targets passes the check; its dialog names those skipped."""

    def why_not(host: ActionScreen) -> str:
        targets = host.targets
        if not targets:
            marked = host.fleet.marks and host.table is host.fleet
            return "no marked TPU is in view; esc clears the marks" if marked else _no_tpu(host)
        reasons = (absent(tpu) or check(tpu) for tpu in targets)
        first = next(reasons)
        return first if first and all(reasons) else ""

    return why_not


def nothing_viewed(host: ActionScreen) -> str:
    tpu = host.viewed
    return absent(tpu) if tpu else _no_tpu(host)


def _no_tpu(host: ActionScreen) -> str:
    return "no TPU is selected" if host.table is host.fleet else "the cursor's run is not going on a TPU"


def no_attempt(host: ActionScreen) -> str:
    if host.table is host.fleet:
        return "it is for a run, and R shows those"
    if (row := host.runs.run) is None:
        return no_run(host)
    return elsewhere(host) or ("" if row.attempts else "it has not started")


def elsewhere(host: ActionScreen, *, or_marked: bool = False) -> str:
    rows = host.runs.targets if or_marked else filter(None, [host.runs.run])
    return next((f"{row.name} is {row.whose}" for row in rows if row.elsewhere), "")


def no_run(host: ActionScreen) -> str:
    if host.runs.current is None:
        return "no run is selected"
    return elsewhere(host) if host.runs.run else "this is a sweep; enter unfolds it"


def absent(tpu: Tpu) -> str:
    return "it does not exist at the moment" if tpu.state == ABSENT else ""


def managed(tpu: Tpu) -> str:
    return f"it belongs to the GKE cluster {tpu.cluster}".strip() if tpu.managed_by else ""


def no_workers(tpu: Tpu) -> str:
    if tpu.managed_by:
        return managed(tpu)
    if tpu.legacy:
        return "a legacy TPU Node has no VMs to log in to"
    return "" if tpu.phase is Phase.READY and not tpu.is_request else f"it is {tpu.state}"


def not_deployable(tpu: Tpu) -> str:
    """A deploy waits for a TPU that is still coming."""
    return no_workers(tpu) if tpu.managed_by or tpu.legacy or tpu.hopeless else ""
