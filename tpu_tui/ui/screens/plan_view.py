"""A plan and its commands as text."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.text import Text
from textual.containers import HorizontalScroll
from textual.widgets import Static

from tpu_tui.ops.costs import Price
from tpu_tui.ops.records.plan import Plan, Task, Watch
from tpu_tui.text import one_line
from tpu_tui.ui.spans import Span

# A plan as text. For several TPUs it is a table of them, and then what they share, said once.


_NONE = Span("–", "muted")
_LABELLED_NOTE = re.compile(r"(Cost|Quota|Repeats|Source|Files|Prelude|Setup|Run|Variables): (.*)", re.DOTALL)
_COST = re.compile(r"(.*? an hour|none|unknown\.|free)(.*)", re.DOTALL)
_DIFFERENCE_TONES = {"+ ": "good", "- ": "bad", "~ ": "warn"}
_GIVE_WAY = ("TYPE", "$/HOUR", "ZONE", "STATE", "OWNER")
_GAP = "  "
_KINDS = ("held", "lost", "cost", "note")  # of remark, the weightiest first


class RowFacts(NamedTuple):
    """What the app knows of a task's TPU, beyond what the plan says."""

    state: Span | None = None
    run: Span | None = None
    lock: Span | None = None
    bill: Price | None = None  # that the task starts


StandingOf = Callable[[Task], RowFacts]


class Line(NamedTuple):
    label: Span | None  # None for a heading
    spans: Sequence[Span]


def single_lines(task: Task, standing: RowFacts) -> Iterator[Line]:
    yield Line(
        None, [Span(task.ref.name, "plain bold"), Span(f"  {task.ref.zone} · {task.summary}", "muted")]
    )
    if task.owner:
        yield Line(Span("Owner", "muted bold"), [Span(task.owner)])
    now = [span for span in (standing.run, standing.lock) if span]
    if now:
        yield Line(Span("Now", "muted bold"), [Span(span.text + _GAP, span.tone) for span in now])
    yield from _step_lines([step.title for step in task.steps])
    for kind, text in _remarks(task):
        yield remark_line(kind, text)


def bulk_lines(tasks: Sequence[Task], standings: Sequence[RowFacts]) -> Iterator[Line]:
    shared = _Shared(tasks)
    courses: dict[tuple[str, ...], list[Task]] = {}
    remarks: dict[tuple[str, str], list[tuple[Task, str]]] = {}
    for task in tasks:
        courses.setdefault(tuple(shared.form(task, step.title) for step in task.steps), []).append(task)
        for kind, text in _remarks(task):
            remarks.setdefault((kind, shared.form(task, text)), []).append((task, text))
    for titles, members in courses.items():
        yield Line(None, [Span(f"For {_names(members) if len(courses) > 1 else 'each'}", "plain bold")])
        yield from _step_lines(titles if len(members) > 1 else [step.title for step in members[0].steps])
    if len(courses) > 1:
        yield Line(Span(""), [])  # what follows is not about the last of them alone
    total = _total_line(standings)
    for kind, text in sorted(remarks, key=lambda key: (_KINDS.index(key[0]), len(remarks[key]) < len(tasks))):
        about = remarks[kind, text]
        label, spans = remark_line(kind, text if len(about) > 1 else about[0][1])
        names_itself = len(about) == 1 and about[0][1].startswith(f"{about[0][0].ref.name} ")
        if len(about) < len(tasks):
            whose = "" if names_itself else f"{_names([task for task, _ in about])}: "
            spans = [Span(whose, "plain bold"), *spans]
        elif kind == "cost" and len(tasks) > 1:
            spans = [Span("each: ", "muted"), *(Span(span.text, "muted") for span in spans)]
        if kind == "cost" and total:
            yield total
            total, label = None, Span("")
        yield Line(label, spans)


def _total_line(standings: Sequence[RowFacts]) -> Line | None:
    if not (bills := [standing.bill for standing in standings if standing.bill]):
        return None
    total = Price(sum(bill.per_hour for bill in bills), any(bill.at_most for bill in bills))
    whose = "in all" if len(bills) == len(standings) else f"for the {len(bills)} with a known price"
    return Line(Span("Cost", "warn bold"), [Span(total.phrase, "plain bold"), Span(f" {whose}")])


