"""Running a setup past apt's locks, which a new VM's automatic updates hold for minutes.

No option of apt's reaches a `sudo apt-get` inside the user's script, and none covers the lock of
`apt-get update`. So we wait before the setup, and again if it is turned away all the same.
"""

import asyncio
import re
from contextlib import closing
from typing import Any

from tpu_tui.clock import awake
from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.runs import execute
from tpu_tui.remote.ssh.pod import Link
from tpu_tui.settings import Settings
from tpu_tui.text import exact_duration

_TRIES = 4  # an update takes the locks a few times in a row; more than that is the setup's own doing
# Python and grep both read these two. A setup that ends the holder must not be kept waiting for it.
_USES_APT = r"\b(apt|aptitude|dpkg)\b"
_SEES_TO_THE_LOCK = r"(kill|stop|disable|mask).*(unattended-upgr|apt-daily)|kill(all)? .*\b(apt|dpkg)\b"
_TURNED_AWAY = re.compile(r"E: .*Could not get lock /|dpkg.* locked by another process")
_HELD = 75
# Only root may open the locks, but anyone may see who holds a lock on an inode.
_PROBE = f"""
eval "$(apt-config shell status Dir::State::status/f lists Dir::State::lists/d debs Dir::Cache::archives/d)"
for lock in "${{status%/*}}/lock-frontend" "${{status%/*}}/lock" "$lists/lock" "$debs/lock"; do
    inode=$(stat -c %i "$lock") && grep -qE "(POSIX|OFDLCK) .*:$inode " /proc/locks && exit {_HELD}
done
"""


async def execute_setup(link: Link, log: LogBuffer, settings: Settings, **launch: Any) -> int:
    """`execute`, for a setup. It waits up to `wait_timeout` in all, and only for one that uses apt."""
    deadline = awake() + settings.wait_timeout
    probe = _first_probe(launch["command"])
    for tries_left in reversed(range(_TRIES)):
        if probe and await _is_held(link, launch, probe):
            log.note("waiting for apt's lock, which another process holds", link.number)
            await _wait(link, launch, settings, deadline)
        first_line = log.window.end
        code = await execute(link, log, **launch)
        printed = (line.text for line in log.window.since(first_line) if line.worker == link.number)
        if not (code and tries_left and any(map(_TURNED_AWAY.search, printed))):
            break
        log.note("apt's lock was taken, so the setup will run again", link.number)
        await asyncio.sleep(settings.poll_interval)
        probe = _PROBE
    return code


def _first_probe(command: str) -> str:
    """Empty unless the command, or a script that it names, may need the lock."""
    if re.search(_SEES_TO_THE_LOCK, command):
        return ""
    if re.search(_USES_APT, command):
        return _PROBE
    if not (paths := " ".join(dict.fromkeys(re.findall(r"[\w~./-]+", command)))):
        return ""
    scripts = f'for path in {paths}; do [ -f "$path" ] && head -c 100000 -- "$path" | grep -I .; done'
    return (
        f"scripts=$({scripts})\n"
        f"grep -qE '{_USES_APT}' <<<\"$scripts\" || exit 0\n"
        f"grep -qE '{_SEES_TO_THE_LOCK}' <<<\"$scripts\" && exit 0\n{_PROBE}"
    )


async def _wait(link: Link, launch: dict[str, Any], settings: Settings, deadline: float) -> None:
    free_looks = 0
    while free_looks < 2:  # an update lets go for a moment between its steps
        if not free_looks and awake() > deadline:
            raise TpuTuiError(
                f"apt's lock is still held after {exact_duration(settings.wait_timeout)}.",
                "See by what, on the worker: sudo lslocks. Or raise the wait_timeout setting.",
            )
        await asyncio.sleep(settings.poll_interval)
        await link.connect(settings.ssh_wait)  # an update may restart sshd
        free_looks = 0 if await _is_held(link, launch, _PROBE) else free_looks + 1


async def _is_held(link: Link, launch: dict[str, Any], probe: str) -> bool:
    with closing(LogBuffer(keep_file=False)) as unseen:
        return await execute(link, unseen, **launch | {"command": probe}) == _HELD
