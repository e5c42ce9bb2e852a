"""The demo's sweep. It is really launched, and its last runs really run; what came before is made up."""

import runpy
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from tpu_tui.model import Ref, Tpu, Worker
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.launch import Confirmed, Launch, plan_launch, recorded_runs
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.records import history
from tpu_tui.ops.records.curves import record_text
from tpu_tui.ops.records.plan import RunPolicy
from tpu_tui.ops.records.runs import Cause, Machine, Run, RunAttempt, Runs, Tenure, new_run_id
from tpu_tui.ops.session import Session
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.logs.copies import CopyWriter
from tpu_tui.remote.logs.lines import Piece

NAME, ZONE, TYPE = "lr-sweep", "us-central1-a", "v5litepod-8"
TPUS = (f"{NAME}-0", f"{NAME}-1")
_AXES = ("LR=3e-4,1e-3,1e-2,3e-3,1e-4,3e-5", "WD=0.1,0.01")
_COMMIT = "4f2a9c1e7b6d05a8c3e1f09b7d24a6c85e30f1b2"
_STEPS, _LOG_EVERY, _STEP_SECONDS = 3000, 10, 2.1
_HOURS_AGO = 7.6
_BETWEEN_RUNS, _RECOVERY = 8.0, 420.0  # seconds
_NAN = "FloatingPointError: loss is NaN"
# For each run that is over: the step at which each of its attempts ended, and why.
_NIGHT: Sequence[Sequence[tuple[int, Cause]]] = (
    [(_STEPS, "finished")],
    [(1270, "preempted"), (_STEPS, "finished")],
    [(1820, "preempted"), (_STEPS, "finished")],
    [(_STEPS, "finished")],
    [(840, "failed")],
    [(610, "failed")],
    [(_STEPS, "finished")],
    [(_STEPS, "finished")],
    [(_STEPS, "finished")],
)

LossAt = Callable[[int, float, float], float]


def launch_sweep(session: Session, recipe: Recipe) -> None:
    """Its TPUs are up already. It blocks."""
    recipe = replace(recipe, run=f"python3 -u train.py --steps {_STEPS} --head-start 1500")
    policy = RunPolicy(pull=("checkpoints",), when_done="delete")
    launch = Launch(NAME, recipe, CreateOptions(ZONE), policy, each=_AXES, parallel=len(TPUS))
    plan = plan_launch(Planner(session), launch)
    began = time.time() - _HOURS_AGO * 3600
    lanes = [_Lane(session, name, began) for name in TPUS]
    with recorded_runs(session, [Confirmed(plan, launch)]) as job_id:
        runs = Runs(session.settings)
        for number, run_id in enumerate(plan.tasks[0].watch.queue):
            run = runs.create(replace(runs.get(run_id).spec, created=began, commit=_COMMIT))
            if number < len(_NIGHT):
                min(lanes, key=lambda lane: lane.now).play(run, _NIGHT[number])
        session.jobs.start(plan, job_id)


class _Lane:
    """Writes what a controller would have, had it watched one TPU through the night."""

    def __init__(self, session: Session, name: str, now: float) -> None:
        self._settings, self._ref, self.now = session.settings, Ref(ZONE, name), now
        self._tpu_id = new_run_id()
        self._loss_at: LossAt = runpy.run_path("train.py")["loss_at"]

    def play(self, run: Run, ends: Sequence[tuple[int, Cause]]) -> None:
        first = 0
        for last, cause in ends:
            self._attempt(run, first, last, cause)
            first = last - last % 50  # its last checkpoint
            if cause == "preempted":
                self._tell("preempted", f"{self._ref.name} is PREEMPTED; bringing it back.")
                self._tpu_id, self.now = new_run_id(), self.now + _RECOVERY
                self._tell("recovered", f"{self._ref.name} is back.")
        status = replace(run.status, machine=Machine(self._tpu_id, ZONE, name=self._ref.name), collected=True)
        if cause == "finished":
            saved = Path(run.spec.terms.to, "checkpoints", f"step-{last:06d}.json")
            saved.parent.mkdir(parents=True)
            saved.write_text(f'{{"step": {last}}}')
            run.update(replace(status, outcome="finished", why="its run has ended", brought=("checkpoints",)))
            self._tell("run_finished", f"{run.spec.name}: its run has finished.")
        else:
            run.update(replace(status, outcome="failed", why=f"its run has failed: {_NAN}"))
            self._tell("run_failed", f"{run.spec.name}: its run has failed: {_NAN}.")
        self.now += _BETWEEN_RUNS

    def _attempt(self, run: Run, first: int, last: int, cause: Cause) -> None:
        began, start, status = self.now, new_run_id(), run.status
        self.now += (last - first) * _STEP_SECONDS
        attempt = RunAttempt(start, ZONE, self._tpu_id, began, self.now, cause, _NAN * (cause == "failed"))
        tenure = Tenure(self._tpu_id, self._ref.name, ZONE, TYPE, "spot", began, self.now)
        run.update(replace(status, attempts=(*status.attempts, attempt), tenures=(*status.tenures, tenure)))
        lines, number = self._log(run, first, last, cause), len(run.status.attempts)
        record_text(run.folder, number, start, "".join(lines))
        sizes = list(accumulate(map(len, lines)))
        marks = [(size, began + (self.now - began) * size / sizes[-1]) for size in sizes]
        state, code = {"finished": ("finished", 0), "failed": ("failed", 1)}.get(cause, ("running", None))
        data, age = "".join(lines).encode(), time.time() - began
        report = {"tag": {"run": run.id, "attempt": number}}
        tpu = Tpu(self._settings.project, *self._ref, id=self._tpu_id, workers=(Worker(0),))
        piece = Piece(
            f"{number}-{start}", 0, data, marks, len(data), state, code, self.now, age, report=report
        )
        CopyWriter(self._settings, tpu).add(0, piece)

    def _log(self, run: Run, first: int, last: int, cause: Cause) -> list[str]:
        rate, decay = float(run.spec.env["LR"]), float(run.spec.env["WD"])
        lines = [f"resuming from step {first}\n" if first else "initialising 1.3B parameters\n"]
        for step in range(first + _LOG_EVERY, last + 1, _LOG_EVERY):
            loss = self._loss_at(step, rate, decay)
            if cause == "failed":
                loss = loss + 3 * 0.97 ** (last - step) if step < last else float("nan")
            lines.append(f"step {step:>5}/{_STEPS}  loss {loss:.4f}  lr {rate:.1e}\n")
        endings = {"finished": ["training finished\n"], "failed": [f"{_NAN}\n"]}
        return lines + endings.get(cause, [])

    def _tell(self, event: str, message: str) -> None:
        history.record(self._settings, event, self._ref, message, when=self.now)