def target_table(tasks: Sequence[Task], standings: Sequence[RowFacts], width: int) -> list[Span]:
    """Columns give way until it fits. The name, the run and the lock never do."""
    columns = {
        "NAME": [Span(task.ref.name, "plain bold") for task in tasks],
        "ZONE": [Span(task.ref.zone, "muted") for task in tasks],
        "TYPE": [Span(task.summary.partition(" · ")[0]) for task in tasks],
        "STATE": [each.state or Span("new", "muted") for each in standings],
        "$/HOUR": [Span(each.bill.short) if each.bill else _NONE for each in standings],
        "RUN": [each.run or _NONE for each in standings],
        "OWNER": [Span(task.owner) if task.owner else _NONE for task in tasks],
        "LOCK": [each.lock or _NONE for each in standings],
    }
    if not any(each.bill for each in standings):
        del columns["$/HOUR"]
    if not any(task.owner for task in tasks):
        del columns["OWNER"]
    widths = {
        heading: max(len(heading), *(cell_len(one_line(cell.text)) for cell in cells))
        for heading, cells in columns.items()
    }

    def excess() -> int:
        return sum(widths.values()) + len(_GAP) * (len(widths) - 1) - width

    widths["LOCK"] = min(widths["LOCK"], max(12, widths["LOCK"] - excess()))
    namesakes = len({task.ref.name for task in tasks}) < len(tasks)
    for heading in _GIVE_WAY:
        if excess() > 0 and not (heading == "ZONE" and namesakes):
            widths.pop(heading, None)
    rows = [[Span(heading, "muted") for heading in widths]]
    rows += [[columns[heading][number] for heading in widths] for number in range(len(tasks))]
    return _table(rows, list(widths.values()))


def sweep_table(plan: Plan, width: int) -> list[Span]:
    """A row for each run. What does not fit is taken from the widest column."""
    variables = list(dict.fromkeys(name for row in plan.sweep for name, _ in row.variables))
    places = {task.ref.name: f"{task.summary.partition(' · ')[0]} · {task.ref.zone}" for task in plan.tasks}
    shared = f"the next free {places[plan.tasks[0].ref.name]}" if len(set(places.values())) == 1 else "any"
    rows = [[Span(heading, "muted") for heading in ("RUN", *variables, "TPU")]]
    for row in plan.sweep:
        values = [Span(dict(row.variables).get(name, "")) for name in variables]
        rows.append([Span(row.name, "plain bold"), *values, Span(places.get(row.tpu, shared), "muted")])
    widths = [max(cell_len(one_line(cell.text)) for cell in column) for column in zip(*rows, strict=True)]
    while sum(widths) + len(_GAP) * (len(widths) - 1) > width and max(widths) > 2:
        widths[widths.index(max(widths))] -= 1
    return _table(rows, widths)


def total_lines(plan: Plan) -> Iterator[Line]:
    """Of a sweep as a whole: its cost, its quota, and then the rest."""
    for text in sorted(plan.totals, key=lambda text: not text.startswith(("Cost", "Quota"))):
        yield remark_line(
            "cost" if text.startswith("Cost") else "note", text.replace("Cost in all:", "Cost:")
        )


def _table(rows: Sequence[Sequence[Span]], widths: Sequence[int]) -> list[Span]:
    spans = []
    for row in rows:
        for cell, size, after in zip(row, widths, [*[_GAP] * (len(row) - 1), "\n"], strict=True):
            spans += [Span(_fitted(one_line(cell.text), size), cell.tone), Span(after)]
    return spans[:-1]


def remark_line(kind: str, text: str) -> Line:
    if kind in ("held", "lost"):
        return Line(Span(kind.capitalize(), "bad bold"), [Span(text)])
    if tone := _DIFFERENCE_TONES.get(text[:2]):
        return Line(Span(f"{text[0]:>4}", f"{tone} bold"), [Span(text[2:], tone)])
    if not (labelled := _LABELLED_NOTE.fullmatch(text)):
        return Line(Span("Note", "muted bold"), [Span(text, "muted")])
    label, rest = labelled.groups()
    if kind == "cost" and (cost := _COST.fullmatch(rest)):
        return Line(Span(label, "warn bold"), [Span(cost[1], "plain bold"), Span(cost[2], "muted")])
    return Line(Span(label, "muted bold"), [Span(rest)])


