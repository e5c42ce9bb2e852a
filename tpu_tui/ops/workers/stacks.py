"""Where a run's Python processes are, with equal stacks grouped so that the odd worker stands out."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Group, Tpu
from tpu_tui.ops.workers.groups import about, each_member, starting_together
from tpu_tui.remote.status import combined, name_workers
from tpu_tui.remote.telemetry.stacks import Frame, Process, Thread, read_stacks
from tpu_tui.text import plural

if TYPE_CHECKING:  # it loads the SSH library, which is slow
    from tpu_tui.ops.workers.workbench import Workbench

SHOWN_FRAMES = 60
Place = tuple[Tpu, int]  # a worker


class Sighting(NamedTuple):
    place: Place
    process: Process
    thread: Thread


@dataclass(frozen=True)
class Stack:
    """One stack, and every thread that is in it."""

    frames: tuple[Frame, ...]
    seen: tuple[Sighting, ...]
    main: bool  # of the processes that do a worker's work
    odd: bool  # a main one that only odd workers are in


@dataclass(frozen=True)
class Dump:
    group: Group
    workers: dict[Place, list[Process]]  # those that answered
    problems: list[TpuTuiError]  # one for each TPU of which something could not be read

    @cached_property
    def odd(self) -> list[Place]:
        """The workers that are not where most of their job's are."""
        found = []
        for job in starting_together(self.group.members):
            places = {place: self._whereabouts[place] for place in job.workers if place in self._whereabouts}
            for usual, count in Counter(places.values()).most_common(1):
                if count > len(places) / 2:
                    found += [place for place in places if places[place] != usual]
        return found

    @cached_property
    def stacks(self) -> list[Stack]:
        """The odd ones, the other main ones, and then the rest; the rarest first within each."""
        sightings: dict[tuple[bool, tuple[Frame, ...]], list[Sighting]] = {}
        for place, processes in self.workers.items():
            leaders = _leaders(processes)
            for process in processes:
                for position, thread in enumerate(process.threads):
                    key = (position == 0 and process in leaders, thread.frames)
                    sightings.setdefault(key, []).append(Sighting(place, process, thread))
        found = [
            Stack(frames, tuple(seen), main, main and all(each.place in self.odd for each in seen))
            for (main, frames), seen in sightings.items()
        ]
        return sorted(found, key=lambda one: (not one.odd, not one.main, len({at.place for at in one.seen})))

    @property
    def summary(self) -> str:
        """One line, fit for a heading or a notification."""
        read = self._whereabouts
        if not any(read.values()):
            why = "No stack could be read" if self.problems else "No Python process of a run is alive"
            return f"{why} on {self.group.title}."
        if self.odd:
            verb, others = "is" if len(self.odd) == 1 else "are", len(read) - len(self.odd)
            return f"{_sentence(self.names(self.odd))} {verb} not where the other {others} are."
        if len(read) == 1:
            return f"The stacks of {self.names(read)}."
        if (count := len(set(read.values()))) == 1:
            return (
                f"All {len(read)} workers{' that were read' if self.problems else ''} are in the same place."
            )
        return f"The {len(read)} workers are in {count} different places."

    @property
    def notes(self) -> list[str]:
        """What no stack shows."""
        found = []
        if any(self.workers.values()) and (empty := [at for at in self.workers if not self.workers[at]]):
            found.append(f"No Python process is alive on {self.names(empty)}.")
        for place, processes in self.workers.items():
            for each in processes:
                if each.stopped:
                    found.append(f"PID {each.pid} on {self.names([place])} had been stopped by a signal.")
        return found

    def heading(self, stack: Stack) -> tuple[str, str]:
        """Who is in the stack, and what they run."""
        processes = {(each.place, each.process.pid): each.process for each in stack.seen}
        first = stack.seen[0]
        thread = (
            "main thread" if first.thread is first.process.threads[0] else first.thread.name or "a thread"
        )
        words = [
            self.names(each.place for each in stack.seen),
            f"PID {first.process.pid}" if len(processes) == 1 else f"{len(processes)} processes",
            thread if len(stack.seen) == len(processes) else f"{len(stack.seen)} threads, such as {thread}",
        ]
        if known := {each.thread.active for each in stack.seen} - {None}:
            words.append("running" if True in known else "waiting")
        if not any(each.of_run for each in processes.values()):
            words.append("not the run's")
        commands = {each.command for each in processes.values()}
        others = f" (and {plural(len(commands) - 1, 'other command')})" if len(commands) > 1 else ""
        return ", ".join(words), first.process.command + others

    @property
    def text(self) -> str:
        """All but `problems`."""
        blocks = ["\n".join([self.summary, *self.notes])]
        for stack in self.stacks:
            who, command = self.heading(stack)
            lines = [f"{'ODD: ' if stack.odd else ''}{who}", f"  $ {command}", *frame_lines(stack)]
            blocks.append("\n".join(lines))
        return "\n\n".join(blocks)

    @property
    def records(self) -> list[dict[str, Any]]:
        """For `--format json`."""
        return [
            {
                "odd": stack.odd,
                "main": stack.main,
                "frames": [frame._asdict() for frame in stack.frames],
                "threads": list(map(_record, stack.seen)),
            }
            for stack in self.stacks
        ]

    def names(self, places: Iterable[Place]) -> str:
        """Such as "workers 0-2 of big-0 and worker 1 of big-1"."""
        numbers: dict[str, set[int]] = {}
        for member, worker in places:
            numbers.setdefault(self.group.label(member), set()).add(worker)
        return " and ".join(
            name_workers(each) + (f" of {tpu}" if tpu else "") for tpu, each in numbers.items()
        )

    @cached_property
    def _whereabouts(self) -> dict[Place, frozenset[tuple[Frame, ...]]]:
        """Only main threads count, since worker 0 often has threads and helpers that no other has."""
        return {
            place: frozenset(each.threads[0].frames for each in _leaders(processes) if each.threads)
            for place, processes in self.workers.items()
            if not any(each.error for each in _leaders(processes))
        }


