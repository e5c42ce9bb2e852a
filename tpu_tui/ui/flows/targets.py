"""From the host's targets to those that a flow can use. No flow acts on the cursor's row by itself."""

from collections.abc import Callable, Sequence

from tpu_tui.errors import Reserved, TpuTuiError
from tpu_tui.model import Group, Tpu
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.flows.action import absent
from tpu_tui.ui.flows.host import ActionScreen
from tpu_tui.ui.screens.dialogs import Choice, Question
from tpu_tui.ui.spans import Span


def usable_targets(host: ActionScreen, why_not: Callable[[Tpu], str]) -> Group:
    """The targets that pass a check. The others are named."""
    reasons = [(tpu, absent(tpu) or why_not(tpu)) for tpu in host.targets]
    if skipped := [f"Skipped {tpu.name}: {reason}." for tpu, reason in reasons if reason]:
        host.say("\n".join(skipped), "warning")
    return Group(tuple(tpu for tpu, reason in reasons if not reason))


async def one_target(host: ActionScreen, heading: str) -> Tpu | None:
    """For what only one TPU can do: among several marked, the user chooses."""
    targets = host.targets
    if len(targets) <= 1:
        return next(iter(targets), None)
    return await host.ask(Choice(heading, [([Span(t.name), Span(t.zone, "muted")], t) for t in targets]))


async def ask_to_force(host: ActionScreen, tpus: Sequence[Tpu]) -> bool | None:
    """Whether a reservation must be, and may be, overridden; None if the user will not."""

    def refusals() -> list[str]:
        found = []
        for tpu in tpus:
            try:
                host.state.session.guard(tpu.ref)
            except Reserved as error:
                found.append(error.message)
        return found

    if held := await in_thread(refusals):
        return await host.ask(Question("Go ahead all the same?", "\n\n".join(held), "Override"))
    return False


def names_of(tpus: Sequence[Tpu]) -> str:
    group = Group(tuple(tpus))
    return ", ".join(group.label(tpu) or tpu.name for tpu in tpus)


def raise_any(problems: Sequence[TpuTuiError]) -> None:
    """One error for what went wrong on any of the targets."""
    if problems:
        hints = dict.fromkeys(problem.hint for problem in problems if problem.hint)
        raise TpuTuiError("\n".join(problem.message for problem in problems), "\n".join(hints))
