"""Every action in the table, seen through to its end."""

import asyncio
import inspect
from pathlib import Path

import pytest

from tests.support.helpers import run_cli
from tests.support.pilot import running_app
from tests.support.scenes import ZONE, happened, session, start_job
from tests.support.stored_runs import store_sweep
from tpu_tui.model import Ref
from tpu_tui.ui.actions import ACTIONS, BY_KEY, BY_LABEL
from tpu_tui.ui.screens.confirm import Confirm
from tpu_tui.ui.screens.create import CreateForm
from tpu_tui.ui.screens.deploy import DeployDialog
from tpu_tui.ui.screens.dialogs import Choice, Notice, Prompt, Question

# The row that an action needs for itself. All others are tried on "live".
ROWS = {
    "recreate": "again",
    "reimage": "image",
    "delete": "doomed",
    "start/stop": "off",
    "cancel job": "slow",
    "load more": "image",
    "rerun": "again",
    "vary": "doomed",
    "cancel run": "off",
}
# What is typed into a prompt, by the first word of its heading.
ANSWERS = {"Run": ":", "Push": "code", "Pull": "data.txt"}


@pytest.fixture
def finished(monkeypatch):
    """The labels of the actions that have run to their end."""
    labels = []

    def recorded(label, run):
        async def flow(coroutine):
            try:
                await coroutine
            finally:
                labels.append(label)

        def start(host):
            if inspect.iscoroutine(result := run(host)):
                return flow(result)
            return labels.append(label)

        return start

    for action in ACTIONS:
        monkeypatch.setitem(vars(action), "run", recorded(action.label, action.run))
    return labels


async def agree(user, dialog, refusals):
    if isinstance(dialog, Confirm):
        await user.until(lambda: dialog.plan)
        await user.confirm(dialog.plan.typed_confirmation)
    elif isinstance(dialog, CreateForm):
        await user.until(lambda: dialog.draft)
        await user.press("ctrl+s")
        await user.confirm()
    elif isinstance(dialog, Question | DeployDialog):
        await user.press("y")
    elif isinstance(dialog, Prompt | Choice):
        await user.press(*ANSWERS.get(dialog.heading.split()[0], ""), "enter")
    else:
        if isinstance(dialog, Notice):
            refusals.append(dialog.error.message)
        await user.press("escape")
    await user.until(lambda: dialog not in user.app.screen_stack)


@pytest.mark.slow
async def test_every_action_runs_to_its_end(ssh_sim, monkeypatch, finished):
    sim, refusals = ssh_sim, []
    monkeypatch.setenv("CLOUDSDK_COMPUTE_ZONE", ZONE)
    for name in ("again", "image", "doomed", "slow"):
        sim.add_node(name, state="PREEMPTED")
    sim.add_node("live")
    sim.add_node("off", state="STOPPED")
    sim.add_queued("swept", state="FAILED")
    store_sweep(session().settings, "lr", {"1": 2.0, "2": 3.0})
    Path("code").mkdir()
    Path("code/data.txt").touch()
    Path("tpu-tui.toml").write_text("[recipes.train]\nsource = 'code'\nrun = 'exit 3'\n")

    def settled():
        return all(job.status == "done" or job.plan.action == "babysit" for job in session().jobs.all())

    async def prepare(action):
        if action.label == "restore":
            await user.until(lambda: settled() and not user.row("doomed"))
            for name in ("again", "image"):  # one that the listing lacks would be offered too
                await user.sees_row(name, "READY")
        elif action.label == "cancel job":
            await user.until(settled)
            sim.fail("stockout", times=None)
            start_job("recreate", "slow", "--retry=600")
            await user.until(lambda: "slow" in happened(sim, "deleted"))
        elif action.label == "failure":
            await asyncio.to_thread(run_cli, "deploy", "live")
        elif action.label == "load more":
            await asyncio.to_thread(run_cli, "deploy", "image", "--run", "seq 5000")
        elif action.label in ("rerun", "vary", "cancel run"):
            run = "sleep 600" if action.label == "cancel run" else "true"
            await asyncio.to_thread(run_cli, "deploy", ROWS[action.label], "--run", run)
        main.focus_pane("fleet")
        name = ROWS.get(action.label, "live")
        await user.sees_row(name)
        main.fleet.select(Ref(ZONE, name))
        if action.group == "Runs" or action.label == "attempt":
            main.focus_pane("runs")
            main.runs.select(await entry_named("lr" if action.label == "unfold" else name))
        main.focus_pane(action.panes[0])
        if action.group == "Jobs":
            main.jobs.select(next(job.id for job in main.jobs.rows if job.plan.title == "Recreate slow"))
        await user.until(lambda: not action.reason(main))

    async def entry_named(name):
        await user.until(lambda: any(entry.of.name == name for entry in main.runs.rows))
        return next(entry.id for entry in reversed(main.runs.rows) if entry.of.name == name)

    async def perform(action):
        await user.press(action.keys[0])
        while True:
            await user.until(lambda: action.label in finished or user.app.screen is not main)
            if user.app.screen is main:
                break
            await agree(user, user.app.screen, refusals)
        if main.has_class("searching"):
            await user.press("enter")
        main.fleet.marks.clear()

    async with running_app((80, 24)) as user:
        main = user.main
        for action in ACTIONS[:-1]:
            await prepare(action)
            await perform(action)
        await user.press("q")
    assert finished == [action.label for action in ACTIONS]
    assert refusals == ["This terminal cannot be handed over."]
    assert {"again", "image", "doomed", "slow"} <= set(happened(sim, "deleted"))


@pytest.mark.slow
@pytest.mark.parametrize("populated", [False, True])
async def test_no_key_crashes_any_pane_when_there_is_little_to_act_on(sim, populated):
    if populated:
        sim.add_queued("q", state="FAILED")
    async with running_app((80, 24)) as user:
        await user.until(lambda: user.main.state.snapshot.live)
        loops = len(user.app.workers)
        for (pane, key), action in BY_KEY.items():
            if action.label == "quit" or (action.group == "Everywhere" and key != action.keys[0]):
                continue
            user.main.focus_pane(pane)
            await user.press(key)
            await user.until(lambda: len(user.app.workers) == loops or user.app.screen is not user.main)
            if user.app.screen is not user.main or user.main.has_class("searching"):
                await user.press("escape")
            await user.at_main()
    assert not sim.events


def test_no_two_actions_share_a_key_or_a_label():
    assert len(BY_KEY) == sum(len(action.panes) * len(action.keys) for action in ACTIONS)
    assert len(BY_LABEL) == len(ACTIONS)
