"""How this boot's startup script is doing. Its runner exits 0 either way, so only its lines can tell."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from . import processes, reports, state

UNIT = "google-startup-scripts.service"
LAST_LINES = 10
_OVER = {"state": "over"}
# The older guest agent's prefix, or the current one's.
_OUTPUT = re.compile(r'startup-script(?:-url)?(?:"\), command\("[^"]*"\))?:(?: |$)(.*)')
_FAILURE = re.compile(r'startup-script(?:-url)?(?: exit status ([1-9]\d*)|" failed with error: (.+))')
_ENDED = re.compile(
    r"No startup scripts to run|Finished running startup scripts|startup-script exit status 0"
)


def startup(excuse: bool = False) -> dict[str, Any]:
    """`over`, or else `running` or `failed` with its last lines. `excuse` makes it over for this boot."""
    note, run = state.path("startup", "over.json"), reports.status()
    if state.read(note).get("boot") == state.boot_id() or (run["run"] and not run["rebooted"]):
        return _OVER
    report = _OVER if excuse else _ask_systemd()
    if report is _OVER:
        with suppress(OSError), state.locked("startup"):
            state.write(note, {"boot": state.boot_id()})
    return report


def _ask_systemd() -> dict[str, Any]:
    # The unit first: if it has ended by now, the journal has all that it said.
    listing = processes.output("systemctl", "show", UNIT, "--property=LoadState,ActiveState,Job")
    unit = dict(line.partition("=")[::2] for line in listing.splitlines())
    if unit.get("LoadState") in ("not-found", "masked"):
        return _OVER
    journalctl = ("journalctl", "-b", "-u", UNIT, "--quiet", "--no-pager", "--output=cat")
    journal = processes.output(*journalctl)
    if not journal and unit:  # most logins may not read the system's journal
        journal = processes.output("sudo", "-n", *journalctl)
    return judge(journal, unit)


def judge(journal: str, unit: dict[str, str]) -> dict[str, Any]:
    printed, said = [], ""
    for line in journal.split("\n"):
        if output := _OUTPUT.search(line):
            printed.append(output[1][:300])
        else:
            said += f"{line}\n"
    if failure := _FAILURE.search(said):
        why = failure[2] or f"exit status {failure[1]}"
        return {"state": "failed", "why": why, "lines": printed[-LAST_LINES:]}
    if "ActiveState" in unit:
        running = unit["ActiveState"] == "activating" or bool(unit.get("Job"))  # a job: it is yet to start
    else:
        running = "Found startup-script" in said
    if running and not _ENDED.search(said):
        return {"state": "running", "lines": printed[-LAST_LINES:]}
    return _OVER
