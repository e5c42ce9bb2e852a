"""The flags that say how a run is seen through, for `launch` and `babysit` alike."""

import functools
from typing import Any

import click

from tpu_tui.cli.common import Callback, Duration
from tpu_tui.errors import BadInput
from tpu_tui.ops.records.steps import RunPolicy

_OPTIONS = (
    click.option(
        "--restarts",
        type=click.IntRange(0, 10_000),
        default=0,
        metavar="N",
        help="Restart a failed run this often.",
    ),
    click.option(
        "--when-done",
        type=click.Choice(["keep", "stop", "delete"], case_sensitive=False),
        default="keep",
        help="What becomes of the TPU, once the results are home.",
    ),
    click.option("--max-time", type=Duration(), metavar="12h", help="End the run after this long."),
    click.option("--pull", multiple=True, metavar="PATH", help="Fetch this at the end; repeatable."),
    click.option(
        "--to", default="", metavar="DIR", help="Where --pull puts it. Else tpu-tui-results/NAME-ID."
    ),
    click.option("--interval", type=Duration(), metavar="S", help="Seconds between looks."),
    click.option(
        "--detach", "--async", "detach", is_flag=True, help="Print the job's id, and go on unattended."
    ),
)


def policy_flags(function: Callback) -> Callback:
    """The command gets `policy`, `interval` and `detach`."""

    @functools.wraps(function)
    def with_policy(*given: Any, **flags: Any) -> Any:
        if flags["interval"] == 0:
            raise BadInput("--interval must be above 0.", "Try --interval 30.")
        policy = RunPolicy(*(flags.pop(name) for name in ("restarts", "when_done", "max_time", "pull", "to")))
        return function(*given, policy=policy, **flags)

    decorated: Callback = with_policy
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
