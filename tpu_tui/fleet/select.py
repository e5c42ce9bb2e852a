"""Choosing TPUs by name or filter, and ordering them."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

from tpu_tui.errors import BadInput
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import KIND_WORDS, Tpu
from tpu_tui.settings import full_zone
from tpu_tui.text import natural_key, parse_duration, shell_word, suggestion

# From what the user typed to the TPUs that they mean, or an error: never a guess.


LONGEST_PATTERN = 256  # a zone and a name fit twice over, and a long glob is slow to compile


class NoSuchTpu(BadInput):
    pass


def split_pattern(pattern: str) -> tuple[str, str]:
    """The zone, empty if there is none, and the rest."""
    if len(pattern) > LONGEST_PATTERN:
        message = f"The name or glob {pattern[:20]!r}... is over {LONGEST_PATTERN} characters."
        raise BadInput(message, "Give each TPU as an argument of its own.")
    if path := re.fullmatch(r"(?:.*/)?projects/([^/]+)/(?:locations|zones)/([^/]+)/[^/]+/([^/]+)", pattern):
        hint = f"Write it as: {path[2]}/{path[3]} --project={path[1]}"
        raise BadInput(f"{pattern!r} is a resource's full name.", hint)
    zone, slash, name = pattern.rpartition("/")
    return full_zone(zone) if slash and zone != "*" else "", name


def is_glob(name: str) -> bool:
    return any(character in name for character in "*?[")


def fits(tpu: Tpu, pattern: str) -> bool:
    """Whether the pattern could mean this TPU, as a name, a glob or an index."""
    zone, name = split_pattern(pattern)
    if zone and tpu.zone != zone:
        return False
    if is_glob(name):
        return fnmatchcase(tpu.name, name)
    index = re.search(r"[0-9]+$", tpu.name)
    return bool(name) and name in (tpu.name, tpu.queued_resource, *tpu.node_names, index and index[0])


def select(snapshot: Snapshot, patterns: Sequence[str]) -> list[Tpu]:
    return list(dict.fromkeys(tpu for pattern in patterns for tpu in _select_one(snapshot, pattern)))


def _select_one(snapshot: Snapshot, pattern: str) -> list[Tpu]:
    name = split_pattern(pattern)[1]
    found = [tpu for tpu in snapshot.tpus if fits(tpu, pattern)]
    found.sort(key=lambda tpu: (natural_key(tpu.name), tpu.zone))
    if not found:
        near = suggestion(name, (tpu.name for tpu in snapshot.tpus))
        raise NoSuchTpu(f"No TPU matches {pattern!r}.", f"{near}See what exists: tpu-tui list")
    if is_glob(name):
        return found
    exact = [tpu for tpu in found if tpu.name == name]
    slices = [tpu for tpu in found if tpu.queued_resource == name]
    if not exact and len({tpu.zone for tpu in slices}) == 1:
        return slices  # a queued resource's name stands for all of its nodes
    found = exact or found
    if len(found) > 1 and len({tpu.ref for tpu in found}) == 1:
        sweep = " or, if the queued resource is dead, run: tpu-tui sweep"
        hint = f"Choose its row in the app{sweep if any(tpu.is_request for tpu in found) else '.'}"
        kinds = " and a ".join(KIND_WORDS[tpu.kind] for tpu in found)
        raise BadInput(f"{found[0].ref} is both a {kinds}.", hint)
    if len(found) > 1:
        names = ", ".join(str(tpu.ref) for tpu in found)
        raise BadInput(f"{pattern!r} fits several TPUs: {names}.", "Name one of them as ZONE/NAME.")
    return found


# The filter language of `/` and `--filter`, in which every word must hold, and the orders of rows.


class Use(NamedTuple):
    """What the app and `status` know about a TPU beyond its listing. Unknown is None."""

    run: str | None = None
    stalled: bool = False
    duty: float | None = None
    idle_seconds: float | None = None
    watched: bool = False
    cost_per_hour: float | None = None
    owner: str = ""
    mine: bool = False


T = TypeVar("T")
UseOf = Callable[[Tpu], Use]

_FIELDS: dict[str, Callable[[Tpu], str]] = {
    "name": lambda tpu: tpu.name,
    "zone": lambda tpu: tpu.zone,
    "type": lambda tpu: tpu.accelerator_type,
    "state": lambda tpu: tpu.state,
    "health": lambda tpu: _health(tpu),
    "scheduling": lambda tpu: tpu.scheduling,
    "runtime": lambda tpu: tpu.runtime_version,
    "kind": lambda tpu: tpu.kind,
}
_GCLOUD_FIELDS = {"acceleratortype": "type", "runtimeversion": "runtime"}
# These match from the start, or else `health:healthy` would find the unhealthy.
_BY_PREFIX = ("state", "health", "zone", "scheduling", "kind")
_FLAGS: dict[str, Callable[[Use], bool]] = {
    "idle": lambda use: use.idle_seconds is not None,
    "stalled": lambda use: use.stalled,
    "watched": lambda use: use.watched,
}
_AMOUNTS: dict[str, Callable[[Use], float | None]] = {
    "duty": lambda use: use.duty,
    "idle": lambda use: use.idle_seconds,
    "cost": lambda use: use.cost_per_hour,
}
_MINE = ("mine", "is:mine")
COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_RUN_ORDER = ("failed", "lost", "ended", "running", "killed", "replaced", "finished")
# gcloud's operators and globs. No name or label can hold them, so they would find nothing, or with ! all.
FOREIGN = re.compile(r"""[<>~()*?"'\[]|!=|^-[\w.]+[:=]|^is:|^(OR|NOT)$""")
SORT_KEYS = (*_FIELDS, "age", "run", "owner", *_AMOUNTS)


