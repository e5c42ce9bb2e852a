"""Dialogs that only show something: a TPU, an event, who did what, Host entries, the keys."""

import asyncio
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, combinations, pairwise
from typing import TYPE_CHECKING, ClassVar, Protocol

from rich.table import Table
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.widgets import Static

from tpu_tui import clock
from tpu_tui.cloud.audit import Found
from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet import details
from tpu_tui.model import Group, Json, Ref, Tpu
from tpu_tui.ops.monitoring import quotas
from tpu_tui.ops.monitoring.audit_trail import GOOGLE, AuditQuery, Line, shortfall
from tpu_tui.ops.monitoring.noticer import clock_time
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.stacks import frame_lines, read_dump
from tpu_tui.text import short_duration
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.screens.dialogs import Dialog, page
from tpu_tui.ui.screens.plan_view import Code
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.theme import style_of
from tpu_tui.ui.widgets.looks import event_span, state_span

if TYPE_CHECKING:
    from tpu_tui.ops.workers.workbench import Workbench

_THREE_COLUMNS = 160
_GAUGE = 10
_MOST_EVENTS = 200
_FOUR_COLUMNS = 110
_FILTER_HELP = {
    "llama 10.1": "Every word must appear",
    "state:preempted": "Also health: zone: type: name:",
    "scheduling:spot": "Also runtime: and kind:",
    "zone:eu,asia": "Either one",
    "team=ml": "A label; label:team for any",
    "run:failed": "Also idle, stalled and watched",
    "mine": "Your TPUs; owner:ana finds Ana's",
    "idle>1h": "Also duty<5 and cost>=10",
    "!state:ready": "Not",
}
_RUN_FILTER_HELP = {
    "sweep 3e-4": "Every word must appear",
    "failed": "Also diverged, dirty and rerun",
    "state:running": "Also sweep: tpu: zone: commit:",
    "LR=3e-4,1e-3": "A variable with either value",
    "loss<2": "Also cost>10, age<12h, LR>1e-3",
    "!failed": "Not",
}


class Describe(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("r", "raw"),
        Binding("c", "copy"),
        Binding("enter,d", "back"),
    ]
    keys = "r raw JSON · c copy · esc back"

    def __init__(self, session: Session, tpu: Tpu) -> None:
        super().__init__(str(tpu.ref))
        self._session, self._tpu = session, tpu
        self._raw: Json = {}
        self._as_json = False
        self._trouble = ""

    def body(self) -> ComposeResult:
        yield page(Static())

    def on_mount(self) -> None:
        self._draw()
        self.run_worker(self._load())

    async def _load(self) -> None:
        try:
            kind, ref = self._tpu.kind, self._tpu.ref
            if found := await in_thread(lambda: self._session.source(kind).read_in_full(kind, ref)):
                self._tpu, self._raw = found
            else:
                self._trouble = "It no longer exists."
        except TpuTuiError as error:
            self._trouble = f"This is from the last listing. {error.message}"
        self._draw()

    def action_raw(self) -> None:
        self._as_json = not self._as_json
        self._draw()

    def action_copy(self) -> None:
        self.copy(details.raw_text(self._raw))

    def _draw(self) -> None:
        spans: list[Span | str] = [Span(f"{self._trouble}\n\n", "warn")] if self._trouble else []
        sections = [] if self._as_json else details.sections(self._tpu, self._raw)
        for title, lines in sections:
            spans.append(Span(f"{title}\n", "accent bold"))
            width = max([15, *(len(label) for label, _ in lines)])
            for label, value in lines:
                spans += [Span(f"  {label:{width}}  ", "muted"), _fact(title, label, value), "\n"]
            spans.append("\n")
        text = self.paint(*spans, details.raw_text(self._raw) if self._as_json else "")
        text.rstrip()
        if self._as_json:
            text.highlight_regex(r'(?m)^ *"[^"]*":', style_of(self.app.current_theme.dark, "muted"))
        self.query_one(Static).update(text)


def _fact(section: str, label: str, value: str) -> Span:
    if label == "State":
        return state_span(value)
    unhealthy = label == "Health" and value.startswith(("UNHEALTHY", "TIMEOUT"))
    return Span(value, "warn" if unhealthy or section == "Symptoms" else "plain")


class Excerpt(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("c", "copy"), Binding("enter,d", "back")]
    keys = "c copy · esc back"

    def __init__(self, heading: str, text: str) -> None:
        super().__init__(heading, "small")
        self._text = text

    def body(self) -> ComposeResult:
        yield page(Static(self.paint(self._text)))

    def action_copy(self) -> None:
        self.copy(self._text)