def _remarks(task: Task) -> list[tuple[str, str]]:
    remarks = [("held", text) for text in task.overrides] + [("lost", text) for text in task.losses]
    remarks += [("cost" if text.startswith("Cost: ") else "note", text) for text in task.notes]
    return sorted(remarks, key=lambda remark: _KINDS.index(remark[0]))


def _step_lines(titles: Sequence[str]) -> Iterator[Line]:
    for number, title in enumerate(titles, 1):
        yield Line(Span(f"{number:>4}", "accent"), [Span(title)])


class _Shared:
    """Finds the sentences that differ between tasks only in the name and the zone."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._several_zones = len({task.ref.zone for task in tasks}) > 1
        self._counts: Counter[str] = Counter()
        for task in tasks:
            self._counts.update({*(step.title for step in task.steps), *(text for _, text in _remarks(task))})

    def form(self, task: Task, text: str) -> str:
        if self._counts[text] > 1:  # word for word, though a TPU be named like one of its words
            return text
        if isinstance(watch := task.steps[-1], Watch) and watch.run:  # as in its results' folder
            text = text.replace(f"{task.ref.name}-{watch.run}", "NAME-ID").replace(watch.run, "ID")
        text = re.sub(rf"(?<![\w-]){re.escape(task.ref.name)}(?![\w-])", "NAME", text)
        return text.replace(task.ref.zone, "ZONE") if self._several_zones else text


def _names(tasks: Sequence[Task]) -> str:
    return ", ".join(task.ref.name for task in tasks)


def _fitted(text: str, size: int) -> str:
    return set_cell_size(text, size) if cell_len(text) <= size else set_cell_size(text, size - 1) + "…"


# Shell commands as dialogs show them: one flag to a line, and never broken inside a word.


_INDENT = "    "
_PIECES = re.compile(
    r"""
    (?P<comment>^\#.*)
    | '[^']*' | "(?:\\.|[^"\\])*" | \\[\s\S]    # quoted, so left as it is
    | (?P<gcloud>(?<!\S)gcloud(?=[ ]))
    | (?P<gap>[ ](?='?--[a-z]))
    | (?P<end>[\n;|&])
    """,
    re.VERBOSE | re.MULTILINE,
)
_COMMENTED_COMMAND = re.compile(r"# (\{ )*gcloud (alpha |beta )?compute ")


def flag_to_a_line(script: str) -> str:
    """The same script to a shell, with a new line before each of gcloud's flags."""
    margin: str | None = None  # of the flags, while inside a gcloud command

    def laid_out(piece: re.Match[str]) -> str:
        nonlocal margin
        if piece["comment"] and _COMMENTED_COMMAND.match(piece[0]):
            return "# " + flag_to_a_line(piece[0].removeprefix("# ")).replace("\n", "\n# ")
        if piece["gcloud"]:
            before = script[: piece.start()].rpartition("\n")[2]
            margin = " " * (len(before) - len(before.lstrip(" "))) + _INDENT
        elif piece["end"]:
            margin = None
        elif piece["gap"] and margin is not None:
            return f" \\\n{margin}"
        return piece[0]

    return _PIECES.sub(laid_out, script)


class Code(HorizontalScroll, can_focus=False):
    """It wraps only between words. Where one is wider than the dialog, it scrolls sideways."""

    def __init__(self, text: Text | None = None, *, id: str | None = None, wrap: bool = True) -> None:
        self._lines = Static()
        super().__init__(self._lines, id=id, classes="code")
        self._text, self._wrap = text, wrap

    def on_mount(self) -> None:
        self.show(self._text or Text())

    def show(self, text: Text) -> None:
        self._text = text
        if self._lines.is_attached:
            unbreakable = re.findall(r"(?m)(?:^#? *)?\S+(?: \\$)?" if self._wrap else ".+", text.plain)
            self._lines.styles.min_width = max(map(cell_len, unbreakable), default=0)
            self._lines.update(text)
