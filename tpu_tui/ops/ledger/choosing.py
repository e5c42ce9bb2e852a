"""Choosing runs by name or filter, ordering them, and gathering a sweep's members."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tpu_tui import clock
from tpu_tui.errors import BadInput
from tpu_tui.fleet.select import COMPARISONS, FOREIGN, ordered, query_words, sort_order
from tpu_tui.ops.costs import Spend, total
from tpu_tui.ops.ledger.rows import FAILED, RowState, RunRow
from tpu_tui.text import natural_key, parse_duration, plural, suggestion

# A sweep as one row.


# The first of these that any member is in is the sweep's. It is also the order of `--sort state`.
STATES: tuple[RowState, ...] = (
    "running",
    "waiting",
    "unknown",
    "failed",
    "ended",
    "killed",
    "replaced",
    "cancelled",
    "finished",
)


class Sweep(NamedTuple):
    """The runs of one launch. It reads like a `RunRow` where that makes sense."""

    name: str
    job: str
    members: tuple[RunRow, ...]

    @property
    def state(self) -> RowState:
        return min((row.state for row in self.members), key=STATES.index)

    @property
    def reason(self) -> str:
        return counted(self.members)

    @property
    def best(self) -> RunRow | None:
        """The member with the lowest loss."""
        return min((row for row in self.members if _finite(row.loss)), key=_AMOUNTS["loss"], default=None)

    @property
    def loss(self) -> float | None:
        return best.loss if (best := self.best) else None

    @property
    def variables(self) -> str:
        return " ".join(dict.fromkeys(name for row in self.members for name in row.swept))

    @property
    def attempts(self) -> int:
        return sum(row.attempts for row in self.members)

    @property
    def spend(self) -> Spend:
        return total(row.spend for row in self.members)

    @property
    def created(self) -> float:
        return min(row.created for row in self.members)

    def seconds(self, now: float) -> float | None:
        spans = [(row.started, row.seconds(now) or 0) for row in self.members if row.started is not None]
        return max(start + length for start, length in spans) - min(spans)[0] if spans else None


def grouped(rows: Iterable[RunRow]) -> list[RunRow | Sweep]:
    """A sweep takes the place of the first of its members. They keep their order."""
    places: dict[str | tuple[str, str], list[RunRow]] = {}
    for row in rows:
        places.setdefault((row.sweep, row.job) if row.sweep else row.id, []).append(row)
    return [found[0] if isinstance(key, str) else Sweep(*key, tuple(found)) for key, found in places.items()]


def counted(rows: Iterable[RunRow]) -> str:
    """Such as "1 running, 2 failed, 9 finished"."""
    counts = Counter([row.state for row in rows])
    return ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state])


# From what the user typed to the runs that they mean, or an error: never a guess.


_SHORTEST_PREFIX = 4


class NoSuchRun(BadInput):
    def __init__(self, word: str, hint: str) -> None:
        super().__init__(f"There is no run {word[:80]!r}.", hint)
        self.word = word


def named(rows: Sequence[RunRow], words: Iterable[str], *, every_try: bool = False) -> list[RunRow]:
    """Each word is an id or its start, a job's id, or the name of a sweep or a run. `rows` are newest first.

    A name means the latest run of that name, and a sweep's means the latest of each of its members. With
    `every_try`, it means all that have had it.
    """
    return list({row.id: row for word in words for row in _meant(rows, word.strip(), every_try)}.values())


def one_named(rows: Sequence[RunRow], word: str) -> RunRow:
    first, *others = found = named(rows, [word])
    if others:
        hint = f"Name one of them, such as {first.id}. See them: tpu-tui runs --filter {word.strip()}"
        raise BadInput(f"{word!r} stands for {plural(len(found), 'run')}.", hint)
    return first


def _meant(rows: Sequence[RunRow], word: str, every_try: bool) -> list[RunRow]:
    if not word:
        raise BadInput("A run's id cannot be empty.", "List them with: tpu-tui runs")
    if found := [row for row in rows if row.id == word] or [row for row in rows if row.job == word]:
        return found[::-1]
    if found := [row for row in rows if word in (row.name, row.sweep)]:
        if every_try:
            return found[::-1]
        return (
            _latest_members([row for row in found if row.sweep == word])
            if found[0].sweep == word
            else found[:1]
        )
    found = [row for row in rows if row.id.startswith(word.lower())] if len(word) >= _SHORTEST_PREFIX else []
    if len(found) > 1:
        raise BadInput(
            f"{word!r} begins several ids: {', '.join(r.id for r in found[:8])}.", "Type more of it."
        )
    if not found:
        near = suggestion(word[:80], {name for row in rows[:500] for name in (row.id, row.name, row.sweep)})
        raise NoSuchRun(word, f"{near}List them with: tpu-tui runs")
    return found


def _latest_members(rows: Sequence[RunRow]) -> list[RunRow]:
    """Of the last launch of that name, with its reruns in the place of what they repeat."""
    launch = next((row for row in rows if not row.rerun_of), rows[-1])
    origin = {row.id: row.id for row in rows if row.job == launch.job}
    latest = {}
    for row in reversed(rows):
        if first := origin.get(row.id) or origin.get(row.rerun_of):
            origin[row.id], latest[first] = first, row
    return sorted(latest.values(), key=lambda row: natural_key(row.name))


# The filter language, in which every word must hold, and the orders of rows.


_FIELDS: dict[str, Callable[[RunRow], str]] = {
    "name": lambda row: row.name,
    "id": lambda row: row.id,
    "state": lambda row: row.state,
    "sweep": lambda row: row.sweep,
    "job": lambda row: row.job,
    "tpu": lambda row: row.tpu,
    "zone": lambda row: row.zone,
    "type": lambda row: row.accelerator_type,
    "owner": lambda row: row.owner,
    "commit": lambda row: row.commit,
    "command": lambda row: row.command,
    "reason": lambda row: row.reason,
}
_BY_PREFIX = ("id", "state", "job", "zone", "commit")
_FLAGS: dict[str, Callable[[RunRow], bool]] = {
    "diverged": lambda row: bool(row.diverged),
    "dirty": lambda row: row.dirty,
    "watched": lambda row: row.watched,
    "mine": lambda row: row.mine,
    "elsewhere": lambda row: row.elsewhere,
    "rerun": lambda row: bool(row.rerun_of),
    "failed": lambda row: row.state in FAILED,
}
_AMOUNTS: dict[str, Callable[[RunRow], Any]] = {
    "loss": lambda row: row.loss if _finite(row.loss) else None,
    "attempts": lambda row: row.attempts,
    "duration": lambda row: row.seconds(clock.now()),
    "cost": lambda row: row.cost,
    "age": lambda row: clock.now() - row.created,
}
_COMPARISON = re.compile(r"([\w./-]+)([<>]=?)\$?(.+)")
SORT_KEYS = (*_AMOUNTS, *_FIELDS, "variables")


def all_text(row: RunRow) -> str:
    """What a plain word is looked for in."""
    return " ".join([*(field(row) for field in _FIELDS.values()), row.variables]).lower()


def matcher(query: str, text_of: Callable[[RunRow], str] = all_text) -> Callable[[RunRow], bool]:
    """Any text is a query, since the live filter sees every half-typed one. That keeps each run's text."""
    tests = [(negated, _test(word, text_of)) for negated, word in query_words(query)]
    return lambda row: all(test(row) != negated for negated, test in tests)


