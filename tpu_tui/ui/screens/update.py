"""The form for an edit. It shows the difference as it is typed."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import Input, Static

from tpu_tui.cloud.changes import Edit, Editable
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.ops.planning.gcloud_syntax import BadCreateOption
from tpu_tui.ops.planning.update import UpdateOptions, differences, disk_name, edit_of, with_exact_disks
from tpu_tui.ops.records.plan import Plan
from tpu_tui.text import one_line
from tpu_tui.ui.background import explained, in_thread
from tpu_tui.ui.screens.confirm import Confirm
from tpu_tui.ui.screens.dialogs import Dialog, buttons, entry, field, page
from tpu_tui.ui.screens.plan_view import StandingOf
from tpu_tui.ui.spans import Span

_FIELDS = {
    "update_labels": ("Set labels", "team=ml,env=dev"),
    "remove_labels": ("Remove labels", "keys, with commas between"),
    "update_metadata": ("Set metadata", "key=value,..."),
    "remove_metadata": ("Remove metadata", "keys, with commas between"),
    "description": ("Description", ""),
    "attach_disk": ("Attach disks", "source=NAME,mode=read-only; a space between disks"),
    "detach_disk": ("Detach disks", "names, with a space between"),
}
_FIELDS_OF_PART = {
    "labels": ("update_labels", "remove_labels"),
    "metadata": ("update_metadata", "remove_metadata"),
    "description": ("description",),
    "disks": ("attach_disk", "detach_disk"),
}
_TONES = {"+": "good", "-": "bad", "~": "warn"}


class UpdateForm(Dialog[Plan]):
    AUTO_FOCUS = "#update_labels"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+s", "yes")]
    keys = "tab next · enter review · esc cancel"

    def __init__(
        self,
        heading: str,
        tpus: Sequence[Tpu],
        read: Callable[[Tpu], Editable],
        make_plan: Callable[[Edit], Plan],
        standing: StandingOf,
        parts: Collection[str],
    ) -> None:
        super().__init__(heading)
        self._tpus, self._read, self._make_plan = tpus, read, make_plan
        self._standing = standing
        self._fields = [key for part, keys in _FIELDS_OF_PART.items() if part in parts for key in keys]
        self._now: Editable | None = None  # of a lone TPU, once it has been read
        self._description = ""  # what its field holds until the user changes it
        self._edit: Edit | None = None

    def body(self) -> ComposeResult:
        with Vertical(id="above"):
            for key in self._fields:
                label, example = _FIELDS[key]
                yield field(label, entry("", example, id=key))
            yield Static(id="now", classes="caption")
        yield page(Static(id="preview", classes="code"))
        yield buttons("Review")

    def on_mount(self) -> None:
        self._preview()
        if len(self._tpus) == 1:
            self.run_worker(self._load())

    async def _load(self) -> None:
        try:
            now = self._now = await in_thread(lambda: self._read(self._tpus[0]))
        except Exception as error:
            self.query_one("#now", Static).update(self.paint_error(explained(error)))
            return
        if "description" in self._fields and not self._text("description"):
            self._description = one_line(now.description)
            self.query_one("#description", Input).value = self._description
        self._preview()

    def on_input_changed(self) -> None:
        self._preview()

    def on_input_submitted(self) -> None:
        self.action_yes()

    def action_yes(self) -> None:
        if self._edit:
            self.hand_on(Confirm("Update", partial(self._make_plan, self._edit), standing=self._standing))

    def _preview(self) -> None:
        self.query(".wrong").remove_class("wrong")
        self._edit = None
        options = self._options()
        if self._now:
            caption = "It has now" if options == UpdateOptions() else "What changes"
            self.query_one("#now", Static).update(self.paint(Span(caption, "muted")))
        try:
            text = self._current() if options == UpdateOptions() else self._difference(edit_of(options))
        except TpuTuiError as error:
            text = self.paint_error(error)
            if isinstance(error, BadCreateOption):
                self.query(f"#{error.key}").add_class("wrong")
        self.query_one("#preview", Static).update(text)
        self.query_one("#yes").disabled = self._edit is None

    def _current(self) -> Text:
        if (now := self._now) is None:
            return self.paint(Span("Fill in what is to change. The rest stays as it is.", "muted"))
        rows = {
            "Labels": [f"{key}={value}" for key, value in now.labels.items()],
            "Metadata": list(now.metadata),
            "Disks": [disk_name(disk.source) for disk in now.disks],
        }
        lines = (
            self.paint(Span(f"{label:10}", "muted"), ", ".join(xs) or "none") for label, xs in rows.items()
        )
        return Text("\n").join(lines)

    def _difference(self, edit: Edit) -> Text:
        """With several TPUs, only the review can tell what each has now."""
        shown = edit
        if self._now is not None:
            exact = with_exact_disks(edit, self._tpus[0], self._now)
            shown = replace(exact.left_for([self._now]), attach=exact.attach)
        if not shown.parts:
            return self.paint(Span("That is how it is already.", "muted"))
        self._edit = edit
        lines = differences(shown, self._now or Editable({}, {}))
        return Text("\n").join(self.paint(Span(line, _TONES[line[0]])) for line in lines)

    def _options(self) -> UpdateOptions:
        def whole(key: str) -> tuple[str, ...]:
            return (self._text(key),) if self._text(key) else ()

        described = self._text("description") != self._description.strip()
        return UpdateOptions(
            update_labels=whole("update_labels"),
            remove_labels=whole("remove_labels"),
            update_metadata=whole("update_metadata"),
            remove_metadata=whole("remove_metadata"),
            description=self._text("description") if described else None,
            attach_disk=tuple(self._text("attach_disk").split()),
            detach_disk=tuple(self._text("detach_disk").replace(",", " ").split()),
        )

    def _text(self, key: str) -> str:
        return self.query_one(f"#{key}", Input).value.strip() if key in self._fields else ""
