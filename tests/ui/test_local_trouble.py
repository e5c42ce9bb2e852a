"""Nothing on this machine, and no bug of ours, ends the app."""

import shutil
from pathlib import Path

import pytest
from textual import events

from tests.support.helpers import eventually, run_cli
from tests.support.pilot import bugs, running_app, take_bugs
from tests.support.scenes import ZONE, ended, happened, start_job
from tpu_tui.storage import state_dir
from tpu_tui.ui.actions import BY_LABEL
from tpu_tui.ui.screens.dialogs import Question

pytestmark = pytest.mark.slow


@pytest.fixture
def fleet(sim):
    sim.add_node("n1", state="PREEMPTED")
    return sim


async def test_a_bug_anywhere_is_shown_with_its_log_and_the_app_goes_on(fleet, monkeypatch):
    def fail(place):
        raise LookupError(place)

    async def fail_later(place):
        fail(place)

    async def logged(place):
        await eventually(lambda: place in bugs())
        assert "Traceback" in take_bugs()

    async def toasted(place):
        await logged(place)
        await user.toasted(f"a bug in tpu-tui: LookupError: {place}")

    monkeypatch.setitem(vars(BY_LABEL["sort"]), "run", lambda host: fail("a key"))
    monkeypatch.setitem(vars(BY_LABEL["reverse"]), "run", lambda host: fail_later("a flow"))
    async with running_app() as user:
        await user.sees_row("n1")
        await user.press("o")
        await toasted("a key")
        await user.toasted(str(state_dir() / "bugs.log"))
        await user.press("O")
        await logged("a flow")
        await user.sees("a bug in tpu-tui", "bugs.log")
        await user.press("escape")
        user.main.set_timer(0.01, lambda: fail("a timer"))
        await toasted("a timer")
        user.main.run_worker(fail_later("a worker"))
        await toasted("a worker")
        user.main.fleet.call_later(fail, "a widget")
        await toasted("a widget")

        dialog = Question("Sure?", "", "Yes")
        dialog.action_yes = lambda: fail("a dialog")
        await user.app.push_screen(dialog, lambda answer: fail("a callback"))
        await user.loaded()
        await user.pilot.click("#yes")
        await toasted("a dialog")
        await user.press("escape")
        await toasted("a callback")

        with monkeypatch.context() as patch:
            patch.setattr(user.main.fleet, "render_line", lambda y: fail("a frame"))
            user.main.fleet.refresh()
            await eventually(lambda: "a frame" in bugs())
        await toasted("a frame")
        fleet.add_node("n2")
        await user.go_to("n2")
        await user.sees("▌ n2")


async def test_a_region_as_gclouds_zone_is_pointed_out_and_the_form_opens(fleet, monkeypatch):
    monkeypatch.setenv("CLOUDSDK_COMPUTE_ZONE", "us-central1")
    async with running_app() as user:
        await user.sees_row("n1")
        await user.press("n")
        await user.sees("Create a TPU", "us-central1")
        await user.press("escape")
        await user.at_main()


async def test_two_clicks_or_keys_in_one_packet_close_one_dialog(fleet):
    def twice(make):
        screen = user.app.screen
        for _ in range(2):
            screen.post_message(make(screen))

    async with running_app() as user:
        await user.sees_row("n1")
        await user.press("ctrl+p")
        await user.sees("Find an action")
        twice(lambda screen: events.Click(screen, 1, 40, 0, 0, 1, False, False, False, 1, 40))
        await user.at_main()

        await user.app.push_screen(beneath := Question("Beneath", "", "Yes"))
        await user.app.push_screen(above := Question("Above", "", "Yes"))
        above.dismiss()
        above.dismiss()
        await user.pilot.pause()
        assert user.app.screen is beneath