async def read_dump(bench: "Workbench", group: Group, on_install: Callable[[], None] = lambda: None) -> Dump:
    """`on_install` is called for each worker that has to get py-spy first."""

    async def read(member: Tpu) -> tuple[dict[int, list[Process]], dict[int, TpuTuiError]]:
        return await read_stacks(await bench.pod(member), on_install)

    outcomes = await each_member(group, read)
    workers, problems = {}, outcomes.problems
    for member, (answers, errors) in outcomes.results.items():
        for worker, processes in answers.items():
            workers[member, worker] = processes
            if unread := [each for each in processes if each.error]:
                what = "A process" if len(unread) == 1 else f"{len(unread)} processes"
                errors[worker] = TpuTuiError(f"{what} could not be read: {unread[0].error}.")
        if errors:
            problems.append(about(group, member, combined("Not every stack could be read", errors)))
    return Dump(group, workers, problems)


async def dump_text(bench: "Workbench", members: Sequence[Tpu]) -> str:
    """A dump to keep, summed up in its first line. It raises if nothing at all could be read."""
    dump = await read_dump(bench, Group(tuple(members)))
    if dump.problems and not dump.stacks:
        raise dump.problems[0]
    return "\n\n".join([dump.text, *map(str, dump.problems)]) + "\n"


def frame_lines(stack: Stack) -> list[str]:
    """Innermost first."""
    lines = [f"    {each.function}  {each.file}:{each.line}" for each in stack.frames[:SHOWN_FRAMES]]
    if (more := len(stack.frames) - SHOWN_FRAMES) > 0:
        lines.append(f"    and {plural(more, 'more frame')}")
    return lines or ["    (no Python code)"]


def _leaders(processes: list[Process]) -> list[Process]:
    """Those that hold the chips, if any does."""
    return [each for each in processes if each.holds_chips] or processes


def _record(seen: Sighting) -> dict[str, Any]:
    (member, worker), process, thread = seen
    return {
        "name": member.name,
        "zone": member.zone,
        "worker": worker,
        "pid": process.pid,
        "command": process.command,
        "of_run": process.of_run,
        "holds_chips": process.holds_chips,
        "stopped": process.stopped,
        "thread": thread.name or None,
        "active": thread.active,
    }


def _sentence(words: str) -> str:
    return words[:1].upper() + words[1:]
