"""A TPU's sample, watch and cost together: what is filtered, sorted and printed."""

from tpu_tui.fleet import details
from tpu_tui.fleet.select import Use
from tpu_tui.model import Json, Tpu
from tpu_tui.ops.costs import cost
from tpu_tui.remote.telemetry.readings import Activity
from tpu_tui.settings import Settings


def use_of(settings: Settings, tpu: Tpu, activity: Activity | None, watched: bool) -> Use:
    price = cost(settings, tpu)
    per_hour = price.per_hour if price else None
    if activity is None:
        return Use(watched=watched, cost_per_hour=per_hour)
    return Use(activity.run, activity.stalled, activity.duty, activity.idle_seconds, watched, per_hour)


def status_record(settings: Settings, tpu: Tpu, activity: Activity | None, watched: bool) -> Json:
    """Scripts depend on these keys."""
    use, price = use_of(settings, tpu, activity, watched), cost(settings, tpu)
    seen = activity or Activity(0.0)
    return details.record(tpu) | {
        "run": use.run,
        "run_summary": seen.status.summary if use.run else None,
        "run_seconds": _rounded(seen.run_age),
        "command": seen.command or None,
        "last_line": seen.last_line,
        "stalled": use.stalled,
        "duty": _rounded(use.duty),
        "idle_seconds": _rounded(use.idle_seconds),
        "watched": watched,
        "cost_per_hour": use.cost_per_hour,
        "cost_at_most": price.at_most if price else None,
        "sample_error": seen.error or None,
    }


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 1)
