"""The log pane. It styles only the lines on screen: RichLog saturates at 2,000 lines a second."""

import time
from collections.abc import Callable, Sequence

from rich.segment import Segment
from rich.text import Text
from textual.strip import Strip
from textual.widget import Widget

from tpu_tui.remote.logs.buffer import Line, LogBuffer, LogView
from tpu_tui.text import plural
from tpu_tui.ui.boundary import Guarded
from tpu_tui.ui.spans import Paragraph, Span, with_keys, worker_tone
from tpu_tui.ui.state.feeds import PastLog
from tpu_tui.ui.theme import centred, padded, painted, style_of

_FRAME_SECONDS = 0.1


class LogPane(Guarded, Widget, can_focus=True):
    def __init__(self) -> None:
        super().__init__(id="logs")
        self.buffer: LogBuffer | None = None
        self.past: PastLog | None = None  # shown in place of the live log, once it has loaded
        self.on_top: Callable[[], None] = lambda: None  # scrolling has come to where lines are missing
        self.empty: Sequence[Paragraph] = []
        self.pinned: list[Span] = []  # a deploy's progress, above the lines
        self.only: list[int] | None = None
        self.search = ""
        self.fold = self.wrap = self.times = False
        self._live: LogBuffer | None = None
        self._shown_past: PastLog | None = None
        self._begun = 0
        self._failed: list[int] | None = None  # `only`, while it is the choice of `show_failure`
        self._digits = 1
        self._view: LogView | None = None
        self._end: int | None = None  # the row after the last one shown; None while following
        self._left = 0
        self._drawn: object = None
        self._strips: list[Strip] = []

    def on_mount(self) -> None:
        self._frames = self.set_interval(_FRAME_SECONDS, self.redraw, pause=True)

    @property
    def status(self) -> list[str]:
        """The modes that are on, for the pane's border."""
        modes = [self.past.label] if self.past and self.past.label else []
        if self._view is not None and self._end is not None:
            modes.append(f"paused, {self._view.end - self._end} more below")
        elif self._shown_past and not self._shown_past.label:
            modes.append("paused")
        if self.only is not None:
            modes.append(f"workers {','.join(map(str, self.only))}")
        if self.search:
            modes.append(f"/{self.search}")
        if self.past and self.past.loading:
            modes.append("loading…")
        elif self.buffer and self.buffer.has_older:
            modes.append("more above")
        modes += [mode for mode, on in (("folded", self.fold), ("wrapped", self.wrap)) if on]
        return [*modes, self.buffer.progress.words] if self.buffer and self.buffer.progress else modes

    def attach(self, buffer: LogBuffer | None, workers: int) -> None:
        """`buffer` is the live log."""
        if buffer is not self._live:
            self._live, self._begun = buffer, buffer.begun if buffer else 0
            self.only, self.search = None, ""
        self._leave_ended_run()
        past = self.past
        if past and past.log is None:  # until it has loaded
            past = self._shown_past
        shown = past.log if past else buffer
        self._digits = len(str(max([0, workers - 1, *(shown.positions if shown else ())])))
        if shown is not self.buffer:
            same_run = past is not None and (past is self._shown_past or not past.label)
            self._switch(shown, keep_place=same_run)
        self._shown_past = past
        self.redraw()

    def refilter(self) -> None:
        self._view = self.buffer.view(self.only, fold=self.fold, search=self.search) if self.buffer else None
        self._end, self._left, self._drawn = None, 0, None
        self.redraw()

    def toggle_times(self) -> None:
        self.times = not self.times
        self.redraw()

    def toggle_fold(self) -> None:
        self.fold = not self.fold
        self.refilter()

    def toggle_wrap(self) -> None:
        self.wrap = not self.wrap
        self.redraw()

    def move(self, lines: int) -> None:
        """Scrolling up pauses, and coming back to the end follows again."""
        if (view := self._view) is None or self.buffer is None:
            return
        room = self.size.height - len(self._top_strips())
        end = max(
            view.first + (1 if self.wrap else room), (view.end if self._end is None else self._end) + lines
        )
        self._end = end if end < view.end else None
        if lines > 0 and self._end is None and self.past and not self.past.label:
            self._go_live()
        elif lines < 0 and self.buffer.has_older and end - room <= view.row_at(self.buffer.whole_from):
            self.on_top()
        self.redraw()

    def pan(self, columns: int) -> None:
        self._left = max(0, self._left + columns)
        self.redraw()

    def show_failure(self) -> None:
        if self.buffer and (failure := self.buffer.first_failure):
            self.only = self._failed = [failure.worker]
            self.search = ""
            self.refilter()
            assert self._view is not None
            room = self.size.height - len(self._top_strips())
            end = max(self._view.row_at(failure.number) + 1, self._view.first + (1 if self.wrap else room))
            self._end = end if end < self._view.end else None
            self.redraw()

    def on_resize(self) -> None:
        self.redraw()

    def on_mouse_scroll_down(self) -> None:
        self.move(3)

    def on_mouse_scroll_up(self) -> None:
        self.move(-3)

    def redraw(self) -> None:
        self._leave_ended_run()
        changes = self.buffer.changes if self.buffer else 0
        state = (
            changes,
            self._end,
            self._left,
            self.wrap,
            self.times,
            self._shown_past,
            self.size,
            self.app.theme,
            self.pinned,
            self.empty,
        )
        if state != self._drawn and self.display:
            self._drawn = state
            if self._view is not None:
                self._view.update()
            top = self._top_strips()
            body = self._body(self.size.height - len(top))
            self._strips = top + body or centred(self, self.empty)
            self.refresh()

    def render_line(self, y: int) -> Strip:
        return padded(self, self._strips[y] if y < len(self._strips) else Strip([]))

    def _leave_ended_run(self) -> None:
        """A new deploy, run or command is never hidden by a look at the one before."""
        if self._live is None or self._live.begun == self._begun:
            return
        first_run, self._begun = self._begun == 0, self._live.begun
        if self.only is not None and self.only is self._failed:
            self.only = None
            self.refilter()
        if self.past and not (first_run and self.past.loading):
            self._go_live()

    def _go_live(self) -> None:
        self.past = self._shown_past = None
        self._switch(self._live, keep_place=False)

    def _switch(self, buffer: LogBuffer | None, *, keep_place: bool) -> None:
        old, end, left = self._view, self._end, self._left
        self.buffer = buffer
        self.refilter()
        if keep_place and old and end is not None and self._view is not None:
            end = min(old.end, max(end, old.first + 1))
            self._end = self._view.find_like(old[end - 1].line, old.end - end + 1) + 1
            self._left = left
        if buffer:
            self._frames.resume()
        else:
            self._frames.pause()

    def _top_strips(self) -> list[Strip]:
        rows = [self.pinned] if self.pinned else []
        if coverage := self._coverage():
            rows.append(coverage)
        if self.buffer and (failure := self.buffer.first_failure):
            rows.append(
                [Span(f"✗ worker {failure.worker} {failure.reason}  ", "bad bold"), Span(failure.text)]
            )
        dark, width = self.app.current_theme.dark, self.size.width
        texts = (painted(dark, " ", *row) for row in rows)
        banner = style_of(dark, "plain", "surface")
        return [self._strip(text).apply_style(banner).crop_extend(0, width, banner) for text in texts]

    def _coverage(self) -> list[Span]:
        """What is shown, if it is less than it seems. The border is too short to be relied on for that."""
        spans = []
        if (past := self._shown_past) and past.label:
            spans.append(Span(f"{past.label.capitalize()}, not live. ", "warn bold"))
            if past.key:
                spans += with_keys(f"`{past.key}` goes back. ")
        if self.search and self.buffer and self._view is not None:
            window, found = self.buffer.window, plural(len(self._view), "line")
            if self.buffer.has_older:
                spans += with_keys(
                    f"Found {found} in the last {window.end - window.first:,}. `m` loads more."
                )
            elif not self._view:
                spans.append(Span("No line matches.", "muted"))
        return spans

    def _body(self, height: int) -> list[Strip]:
        if (view := self._view) is None or self.buffer is None or height <= 0:
            return []
        strips: list[Strip] = []
        if self._end is None and not self.search:
            bars = self.buffer.unfinished(self.only)
            shown = bars[: 1 if self.fold else max(1, height // 2)]
            for line in shown:
                strips += self._draw(line, len(bars) - len(shown) + 1 if line is shown[-1] else 1)
        end = view.end if self._end is None else min(view.end, max(self._end, view.first + 1))
        for number in range(end - 1, view.first - 1, -1):
            if len(strips) >= height:
                break
            row = view[number]
            strips[:0] = self._draw(row.line, row.copies)
        return strips[-height:]

    def _draw(self, line: Line, copies: int) -> list[Strip]:
        dark = self.app.current_theme.dark
        width = self._digits + 2
        if copies > 1:
            label = Span(f"x{copies}".rjust(width), "muted bold")
        elif line.worker is None:
            label = Span(" " * width)
        else:
            label = Span(f"[{line.worker:>{self._digits}}]", worker_tone(line.worker))
        stamp = [Span(_clock(line.at), "muted"), Span(" ")] if self.times else []
        gutter = self._strip(painted(dark, " ", *stamp, label, " "))
        room = max(1, self.size.width - gutter.cell_length)
        if line.note:
            text = painted(dark, Span(line.text, "accent bold" if line.worker is None else "muted"))
        else:
            text = Text.from_ansi(line.text) if "\x1b" in line.text else Text(line.text)
        text.expand_tabs(8)
        if self.search:
            text.highlight_words([self.search], "reverse", case_sensitive=False)
        strip = self._strip(text)
        starts = (
            range(0, max(1, min(strip.cell_length, room * self.size.height)), room)
            if self.wrap
            else [self._left]
        )
        indent = Strip([Segment(" " * gutter.cell_length)])
        return [Strip.join([indent if n else gutter, strip.crop(x, x + room)]) for n, x in enumerate(starts)]

    def _strip(self, text: Text) -> Strip:
        return Strip(list(text.render(self.app.console)))


def _clock(at: float) -> str:
    """The day too, since runs go on for days. Blank if it is not known."""
    stamp = time.strftime("%a %H:%M:%S", time.localtime(at))
    return stamp if at else " " * len(stamp)
