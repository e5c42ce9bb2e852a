"""Plans, the create form and the project chooser, by keyboard."""

import asyncio

import pytest
from textual.containers import Vertical
from textual.widgets import Static

from tests.support.pilot import running_app
from tests.support.scenes import SPOT, ZONE, calls, configure, session, start_job
from tpu_tui.model import Ref
from tpu_tui.ui.screens.dialogs import Dialog

pytestmark = pytest.mark.slow


async def test_a_bulk_plan_is_a_table_and_a_long_flag_is_never_broken(sim):
    sim.add_node("a", state="PREEMPTED", schedulingConfig=SPOT, description="x" * 90 + "END")
    sim.add_node("b", state="PREEMPTED", schedulingConfig=SPOT)
    session().reservations.lock(Ref(ZONE, "b"), note="mine")
    async with running_app((80, 60)) as user:
        await user.sees_row("b")
        await user.until(lambda: user.main.state.reservations)
        await user.press("ctrl+a", "r")
        await user.sees("2 TPUs: a, b", ": mine", "Delete NAME", "an hour in all", "--description=xxx")
        assert user.screen.count("Save its settings") == 1
        assert "END" not in user.screen
        await user.press("right", "right", "c")
        await user.sees("xxEND")
        assert f"tpu-vm delete a \\\n    --project={sim.project} \\\n" in user.app.clipboard


async def test_the_create_form_shows_price_quota_and_zones_and_follows_the_scheduling(sim, monkeypatch):
    monkeypatch.setenv("CLOUDSDK_COMPUTE_ZONE", "us-east1-d")
    monkeypatch.setenv("TPU_TUI_FAMILY", "v6e")
    sim.set_quota("tpu-v6e", 4)
    async with running_app() as user:
        await user.sees("Press n to create one")
        await user.press("n")
        await user.sees("about $21.60 an hour", "about 4 cores left: too few", "europe-west4-a")
        assert "Run for" not in user.screen
        await user.press("tab", "tab", "tab", "tab", "enter", "end", "enter")
        await user.sees("about $10.80 an hour", "Run for")
        await user.press("tab", *"4h")
        await user.sees("--max-run-duration=", "queued-resources create")
        await user.press("tab", "tab", "enter", "down", "enter")
        await user.sees("gcloud compute instance")


async def test_a_failed_quota_look_up_hides_only_the_quota(sim, monkeypatch):
    monkeypatch.setenv("CLOUDSDK_COMPUTE_ZONE", ZONE)
    monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_SERVICEUSAGE", "http://127.0.0.1:9/")
    async with running_app() as user:
        await user.sees("Press n to create one")
        await user.press("n", *"one")
        await user.sees("about $12.88 an hour", "Offered in", "create one")
        assert "Quota" not in user.screen
        await user.press("ctrl+s")
        await user.confirm()
        await user.sees_row("one", "READY")


async def test_deleting_a_row_that_a_job_is_bringing_back_calls_the_job_off(sim):
    sim.add_node("n1", state="PREEMPTED", schedulingConfig=SPOT)
    sim.fail("stockout", times=None)
    job = start_job("recreate", "n1", "--retry=600")
    async with running_app() as user:
        await user.sees_row("n1", "ABSENT", "no capacity")
        await user.press("ctrl+d")
        await user.sees(f"Ends these jobs' work on it: {job.id}")
        await user.confirm("n1")
        await user.sees("Press n to create one")
        await user.toasted("Delete n1: done")
    assert not session().jobs.claiming([Ref(ZONE, "n1")], watching=False)
    assert (sim.nodes(), len(calls(sim, "create"))) == ([], 1)


async def test_a_first_run_offers_gclouds_projects_and_another_can_be_typed(sim, monkeypatch):
    monkeypatch.delenv("CLOUDSDK_CORE_PROJECT")
    configure(lab=sim.project, work="zz-other")
    sim.add_node("here", state="STOPPED")
    async with running_app() as user:
        await user.sees("Choose a project", "configuration lab", "zz-other")
        await user.press("enter")
        await user.mark("here")
        assert user.main.state.session.settings.configuration == "lab"
        await user.press("ctrl+o")
        await user.sees("configuration lab · now")
        await user.press("end", "enter", *"a/b", "enter")
        await user.sees("is not a project's ID")
        await user.press("ctrl+u", *"typed", "enter")
        await user.toasted("Now in typed")
        assert (user.main.state.session.settings.project, user.main.fleet.marks) == ("typed", set())


async def test_a_toast_is_drawn_once_when_a_dialog_opens(sim):
    sim.add_node("a", schedulingConfig=SPOT)
    async with running_app((80, 24), toasts=True) as user:
        await user.sees_row("a")
        user.app.notify("Some news", timeout=600)
        await user.sees("Some news")
        await user.press("exclamation_mark")
        await user.sees("Run on a", "Some news")
        assert user.screen.count("Some news") == 1


@pytest.mark.parametrize("closed_by", ["escape", "the app's exit"])
async def test_an_answer_that_comes_while_a_dialog_closes_is_dropped(sim, closed_by):
    answer, outcomes = asyncio.Event(), []

    async def look_up():
        try:
            await answer.wait()
            outcomes.append("drawn")
        except asyncio.CancelledError:
            outcomes.append("dropped")
            raise

    class Line(Static):
        def on_unmount(self):
            answer.set()

    class Part(Vertical):
        def on_mount(self):
            self.run_worker(look_up())

    class Slow(Dialog):
        def body(self):
            yield Part(Line("asking"))

        def on_mount(self):
            self.run_worker(look_up())

    async with running_app() as user:
        await user.app.push_screen(Slow("Slow"))
        await user.sees("asking")
        if closed_by == "escape":
            await user.press("escape")
            await user.until(lambda: len(outcomes) == 2)
    assert outcomes == ["dropped", "dropped"]
