"""The one table of actions behind the keys, the footer, help, the palette and the key reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_tui.model import FINAL_STATES, Tpu
from tpu_tui.ops.records.journal import UNFINISHED
from tpu_tui.ui.state.fleet import ABSENT

if TYPE_CHECKING:
    from tpu_tui.ui.main import MainScreen

WhyNot = Callable[["MainScreen"], str]
PANES = ("fleet", "logs", "chips", "jobs", "reservations")
_GROUP_PANES = {
    "TPUs": ("fleet",),
    "Workers": ("fleet", "logs", "chips"),
    "Logs": ("logs",),
    "Jobs": ("jobs",),
    "Reservations": ("reservations",),
    "Everywhere": PANES,
}
_KEY_NAMES = {
    "slash": "/",
    "exclamation_mark": "!",
    "question_mark": "?",
    "escape": "esc",
    "down": "↓",
    "up": "↑",
    "left": "←",
    "right": "→",
    "pagedown": "pgdn",
    "pageup": "pgup",
}


@dataclass(frozen=True)
class Action:
    group: str
    keys: tuple[str, ...]
    label: str  # unique; short enough for the footer
    help: str
    run: Callable[["MainScreen"], object]  # may return a coroutine
    why_not: WhyNot = lambda _: ""
    changes: bool = False
    footer: int = 0  # its place in the footer; 0 for none

    @property
    def panes(self) -> tuple[str, ...]:
        return _GROUP_PANES[self.group]

    @property
    def shown_keys(self) -> str:
        return " ".join(_KEY_NAMES.get(key, key) for key in self.keys)

    def reason(self, screen: "MainScreen") -> str:
        """Why it is unavailable now; empty if it is available. The runner enforces; this only explains."""
        read_only = self.changes and screen.board.session.settings.read_only
        return "tpu-tui is in read-only mode" if read_only else self.why_not(screen)


def _each(check: Callable[[Tpu], str] = lambda _: "", *, one: bool = False) -> WhyNot:
    """An action is available if any of its targets allows it; the plan then names those skipped."""

    def why_not(screen: "MainScreen") -> str:
        fleet = screen.fleet
        targets = [tpu for tpu in [fleet.current] if tpu] if one else fleet.targets
        if not targets:
            return (
                "no marked TPU is in view; esc clears the marks"
                if fleet.marks and not one
                else "no TPU is selected"
            )
        reasons = ("it does not exist at the moment" if t.state == ABSENT else check(t) for t in targets)
        first = next(reasons)
        return first if first and all(reasons) else ""

    return why_not


def _no_workers(tpu: Tpu) -> str:
    if tpu.legacy:
        return "a legacy TPU Node has no VMs to log in to"
    return "" if tpu.state == "READY" else f"it is {tpu.state}"


def _not_deployable(tpu: Tpu) -> str:
    return _no_workers(tpu) if tpu.legacy or tpu.state in FINAL_STATES else ""


def _no_project(screen: "MainScreen") -> str:
    return "" if screen.board.session.settings.project else "no project is set"


def _nothing_to_sweep(screen: "MainScreen") -> str:
    return "" if any(queued.dead for queued in screen.board.snapshot.queued) else "no queued resource is dead"


def _no_errand(screen: "MainScreen") -> str:
    tpu = screen.fleet.current
    errand = screen.board.changing.get(tpu.ref) if tpu else None
    return "" if errand and errand.progress.status != "done" else "no job is working on it"


def _not_watchable(screen: "MainScreen") -> str:
    return "" if any(tpu.ref in screen.board.watching for tpu in screen.fleet.targets) else _each()(screen)


def _job(*statuses: str) -> WhyNot:
    def why_not(screen: "MainScreen") -> str:
        if (job := screen.jobs.current) is None:
            return "no job is selected"
        return f"it is {job.status}" if statuses and job.status not in statuses else ""

    return why_not


def _no_reservation(screen: "MainScreen") -> str:
    return "" if screen.reservations.current else "no reservation is selected"


def _no_log(screen: "MainScreen") -> str:
    return "" if screen.logs.buffer else "no log is open"


def _no_failure(screen: "MainScreen") -> str:
    return "" if screen.logs.buffer and screen.logs.buffer.first_failure else "nothing has failed"


_ANY, _ONE, _LIVE = _each(), _each(one=True), _each(_no_workers, one=True)
_DEPLOYABLE, _POWER = _each(_not_deployable), _each(lambda tpu: tpu.why_not_power)

# fmt: off
ACTIONS = (
    Action("TPUs", ("enter", "d"), "describe", "Describe", lambda s: s.changes.describe(), _ONE, footer=9),
    Action("TPUs", ("slash",), "filter", "Filter as you type", lambda s: s.open_search(), footer=7),
    Action("TPUs", ("space",), "mark", "Mark, to act on several", lambda s: s.fleet.toggle_mark(), _ONE,
           footer=12),
    Action("TPUs", ("o",), "sort", "Sort by the next column", lambda s: s.fleet.sort_by_next()),
    Action("TPUs", ("O",), "reverse", "Reverse the order", lambda s: s.fleet.reverse()),
    Action("TPUs", ("c",), "copy", "Copy the name", lambda s: s.changes.copy_names(), _ANY),
    Action("TPUs", ("n",), "create", "Create a TPU", lambda s: s.changes.create(), _no_project, True, 1),
    Action("TPUs", ("r",), "recreate", "Recreate with the same settings", lambda s: s.changes.recreate(),
           _ANY, True, 2),
    Action("TPUs", ("i",), "reimage", "Reimage with a chosen runtime", lambda s: s.changes.reimage(),
           _ANY, True, 3),
    Action("TPUs", ("ctrl+d",), "delete", "Delete", lambda s: s.changes.delete(), _ANY, True, 4),
    Action("TPUs", ("t",), "start/stop", "Start or stop", lambda s: s.changes.power(), _POWER, True, 10),
    Action("TPUs", ("u",), "restore", "Restore a deleted TPU", lambda s: s.changes.restore(),
           _no_project, True),
    Action("TPUs", ("b",), "babysit", "Babysit, or stop babysitting", lambda s: s.changes.babysit(),
           _not_watchable, True, 8),
    Action("TPUs", ("x",), "cancel job", "Cancel its job, or dismiss a failure",
           lambda s: s.changes.cancel_for_row(), _no_errand, True),
    Action("TPUs", ("S",), "sweep", "Sweep dead queued resources", lambda s: s.changes.sweep(),
           _nothing_to_sweep, True),
    Action("TPUs", ("L",), "lock", "Lock or unlock", lambda s: s.locks.toggle(), _ANY, footer=11),
    Action("TPUs", ("ctrl+s",), "save preset", "Save its settings as a preset",
           lambda s: s.changes.save_preset(), _ONE),

    Action("Workers", ("p",), "deploy", "Deploy code and start a run", lambda s: s.pods.deploy(),
           _DEPLOYABLE, True, 5),
    Action("Workers", ("P",), "redeploy", "Deploy again, with no dialog", lambda s: s.pods.deploy_again(),
           _DEPLOYABLE, True, 16),
    Action("Workers", ("l",), "logs", "Show the run's log", lambda s: s.focus_pane("logs"), _ONE, footer=6),
    Action("Workers", ("exclamation_mark",), "run", "Run a command on the workers", lambda s: s.pods.run(),
           _LIVE, True, 14),
    Action("Workers", ("s",), "shell", "Open a shell on a worker", lambda s: s.pods.shell(), _LIVE, True, 13),
    Action("Workers", ("H",), "ssh config", "Host entries for ssh and editors", lambda s: s.pods.ssh_config(),
           _each(_no_workers)),
    Action("Workers", ("K",), "kill", "Kill the run", lambda s: s.pods.kill(), _LIVE, True, 15),
    Action("Workers", ("F",), "free", "Free the chips from their holders", lambda s: s.pods.free(),
           _LIVE, True, 17),

    Action("Logs", ("slash",), "search", "Search", lambda s: s.open_search(), _no_log, footer=1),
    Action("Logs", ("w",), "workers", "Show only some workers", lambda s: s.pods.choose_workers(), _no_log,
           footer=2),
    Action("Logs", ("f",), "fold", "Fold lines that many workers print", lambda s: s.logs.toggle_fold(),
           footer=3),
    Action("Logs", ("W",), "wrap", "Wrap long lines", lambda s: s.logs.toggle_wrap(), footer=4),
    Action("Logs", ("right",), "pan right", "Scroll right", lambda s: s.logs.pan(16)),
    Action("Logs", ("left",), "pan left", "Scroll left", lambda s: s.logs.pan(-16)),
    Action("Logs", ("e",), "failure", "Go to the first failure", lambda s: s.logs.show_failure(), _no_failure,
           footer=7),
    Action("Logs", ("ctrl+s",), "save", "Save the whole log", lambda s: s.pods.save_log(), _no_log, footer=8),

    Action("Jobs", ("enter", "d"), "follow", "Follow its steps and commands", lambda s: s.changes.follow(),
           _job(), footer=1),
    Action("Jobs", ("R",), "resume", "Resume", lambda s: s.changes.resume(),
           _job("interrupted", "failed", "cancelled"), True, 2),
    Action("Jobs", ("x",), "cancel", "Cancel; this never deletes", lambda s: s.changes.cancel_job(),
           _job(*UNFINISHED), True, 3),

    Action("Reservations", ("e",), "extend", "Extend", lambda s: s.locks.extend(), _no_reservation, footer=1),
    Action("Reservations", ("x", "L"), "release", "Release", lambda s: s.locks.release(), _no_reservation,
           footer=2),
    Action("Reservations", ("C",), "clean up", "Clean up the dead and expired", lambda s: s.locks.clean_up(),
           footer=3),

    Action("Everywhere", ("j", "down"), "down", "Down", lambda s: s.move(1)),
    Action("Everywhere", ("k", "up"), "up", "Up; in a log, this pauses", lambda s: s.move(-1)),
    Action("Everywhere", ("pagedown",), "page down", "Down a page", lambda s: s.move(pages=1)),
    Action("Everywhere", ("pageup",), "page up", "Up a page", lambda s: s.move(pages=-1)),
    Action("Everywhere", ("g", "home"), "top", "To the top", lambda s: s.move(pages=-10**6)),
    Action("Everywhere", ("G", "end"), "bottom", "To the end; a log follows again",
           lambda s: s.move(pages=10**6)),
    Action("Everywhere", ("tab",), "next pane", "Next pane", lambda s: s.step_pane(1), footer=19),
    Action("Everywhere", ("shift+tab",), "previous pane", "Previous pane", lambda s: s.step_pane(-1)),
    Action("Everywhere", ("1",), "Logs", "Logs pane", lambda s: s.focus_pane("logs")),
    Action("Everywhere", ("2",), "Chips", "Chips pane", lambda s: s.focus_pane("chips")),
    Action("Everywhere", ("3",), "Jobs", "Jobs pane", lambda s: s.focus_pane("jobs")),
    Action("Everywhere", ("4",), "Reservations", "Reservations pane", lambda s: s.focus_pane("reservations")),
    Action("Everywhere", ("z",), "maximise", "Maximise the pane", lambda s: s.toggle_zoom(), footer=18),
    Action("Everywhere", ("ctrl+r",), "refresh", "Refresh now", lambda s: s.refresh_soon()),
    Action("Everywhere", ("T",), "theme", "Light or dark", lambda s: s.toggle_theme()),
    Action("Everywhere", ("question_mark",), "help", "These keys", lambda s: s.show_help()),
    Action("Everywhere", ("ctrl+p",), "palette", "Find an action by name", lambda s: s.open_palette()),
    Action("Everywhere", ("escape",), "back", "Back; clear the filter, then marks", lambda s: s.back(),
           footer=20),
    Action("Everywhere", ("q", "ctrl+c"), "quit", "Quit; jobs and runs go on", lambda s: s.leave()),
)
# fmt: on
BY_LABEL = {action.label: action for action in ACTIONS}
BY_KEY = {(pane, key): action for action in ACTIONS for pane in action.panes for key in action.keys}