def require_answerable(query: str) -> None:
    """For a command, whose empty answer a script would believe."""
    hint = "Every word must hold. Write them like: state:failed,ended LR=3e-4 loss<2 !sweep:old"
    for word in (word.lstrip("!") for word in query.split()):
        key, colon, wanted = word.lower().partition(":")
        is_variable = re.match(r"\w+=", word)
        if not (is_variable or _comparison(word.lower())) and FOREIGN.search(word):
            raise BadInput(f"A filter cannot have {word[:80]!r}.", hint)
        if colon and key.isalpha() and key not in _FIELDS and not wanted.startswith("//"):
            raise BadInput(
                f"A run has no {key!r}.", f"{suggestion(key, _FIELDS)}It has: {', '.join(_FIELDS)}."
            )
        for state in wanted.split(",") if key == "state" else ():
            if not any(each.startswith(state) for each in STATES):
                raise BadInput(f"No run can be {state[:80]!r}.", f"The states are: {', '.join(STATES)}.")


def sorted_by(order: str, rows: Iterable[RunRow]) -> list[RunRow]:
    """By one of SORT_KEYS, a plotted name or a swept variable; `-` reverses. Unknown values come last.

    Ties keep their order.
    """
    rows = list(rows)
    if order == "age":
        return sorted(rows, key=lambda row: -row.created)
    own = {name.lower() for row in rows for name in (*row.metrics, *row.swept)}
    key, backwards = sort_order(order, (*SORT_KEYS, *sorted(own.difference(SORT_KEYS))))
    return ordered(rows, lambda row: sort_value(key, row), backwards)


