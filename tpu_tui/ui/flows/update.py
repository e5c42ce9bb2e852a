"""From a key to the form for an edit, and on to its job."""

from tpu_tui.cloud.edit import Edit, Editable, why_not_update
from tpu_tui.errors import Gone
from tpu_tui.model import Tpu
from tpu_tui.ops.planning.planner import Options, Planner
from tpu_tui.ops.planning.update import plan_update
from tpu_tui.ops.records.plan import Plan
from tpu_tui.ui.flows.host import Host
from tpu_tui.ui.flows.targets import names_of, usable_targets
from tpu_tui.ui.flows.tpus import TpuFlows
from tpu_tui.ui.screens.update import UpdateForm


async def update(host: Host) -> None:
    session = host.state.session
    tpus = usable_targets(host, why_not_update).members

    def read(tpu: Tpu) -> Editable:
        if (found := session.read(tpu.kind, tpu.ref)) is None:
            raise Gone(tpu.ref)
        return session.source(tpu.kind).editable(found)[0]

    def make_plan(edit: Edit) -> Plan:
        # The plan names whatever this would override, and starting it asks about that a second time.
        return plan_update(Planner(session, Options(force=True)), tpus, edit)

    if tpus and (plan := await host.ask(UpdateForm(f"Update {names_of(tpus)}", tpus, read, make_plan))):
        await TpuFlows(host).start(plan)
