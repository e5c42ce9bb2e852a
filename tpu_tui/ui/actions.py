"""The one table of actions behind the keys, the footer, help, the palette and the key reference."""

from operator import methodcaller

from tpu_tui.model import Ref, Tpu
from tpu_tui.ui.flows.action import (
    PANES_OF_GROUP,
    Action,
    ActionScreen,
    WhyNot,
    elsewhere,
    managed,
    no_attempt,
    no_run,
    no_target,
    no_workers,
    not_deployable,
    nothing_viewed,
    read_only,
)
from tpu_tui.ui.flows.lazy import (
    file_flows,
    launch_flows,
    lock_flows,
    run_flows,
    show_audit,
    switch_project,
    tpu_flows,
    worker_flows,
)
from tpu_tui.ui.panes.dock import DOCK_PANES
from tpu_tui.ui.state.fleet import ABSENT

TABLES = ("fleet", "runs")
PANES = (*TABLES, *(pane.id for pane in DOCK_PANES))
PANES_OF_GROUP.update(
    {
        "TPUs and runs": TABLES,
        "TPUs": ("fleet",),
        "Runs": ("runs",),
        "Workers": ("fleet", *(pane.id for pane in DOCK_PANES if pane.about_a_tpu)),
        **{pane.title: (pane.id,) for pane in DOCK_PANES},
        "Everywhere": PANES,
    }
)
_FAR = 10**6  # pages
_PANE_LETTERS = {"history": "h"}


def _no_power(tpu: Tpu) -> str:
    return managed(tpu) or tpu.why_not_power


def _no_update(tpu: Tpu) -> str:
    from tpu_tui.cloud.changes import why_not_update  # not for the first frame

    return why_not_update(tpu)


def _not_deletable(host: ActionScreen) -> str:
    """To delete a TPU that a job is bringing back calls that job off."""
    reason = no_target(managed)(host)
    return "" if reason and any(tpu.state == ABSENT for tpu in host.targets) else reason


def _no_rows(host: ActionScreen) -> str:
    return "" if host.table.rows else "there is nothing to mark"


def _no_project(host: ActionScreen) -> str:
    return "" if host.state.session.settings.project else "no project is set"


def _nothing_to_sweep(host: ActionScreen) -> str:
    return "" if any(queued.dead for queued in host.state.snapshot.queued) else "no queued resource is dead"


def _no_job(host: ActionScreen) -> str:
    changes = host.state.changes_of(host.targets)
    return "" if any(progress.status != "done" for _, progress in changes) else "no job is working on it"


def _not_watchable(host: ActionScreen) -> str:
    """To stop babysitting only cancels a job, which read-only mode allows."""
    targets, state = host.targets, host.state
    starts = any(tpu.state != ABSENT and not state.watch_of(tpu) for tpu in targets)
    if starts:
        return read_only(host) or no_target(managed)(host)
    return "" if state.watches_of(targets) else no_target()(host)


async def _update(host: ActionScreen) -> None:
    from tpu_tui.ui.flows.tpus import UpdateFlow  # the first frame needs no dialog

    await UpdateFlow(host).update()


def _nothing_to_forward(host: ActionScreen) -> str:
    """The key also lists the forwards that are open."""
    return "" if host.worker_feeds.transfers.forwards else no_target(no_workers)(host)


def _nothing_to_mark(host: ActionScreen) -> str:
    return nothing_viewed(host) if host.table is host.fleet else _no_entry(host)


def _no_log(host: ActionScreen) -> str:
    return nothing_viewed(host) if host.table is host.fleet else no_run(host)


def _no_entry(host: ActionScreen) -> str:
    return "" if host.runs.current else "no run is selected"


def _no_sweep(host: ActionScreen) -> str:
    entry = host.runs.current
    return _no_entry(host) or ("" if entry and host.runs.sweep_of(entry) else "it is in no sweep")


