"""The main screen: it lays out the panes, turns keys into actions, and is their `Host`."""

import signal
import subprocess
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from textual import events
from textual.app import App, ComposeResult, SuspendNotSupported
from textual.message import Message
from textual.screen import Screen
from textual.widgets import Input
from textual.worker import Worker

from tpu_tui.model import Tpu
from tpu_tui.ops.session import Session
from tpu_tui.text import printable
from tpu_tui.ui.actions import ACTIONS, BY_KEY, BY_LABEL, PANES, TABLES
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.boundary import Guarded
from tpu_tui.ui.flows.action import Action, perform
from tpu_tui.ui.panes.dock import Dock
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.feeds import Severity, Spawned, WorkerFeeds
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.state.polling import Polling
from tpu_tui.ui.theme import theme_name
from tpu_tui.ui.widgets.bars import Bar, Header, Item, text_item
from tpu_tui.ui.widgets.fleet import FleetTable
from tpu_tui.ui.widgets.log import LogPane
from tpu_tui.ui.widgets.recap import RecapBar
from tpu_tui.ui.widgets.table import MainTable

if TYPE_CHECKING:
    from tpu_tui.ui.screens.dialogs import Dialog
    from tpu_tui.ui.widgets.runs import RunTable

# Lending the terminal to another program.


async def lend(app: App[None], argv: Sequence[str]) -> int | None:
    """The event loop goes on, and draws nothing. Returns the exit code; None if the app cannot step aside."""
    try:
        # A frame drawn meanwhile would fill a queue that nothing empties, and block the loop.
        with app.batch_update(), app.suspend():
            outcome = await _run(argv)
    except SuspendNotSupported:
        return None
    if isinstance(outcome, OSError):
        raise outcome
    return outcome


async def _run(argv: Sequence[str]) -> int | OSError:
    """An error is returned, since Textual does not take the terminal back after one that is raised."""
    before = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the program alone
    try:
        return await in_thread(lambda: subprocess.call(argv))
    except OSError as error:
        return error
    finally:
        signal.signal(signal.SIGINT, before)


# The main screen: it lays out the panes, turns keys into actions, and is their `Host`.


T = TypeVar("T")
_HOLD_SECONDS = 2  # the longest that keys wait for a dialog to open
_TABLE_FRAME = 3  # lines: two borders and the heading
_EMPTY_TABLE = 16  # room for an obstacle and its fix
_SEARCH_EXAMPLES = {
    "fleet": "text, mine, run:failed, idle, state:preempted, zone:eu, team=ml, !word",
    "runs": "text, failed, mine, state:running, LR=3e-4, loss<2, cost>10, age<12h, !word",
    "history": "words in an event",
}


