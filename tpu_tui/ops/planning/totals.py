"""What a sweep's TPUs cost together, and how many of them quota allows."""

from collections.abc import Sequence

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Tpu, api_of, split_type
from tpu_tui.ops.costs import Price, price
from tpu_tui.ops.monitoring.quotas import look_up
from tpu_tui.ops.records.plan import Task
from tpu_tui.ops.session import Session
from tpu_tui.settings import region_of
from tpu_tui.text import plural


def total_cost(session: Session, tasks: Sequence[Task]) -> str:
    """At the dearest of each TPU's candidates."""
    whole = Price(0.0)
    for specs in (task.creates or (task.watch.spec,) for task in tasks):
        prices = [
            price(session.settings, each.accelerator_type, each.scheduling, each.zone) for each in specs
        ]
        if not (known := [each for each in prices if each]):
            return "Cost in all: unknown."
        dearest = max(known)
        whole = Price(
            whole.per_hour + dearest.per_hour * len(specs[0].node_names), whole.at_most or dearest.at_most
        )
    return f"Cost in all: {whole.phrase} for {plural(len(tasks), 'TPU')}."


def quota_notes(session: Session, tasks: Sequence[Task], fleet: Sequence[Tpu]) -> list[str]:
    if not (new := [task.creates for task in tasks if task.creates]) or api_of(new[0][0].kind) != "tpu":
        return []
    try:
        quotas = look_up(session, fleet)
    except TpuTuiError as error:
        return [f"Quota: unknown. {error.message}"]
    by_zone: dict[str, int] = {}
    by_region: dict[str, int] = {}
    for spec in reversed(new[0]):
        if (room := quotas.room(spec.accelerator_type, spec.scheduling, spec.zone)) is None:
            return []
        size = split_type(spec.accelerator_type)[1] * len(spec.node_names)
        by_zone[spec.zone] = len(new) if room.left is None else room.left // size
        if room.region_limit is not None:
            by_region[region_of(spec.zone)] = max(0, room.region_limit - room.region_used) // size
    fits = sum(
        min(
            by_region.get(region, len(new)),
            sum(n for zone, n in by_zone.items() if region_of(zone) == region),
        )
        for region in set(map(region_of, by_zone))
    )
    if fits >= len(new):
        return [f"Quota: there is room for all {plural(len(new), 'new TPU')}."]
    advice = f" With --parallel {fits}, no run waits for quota." if fits and not tasks[0].watch.queue else ""
    return [
        f"Quota: there is room for about {fits} of the {len(new)} new TPUs. The rest wait for it.{advice}"
    ]
