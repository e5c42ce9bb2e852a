"""One piece of work on every TPU of a group, for the commands and for the app's marked rows."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Group, Ref, Tpu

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
