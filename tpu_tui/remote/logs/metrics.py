"""What one line of a trainer's log says: values, the step, and the time left. Lines are in lower case."""

import re
from functools import cache
from typing import NamedTuple

DEFAULT_NAMES = ("loss",)

# Values.


_EVAL = r"(?:e?val|valid|(?:valid|evalu)at(?:e|ion|ing)|test(?:ing)?)"
_NUMBER = (
    r"[-+]?(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])(?:\.[0-9]+)?"  # with thousands marked
    r"|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf(?:inity)?)"
)
_SCALES = {"k": 1e3, "m": 1e6, "b": 1e9}
_VALUE = re.compile(
    r"""(?:[_/]step|[_/ ]train)?\\?["']?(?:\s*[:=]\s*|\s+(?:(?:is|became) (?=nan|inf))?)"""
    r"""(?:["']|[a-z][\w.]{0,20}\()?\[{0,2}\s?"""  # quoted, or printed as tensor(2.3) or Array([2.3, ...])
    rf"((?>{_NUMBER}))(?:([kmb])|m?s|[gm]i?b)?(?!\w|\.[0-9])",
    re.ASCII,
)
_BEFORE_NAME = re.compile(r"(?:((?<![\w/.-])(?!nan |inf )[a-z]+) +|([\w/.-]+))$")
_TRAINING = re.compile(r"train(?:ing)?")
_JOINED = re.compile(r"(?:(?:train(?:ing)?|learning|total|avg|mean|running|batch|step)[_/.-])+|train/\w+")
_EVAL_WORD = re.compile(rf"{_EVAL}|dev")
_EVAL_NAME = re.compile(rf"{_EVAL}[ _/.-](.+)")
_EVAL_SCOPE = re.compile(
    rf"(?<![\w/-])(?:{_EVAL}|evaler|evaluator|sanity)(?![\w/-])(?<!test(?=\.py))|collection=\S*(?:val|test)"
)
_NOT_A_STEPS_VALUE = {"final", "best", "min", "max", "lowest", "target", "initial", "expected", "previous"}
_SUPPOSING = {"if", "when", "whether", "unless", "until", "param"}
_MOST_MENTIONS = 100  # of a name in one line
_SUMMARY = re.compile(r"train_runtime|\[hyperparameters\]|namespace\(")


class Value(NamedTuple):
    number: float  # it can be nan or infinite
    spelling: str  # the word before the name, as in `train loss` or `lm loss`; mostly empty

    @property
    def rank(self) -> int:
        """Higher for the likelier value of a training step."""
        return 2 if not self.spelling else 1 if _TRAINING.fullmatch(self.spelling) else 0


def is_evaluation(name: str) -> bool:
    return _EVAL_NAME.fullmatch(name.lower()) is not None


def is_remark(line: str) -> bool:
    """Such as `loss is nan, stopping`, and not a row of figures."""
    return " is " in line or " became " in line or not re.search(r"[0-9]\.[0-9]", line)


def about_evaluation(line: str) -> bool:
    return ("val" in line or "test" in line or "sanity" in line) and _EVAL_SCOPE.search(line) is not None


def value_in(line: str, name: str) -> Value | None:
    """A training step's value, unless the name is one such as `val_loss`."""
    word, of_evaluation = _parts(name)
    best, start = None, line.find(word)
    for _ in range(_MOST_MENTIONS):
        if start < 0:
            break
        if found := _VALUE.match(line, start + len(word)):
            spelling = (_evaluation_spelling if of_evaluation else _training_spelling)(line, start, word)
            if spelling is not None:
                value = Value(float(found[1].replace(",", "")) * _SCALES.get(found[2], 1), spelling)
                best = value if best is None or value.rank > best.rank else best
        start = line.find(word, start + 1)
    return best if best and not _SUMMARY.search(line) else None


@cache
def _parts(name: str) -> tuple[str, bool]:
    found = _EVAL_NAME.fullmatch(name.lower())
    return (found[1], True) if found else (name.lower(), False)


def _before(line: str, start: int) -> tuple[str, str]:
    """The word before a name: either apart from it, or joined to it."""
    if line[max(0, start - 2) : start].strip(" ,|(") == "":
        return "", ""
    found = _BEFORE_NAME.search(line, max(0, start - 40), start)
    return (found[1] or "", found[2] or "") if found else ("", "")