def _no_runs(host: ActionScreen) -> str:
    if not host.runs.marks:
        return _no_entry(host)
    return "" if host.runs.marked_rows else "no marked run is in view; esc clears the marks"


def _none_is(*, over: bool) -> WhyNot:
    def why_not(host: ActionScreen) -> str:
        if reason := _no_runs(host) or elsewhere(host, or_marked=True):
            return reason
        fits = any(row.over == over for row in host.runs.targets)
        return "" if fits else "it is still going" if over else "it is over"

    return why_not


def _tpu_is_gone(host: ActionScreen) -> str:
    return no_run(host) or ("" if host.state.tpus_of(host.runs.run) else "it has no TPU now")


def _place(host: ActionScreen) -> Ref | None:
    """The cursor's TPU, or that of the cursor's run. It need not exist any more."""
    if host.table is host.fleet:
        return host.viewed.ref if host.viewed else None
    run = host.runs.run
    return Ref(run.zone, run.tpu) if run and run.zone and run.tpu else None


def _no_place(host: ActionScreen) -> str:
    if _place(host):
        return ""
    return nothing_viewed(host) if host.table is host.fleet else no_run(host) or "it has had no TPU"


def _open_run(host: ActionScreen) -> object:
    if host.runs.run:
        return run_flows(host).describe()
    host.runs.toggle_fold()
    return None