class AuditSheet(Dialog[None]):
    """Its own key does not close it, so holding that down opens it once."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("c", "copy"), Binding("enter", "back")]
    keys = "c copy · ↑↓ scroll · esc back"

    def __init__(self, state: FleetState, ref: Ref) -> None:
        super().__init__(f"Who did it · {ref}", "wide")
        self._past, self._ref = state.past, ref
        self._query = AuditQuery(state.session, [str(ref)], (*state.snapshot.nodes, *state.snapshot.queued))
        self._lines: list[Line] = []

    def body(self) -> ComposeResult:
        yield page(Static(id="answer"), Static(id="events"))

    def on_mount(self) -> None:
        self.run_worker(self._load())

    def action_copy(self) -> None:
        rows = ((clock_time(line.time), line.event, line.by, line.message) for line in self._lines)
        self.copy("\n".join(map("\t".join, rows)))

    async def _load(self) -> None:
        await self._show(Found(), "Asking the audit log…")
        try:
            asked = self._past.audit_answers.about(self._ref, self._query)
        except TpuTuiError as error:
            await self._show(Found(problem=error), "")
            return
        found = await asyncio.shield(asyncio.wrap_future(asked.answer))  # it outlives this dialog
        age = clock.now() - asked.at
        when = "just now" if age < 5 else f"{short_duration(age)} ago"
        await self._show(found, f"With the audit log since {clock_time(self._query.since)}, read {when}.")

    async def _show(self, found: Found, news: str) -> None:
        trail = await in_thread(lambda: self._query.trail(self._past.events[::-1], found))
        self._lines = trail.lines[::-1]
        problem = shortfall(found)
        answer = self.paint_error(problem) if problem else self.paint(Span(news, "muted"))
        self.query_one("#answer", Static).update(answer + "\n")
        answered = found.pages and not problem
        nothing = self.paint(f"Nothing is recorded of {self._ref.name}." if answered else "")
        self.query_one("#events", Static).update(self._table() if self._lines else nothing)

    def _table(self) -> Table:
        """On a narrow screen, each message goes under its account."""
        wide = self.app.size.width >= _FOUR_COLUMNS
        table = Table.grid(padding=(0, 2))
        titles = ("TIME", "EVENT", "BY", "MESSAGE")[: 3 + wide]
        for title in titles:
            most = 36 if wide and title == "BY" else None
            table.add_column(no_wrap=title in titles[:2], overflow="fold", max_width=most)
        table.add_row(*(self.paint(Span(title, "muted bold")) for title in titles))
        for line in self._lines[:_MOST_EVENTS]:
            tone = "violet" if line.by == GOOGLE else "plain bold"
            by = self.paint(Span(line.by, tone) if line.by else Span("–", "muted"))
            message = self.paint(line.message)
            cells = [self.paint(Span(clock_time(line.time), "muted"))]
            cells.append(self.paint(event_span(line.event, line.message)))
            cells += [by, message] if wide else [by + "\n" + message if line.by else message]
            table.add_row(*cells)
        if (older := len(self._lines) - _MOST_EVENTS) > 0:
            table.caption = self.paint(Span(f"and {older} older ones, which c copies too", "muted"))
        return table


class HostEntries(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("c", "copy"), Binding("enter,H", "back")]
    keys = "c copy · ←↑↓→ scroll · esc back"

    def __init__(self, workbench: "Workbench", tpus: Sequence[Tpu]) -> None:
        super().__init__(f"For ~/.ssh/config · {', '.join(tpu.name for tpu in tpus)}", "widest")
        self._workbench, self._tpus = workbench, tpus
        self._entries = ""

    def body(self) -> ComposeResult:
        yield page(Static(self.paint(Span("Checking each worker's host key…", "muted"))))

    def on_mount(self) -> None:
        self.run_worker(self._load())

    async def _load(self) -> None:
        self._entries, problems = await self._workbench.host_entries(self._tpus)
        entries = self.paint_shell(self._entries.strip())
        entries.highlight_regex(r"(?m)^Host .*", style_of(self.app.current_theme.dark, "accent bold"))
        sheet = self.query_one(".page")
        await sheet.remove_children()
        await sheet.mount_all(Static(self.paint_error(problem), classes="caption") for problem in problems)
        if entries:
            await sheet.mount(Code(entries, wrap=False))

    def action_copy(self) -> None:
        if self._entries:
            self.copy(self._entries)


class StackSheet(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("r", "read"),
        Binding("c", "copy"),
        Binding("enter,Y", "back"),
    ]
    keys = "r read again · c copy · ↑↓ scroll · esc back"

    def __init__(self, workbench: "Workbench", group: Group) -> None:
        super().__init__(f"Stacks · {group.title}", "wide")
        self._workbench, self._group = workbench, group
        self._text = ""

    def body(self) -> ComposeResult:
        yield page(Static())

    def on_mount(self) -> None:
        self.action_read()

    def action_read(self) -> None:
        self._say("Reading each worker's stacks…")
        self.run_worker(self._load(), exclusive=True)

    def action_copy(self) -> None:
        if self._text:
            self.copy(self._text)

    def _say(self, words: str) -> None:
        self.query_one(Static).update(self.paint(Span(words, "muted")))

    async def _load(self) -> None:
        installing = partial(self._say, "Installing py-spy under ~/.tpu-tui, where it is missing…")
        dump = await read_dump(self._workbench, self._group, installing)
        self._text = dump.text
        text = self.paint(Span(dump.summary, "warn bold" if dump.odd else "plain bold"))
        for problem in dump.problems:
            text += self.paint("\n") + self.paint_error(problem)
        text += self.paint(*(Span(f"\n{note}", "warn") for note in dump.notes))
        for stack in dump.stacks:
            who, command = dump.heading(stack)
            tone = "warn" if stack.odd else "accent" if stack.main else "muted"
            frames = Span("\n".join(frame_lines(stack)), "plain" if stack.main else "muted")
            heading = Span(f"\n\n{'▲ ' * stack.odd}{who}", f"{tone} bold")
            text += self.paint(heading, Span(f"\n  $ {command}\n", "muted"), frames)
        self.query_one(Static).update(text)


class QuotaSheet(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter,Q", "back")]
    keys = "↑↓ scroll · esc back"

    def __init__(self, session: Session) -> None:
        super().__init__(f"Quota · {session.settings.project}")
        self._session = session

    def body(self) -> ComposeResult:
        yield page(Static(self.paint(Span("Asking Google for the limits…", "muted"))))

    def on_mount(self) -> None:
        self.run_worker(self._load())

    async def _load(self) -> None:
        try:
            text = self.paint(*await in_thread(lambda: list(self._spans())))
        except TpuTuiError as error:
            text = self.paint_error(error, "\n\n")
        self.query_one(Static).update(text)

    def _spans(self) -> Iterator[Span]:
        settings = self._session.settings
        snapshot = Session(replace(settings, zones=())).fleet()  # a region's use is in all of its zones
        found = quotas.look_up(self._session, snapshot.tpus)
        rooms = sorted(found.rooms(settings.zones), key=lambda room: not room.used)
        rooms += [] if settings.zones else found.defaults()
        if problem := snapshot.problem():
            yield Span(f"Use may be higher than shown. {problem.message}\n\n", "warn")
        yield Span(f"{'ZONE':19}{'QUOTA':24}{'':{_GAUGE}}{'USED':>6}{'LIMIT':>7}{'LEFT':>7}\n", "muted bold")
        for room in rooms:
            yield from _room_spans(room)
        yield Span(
            "\nA TPU uses the number in its type. Use is approximate.\nQuota is not capacity.", "muted"
        )


def _room_spans(room: quotas.Room) -> Iterator[Span]:
    """What is left may be the region's remainder, which is the smaller."""
    name = room.metric.removeprefix("tpu-").replace("-preemptible", "")
    name = name.replace("v5s-litepod", "v5e").replace("v4s-pod", "v4").replace("-", " ")
    full = 0 if room.left is None else math.ceil(_GAUGE * room.used / max(1, room.used + room.left))
    limit, left = ("none" if number is None else f"{number:,}" for number in (room.limit, room.left))
    yield Span(f"{'any other' if room.zone == quotas.OTHER_ZONES else room.zone:19}", "muted")
    yield Span(f"{name:13}", "plain bold")
    yield Span(f"{'spot' if room.spot else 'on-demand':11}", "teal" if room.spot else "muted")
    yield from (Span("━" * full, "bad" if room.left == 0 else "good"), Span("━" * (_GAUGE - full), "field"))
    yield Span(f"{room.used:>6,}{limit:>7}")
    yield Span(f"{'any' if room.left is None else left:>7}\n", "bad bold" if room.left == 0 else "plain bold")


