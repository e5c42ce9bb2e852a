"""What the app does with runs: looking into them, repeating them and ending them."""

import shlex
from collections.abc import Sequence
from functools import partial

from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.ledger.cancelling import plan_cancel
from tpu_tui.ops.ledger.rows import FAILED, RunRow
from tpu_tui.ops.planning.planner import Options, Planner
from tpu_tui.ops.planning.rerun import Rerun, plan_rerun
from tpu_tui.ops.records.plan import Plan
from tpu_tui.ops.records.runs import Runs
from tpu_tui.remote.deploys.recipes import MASK
from tpu_tui.text import natural_key, plural
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.flows.logs import LogFlows
from tpu_tui.ui.flows.plans import PlanFlows, raise_any
from tpu_tui.ui.screens.deploy import variables_entry, variables_in
from tpu_tui.ui.screens.dialogs import Choice, Prompt, Question
from tpu_tui.ui.screens.runs import CurveSheet, RunSheet
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.runs import RunsState
from tpu_tui.ui.widgets.run_view import attempt_spans


class RunFlows(PlanFlows):
    @property
    def _state(self) -> RunsState:
        assert self._host.state.runs  # or there would be no run to act on
        return self._host.state.runs

    async def describe(self) -> None:
        if row := self._host.runs.run:
            await self._ask(RunSheet(self._state, row))

    async def curves(self) -> None:
        await self._ask(CurveSheet(self._state, self._host.runs.targets))

    def copy_ids(self) -> None:
        ids = " ".join(row.id for row in self._host.runs.targets)
        self._host.copy(ids)
        self._host.say(f"Copied {ids[:200]}")

    def go_to_tpu(self) -> None:
        host = self._host
        tpus = host.state.tpus_of(host.runs.run)
        if host.fleet.query_text and tpus[0] not in host.fleet.rows:
            host.fleet.filter("")
        host.fleet.bring_into_view(tpus)
        host.focus_pane("fleet")

    async def rerun(self, *, edited: bool = False) -> None:
        host, session = self._host, self._session
        if not (rows := await self._to_repeat()):
            return
        env: dict[str, str] | None = {}
        if edited:
            now = shlex.join(map("=".join, rows[0].swept.items())) if len(rows) == 1 else ""
            fields = {"Variables": variables_entry("" if MASK in now else now)}
            if (env := await self._ask(Prompt(f"Rerun {_named(rows)} with", fields, variables_in))) is None:
                return
        made: list[Rerun] = []

        def make_plan() -> Plan:
            # The plan names whatever this would override, and starting it asks about that a second time.
            made.append(plan_rerun(Planner(session, Options(force=True)), [row.id for row in rows], env))
            return made[0].plan

        plan = await self._ask(self._dialog("Rerun", make_plan))
        if plan and await self._start(plan, partial(made[0].start, session)):
            host.runs.marks.clear()
            host.say(f"Started {_named(rows)} again, as {'a new run' if len(rows) == 1 else 'new runs'}.")

    async def _to_repeat(self) -> Sequence[RunRow] | None:
        """Of a whole sweep, the user most often means those that failed."""
        table = self._host.runs
        over = sorted((row for row in table.targets if row.over), key=lambda row: natural_key(row.name))
        failed = [row for row in over if row.state in FAILED]
        if table.marks or len(failed) in (0, len(over)):
            if going := len(table.targets) - len(over):
                self._host.say(f"Skipped {plural(going, 'run')} still going.", "warning")
            return over
        options = [
            ([Span(f"The {len(failed)} that failed")], failed),
            ([Span(f"All {len(over)} that are over")], over),
        ]
        return await self._ask(Choice(f"Rerun which of {over[0].sweep}?", options))

    async def cancel(self) -> None:
        host = self._host
        ids = {row.id for row in host.runs.targets if not row.over}
        rows = await in_thread(self._state.index.rows)  # those on screen are up to a second old
        plan = await in_thread(lambda: plan_cancel(self._session, [row for row in rows if row.id in ids]))
        question = Question(plan.title, "\n".join(plan.lines), "End it", no="Go back", typed=plan.typed)
        if await self._ask(question):
            host.runs.marks.clear()
            host.say(f"Cancelling {_named([target.row for target in plan.targets])}…")
            ended = await in_thread(plan.carry_out)
            host.refresh_soon()
            raise_any([TpuTuiError(f"{each.row.name}: {each.words}") for each in ended if each.failed])

    async def choose_attempt(self) -> None:
        if (row := self._host.runs.run) is None:
            return
        attempts = (await in_thread(lambda: Runs(self._session.settings).get(row.id))).status.attempts
        options = [
            ([Span(str(number)), *attempt_spans(row, attempt)], number)
            for number, attempt in enumerate(attempts, 1)
        ]
        if number := await self._ask(
            Choice(f"The log of which attempt of {row.name}?", options, len(options) - 1)
        ):
            self._host.focus_pane("logs")
            await LogFlows(self._host, self._host.viewed).show_attempt(row, number)


def _named(rows: Sequence[RunRow]) -> str:
    return rows[0].name if len(rows) == 1 else plural(len(rows), "run")
