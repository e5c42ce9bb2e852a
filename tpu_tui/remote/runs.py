"""Commands, and the state of detached runs."""

import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.failures import combined
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.ssh.pod import Link, Pod
from tpu_tui.remote.status import RunStatus, WorkerRun
from tpu_tui.remote.worker.login import STALE

GRACE_SECONDS = 5  # between TERM and KILL


async def execute(link: Link, log: LogBuffer, **launch: Any) -> int:
    """Run a command to its end. It is never sent twice, and cancelling this ends it."""
    stream = secrets.token_hex(4)
    send = partial(link.call, "execute", on_output=lambda data: log.feed(link.number, data, stream), **launch)
    try:
        return int(await _on_current_login(link, send))
    finally:
        log.finish(link.number, stream)


async def start(link: Link, run_id: str, **launch: Any) -> None:
    """Start a detached run, once however often it is asked for."""
    await _on_current_login(link, partial(link.ask, "start", run_id=run_id, grace=GRACE_SECONDS, **launch))


async def _on_current_login(link: Link, send: Callable[..., Awaitable[Any]]) -> Any:
    """The worker runs nothing for a kept connection that has missed a change, such as a new group."""
    if (reply := await send(login_age=link.login_age)) != STALE:
        return reply
    await link.relogin()
    return await send()


async def run_command(
    pod: Pod,
    command: str,
    numbers: list[int],
    log: LogBuffer,
    patience: float,
    env: dict[str, str] | None = None,
) -> dict[int, int | None]:
    async def on(link: Link) -> int | None:
        try:
            await link.connect(patience)
            code = await execute(
                link, log, command=command, folder="", env=env or {}, defaults=pod.variables(link.number)
            )
        except TpuTuiError as error:
            log.fail(link.number, error.message)
            hints.add(error.hint)
            return None
        if code:
            log.fail(link.number, f"exited with code {code}")
        return code

    hints: set[str] = set()
    codes, _ = await pod.each(on, numbers)
    for hint in sorted(hints - {""})[:3]:
        log.note(hint)
    return codes


def worker_run(worker: int, report: dict[str, Any]) -> WorkerRun:
    def by_our_clock(key: str) -> float | None:
        return time.time() - max(0.0, report["now"] - report[key]) if report.get(key) else None

    return WorkerRun(
        worker,
        report["state"],
        report.get("code"),
        report.get("silent"),
        run=report["run"].partition("-")[2],
        started=by_our_clock("started"),
        ended=by_our_clock("ended"),
        command=report.get("command", ""),
        rebooted=report.get("rebooted", False),
    )


async def read_status(pod: Pod) -> RunStatus:
    reports, errors = await pod.each(lambda link: link.ask("status"))
    runs = {number: worker_run(number, report) for number, report in reports.items()}
    runs |= {number: WorkerRun(number, "unknown", error=error.message) for number, error in errors.items()}
    return RunStatus(tuple(runs[number] for number in sorted(runs)))


async def kill_run(pod: Pod) -> list[int]:
    """The workers on which something was still running."""

    async def on(link: Link) -> bool:
        await link.connect()
        return bool(await link.ask("stop", outcome="killed", grace=GRACE_SECONDS))

    alive, errors = await pod.each(on)
    if errors:
        raise combined(f"The run on {pod.tpu.name} may still be going", errors)
    return [number for number, was_alive in alive.items() if was_alive]
