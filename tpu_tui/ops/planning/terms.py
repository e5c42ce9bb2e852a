"""Every term of a run, once. The flags and form fields of `launch` and `babysit` follow from these rows."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tpu_tui.errors import BadInput
from tpu_tui.settings import full_zones
from tpu_tui.text import parse_duration

_MOST_RESTARTS = 10_000


class Term(NamedTuple):
    key: str  # in RunPolicy, which has its default
    help: str
    label: str  # in the form
    shape: str = ""  # what stands for the value in --help
    example: str = ""  # in the form's empty field
    parse: Callable[[str], Any] = str  # raises BadInput
    choices: Mapping[Any, str] = {}  # with the form's words for each; False and True make a switch
    repeated: bool = False  # one flag for each item; in the form, a comma between
    at_launch: bool = True  # else only `babysit` has it
    at_babysit: bool = True
    common: bool = False  # the launch form shows it unasked

    @property
    def flag(self) -> str:
        return f"--{self.key.replace('_', '-')}"


def is_count(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10


def _restarts(text: str) -> int:
    if not is_count(text) or int(text) > _MOST_RESTARTS:
        raise BadInput(f"{text!r} is not a number of restarts.", f"Give 0 to {_MOST_RESTARTS}.")
    return int(text)


def _dollars(text: str) -> float:
    amount = re.fullmatch(r"\$?([0-9]{1,9}|[0-9]{1,3}(,[0-9]{3}){1,2}|(?=\.))(\.[0-9]{1,9})?", text.strip())
    if not amount or not (dollars := float(amount[0].lstrip("$").replace(",", "") or 0)):
        raise BadInput(f"{text!r} is not an amount above 0.", "Write it in dollars, like 250 or 12.50.")
    return dollars


TERMS = (
    Term(
        "restarts",
        "Restart a failed run this often.",
        "Restarts",
        "N",
        "0; how often a failed run is started again",
        _restarts,
    ),
    Term(
        "when_done",
        "What becomes of the TPU, once the results are home.",
        "When done",
        choices={
            "keep": "keep the TPU, which goes on being billed",
            "stop": "stop the TPU",
            "delete": "delete the TPU, once the results are home",
        },
        common=True,
    ),
    Term(
        "pull",
        "Fetch this at the end; repeatable.",
        "Bring home",
        "PATH",
        "paths on the workers, such as out; a comma between",
        repeated=True,
        common=True,
    ),
    Term(
        "to",
        "Where --pull puts it. Else tpu-tui-results/NAME-ID.",
        "To",
        "DIR",
        "a folder here; else tpu-tui-results/NAME-ID",
    ),
    Term(
        "max_time",
        "End the run after this long.",
        "Max time",
        "12h",
        "12h; by default no limit",
        parse_duration,
    ),
    Term(
        "max_cost",
        "End the run, or the whole sweep, at this estimated cost.",
        "Max cost",
        "DOLLARS",
        "dollars, for a sweep in all; by default no limit",
        _dollars,
    ),
    Term(
        "stall_timeout",
        "A log that is silent this long is a failed attempt.",
        "Stall timeout",
        "30m",
        "30m; a log that is silent this long has failed",
        parse_duration,
    ),
    Term(
        "idle_timeout",
        "Apply --when-done only after this long idle.",
        "Idle timeout",
        "2h",
        "2h; stop or delete only after this long idle",
        parse_duration,
    ),
    Term(
        "checkpoints",
        "Give the run a TPU_CHECKPOINT_DIR of its own here; a bucket for each region.",
        "Checkpoints",
        "gs://B/P",
        "gs://bucket/path, one for each region; a comma between",
        repeated=True,
        at_babysit=False,
    ),
    Term(
        "cross_region",
        "Allow a zone outside the region of the run's checkpoints.",
        "Regions",
        choices={False: "only that of its checkpoints", True: "any, though that traffic is billed"},
    ),
    Term(
        "fallback_zones",
        "Where else it may come back.",
        "Other zones",
        "ZONES",
        "where else it may come back, such as euw4a,usc1a",
        full_zones,
        at_launch=False,
    ),
)
LAUNCH_TERMS = tuple(term for term in TERMS if term.at_launch)
BABYSIT_TERMS = tuple(term for term in TERMS if term.at_babysit)
