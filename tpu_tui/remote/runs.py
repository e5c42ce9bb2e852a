"""Commands, and the state of detached runs."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict
from functools import partial
from secrets import token_hex
from typing import Any

from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.ssh.pod import Link, Pod
from tpu_tui.remote.status import Holder, RunStatus, Tag, WorkerRun, combined
from tpu_tui.remote.worker.login import STALE
from tpu_tui.text import one_line

GRACE_SECONDS = 5  # between TERM and KILL
_TAIL_BYTES = 1 << 16


async def execute(
    link: Link, log: LogBuffer, *, secrets: Sequence[str] = (), tail: bytearray | None = None, **launch: Any
) -> int:
    """Run a command to its end. It is never sent twice, and cancelling this ends it.

    `tail` gets the end of its output, which the log need not keep.
    """

    def take(data: bytes) -> None:
        log.feed(link.number, data, stream)
        if tail is not None:
            tail[:] = (tail + data)[-_TAIL_BYTES:]

    stream = token_hex(4)
    send = partial(link.call, "execute", on_output=take, secrets=list(secrets), **launch)
    try:
        return int(await _on_current_login(link, send))
    finally:
        log.finish(link.number, stream)


async def start(
    link: Link,
    start_id: str,
    *,
    tag: Tag | None = None,
    settle: float = 0,
    secrets: Sequence[str] = (),
    **launch: Any,
) -> None:
    """Start a detached run, once however often it is asked for.

    An end that comes less than `settle` seconds before the worker goes down is the shutdown's doing.
    `secrets` names the variables of `env` whose values are masked in the run's log.
    """
    terms = {"tag": asdict(tag) if tag else None, "settle": settle, "secrets": list(secrets)}
    send = partial(link.ask, "start", run_id=start_id, grace=GRACE_SECONDS, **terms, **launch)
    await _on_current_login(link, send)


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

    tag, holders = report.get("tag"), report.get("holders", [])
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
        tag=Tag(str(tag["run"]), int(tag["attempt"]), one_line(tag["owner"])) if tag else None,
        alive=report.get("alive", False),
        holders=holders_of(worker, holders),
        strays=holders_of(worker, [holder for holder in holders if not holder["ours"]]),
        cause=one_line(report.get("cause", "")),
        cut=report.get("cut", False),
        disk_full=report.get("disk_full", False),
        used_chips=report.get("used_chips", False),
        helper=report.get("helper", False),
        went_wrong=report.get("went_wrong"),
        no_chips=report.get("no_chips", False),
        logins=report.get("logins", 0),
    )


def holders_of(worker: int, listed: list[dict[str, Any]]) -> tuple[Holder, ...]:
    return tuple(
        Holder(worker, item["pid"], item["started"], one_line(item["user"]), one_line(item["command"]))
        for item in listed
    )


async def read_status(pod: Pod) -> RunStatus:
    reports, errors = await pod.each(lambda link: link.ask("status", devices=pod.settings.worker_devices))
    runs = {number: worker_run(number, report) for number, report in reports.items()}
    runs |= {number: WorkerRun(number, "unknown", error=error.message) for number, error in errors.items()}
    return RunStatus(tuple(runs[number] for number in sorted(runs)))


async def kill_run(pod: Pod, *, grace: float = GRACE_SECONDS, only: str | None = None) -> list[int]:
    """The workers on which something was still running. With `only`, any other start is left alone."""

    async def on(link: Link) -> bool:
        await link.connect()
        return bool(await link.ask("stop", outcome="killed", grace=grace, only=only))

    alive, errors = await pod.each(on)
    if errors:
        raise combined(f"The run on {pod.tpu.name} may still be going", errors)
    return [number for number, was_alive in alive.items() if was_alive]
