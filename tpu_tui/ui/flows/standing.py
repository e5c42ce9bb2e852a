"""What the table knows of a plan's TPUs, for the dialog that shows the plan."""

from tpu_tui.model import Tpu
from tpu_tui.ops.costs import Price, price
from tpu_tui.ops.records.plan import Task
from tpu_tui.ops.records.steps import Create, Power
from tpu_tui.ui.flows.action import no_workers
from tpu_tui.ui.flows.host import ActionScreen
from tpu_tui.ui.screens.plan_view import RowFacts
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.widgets.doing import idle_span
from tpu_tui.ui.widgets.looks import state_span


def standing_of(host: ActionScreen, task: Task) -> RowFacts:
    state, names = host.state, {task.ref, *task.claims}
    rows = [tpu for tpu in host.fleet.all if tpu.ref in names]
    holds = [held for tpu in rows if (held := state.holder(tpu)) and held.alive]
    runs = [run for tpu in rows if (run := _run(state, tpu))]
    lock = None
    if holds:
        lock = Span(f"◆ {holds[0].holder}" + (f": {holds[0].note}" if holds[0].note else ""), "violet")
    run = min(runs, key=lambda span: span.tone == "muted", default=None)  # of slices, one that has news
    return RowFacts(state_span(rows[0].state) if rows else None, run, lock, _bill(host, task))


def _run(state: FleetState, tpu: Tpu) -> Span | None:
    sample = state.activity_of(tpu)
    if sample and sample.run:
        tone = "bad" if sample.failed else "good" if sample.run == "running" else "muted"
        return Span(sample.status.summary, tone)
    if sample and sample.duty and sample.idle_since is None:
        return Span(f"chips {sample.duty:.0f}% busy", "good")
    if no_workers(tpu):
        return None
    return idle_span(sample) or Span("use not known", "muted")


def _bill(host: ActionScreen, task: Task) -> Price | None:
    settings = host.state.session.settings
    for step in task.steps:
        if isinstance(step, Create):
            spec = step.specs[0]
            one = price(settings, spec.accelerator_type, spec.scheduling, spec.zone)
            return one._replace(per_hour=one.per_hour * len(spec.node_names)) if one else None
        if isinstance(step, Power) and step.on:
            for tpu in host.fleet.all:
                if tpu.ref == task.ref:
                    return price(settings, tpu.accelerator_type, tpu.scheduling, tpu.zone)
    return None