class MainScreen(Guarded, Screen[None]):
    AUTO_FOCUS = "#fleet"

    class Switched(Message):
        """The app is to replace this screen by one for another session."""

        def __init__(self, state: FleetState, news: str) -> None:
            super().__init__()
            self.state, self.news = state, news

    def __init__(self, state: FleetState, badge: str) -> None:
        super().__init__()
        self.state = state
        self.pane = "fleet"
        self.worker_feeds: WorkerFeeds = WorkerFeeds(self)
        self.fleet: FleetTable = FleetTable(self.state)
        self.table: MainTable[Any] = self.fleet
        self.dock = dock = Dock()
        self.logs: LogPane = dock.logs
        self.chips, self.jobs, self.reservations = dock.chips, dock.jobs, dock.reservations
        self._monitor = Polling(self, self.worker_feeds)
        self._header, self._notice, self._footer = Header(badge), Bar("notice"), Bar("footer")
        self._summary = RecapBar()
        self._table_size: object = None
        self._rows_before_search = 0
        self._search = Input(id="search", compact=True, select_on_focus=False)
        self._update_pending = False
        self._replaced = False
        self._unanswered: Spawned | None = None
        self._asked_at = 0.0
        self._offered_projects = False
        self._unsaid: list[tuple[str, Severity]] | None = None  # a list while the terminal is lent

    def compose(self) -> ComposeResult:
        yield self._header
        yield self._notice
        yield self.fleet
        yield self._summary
        yield self.dock
        yield self._footer

    def on_mount(self) -> None:
        self.update()
        # Google's library loads behind the first frame, which waits for the app's own start as well.
        self.app.call_later(self.call_after_refresh, self._monitor.start)

    def on_resize(self) -> None:
        self.call_after_refresh(self.update)

    async def on_unmount(self) -> None:
        await self.worker_feeds.close()
        await self._monitor.close()

    # Keeping up to date

    def refresh_soon(self) -> None:
        self._monitor.refresh_soon()

    def read_local_soon(self) -> None:
        self._monitor.read_local_soon()

    def update_soon(self) -> None:
        """For callers that come in bursts."""
        if not self._update_pending:
            self._update_pending = True
            self.set_timer(0.05, self.update)

    def update(self) -> None:
        self._update_pending = False
        state, fleet = self.state, self.fleet
        state.run_summaries = self.worker_feeds.summaries
        fleet.spell_out = not self.dock.previewing or self.has_class("zoomed")
        fleet.update()
        self._header.update(state, fleet.all)
        notice = state.notice()
        self._notice.display = notice is not None
        self._notice.set([text_item(f"▲ {notice.text}", f"{notice.tone} bold")] if notice else [])
        if runs := self._runs_in_view:
            runs.update()
        tpu = self.viewed
        self.dock.update(state, tpu, self.worker_feeds.find(tpu) if tpu else None, runs)
        self._monitor.look_at_runs(self.dock.pane.runs_drawn)
        self._offer_projects()
        self._show_summary()
        self._share_height()
        self._monitor.look_at(fleet.visible_rows, tpu)
        here = (a for a in ACTIONS if a.footer and self.pane in a.panes and a.label != self.pane)
        offered = sorted(here, key=lambda a: a.footer)
        self._footer.set([self._hint(a) for a in offered], [self._hint(BY_LABEL["help"])])

    def _offer_projects(self) -> None:
        if self.state.problem and not (self.state.session.settings.project or self._offered_projects):
            from tpu_tui.ui.flows.projects import offer_projects

            self._offered_projects = True
            self.spawn(offer_projects(self))

    def _show_summary(self) -> None:
        past = self.state.past
        no_rows_yet = self.state.snapshot.time is None
        self._summary.show(None if past.summary_seen or no_rows_yet else past.summary)

    def _share_height(self) -> None:
        """The table takes what it needs, up to a share that leaves the lower pane useful."""
        table, dock = self.table, self.dock
        room = self.app.size.height - 2 - self._notice.display - len(self._summary.lines)
        rows = len(table.rows)
        if self.has_class("searching"):  # no jumps while one types
            rows = max(rows, self._rows_before_search)
        needed = rows + _TABLE_FRAME if rows else _EMPTY_TABLE
        if self.has_class("zoomed"):
            height = room
        elif self.pane != table.id or (dock.pane.in_use and not dock.previewing):
            height = min(needed, room // 2)
        else:
            height = min(needed, room - room * 2 // 5 if rows else room - 3)
        if (size := (table, max(height, _TABLE_FRAME + 1))) != self._table_size:
            self._table_size = size
            table.styles.height = size[1]

    def _hint(self, action: Action) -> Item:
        key = action.shown_keys.split()[0].replace("ctrl+", "^")
        tones = ("muted", "border") if action.reason(self) else ("accent bold", "plain")
        return Item((Span(key, tones[0]), Span(f" {action.label}", tones[1])), action.label)

    # Keys and the mouse

    def on_key(self, event: events.Key) -> None:
        if self.has_class("searching") and event.key not in ("escape", "up", "down", "tab", "ctrl+c"):
            return
        if action := BY_KEY.get((self.pane, event.key)):
            event.stop()
            event.prevent_default()
            self.perform(action)

    def on_bar_clicked(self, event: Bar.Clicked) -> None:
        self.perform(BY_LABEL[event.action])

    def on_table_moved(self) -> None:
        self.update()

    def on_table_opened(self) -> None:
        if action := BY_KEY.get((self.pane, "enter")):
            self.perform(action)

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if event.widget is self.focused and event.widget.id in PANES and event.widget.id != self.pane:
            self.focus_pane(event.widget.id)

    def perform(self, action: Action) -> None:
        if self._replaced:  # a key that was typed ahead
            return
        flow = perform(self, action)
        if not set(TABLES).isdisjoint(
            action.panes
        ):  # a pane's own flows load lines, and should not hold up scrolling
            self._unanswered, self._asked_at = flow, time.monotonic()

    @property
    def preparing(self) -> bool:
        """Whether the latest key's flow is under way, and has shown nothing yet."""
        flow = self._unanswered
        return flow is not None and not flow.is_finished and time.monotonic() < self._asked_at + _HOLD_SECONDS

    # For flows

    @cached_property
    def runs(self) -> "RunTable":
        from tpu_tui.ui.widgets.runs import RunTable  # not for the first frame

        return RunTable(self.state)

    @property
    def _runs_in_view(self) -> "RunTable | None":
        return None if self.table is self.fleet else self.runs

    @property
    def targets(self) -> list[Tpu]:
        return self.fleet.targets if self.table is self.fleet else list(filter(None, [self.viewed]))

    @property
    def viewed(self) -> Tpu | None:
        if self.table is self.fleet:
            return self.fleet.current
        run = self.runs.run
        return next(iter(self.state.tpus_of(run)), None) if run and run.state == "running" else None

    @property
    def chips_in_view(self) -> Tpu | None:
        return self.viewed if self.chips.display else None

    def pane_of(self, kind: type[T]) -> T:
        return self.dock.pane_of(kind)

    def spawn(self, work: Coroutine[Any, Any, None]) -> Worker[None]:
        return self.run_worker(work)

    async def ask(self, dialog: "Dialog[T]") -> T | None:
        self._unanswered = None
        return None if self._replaced else await self.app.push_screen_wait(dialog)

    async def ask_passphrase(self, prompt: str) -> str | None:
        from tpu_tui.ui.screens.dialogs import Prompt, entry

        return await self.ask(Prompt(prompt, {"Passphrase": entry(password=True)}, str))

    def say(self, text: str, severity: Severity = "information") -> None:
        if self._replaced:
            return
        if self._unsaid is not None:
            self._unsaid.append((text, severity))
            return
        seconds = 6 if severity == "information" else 10
        self.notify(printable(text), severity=severity, markup=False, timeout=seconds)

    def copy(self, text: str) -> None:
        self.app.copy_to_clipboard(text)

    async def hand_over(self, argv: Sequence[str]) -> int | None:
        if self._unsaid is not None:  # a repeated key
            return 0
        self._unsaid = []
        try:
            return await lend(self.app, argv)
        finally:
            toasts, self._unsaid = self._unsaid, None
            for toast in toasts:
                self.say(*toast)

    # Getting about

    def move(self, lines: int = 0, pages: int = 0) -> None:
        if self.pane in TABLES:
            move, height = self.table.move, self.table.size.height
        else:
            move, height = self.dock.pane.move, self.dock.shown.size.height
        move(lines + pages * max(1, height - 2))

    def show_pane(self, pane: str) -> None:
        self._unanswered = None
        if pane not in TABLES:
            self.dock.show(pane)
        self.update()

    def focus_pane(self, pane: str) -> None:
        self.pane = pane
        if pane not in TABLES:
            self.dock.show(pane)
            self.dock.pane.opened(self)
        elif pane != self.table.id:
            self._change_table()
        self.remove_class("searching")
        self.table.settle()
        self.set_class(pane not in TABLES, "in-dock")
        self.update()
        self.set_focus(self.table if pane in TABLES else self.dock.shown)

    def _change_table(self) -> None:
        self.table = self.runs if self.table is self.fleet else self.fleet
        if not self.table.is_attached:
            self.mount(self.table, after=self.fleet)
        self.set_class(self.table is self.runs, "of-runs")
        self.dock.show("overview")
        self.state.past.summary_seen = True

    def _focus_table(self) -> None:
        self.focus_pane("fleet" if self.table is self.fleet else "runs")

    def show_overview(self) -> None:
        self.dock.show("overview")
        self.remove_class("zoomed")
        self._focus_table()

    def step_pane(self, steps: int) -> None:
        panes = [pane for pane in PANES if pane == self.table.id or pane not in TABLES]
        self.focus_pane(panes[(panes.index(self.pane) + steps) % len(panes)])

    def toggle_zoom(self) -> None:
        self.toggle_class("zoomed")

    def back(self) -> None:
        if self.focused is self._search or self._searched:
            self._apply_search("")
            self.focus_pane(self.pane)
        elif self.has_class("zoomed"):
            self.toggle_zoom()
        elif self.pane not in TABLES:
            self._focus_table()
        elif self.table.marks:
            self.table.marks.clear()
        elif not self.dock.previewing:
            self.show_overview()
        elif self.pane == "runs":
            self.focus_pane("fleet")
        else:
            self.state.past.summary_seen = True

    def open_search(self) -> None:
        if not self._search.is_attached:
            self.mount(self._search, before=self._footer)
        with self._search.prevent(Input.Changed):
            self._search.value = self._searched
            self._search.cursor_position = len(self._searched)
        self._search.placeholder = _SEARCH_EXAMPLES.get(self.pane, "text in the log")
        self._rows_before_search = len(self.fleet.all if self.table is self.fleet else self.table.rows)
        self.add_class("searching")
        self.set_focus(self._search)

    def on_input_changed(self, event: Input.Changed) -> None:
        if self.has_class("searching"):
            self._apply_search(event.value)

    def on_input_submitted(self) -> None:
        self.focus_pane(self.pane)

    @property
    def _searched(self) -> str:
        return self.table.query_text if self.pane in TABLES else self.dock.pane.search

    def _apply_search(self, text: str) -> None:
        if self.pane in TABLES:
            self.table.filter(text)
        else:
            self.dock.pane.find(text)
        self.update()

    def toggle_theme(self) -> None:
        self.app.theme = theme_name("light" if self.app.current_theme.dark else "dark")

    async def show_help(self) -> None:
        from tpu_tui.ui.screens.sheets import Help

        await self.ask(Help(ACTIONS, of_runs=self.table is not self.fleet))

    def open_palette(self) -> None:
        from tpu_tui.ui.palette import Palette

        self.app.push_screen(Palette())

    async def leave(self) -> None:
        if await self._may_end("Quit"):
            self.app.exit()

    async def switch_to(self, open_session: Callable[[], Session], news: str = "") -> None:
        state = await in_thread(lambda: FleetState(open_session, ()))
        if await self._may_end("Switch") and not self._replaced:
            self._replaced = True
            self.post_message(self.Switched(state, news))

    async def _may_end(self, verb: str) -> bool:
        from tpu_tui.ui.screens.dialogs import Question

        transfers = self.worker_feeds.transfers
        if transfers.copies:
            text = f"This would stop what is being copied:\n{transfers.describe(transfers.copies)}"
            if not await self.ask(Question(f"{verb}?", text, verb)):
                return False
        text = (
            "A deploy is under way. It will be finished in the background, and its outcome goes to the "
            "history. One that is still waiting for its TPU is dropped."
        )
        return not self.worker_feeds.deploying or bool(await self.ask(Question(f"{verb}?", text, verb)))
