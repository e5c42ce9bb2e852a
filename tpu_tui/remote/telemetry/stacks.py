"""The stacks of the Python processes on a pod's workers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from tpu_tui.errors import TpuTuiError
from tpu_tui.text import one_line

if TYPE_CHECKING:  # it loads the SSH library, which is slow
    from tpu_tui.remote.ssh.pod import Link, Pod

_BY_HAND = "Put py-spy on the workers' PATH, or in the run's virtual environment, and try again."


class Frame(NamedTuple):
    function: str
    file: str
    line: int


class Thread(NamedTuple):
    name: str
    active: bool | None  # on a CPU, and not waiting; None if that is not known
    frames: tuple[Frame, ...]  # innermost first


@dataclass(frozen=True)
class Process:
    pid: int
    command: str
    threads: tuple[Thread, ...]  # the main one first
    error: str = ""  # why it has none
    of_run: bool = True  # else it only holds the chips
    holds_chips: bool = False
    stopped: bool = False  # by a signal, and not by us


async def read_stacks(
    pod: "Pod", on_install: Callable[[], None]
) -> tuple[dict[int, list[Process]], dict[int, TpuTuiError]]:
    """By worker. py-spy is installed where there is none, or where the one there can read nothing."""

    async def read(link: "Link") -> list[Process]:
        await link.connect()
        reply = await link.ask("stacks", devices=pod.settings.worker_devices)
        errors = [each.get("error", "") for each in reply["processes"]]
        if errors and all(errors) and not reply["ours"] and not errors[0].startswith("only root"):
            try:
                pod.tpu.require_unmanaged()
                pod.login.read_only.require_off()
                on_install()
                await link.ask("install_py_spy")
            except TpuTuiError as error:
                raise TpuTuiError(f"{one_line(errors[0])}. {error.message}", _BY_HAND) from error
            reply = await link.ask("stacks", devices=pod.settings.worker_devices)
        return list(map(_process, reply["processes"]))

    return await pod.each(read)


def _process(reported: dict[str, Any]) -> Process:
    threads = tuple(
        Thread(
            one_line(thread["name"]),
            reported["state"] == "R" if position == 0 else thread["active"],
            tuple(Frame(one_line(name), one_line(file), line) for name, file, line in thread["frames"]),
        )
        for position, thread in enumerate(reported.get("threads", ()))
    )
    return Process(
        reported["pid"],
        one_line(reported["command"]),
        threads,
        one_line(reported.get("error", "")),
        reported["of_run"],
        reported["holds_chips"],
        reported["state"] == "T",
    )
