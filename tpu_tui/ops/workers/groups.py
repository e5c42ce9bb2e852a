"""Work on every TPU of a group, such as freeing their chips."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Group, Ref, Tpu
from tpu_tui.remote.status import Holder, combined
from tpu_tui.remote.telemetry.readings import Freed, WorkerChips

if TYPE_CHECKING:  # it loads the SSH library, which is slow
    from tpu_tui.ops.workers.workbench import Workbench

# One piece of work on every TPU of a group, for the commands and for the app's marked rows.


T = TypeVar("T")


@dataclass(frozen=True)
class Outcomes(Generic[T]):
    """Each member is in `results` or in `errors`, in the group's order."""

    group: Group
    results: dict[Tpu, T]
    errors: dict[Tpu, TpuTuiError]

    @property
    def problems(self) -> list[TpuTuiError]:
        """The errors, each saying which TPU it is about."""
        return [about(self.group, member, error) for member, error in self.errors.items()]

    @property
    def exit_code(self) -> int:
        return max((error.exit_code for error in self.errors.values()), default=0)


async def each_member(group: Group, work: Callable[[Tpu], Awaitable[T]]) -> Outcomes[T]:
    """All at once. One TPU's failure, or a guard's refusal of it, does not stop the rest."""
    results: dict[Tpu, T] = {}
    errors: dict[Tpu, TpuTuiError] = {}

    async def attempt(member: Tpu) -> None:
        try:
            results[member] = await work(member)
        except TpuTuiError as error:
            errors[member] = error

    try:
        async with asyncio.TaskGroup() as tasks:
            for member in group.members:
                tasks.create_task(attempt(member))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return Outcomes(
        group,
        {member: results[member] for member in group.members if member in results},
        {member: errors[member] for member in group.members if member in errors},
    )


def starting_together(tpus: Iterable[Tpu]) -> list[Group]:
    """The slices of one request are one job. Any other TPU stands alone."""
    jobs: dict[tuple[bool, Ref], list[Tpu]] = {}
    for tpu in tpus:
        job = (bool(tpu.queued_resource), Ref(tpu.zone, tpu.queued_resource or tpu.name))
        jobs.setdefault(job, []).append(tpu)
    return [Group(tuple(members)) for members in jobs.values()]


def about(group: Group, member: Tpu, error: TpuTuiError) -> TpuTuiError:
    """The error, with its TPU named if there are several."""
    label = group.label(member)
    if not label or error.message.startswith(f"{label} "):
        return error
    return TpuTuiError(f"{label}: {error.message}", error.hint)


# Freeing chips: find who holds them, let the user agree, then end those processes and no others.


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