@pytest.mark.parametrize("size", [(2, 24), (80, 1), (1, 1), (7, 3)], ids=str)
async def test_every_screen_survives_a_tiny_terminal(ssh_sim, monkeypatch, size):
    monkeypatch.setenv("CLOUDSDK_COMPUTE_ZONE", ZONE)
    ssh_sim.add_node("pod", type="v4-16")
    ssh_sim.add_node("z", state="PREEMPTED")
    ended(start_job("delete", "z"))
    async with running_app(size, toasts=True) as user:
        main = user.main
        await user.until(lambda: main.state.past.caught_up and main.state.jobs)
        for keys in (*"dnrupLsHK?!", "3d", ["ctrl+p"]):
            await user.press(*keys)
            await user.until(lambda: user.app.screen is not main)
            await user.loaded()
            assert user.screen is not None
            await user.press("escape")
            await user.at_main()
        main.say("A toast, with a word as long as this one: incomprehensibilities")
        for key in ("1", "W", "2", "4", "escape", "slash", "x", "escape"):
            await user.press(key)
            assert user.screen is not None
        await user.pilot.resize_terminal(80, 24)
        await user.sees_row("pod", "READY")


async def test_it_works_after_its_working_folder_is_removed(fleet, tmp_path, monkeypatch):
    (folder := tmp_path / "gone").mkdir()
    monkeypatch.chdir(folder)
    async with running_app() as user:
        await user.sees_row("n1")
        shutil.rmtree(folder)
        await user.press("r")
        await user.confirm()
        await user.toasted("Recreate n1: done")
        await user.sees_row("n1", "READY")
        await user.press("p")
        await user.sees("Not done", "folder")
    assert happened(fleet, "created") == ["n1"]


async def test_a_damaged_job_or_saved_spec_is_named_and_the_rest_work(fleet):
    fleet.add_node("n2", state="PREEMPTED")
    jobs = [start_job("delete", name) for name in ("n1", "n2")]
    for job in jobs:
        ended(job)
    (jobs[0].folder / "plan.json").write_text('{"format": 1, "plan": 3')
    [spec] = state_dir().glob("specs/**/*n1*.json")
    spec.write_text('{"format": 1, "spec": []}')
    async with running_app((250, 30)) as user:
        await user.sees(jobs[0].id, "Press n to create one")  # the cached listing has them still
        await user.press("3")
        await user.sees("Delete n2")
        await user.press("escape", "u")
        await user.toasted(spec.name)
        await user.sees("Restore", "n2")
        await user.press("enter")
        await user.confirm()
        await user.sees_row("n2", "READY")


async def test_a_state_folder_that_cannot_be_written_stops_only_the_change(fleet):
    state_dir().parent.mkdir(parents=True, exist_ok=True)
    state_dir().write_text("a file stands in its place, which stops root too")
    async with running_app() as user:
        await user.sees_row("n1")
        await user.press("ctrl+d")
        await user.confirm()
        await user.sees("Not done", "journal")
        await user.press("escape")
        await user.sees_row("n1", "PREEMPTED")
    assert not fleet.events


async def test_a_lock_folder_that_cannot_be_used_is_named(fleet, monkeypatch):
    Path("locks").write_text("a file")
    monkeypatch.setenv("TPU_TUI_LOCK_DIR", str(Path("locks/inside").absolute()))
    async with running_app() as user:
        await user.sees_row("n1")
        await user.press("L")
        await user.sees("Lock n1")
        await user.press("enter")
        await user.sees("Not done", "locks")


async def test_a_broken_recipe_file_is_named_and_the_last_deploy_is_still_offered(ssh_sim):
    ssh_sim.add_node("one")
    ssh_sim.add_node("two")
    Path("code").mkdir()
    Path("code/data.txt").touch()
    run_cli("deploy", "one", "--source=code", "--run=true")
    Path("tpu-tui.toml").write_text("[recipes")
    async with running_app() as user:
        await user.go_to("two")
        await user.press("p")
        await user.sees("Not done", "Expected")
        await user.press("escape", "k", "p")
        await user.toasted("tpu-tui.toml")
        await user.sees("as last deployed", "only differences")
