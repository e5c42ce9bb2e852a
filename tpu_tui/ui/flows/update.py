"""From a key to the form for an edit, and on to its job."""

from tpu_tui.cloud.edit import Edit, Editable, why_not_update
from tpu_tui.errors import Gone
from tpu_tui.model import Tpu
from tpu_tui.ops.planning.planner import Options, Planner
from tpu_tui.ops.planning.update import plan_update
from tpu_tui.ops.records.plan import Plan
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.flows.targets import names_of, usable_targets
from tpu_tui.ui.flows.tpus import TpuFlows
from tpu_tui.ui.screens.update import UpdateForm


class UpdateFlow(TpuFlows):
    async def update(self) -> None:
        tpus = usable_targets(self._host, why_not_update).members

        def make_plan(edit: Edit) -> Plan:
            # The plan names whatever this would override, and starting it asks about that a second time.
            return plan_update(Planner(self._session, Options(force=True)), tpus, edit)

        if not tpus:
            return
        each = await in_thread(lambda: [set(self._session.source(tpu.kind).editable_parts) for tpu in tpus])
        parts = set.intersection(*each)
        form = UpdateForm(f"Update {names_of(tpus)}", tpus, self._read, make_plan, self._standing, parts)
        if plan := await self._ask(form):
            await self._start(plan)

    def _read(self, tpu: Tpu) -> Editable:
        if (found := self._session.read(tpu.kind, tpu.ref)) is None:
            raise Gone(tpu.ref)
        return next(iter(self._session.source(tpu.kind).editable(found)), Editable({}, {}))