def _training_spelling(line: str, start: int, word: str) -> str | None:
    apart, joined = _before(line, start)
    if joined:
        if not _JOINED.fullmatch(joined):
            return None
        apart = _before(line, start - len(joined))[0]
    if _EVAL_WORD.fullmatch(apart) or apart in _NOT_A_STEPS_VALUE or apart in _SUPPOSING:
        return None
    spelling = joined.rstrip("_/.-") or apart
    return None if _in_evaluation(line, start, word) and not _TRAINING.match(spelling) else spelling


def _evaluation_spelling(line: str, start: int, word: str) -> str | None:
    apart, joined = _before(line, start)
    if joined:
        is_its_own = _EVAL_WORD.fullmatch(joined[:-1].removeprefix("_"))
        return "" if is_its_own and _before(line, start - len(joined))[0] not in _NOT_A_STEPS_VALUE else None
    if _EVAL_WORD.fullmatch(apart):
        return "" if _before(line, start - len(apart) - 1)[0] not in _NOT_A_STEPS_VALUE else None
    is_partial = apart == "running" or _TRAINING.match(apart) or _TQDM.search(line)
    return apart if _in_evaluation(line, start, word) and not is_partial else None


def _in_evaluation(line: str, start: int, word: str) -> bool:
    """`eval step 3, loss 2` is. In `val loss 3, loss 2`, the first word is about the first value only."""
    return about_evaluation(line[:start]) and any(
        not line.startswith(f" {word}", found.end()) for found in _EVAL_SCOPE.finditer(line, 0, start)
    )


# How far a run has got.


_COUNT = r"(?>[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]{1,12}(?:\.[0-9]+)?[km]|[0-9]{1,12})"
_ROUNDED = r"[0-9]{1,12}(?:\.[0-9]+)?[km]?"  # as tqdm's unit_scale prints it
_CLOCK = r"(?:[0-9]{1,4} days?, )?[0-9]{1,5}(?::[0-9]{2}){1,2}"
_UNIT = r"(?:d(?:ays?)?|h(?:ours?|rs?)?|m(?:in)?|s(?:ec)?)(?![a-z/])"
_DURATION = rf"({_CLOCK}|(?:[0-9]{{1,9}}(?:\.[0-9]+)? ?{_UNIT} ?){{1,4}})"
_AFTER_WORD = rf"""\\?["']?[\s:=#.(\["']*({_COUNT})(?:\s*(?:/|of)\s*({_COUNT}))?(?![\w%]|\.[0-9])"""
_START = r"(?<![\w/.-])(?<!per )"
_STEP = re.compile(
    rf"{_START}(?:(?:global|train|training|trainer)[_/]){{0,2}}"
    rf"(?:step_i|step|steps(?=:? ?[0-9]+/)|iter|iteration|itr|update){_AFTER_WORD}"
)
_BATCH = re.compile(rf"{_START}batch{_AFTER_WORD}")
_EPOCH = re.compile(
    rf"{_START}(?:epoch(?:\(train\))?|train(?=: [0-9]+ \[))"
    r"""["']?[\s:=#.(\["']*((?>[0-9]{1,9}(?:\.[0-9]+)?))(?![\w%])(?:\s*/\s*[0-9]+)?"""
)
_CLU = re.compile(r"(?:\.py:[0-9]+\] |absl:)\[([0-9]{1,12})\] ")
_TQDM = re.compile(rf"(?<![\w.])({_ROUNDED})(?:/({_ROUNDED})|it) \[[0-9:]+(?:<(?:({_CLOCK})|\?))?,")
_TQDM_LOGGED = re.compile(rf"progress on:.* ({_ROUNDED})it/({_ROUNDED})it ")
_KERAS = re.compile(
    r" *([0-9]{1,12})/(?:([0-9]{1,12})|unknown)(?: ━+ (?:([0-9:s]+) )?| \[[=>.]+\]| - | [0-9]+s )"
)
_FRACTION = re.compile(r"(?<![\w/.:-])([0-9]{1,12}) ?/ *([0-9]{1,12})(?![\w/.:-]| [0-9]{2}:)")
_LABEL = re.compile(r"[a-z](?<!train)(?<!training)(?<!progress)[ :=]*$")
_ETA = re.compile(
    rf"(?<![\w/.-])(?:eta|remaining(?: time)?|time left)[\s:=]+{_DURATION}|{_DURATION} ?(?:left|remaining)"
)
_TOTAL = re.compile(
    r"(?<![\w/.-])(?:config param steps|(?:max|total|num_train|total optimization)[_ ](?:steps|iters))"
    rf"""["']?\s*[:= ]\s*({_COUNT})(?![\w.])"""
)
_OTHER_BAR = re.compile(r"(?!.*(?:train|epoch|step|iter))[^%|]*[a-z][^%|]*: +[0-9]")
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


