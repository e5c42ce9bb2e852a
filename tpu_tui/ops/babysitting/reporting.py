"""Keeping a babysitter's row true, and notifying when something happens or a wait drags on."""

from contextlib import suppress

from tpu_tui.errors import Failure
from tpu_tui.ops.babysitting.goal import READ_ONLY, Order, World
from tpu_tui.ops.babysitting.repair import FIRST, RECOVERY
from tpu_tui.ops.babysitting.state import WatchState
from tpu_tui.ops.execution.context import READ_ONLY_NOTE
from tpu_tui.ops.records.journal import Progress
from tpu_tui.ops.records.statuses import LOGIN_NOTE
from tpu_tui.ops.records.steps import Redeploy


class Reporter:
    def __init__(self, state: WatchState) -> None:
        self._state = state
        self._reason = ""  # what the last turn was waiting for

    def decided(self, order: Order, world: World) -> None:
        state = self._state
        self._reason = order.reason
        if world.repair in ("", "finishing") and (error := state.lookout.error):
            self._reason = LOGIN_NOTE if error.kind is Failure.LOGIN else f"cannot read it. {error.message}"
        elif world.tpu.unhealthy and order.action == "wait":
            self._reason = order.reason or "it is unhealthy"
        if order.event:
            again = "; starting it again" if order.event == "run_restarted" else ""
            state.work.alert(order.event, f"{state.name}: {order.reason}{again}.")
        self.waiting(told_already=world.run.state in ("stalled", "crashed"))

    def waiting(self, *, told_already: bool = False) -> None:
        state, troubles = self._state, self._state.troubles
        reason = self._repair_words() or self._reason
        if reason == LOGIN_NOTE:
            why = state.lookout.error or "Your Google login has expired. Run: tpu-tui doctor"
            troubles.report("login", "login", f"Cannot watch {state.name}. {why}")
            return
        troubles.over("login")
        if not reason:
            troubles.over("waiting")
        elif not told_already:
            patience = 0 if reason in (READ_ONLY, READ_ONLY_NOTE) else state.work.settings.wait_timeout
            troubles.report("waiting", "waiting", f"{state.name}: {reason}.", after=patience)

    def show_progress(self) -> None:
        """A launch's first repair is shown as the launch's own steps."""
        work, repair = self._state.work, self._state.repair
        progress = repair.progress if repair.running else None
        step = progress.step if progress and repair.action == FIRST else len(work.progress.task.steps) - 1
        if step != work.progress.step:
            with suppress(OSError):  # it is only for show
                work.job.append("step", work.number, step=step)
            work.job.refresh()
        if not work.facts.get("under_way") and repair.action == FIRST and _has_begun(repair.progress):
            with suppress(OSError):
                work.record(under_way=True)  # which `--detach` waits for
        if progress is None:
            work.note(self._state.troubles.last_failure or self._reason)
            return
        text = progress.note if repair.action == FIRST else self._repair_words()
        if repair.action == RECOVERY and text != LOGIN_NOTE:
            text = f"recovering: {text}"
        work.note(text, until=progress.until, since=progress.since)

    def _repair_words(self) -> str:
        repair = self._state.repair
        progress = repair.progress if repair.running else None
        return (progress.note or progress.task.steps[progress.step].activity) if progress else ""


def _has_begun(progress: Progress | None) -> bool:
    return progress is not None and (
        progress.under_way or isinstance(progress.task.steps[progress.step], Redeploy)
    )