# fmt: off
_TABLES = (
    Action("TPUs and runs", ("N",), "launch", "Launch a run, and see it through",
           lambda host: launch_flows(host).launch(), why_not=_no_project, changes=True, footer=1),
    Action("TPUs and runs", ("slash",), "filter", "Filter as you type", lambda host: host.open_search(),
           footer=8),
    Action("TPUs and runs", ("space",), "mark", "Mark, to act on several",
           lambda host: host.table.toggle_mark(), why_not=_nothing_to_mark, footer=12),
    Action("TPUs and runs", ("ctrl+a",), "mark all", "Mark all that are shown, or none",
           lambda host: host.table.toggle_all_marks(), why_not=_no_rows),
    Action("TPUs and runs", ("o",), "sort", "Sort by the next column", lambda host: host.table.sort_by_next(),
           footer=17),
    Action("TPUs and runs", ("O",), "reverse", "Reverse the order", lambda host: host.table.reverse()),
    Action("TPUs and runs", ("Q",), "quota", "Quota, and how much is left",
           lambda host: tpu_flows(host).quota(), why_not=_no_project),
    Action("TPUs and runs", ("A",), "audit", "Who created, stopped or deleted it",
           lambda host: show_audit(host, _place(host)), why_not=_no_place),
)
_RUNS = (
    Action("Runs", ("R",), "TPUs", "Back to the TPUs", lambda host: host.focus_pane("fleet"), footer=3),
    Action("Runs", ("enter", "d"), "open", "Describe a run; unfold a sweep", _open_run,
           why_not=_no_entry, footer=4),
    Action("Runs", ("f", "right", "left"), "unfold", "Unfold or fold its sweep",
           lambda host: host.runs.toggle_fold(), why_not=_no_sweep),
    Action("Runs", ("v",), "curves", "Curves, together and at full size",
           lambda host: run_flows(host).curves(), why_not=_no_runs, footer=5),
    Action("Runs", ("l",), "log", "Show its log", lambda host: host.focus_pane("logs"),
           why_not=no_run, footer=2),
    Action("Runs", ("a",), "attempts", "The log of an earlier attempt",
           lambda host: run_flows(host).choose_attempt(), why_not=no_attempt, footer=14),
    Action("Runs", ("t",), "its TPU", "Go to its TPU", lambda host: run_flows(host).go_to_tpu(),
           why_not=_tpu_is_gone, footer=13),
    Action("Runs", ("r",), "rerun", "Rerun with the same code and terms",
           lambda host: run_flows(host).rerun(), why_not=_none_is(over=True), changes=True, footer=6),
    Action("Runs", ("e",), "vary", "Rerun with other variables",
           lambda host: run_flows(host).rerun(edited=True), why_not=_none_is(over=True), changes=True),
    Action("Runs", ("x",), "cancel run", "Cancel, and bring its results home",
           lambda host: run_flows(host).cancel(), why_not=_none_is(over=False), changes=True, footer=9),
    Action("Runs", ("c",), "copy id", "Copy the ID", lambda host: run_flows(host).copy_ids(),
           why_not=_no_runs),
)
_TPUS = (
    Action("TPUs", ("R",), "runs", "The runs, with or without a TPU", lambda host: host.focus_pane("runs"),
           footer=3),
    Action("TPUs", ("enter", "d"), "describe", "Describe", lambda host: tpu_flows(host).describe(),
           why_not=nothing_viewed, footer=9),
    Action("TPUs", ("c",), "copy", "Copy the name", lambda host: tpu_flows(host).copy_names(),
           why_not=no_target()),
    Action("TPUs", ("n",), "create", "Create a TPU", lambda host: tpu_flows(host).create(),
           why_not=_no_project, changes=True, footer=4),
    Action("TPUs", ("r",), "recreate", "Recreate with the same settings",
           lambda host: tpu_flows(host).recreate(), why_not=no_target(managed), changes=True, footer=6),
    Action("TPUs", ("i",), "reimage", "Reimage with a chosen runtime", lambda host: tpu_flows(host).reimage(),
           why_not=no_target(managed), changes=True, footer=11),
    Action("TPUs", ("ctrl+d",), "delete", "Delete", lambda host: tpu_flows(host).delete(),
           why_not=_not_deletable, changes=True, footer=7),
    Action("TPUs", ("t",), "start/stop", "Start or stop", lambda host: tpu_flows(host).power(),
           why_not=no_target(_no_power), changes=True, footer=10),
    Action("TPUs", ("e",), "update", "Edit labels, metadata and disks",
           _update, why_not=no_target(_no_update), changes=True),
    Action("TPUs", ("u",), "restore", "Restore a deleted TPU", lambda host: tpu_flows(host).restore(),
           why_not=_no_project, changes=True),
    Action("TPUs", ("b",), "babysit", "Babysit, or stop babysitting", lambda host: tpu_flows(host).babysit(),
           why_not=_not_watchable, footer=9),
    Action("TPUs", ("x",), "cancel job", "Cancel its job, or dismiss a failure",
           lambda host: tpu_flows(host).cancel_for_row(), why_not=_no_job),
    Action("TPUs", ("S",), "sweep", "Sweep dead queued resources", lambda host: tpu_flows(host).sweep(),
           why_not=_nothing_to_sweep, changes=True),
    Action("TPUs", ("L",), "lock", "Lock or unlock", lambda host: lock_flows(host).toggle(),
           why_not=no_target(), footer=11),
    Action("TPUs", ("ctrl+s",), "save preset", "Save its settings as a preset",
           lambda host: tpu_flows(host).save_preset(), why_not=no_target()),
)
_WORKERS = (
    Action("Workers", ("p",), "deploy", "Deploy code and start a run",
           lambda host: worker_flows(host).deploy(),
           why_not=no_target(not_deployable), changes=True, footer=5),
    Action("Workers", ("P",), "redeploy", "Deploy again, with no dialog",
           lambda host: worker_flows(host).deploy_again(),
           why_not=no_target(not_deployable), changes=True, footer=16),
    Action("Workers", ("l",), "logs", "Show the run's log", lambda host: host.focus_pane("logs"),
           why_not=_no_log, footer=2),
    Action("Workers", ("exclamation_mark",), "run", "Run a command on the workers",
           lambda host: worker_flows(host).run(), why_not=no_target(no_workers), changes=True, footer=14),
    Action("Workers", ("s",), "shell", "Open a shell on a worker", lambda host: worker_flows(host).shell(),
           why_not=no_target(no_workers), changes=True, footer=13),
    Action("Workers", ("H",), "ssh config", "Host entries for ssh and editors",
           lambda host: worker_flows(host).ssh_config(), why_not=no_target(no_workers)),
    Action("Workers", ("K",), "kill", "Kill the run", lambda host: worker_flows(host).kill(),
           why_not=no_target(no_workers), changes=True, footer=15),
    Action("Workers", ("F",), "free", "Free the chips from their holders",
           lambda host: worker_flows(host).free(), why_not=no_target(no_workers), changes=True, footer=17),
    Action("Workers", ("Y",), "stacks", "Where its Python processes are",
           lambda host: worker_flows(host).stacks(), why_not=no_target(no_workers)),
    Action("Workers", ("U",), "push", "Push files to every worker", lambda host: file_flows(host).push(),
           why_not=no_target(no_workers), changes=True),
    Action("Workers", ("D",), "pull", "Pull files home", lambda host: file_flows(host).pull(),
           why_not=no_target(no_workers)),
    Action("Workers", ("B",), "forward", "Forward a port, as for TensorBoard",
           lambda host: file_flows(host).forward(), why_not=_nothing_to_forward),
)
_EVERYWHERE = (
    Action("Everywhere", ("j", "down"), "down", "Down", lambda host: host.move(lines=1)),
    Action("Everywhere", ("k", "up"), "up", "Up; in a log, this pauses", lambda host: host.move(lines=-1)),
    Action("Everywhere", ("pagedown",), "page down", "Down a page", lambda host: host.move(pages=1)),
    Action("Everywhere", ("pageup",), "page up", "Up a page", lambda host: host.move(pages=-1)),
    Action("Everywhere", ("g", "home"), "top", "To the top", lambda host: host.move(pages=-_FAR)),
    Action("Everywhere", ("G", "end"), "bottom", "To the end; a log follows again",
           lambda host: host.move(pages=_FAR)),
    Action("Everywhere", ("tab",), "next pane", "Next pane", lambda host: host.step_pane(1), footer=19),
    Action("Everywhere", ("shift+tab",), "previous pane", "Previous pane", lambda host: host.step_pane(-1)),
    Action("Everywhere", ("0",), "Overview", "Overview of the TPU or run", lambda host: host.show_overview()),
    *(
        Action("Everywhere", (str(number), *_PANE_LETTERS.get(pane.id, "")), pane.title, f"{pane.title} pane",
               methodcaller("focus_pane", pane.id))
        for number, pane in enumerate(DOCK_PANES, 1)
    ),
    Action("Everywhere", ("z",), "maximise", "Maximise the pane", lambda host: host.toggle_zoom(), footer=18),
    Action("Everywhere", ("ctrl+r",), "refresh", "Refresh now", lambda host: host.refresh_soon()),
    Action("Everywhere", ("ctrl+o",), "project", "Switch project or configuration", switch_project),
    Action("Everywhere", ("T",), "theme", "Light or dark", lambda host: host.toggle_theme()),
    Action("Everywhere", ("question_mark",), "help", "These keys", lambda host: host.show_help()),
    Action("Everywhere", ("ctrl+p",), "palette", "Find an action by name", lambda host: host.open_palette()),
    Action("Everywhere", ("escape",), "back", "Back; clear the filter, then marks", lambda host: host.back(),
           footer=20),
    Action("Everywhere", ("q", "ctrl+c"), "quit", "Quit; jobs and runs go on", lambda host: host.leave()),
)
# fmt: on
_OF_PANES = tuple(action for pane in DOCK_PANES for action in pane.actions)
ACTIONS = (*_TABLES, *_TPUS, *_WORKERS, *_RUNS, *_OF_PANES, *_EVERYWHERE)
BY_LABEL = {action.label: action for action in ACTIONS}
BY_KEY = {(pane, key): action for action in ACTIONS for pane in action.panes for key in action.keys}
