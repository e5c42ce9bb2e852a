"""The flags that say how a run is seen through, for `launch` and `babysit` alike."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import click

from tpu_tui.cli.common import DURATION, Callback, Parsed
from tpu_tui.errors import BadInput
from tpu_tui.ops.planning.terms import Term
from tpu_tui.ops.records.steps import RunPolicy

_OPTIONS = (
    click.option("--interval", type=DURATION, metavar="S", help="Seconds between looks."),
    click.option(
        "--detach", "--async", "detach", is_flag=True, help="Print the job's id, and go on unattended."
    ),
)


def policy_flags(terms: Sequence[Term]) -> Callable[[Callback], Callback]:
    """The command gets `policy`, `interval` and `detach`."""

    def decorate(function: Callback) -> Callback:
        @functools.wraps(function)
        def with_policy(*given: Any, **flags: Any) -> Any:
            if flags["interval"] == 0:
                raise BadInput("--interval must be above 0.", "Try --interval 30.")
            chosen = {term.key: value for term in terms if (value := flags.pop(term.key)) is not None}
            return function(*given, policy=RunPolicy(**chosen), **flags)

        decorated: Callback = with_policy
        for option in reversed([*map(_option, terms), *_OPTIONS]):
            decorated = option(decorated)
        return decorated

    return decorate


def _option(term: Term) -> Callable[[Callback], Callback]:
    kind = click.Choice(list(term.choices), case_sensitive=False) if term.choices else Parsed(term.parse)
    return click.option(
        term.flag, type=kind, multiple=term.repeated, metavar=term.shape or None, help=term.help
    )
