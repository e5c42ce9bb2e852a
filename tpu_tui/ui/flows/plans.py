"""What every flow that makes a plan shares: showing it, starting it, and cancelling its job."""

from collections.abc import Callable
from functools import partial

from tpu_tui.errors import Refused
from tpu_tui.ops.monitoring import quotas
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.new_tpu import unused_name, with_default_zone
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.records.journal import Job, Progress
from tpu_tui.ops.records.plan import Plan
from tpu_tui.ops.session import Session
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.failures import explained
from tpu_tui.ui.flows.host import ActionScreen
from tpu_tui.ui.flows.standing import standing_of
from tpu_tui.ui.screens.confirm import Confirm
from tpu_tui.ui.screens.create import CreateForm, PlanLaunch
from tpu_tui.ui.screens.dialogs import Question


class PlanFlows:
    def __init__(self, host: ActionScreen) -> None:
        self._host = host
        self._ask = host.ask
        self._standing = partial(standing_of, host)

    @property
    def _session(self) -> Session:
        return self._host.state.session

    def _dialog(self, verb: str, make_plan: Callable[[], Plan], *, danger: bool = False) -> Confirm:
        return Confirm(verb, make_plan, danger=danger, standing=self._standing)

    async def _create_forms(self) -> Callable[[PlanLaunch | None], CreateForm]:
        """What makes the form for a new TPU, with a free name and the likeliest zone."""
        host, session = self._host, self._session
        try:
            name = await in_thread(lambda: unused_name(session, host.fleet.all))
        except (Refused, OSError) as error:
            name = ""
            host.say(str(explained(error)), "warning")
        zone = await in_thread(lambda: with_default_zone(session, CreateOptions()).zone)
        if not zone and (viewed := host.viewed):
            zone = viewed.zone
        planner = await in_thread(lambda: Planner(session))
        look_up = partial(quotas.look_up, session, host.state.snapshot.tpus)
        return partial(CreateForm, planner, name, zone, look_up, self._standing)

    async def _start(self, plan: Plan, start: Callable[[], Job] | None = None) -> bool:
        overrides = "\n\n".join(override for task in plan.tasks for override in task.overrides)
        if overrides and not await self._ask(Question(f"{plan.title} all the same?", overrides, "Override")):
            return False
        await in_thread(start or partial(self._session.jobs.start, plan))
        self._host.fleet.marks.clear()
        self._host.refresh_soon()
        return True

    async def _cancel(self, job: Job, progress: Progress | None) -> None:
        await in_thread(lambda: self._session.jobs.cancel(job, progress))
        self._host.refresh_soon()
