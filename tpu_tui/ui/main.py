"""The main screen: it lays out the panes, keeps them up to date, and turns keys into actions."""

import inspect
from collections.abc import Awaitable
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

from textual import events
from textual.app import ComposeResult
from textual.notifications import SeverityLevel
from textual.screen import Screen
from textual.widgets import Input

from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.execution.notify import notify
from tpu_tui.text import printable
from tpu_tui.ui.actions import ACTIONS, BY_KEY, BY_LABEL, PANES, Action
from tpu_tui.ui.background import Alarm, in_thread
from tpu_tui.ui.panes.dock import Dock
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.state.toasts import Toasts
from tpu_tui.ui.state.workers import WorkerFeeds
from tpu_tui.ui.theme import theme_name
from tpu_tui.ui.widgets.bars import Bar, Header, Item, text_item
from tpu_tui.ui.widgets.fleet import FleetTable
from tpu_tui.ui.widgets.log import LogPane

if TYPE_CHECKING:
    from tpu_tui.ui.flows.locks import LockFlows
    from tpu_tui.ui.flows.tpus import TpuFlows
    from tpu_tui.ui.flows.workers import WorkerFlows
    from tpu_tui.ui.screens.dialogs import Dialog

T = TypeVar("T")
_BUSY_SECONDS = 0.25  # between looks at the journals while a job is running


