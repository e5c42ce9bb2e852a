"""Waiting for a worker's startup script, which may mount the disk or install what the setup needs."""

import asyncio
from collections.abc import Callable
from typing import Any

from tpu_tui.clock import awake
from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.ssh.pod import Link
from tpu_tui.settings import Settings
from tpu_tui.text import exact_duration, one_line

_WHOLE_OUTPUT = "Read its output with: sudo journalctl -b -u google-startup-scripts.service"


async def wait_for_startup(
    link: Link, report: dict[str, Any], settings: Settings, on_wait: Callable[[], None], *, excuse: bool
) -> None:
    """From the worker's first `report` on. With `excuse`, trouble stops this deploy but not the next."""
    deadline = awake() + settings.wait_timeout
    while report["state"] == "running" and awake() < deadline:
        on_wait()
        await asyncio.sleep(settings.poll_interval)
        await link.connect(settings.ssh_wait)  # a script may restart sshd, or the worker
        report = await link.ask("startup")
    if report["state"] == "over":
        return
    if report["state"] == "failed":
        what = f"The startup script failed ({one_line(report['why'])})."
    else:
        what = f"The startup script is still running after {exact_duration(settings.wait_timeout)}."
    if report["lines"]:
        what += " Its last lines:" + "".join(f"\n    {one_line(line)}" for line in report["lines"])
    if excuse:
        await link.ask("startup", excuse=True)
        raise TpuTuiError(what, f"{_WHOLE_OUTPUT}\nTo go on without it, deploy again.")
    raise TpuTuiError(what, _WHOLE_OUTPUT)
