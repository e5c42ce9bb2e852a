"""Freeing chips: find who holds them, let the user agree, then end those processes and no others."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Group, Tpu
from tpu_tui.ops.workers.groups import Outcomes, about, each_member
from tpu_tui.remote.failures import combined
from tpu_tui.remote.status import Holder
from tpu_tui.remote.telemetry.readings import Freed, WorkerChips

if TYPE_CHECKING:  # it loads the SSH library, which is slow
    from tpu_tui.ops.workers.workbench import Workbench


@dataclass(frozen=True)
class FreePlan:
    readings: Outcomes[list[WorkerChips]]

    @property
    def holders(self) -> dict[Tpu, list[Holder]]:
        """For each TPU that could be asked."""
        return {
            member: [holder for worker in workers for holder in worker.holders]
            for member, workers in self.readings.results.items()
        }

    @property
    def lines(self) -> list[str]:
        """One for each process that would be ended."""
        group = self.readings.group
        return [
            holder.words(group.label(member))
            for member, holders in self.holders.items()
            for holder in holders
        ]

    @property
    def by_command(self) -> list[str]:
        """Each command once, since a pod's workers mostly run the same one, and under it where it runs."""
        places: dict[str, list[str]] = {}
        for member, holders in self.holders.items():
            for holder in holders:
                place = f"{self.readings.group.label(member)} worker {holder.worker}, PID {holder.pid}"
                places.setdefault(holder.command, []).append(f"    {place.strip()}, owner {holder.user}")
        return [line for command, lines in places.items() for line in (command, *lines)]

    @property
    def unread(self) -> list[TpuTuiError]:
        """The workers whose holders are not known."""
        found = []
        for member, workers in self.readings.results.items():
            errors = {worker.worker: worker.error for worker in workers if worker.disk is None}
            found += unanswered(self.readings.group, member, errors)
        return found


@dataclass(frozen=True)
class FreeResult:
    freed: Outcomes[list[Freed]]

    @property
    def problems(self) -> list[TpuTuiError]:
        """Empty only if every chip of the group is free."""
        group, found = self.freed.group, self.freed.problems
        for member, workers in self.freed.results.items():
            held = [holder for worker in workers for holder in worker.remaining]
            if lines := [f"Still held by {holder.words(group.label(member))}" for holder in held]:
                found.append(TpuTuiError("\n".join(lines), "Free the chips again."))
            found += unanswered(group, member, {worker.worker: worker.error for worker in workers})
        return found


async def plan_free(bench: "Workbench", group: Group) -> FreePlan:
    """Changes nothing."""
    return FreePlan(await each_member(group, bench.chips))


async def free_chips(bench: "Workbench", plan: FreePlan, *, force: bool = False) -> FreeResult:
    holders = plan.holders

    async def on(member: Tpu) -> list[Freed]:
        if member not in holders:
            raise plan.readings.errors[member]
        return await bench.free(member, holders[member], force=force)

    return FreeResult(await each_member(plan.readings.group, on))


def unanswered(group: Group, member: Tpu, errors: dict[int, str]) -> list[TpuTuiError]:
    """One error for all of a TPU's workers that have one; none if they all answered."""
    failed = {worker: TpuTuiError(error) for worker, error in errors.items() if error}
    return [about(group, member, combined("Not every worker answered", failed))] if failed else []