class MainScreen(Screen[None]):
    AUTO_FOCUS = "#fleet"

    def __init__(self, board: FleetState, badge: str) -> None:
        super().__init__()
        self.board = board
        self.pane = "fleet"
        self.feeds = WorkerFeeds(self)
        self.fleet: FleetTable = FleetTable(board)
        self.dock = dock = Dock()
        self.logs: LogPane = dock.logs
        self.chips, self.jobs, self.reservations = dock.chips, dock.jobs, dock.reservations
        self.chips_due, self._poll_due, self._local_due, self._runs_due = Alarm(), Alarm(), Alarm(), Alarm()
        self._header, self._notice, self._footer = Header(badge), Bar("notice"), Bar("footer")
        self._search = Input(id="search", compact=True, select_on_focus=False)
        self._news = Toasts(board)
        self._update_pending = False

    # These load the dialogs, which the first frame does not need.

    @cached_property
    def changes(self) -> "TpuFlows":
        from tpu_tui.ui.flows.tpus import TpuFlows

        return TpuFlows(self)

    @cached_property
    def pods(self) -> "WorkerFlows":
        from tpu_tui.ui.flows.workers import WorkerFlows

        return WorkerFlows(self)

    @cached_property
    def locks(self) -> "LockFlows":
        from tpu_tui.ui.flows.locks import LockFlows

        return LockFlows(self)

    def compose(self) -> ComposeResult:
        yield self._header
        yield self._notice
        yield self.fleet
        yield self.dock
        yield self._footer

    def on_mount(self) -> None:
        self.update()
        self.call_after_refresh(self._start_polling)  # Google's library loads behind the first frame

    def on_resize(self) -> None:
        self.call_after_refresh(self.update)

    async def on_unmount(self) -> None:
        await self.feeds.close()

    # Keeping up to date

    def _start_polling(self) -> None:
        for loop in (self._watch_machine, self._watch_cloud, self._watch_runs, self.feeds.watch_chips):
            self.run_worker(loop(), group="feeds")

    async def _watch_cloud(self) -> None:
        board = self.board
        while True:
            first = not board.snapshot.live
            await in_thread(board.poll)
            self.update()
            if first:
                self._runs_due.ring()
            for tpu in self._news.preempted():
                text = f"{tpu.name} is {tpu.state}."
                self.say(text, "warning")
                self.run_worker(
                    in_thread(partial(notify, board.session.settings, "preempted", tpu.ref, text))
                )
            await self._poll_due.wait_at_most(board.delay)

    async def _watch_machine(self) -> None:
        steps: object = None
        while True:
            await in_thread(self.board.read_local)
            running = [
                errand.progress
                for errand in self.board.changing.values()
                if errand.progress.status == "running"
            ]
            # Whenever a job moves on, the cloud has changed.
            if (
                steps != (steps := [(progress.step, progress.under_way) for progress in running])
                and self.board.snapshot.live
            ):
                self._poll_due.ring()
            for toast in self._news.of_jobs():
                self.say(*toast)
            self.update()
            await self._local_due.wait_at_most(_BUSY_SECONDS if running else 1)

    async def _watch_runs(self) -> None:
        while True:
            await self._runs_due.wait_at_most(self.board.session.settings.refresh_interval)
            await self.feeds.read_runs(self.fleet.all)

    def refresh_soon(self) -> None:
        for alarm in (self._poll_due, self._local_due, self._runs_due):
            alarm.ring()

    def read_local_soon(self) -> None:
        self._local_due.ring()

    def update_soon(self) -> None:
        """For callers that come in bursts."""
        if not self._update_pending:
            self._update_pending = True
            self.set_timer(0.05, self.update)

    def update(self) -> None:
        self._update_pending = False
        board, fleet = self.board, self.fleet
        board.runs = {ref: summary for ref, feed in self.feeds.by_ref.items() if (summary := feed.summary)}
        fleet.update()
        self._header.update(board, fleet.all)
        notice = board.notice()
        self._notice.display = notice is not None
        self._notice.set([text_item(f"▲ {notice.text}", f"{notice.tone} bold")] if notice else [])
        tpu = fleet.current
        self.dock.update(board, tpu, self.feeds.by_ref.get(tpu.ref) if tpu else None)
        offered = sorted((a for a in ACTIONS if a.footer and self.pane in a.panes), key=lambda a: a.footer)
        self._footer.set([self._hint(a) for a in offered], [self._hint(BY_LABEL["help"])])

    def _hint(self, action: Action) -> Item:
        key = action.shown_keys.split()[0].replace("ctrl+", "^")
        tones = ("muted", "border") if action.reason(self) else ("accent bold", "plain")
        return Item((Span(key, tones[0]), Span(f" {action.label}", tones[1])), action.label)

    # Keys and the mouse

    def on_key(self, event: events.Key) -> None:
        action = BY_KEY.get((self.pane, event.key))
        if self.focused is self._search and event.key not in ("escape", "up", "down", "tab", "ctrl+c"):
            return
        if action:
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
        if reason := action.reason(self):
            self.say(f"Cannot {action.label}: {reason}.", "warning")
        elif inspect.iscoroutine(flow := action.run(self)):
            self.run_worker(self._guarded(flow), group="flows")
        else:
            self.update()

    async def _guarded(self, flow: Awaitable[object]) -> None:
        try:
            await flow
        except (TpuTuiError, OSError) as error:
            from tpu_tui.ui.screens.dialogs import Notice

            await self.ask(Notice(error if isinstance(error, TpuTuiError) else TpuTuiError(str(error))))

    async def ask(self, dialog: "Dialog[T]") -> T | None:
        return await self.app.push_screen_wait(dialog)

    def say(self, text: str, severity: SeverityLevel = "information") -> None:
        self.notify(
            printable(text), severity=severity, markup=False, timeout=6 if severity == "information" else 10
        )

    # Getting about

    def move(self, lines: int = 0, pages: int = 0) -> None:
        widget = self.fleet if self.pane == "fleet" else self.dock.shown
        widget.move(lines + pages * max(1, widget.size.height - 2))

    def show_pane(self, pane: str) -> None:
        if pane != "fleet":
            self.dock.show(pane)
        self.update()

    def focus_pane(self, pane: str) -> None:
        self.pane = pane
        if (tpu := self.fleet.current) and pane in ("logs", "chips"):
            self.feeds.follow(tpu) if pane == "logs" else self.feeds.open(tpu)
        self.remove_class("searching")
        self.set_class(pane != "fleet", "in-dock")
        self.show_pane(pane)
        self.set_focus(self.fleet if pane == "fleet" else self.dock.shown)

    def step_pane(self, steps: int) -> None:
        self.focus_pane(PANES[(PANES.index(self.pane) + steps) % len(PANES)])

    def toggle_zoom(self) -> None:
        self.toggle_class("zoomed")

    def back(self) -> None:
        if self.focused is self._search or (
            self.fleet.query_text if self.pane == "fleet" else self.logs.search
        ):
            self._apply_search("")
            self.focus_pane(self.pane)
        elif self.has_class("zoomed"):
            self.toggle_zoom()
        elif self.pane != "fleet":
            self.focus_pane("fleet")
        else:
            self.fleet.marks.clear()

    def open_search(self) -> None:
        if not self._search.is_attached:
            self.mount(self._search, before=self._footer)
        with self._search.prevent(Input.Changed):
            self._search.value = self.fleet.query_text if self.pane == "fleet" else self.logs.search
        example = (
            "text, state:preempted, zone:eu, team=ml, !word" if self.pane == "fleet" else "text in the log"
        )
        self._search.placeholder = example
        self.add_class("searching")
        self.set_focus(self._search)

    def on_input_changed(self, event: Input.Changed) -> None:
        if self.has_class("searching"):
            self._apply_search(event.value)

    def on_input_submitted(self) -> None:
        self.focus_pane(self.pane)

    def _apply_search(self, text: str) -> None:
        if self.pane == "fleet":
            self.fleet.filter(text)
        else:
            self.logs.search = text
            self.logs.refilter()
        self.update()

    def toggle_theme(self) -> None:
        self.app.theme = theme_name("light" if self.app.current_theme.dark else "dark")

    async def show_help(self) -> None:
        from tpu_tui.ui.screens.sheets import Help

        await self.ask(Help(ACTIONS))

    def open_palette(self) -> None:
        from textual.command import CommandPalette

        from tpu_tui.ui.palette import ActionProvider

        self.app.push_screen(CommandPalette([ActionProvider], placeholder="Find an action…"))

    async def leave(self) -> None:
        from tpu_tui.ui.screens.dialogs import Question

        text = "A deploy is under way, and would stop half done. It is safe to repeat later."
        if not any(feed.deploying for feed in self.feeds.by_ref.values()) or await self.ask(
            Question("Quit?", text, "Quit")
        ):
            self.app.exit()