class KeyHelp(Protocol):
    """What the help needs of an action."""

    @property
    def group(self) -> str: ...

    @property
    def shown_keys(self) -> str: ...

    @property
    def help(self) -> str: ...


class Help(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("question_mark", "back")]
    keys = "↑↓ scroll · esc back"

    def __init__(self, actions: Iterable[KeyHelp], *, of_runs: bool) -> None:
        super().__init__("Keys", "wide")
        self._of_runs = of_runs
        self._groups: dict[str, dict[str, str]] = {}
        for action in actions:
            self._groups.setdefault(action.group, {})[action.shown_keys] = action.help

    def body(self) -> ComposeResult:
        blocks, groups = [], list(self._groups.items())
        if self._of_runs:  # their keys come first
            groups.sort(key=lambda group: "runs" not in group[0].lower())
        groups.insert(3 - self._of_runs, ("Filter", _RUN_FILTER_HELP if self._of_runs else _FILTER_HELP))
        for group, keys in groups:
            width = max(9, *map(len, keys))
            lines = [
                s
                for key, text in keys.items()
                for s in (Span(f"\n{key:{width}}  ", "accent bold"), Span(text))
            ]
            blocks.append(self.paint(Span(group, "muted bold"), *lines, "\n\n"))
        count = 3 if self.app.size.width >= _THREE_COLUMNS else 2
        self.set_class(count == 3, "widest")
        tops = [0, *accumulate(block.plain.count("\n") for block in blocks)]
        splits = ((0, *cuts, len(blocks)) for cuts in combinations(range(1, len(blocks)), count - 1))
        evenest = min(
            splits, key=lambda edges: max(tops[end] - tops[start] for start, end in pairwise(edges))
        )
        columns = [self.paint().join(blocks[start:end]) for start, end in pairwise(evenest)]
        for column in columns:
            column.rstrip()
        yield page(Container(*map(Static, columns), id="columns"))
