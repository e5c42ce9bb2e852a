"""A TPU's sample, watch, owner and cost together: what is filtered, sorted and printed."""

from tpu_tui.fleet import details
from tpu_tui.fleet.select import Use
from tpu_tui.model import Json, Tpu
from tpu_tui.ops.costs import cost
from tpu_tui.ops.monitoring.owners import Owner
from tpu_tui.remote.telemetry.readings import Activity
from tpu_tui.settings import Settings


def use_of(
    settings: Settings, tpu: Tpu, activity: Activity | None, watched: bool, owner: Owner | None
) -> Use:
    price = cost(settings, tpu)
    rest = (watched, price.per_hour if price else None, *((owner.name, owner.mine) if owner else ("", False)))
    if activity is None:
        return Use(None, False, None, None, *rest)
    return Use(activity.run, activity.stalled, activity.duty, activity.idle_seconds, *rest)


def status_record(settings: Settings, tpu: Tpu, activity: Activity | None, use: Use) -> Json:
    """Scripts depend on these keys."""
    price, seen = cost(settings, tpu), activity or Activity(0.0)
    return details.record(tpu, use.owner) | {
        "run": use.run,
        "run_summary": seen.status.summary if use.run else None,
        "run_seconds": _rounded(seen.run_age),
        "command": seen.command or None,
        "last_line": seen.last_line,
        "stalled": use.stalled,
        "duty": _rounded(use.duty),
        "idle_seconds": _rounded(use.idle_seconds),
        "watched": use.watched,
        "cost_per_hour": use.cost_per_hour,
        "cost_at_most": price.at_most if price else None,
        "sample_error": seen.error or None,
    }


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 1)