class Count(NamedTuple):
    step: int
    total: int | None = None
    is_bar: bool = False
    seconds_left: float | None = None
    before_epoch: bool = False  # it comes before the epoch in its line, so it does not count within it


def epoch_in(line: str) -> float | None:
    found = _EPOCH.search(line) if "epoch" in line or "train: " in line else None
    return float(found[1]) if found else None


def total_in(line: str) -> int | None:
    """From a trainer's settings."""
    found = _TOTAL.search(line) if "steps" in line or "iters" in line else None
    return _whole(found[1]) or None if found else None


def seconds_left_in(line: str) -> float | None:
    found = _ETA.search(line) if "eta" in line or "left" in line or "remaining" in line else None
    return _seconds(found[1] or found[2]) if found else None


def count_in(line: str, *, has_values: bool) -> Count | None:
    """A line without values must be plainly about steps: loading and saving have bars too."""
    bar, left = _bar(line), seconds_left_in(line)
    if found := _STEP.search(line) or _CLU.search(line):
        if "step" not in found[0]:  # iterations may be parts of a step
            found = _STEP.search(line, found.end()) or found
        step = _whole(found[1])
        if bar and abs(bar.step - step) <= 1:
            return bar._replace(step=step)
        total = _whole(found[2]) if found.lastindex == 2 else None
        return Count(step, total, bar is not None, None if bar else left, "epoch" in line[found.end() :])
    if bar:
        is_other = _OTHER_BAR.match(line[:200]) if "progress on:" not in line else "on:train" not in line
        return bar._replace(seconds_left=left or bar.seconds_left) if has_values or not is_other else None
    if has_values or left is not None or "━" in line or "─" in line:
        return _unnamed_count(_EPOCH.sub("|", line) if "epoch" in line else line, left)
    return None


def _unnamed_count(line: str, left: float | None) -> Count | None:
    """`batch 20`, or `[20/500]`. A fraction after another word, as in `correct 45/64`, is none."""
    fractions = (each for each in _FRACTION.finditer(line) if not _LABEL.search(line[: each.start()][-20:]))
    for found in (_BATCH.search(line), *fractions):
        if found and (not found[2] or _whole(found[1]) <= _whole(found[2])):
            return Count(_whole(found[1]), _whole(found[2]) if found[2] else None, False, left)
    return None


def _bar(line: str) -> Count | None:
    if "/" not in line and "it [" not in line:
        return None
    if not (
        found := _TQDM_LOGGED.search(line) or (" [" in line and _TQDM.search(line)) or _KERAS.match(line)
    ):
        return None
    step, total, left = found[1], found[2], found[3] if found.re is not _TQDM_LOGGED else None
    if not total:
        return Count(_whole(step), is_bar=True)
    is_done = step == total  # then Keras gives the time taken
    return Count(_whole(step), _whole(total), True, _seconds(left) if left and not is_done else None)


def _whole(text: str) -> int:
    return round(float(text.replace(",", "").rstrip("km")) * _SCALES.get(text[-1], 1))


def _seconds(text: str) -> float:
    rest, clock = text, 0.0
    if found := re.search(r"[0-9]+(?::[0-9]+)+", text):
        rest = text[: found.start()]
        for part in found[0].split(":"):
            clock = clock * 60 + int(part)
    return clock + sum(float(n) * _UNIT_SECONDS[unit] for n, unit in re.findall(r"([0-9.]+) ?([dhms])", rest))