def sort_value(key: str, row: RunRow) -> Any:
    if key == "state":
        return STATES.index(row.state)
    if key in _FIELDS:
        return natural_key(text) if (text := _FIELDS[key](row)) else None
    if key == "variables":
        return [_in_order(value) for value in row.swept.values()] or None
    if (amount := _amount(key, row)) is not None:
        return 0, amount
    return next((_in_order(value) for name, value in row.env.items() if name.lower() == key), None)


def _in_order(value: str) -> tuple[int, Any]:
    """3e-4 comes before 1e-3."""
    return (1, natural_key(value)) if (number := _number(value)) is None else (0, number)


def _test(word: str, text_of: Callable[[RunRow], str]) -> Callable[[RunRow], bool]:
    if comparison := _comparison(word):
        return comparison
    key, colon, wanted = word.partition(":")
    if colon and key in _FIELDS:
        field, choices = _FIELDS[key], tuple(filter(None, wanted.split(","))) or ("",)
        if key in _BY_PREFIX:
            return lambda row: field(row).lower().startswith(choices)
        return lambda row: any(choice in field(row).lower() for choice in choices if field(row))
    key, equals, wanted = word.partition("=")
    if equals:
        return lambda row: _has_value(row, key, wanted)
    if flag := _FLAGS.get(word):
        return flag
    return lambda row: word in text_of(row)


def _has_value(row: RunRow, key: str, wanted: str) -> bool:
    values = [value.lower() for name, value in row.env.items() if name.lower() == key]
    values += [_FIELDS[key](row).lower()] if key in _FIELDS else []
    choices = {_in_order(choice) for choice in (wanted, *wanted.split(","))}
    return any(not wanted or _in_order(value) in choices for value in values)


def _comparison(word: str) -> Callable[[RunRow], bool] | None:
    if not (found := _COMPARISON.fullmatch(word)):
        return None
    key, holds = found[1], COMPARISONS[found[2]]
    try:
        limit = parse_duration(found[3]) if key in ("duration", "age") else float(found[3])
    except (BadInput, ValueError):
        return None
    return lambda row: (value := _amount(key, row)) is not None and holds(value, limit)


def _amount(key: str, row: RunRow) -> Any:
    if key in _AMOUNTS:
        return _AMOUNTS[key](row)
    values = (value for name, value in (*row.metrics.items(), *row.env.items()) if name.lower() == key)
    return _number(next(values, ""))


def _number(value: Any) -> float | None:
    try:
        return number if math.isfinite(number := float(value)) else None
    except ValueError:
        return None


def _finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)