def matcher(query: str, use_of: UseOf | None = None) -> Callable[[Tpu], bool]:
    """Any text is a query, since the live filter sees every half-typed one.

    With `use_of`, words such as `idle`, `run:failed` and `mine` find TPUs by their use.
    """
    tests = [(negated, _either_test(word, use_of)) for negated, word in query_words(query)]
    return lambda tpu: all(test(tpu) != negated for negated, test in tests)


def query_words(query: str) -> list[tuple[bool, str]]:
    """Whether each word is negated, and the word in lower case."""
    words = [word.lower() for word in query.split() if word.lstrip("!") and word != "AND"]
    return [(word.startswith("!"), word.lstrip("!")) for word in words]


def require_answerable(query: str, *, knows_use: bool) -> None:
    """For a command, whose empty answer a script would believe."""
    for word in (word.lstrip("!") for word in query.split()):
        if not _use_test(word.lower()):
            if FOREIGN.search(word) and word.lower() not in _MINE:
                hint = "Every word must hold. Write them like: state:ready,creating zone:eu !team=ml"
                raise BadInput(f"A filter cannot have {word[:80]!r}.", hint)
        elif not knows_use:
            hint = f"Run: tpu-tui status --filter {shell_word(query)}"
            if word.isalpha():
                hint += f"\nFor the names that hold this word, write name:{word}."
            elif word.startswith("run:"):
                hint += f"\nFor a label, write {word.replace(':', '=', 1)}."
            raise BadInput(f"list sees no workers, jobs or prices, so it cannot know {word!r}.", hint)


def depends_on_use(query: str) -> bool:
    """Whether a new sample can change what the query finds."""
    return without_use(query).split() != query.split()


def without_use(query: str) -> str:
    """The words that the listing alone decides. A TPU that they rule out need not be sampled."""
    words = [(word, word.lower().lstrip("!")) for word in query.split()]
    return " ".join(word for word, bare in words if not (_use_test(bare) or _owner_test(bare)))


def sorted_by(order: str, tpus: Iterable[Tpu], use_of: UseOf) -> list[Tpu]:
    """By one of SORT_KEYS, reversed by a leading `-` or `~`. Unknown values come last either way."""
    key, backwards = sort_order(order)
    by_name = sorted(tpus, key=lambda tpu: (natural_key(tpu.name), tpu.zone))
    return ordered(by_name, lambda tpu: _sort_value(key, tpu, use_of), backwards)


def ordered(rows: Iterable[T], value_of: Callable[[T], Any], backwards: bool) -> list[T]:
    values = [(value_of(row), row) for row in rows]
    known = sorted((pair for pair in values if pair[0] is not None), key=lambda p: p[0], reverse=backwards)
    return [row for _, row in known] + [row for value, row in values if value is None]


def sort_order(order: str, keys: Sequence[str] = SORT_KEYS) -> tuple[str, bool]:
    """The key, and whether it is reversed."""
    spelled = order.strip().lower()
    key = spelled.lstrip("-~")
    key = {"cost_per_hour": "cost", "idle_seconds": "idle", "accelerator_type": "type"}.get(key, key)
    if key not in keys:
        hint = f"{suggestion(key, keys)}The keys are: {', '.join(keys)}."
        raise BadInput(f"Cannot sort by {order!r}.", hint)
    return key, spelled.startswith(("-", "~"))


