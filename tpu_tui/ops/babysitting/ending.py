"""How a watch has ended, in words and as the job's result."""

from dataclasses import dataclass

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Phase, Tpu
from tpu_tui.ops.babysitting.goal import Outcome
from tpu_tui.ops.execution.context import Work
from tpu_tui.ops.records.plan import own_command
from tpu_tui.ops.records.steps import RunPolicy, Watch


@dataclass(frozen=True)
class Ending:
    reason: str
    outcome: Outcome = ""
    wound_up: bool = True  # False when it stands down with its goal unmet
    fate: str = ""  # what became of the TPU
    kept_because: str = ""  # why it was not wound up as asked
    failed: bool = False
    hint: str = ""

    def announce(self, work: Work, step: Watch) -> str:
        """The task's last words. They are raised unless the user got what they asked for."""
        place, words = work.progress.place, [f"{self.reason}."]
        if fetched := work.facts.get("fetched"):
            words.append(f"Fetched {', '.join(fetched)} to {step.policy.to}.")
        if missing := work.facts.get("missing"):
            words.append(f"No worker had {', '.join(missing)}.")
        if self.kept_because:
            words += [self.kept_because, "The TPU was kept, and is still billed."]
        elif self.fate:
            words.append(f"The TPU is {self.fate}.")
        text = " ".join(words)
        work.alert("failed" if self.kept_because else "stood_down", f"Stopped watching {place.name}: {text}")
        work.has_said_why = True
        succeeded = self.wound_up and self.outcome == "finished" and not self.kept_because
        only_watched = work.job.plan.action == "babysit" and step.policy == RunPolicy()
        unmet = not only_watched and (self.wound_up or work.job.plan.action == "launch")
        if self.failed or (unmet and not succeeded):
            logs = own_command("logs", place, work.settings.project) if self.outcome else ""
            raise TpuTuiError(f"Stood down: {text}", self.hint or (f"See: {logs}" if logs else ""))
        work.record(succeeded=succeeded)
        return f"Stood down: {text}" if only_watched or not succeeded else f"Done: {text}"


def fate_of(tpu: Tpu) -> str:
    return "still up, and billed" if tpu.phase is Phase.READY else tpu.state