def _sort_value(key: str, tpu: Tpu, use_of: UseOf) -> Any:
    if key in _FIELDS:
        return natural_key(_FIELDS[key](tpu))
    if key == "age":
        return None if tpu.created is None else -tpu.created
    if key == "owner":
        return use_of(tpu).owner or None
    if key == "run":
        run = use_of(tpu).run
        return _RUN_ORDER.index(run) if run in _RUN_ORDER else None
    return _AMOUNTS[key](use_of(tpu))


def _either_test(word: str, use_of: UseOf | None) -> Callable[[Tpu], bool]:
    """A word that is about use still finds the names and labels that spell it."""
    by_listing, by_use = _test(word), _use_test(word) or _owner_test(word)
    if use_of is None or by_use is None:
        return by_listing
    if word in _MINE:  # or another person's `minerva` would be among the user's own
        return lambda tpu: by_use(use_of(tpu))
    return lambda tpu: by_use(use_of(tpu)) or by_listing(tpu)


def _owner_test(word: str) -> Callable[[Use], bool] | None:
    """From the start, or else `owner:ana` would find Diana's."""
    if word in _MINE:
        return lambda use: use.mine
    if not word.startswith("owner:"):
        return None
    choices = tuple(filter(None, word.removeprefix("owner:").split(","))) or ("",)
    return lambda use: bool(use.owner) and use.owner.lower().startswith(choices)


def _use_test(word: str) -> Callable[[Use], bool] | None:
    if flag := _FLAGS.get(word.removeprefix("is:")):
        return flag
    if word.startswith("run:"):
        choices = tuple(filter(None, word.removeprefix("run:").split(","))) or ("",)
        return lambda use: any(state.startswith(choices) for state in _run_words(use))
    if found := re.fullmatch(r"(duty|idle|cost)([<>]=?)\$?([0-9][0-9.dhms]*)%?", word):
        amount, holds = _AMOUNTS[found[1]], COMPARISONS[found[2]]
        try:
            limit = parse_duration(found[3]) if found[1] == "idle" else float(found[3])
        except (BadInput, ValueError):
            return None
        return lambda use: (value := amount(use)) is not None and holds(value, limit)
    return None


def _run_words(use: Use) -> tuple[str, ...]:
    if use.run == "lost":
        return "lost", "failed"
    if use.stalled:
        return "running", "stalled"
    return (use.run,) if use.run else ()


def _test(word: str) -> Callable[[Tpu], bool]:
    if equality := _equality_test(word):
        return equality
    key, colon, wanted = word.partition(":")
    key = _GCLOUD_FIELDS.get(key, key)
    if colon and key in _FIELDS:
        field, choices = _FIELDS[key], tuple(filter(None, wanted.split(","))) or ("",)
        if key in _BY_PREFIX:
            return lambda tpu: field(tpu).lower().startswith(choices)
        return lambda tpu: any(choice in field(tpu).lower() for choice in choices)
    if colon and key == "label":
        return _label_test(wanted)
    if colon or "=" in word:
        return _label_test(word.removeprefix("labels.").replace(":", "=", 1))
    return lambda tpu: word in _all_text(tpu)


def _equality_test(word: str) -> Callable[[Tpu], bool] | None:
    """gcloud's `state=READY`. It still finds a label that spells it."""
    key, equals, wanted = word.partition("=")
    field = _FIELDS.get(_GCLOUD_FIELDS.get(key, key))
    if not (equals and field):
        return None
    by_label = _label_test(word)
    return lambda tpu: field(tpu).lower() == wanted or by_label(tpu)


def _label_test(text: str) -> Callable[[Tpu], bool]:
    key, _, value = text.partition("=")
    return lambda tpu: key in tpu.labels and value in ("", tpu.labels[key].lower())


def _health(tpu: Tpu) -> str:
    return "unhealthy_timeout" if tpu.health == "TIMEOUT" else tpu.health or "none"


def _all_text(tpu: Tpu) -> str:
    addresses = (address for worker in tpu.workers for address in (worker.internal_ip, worker.external_ip))
    words = (tpu.name, tpu.zone, tpu.accelerator_type, tpu.state, tpu.scheduling, tpu.runtime_version)
    return " ".join((*words, tpu.health or "", *tpu.labels, *tpu.labels.values(), *addresses)).lower()
