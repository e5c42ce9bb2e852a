"""The ways in which terminal apps destroy the wrong thing, or mislead."""

import pytest
from textual.events import MouseScrollDown, MouseScrollUp

from tests.support.helpers import run_cli, until
from tests.support.pilot import running_app
from tests.support.scenes import SPOT, happened, session, start_job

pytestmark = pytest.mark.slow


@pytest.fixture
def fleet(sim):
    for name in ("b", "c", "d"):
        sim.add_node(name, state="PREEMPTED", schedulingConfig=SPOT)
    return sim


async def test_a_refresh_never_moves_the_cursor_or_a_dialog_to_another_tpu(fleet):
    async with running_app() as user:
        await user.go_to("c")
        fleet.add_node("a")
        await user.sees_row("a")
        await user.press("ctrl+d")
        await user.sees("Delete c")
        fleet.remove_node("b")
        await user.until(lambda: len(user.main.fleet.rows) == 3)
        await user.confirm()
        await user.until(lambda: len(user.main.fleet.rows) == 2)
        await user.press("ctrl+d")
        await user.toasted("no TPU is selected")
        await user.press("j")
        assert user.main.fleet.current.name == "d"
    assert happened(fleet, "deleted") == ["c"]


async def test_a_dialog_never_deletes_a_namesake(fleet):
    async with running_app() as user:
        await user.go_to("b")
        await user.press("ctrl+d")
        await user.sees("Delete b")
        fleet.remove_node("b")
        fleet.add_node("b", state="PREEMPTED")
        await user.confirm()
        await user.sees("another has taken its name")
    assert not fleet.events


async def test_hidden_and_dead_marks_are_left_out_and_the_rest_are_named(fleet):
    fleet.add_node("e", labels={"keep": "yes"})
    async with running_app() as user:
        await user.sees_row("e")
        await user.press("space", "space", "space", "space", "slash", *"!keep=yes", "enter")
        fleet.remove_node("b")
        fleet.add_node("b")
        await user.sees("2 marked", "2 hidden or gone")
        await user.press("ctrl+d")
        await user.sees("2 TPUs: c, d")
        await user.confirm("3")
        await user.press("backspace", "2", "enter")
        await user.toasted("Delete c: done")
        await user.toasted("Delete d: done")
    assert sorted(happened(fleet, "deleted")) == ["c", "d"]


async def test_a_repeated_enter_or_y_confirms_nothing(fleet):
    fleet.add_node("a")
    async with running_app() as user:
        await user.go_to("b")
        await user.press("ctrl+d")
        await user.sees("Delete b")
        await user.loaded()
        await user.press("c")
        assert "tpu-vm delete b" in user.app.clipboard
        await user.press("enter")
        await user.at_main()
        await user.press("k", "ctrl+d")
        await user.sees("Delete a")
        await user.loaded()
        await user.press("y", "y", "enter", "enter", "escape")
        await user.at_main()
    assert not session().jobs.all()


async def test_stale_data_says_so_and_recovers(fleet):
    fleet.add_node("far", zone="europe-west4-a", type="v3-8")
    async with running_app() as user:
        await user.sees_row("far")
        fleet.unreachable.add("europe-west4-a")
        await user.sees("partly stale", "Unknown zones: europe-west4-a")
        assert ("READY?" in user.row("far"), "?" in user.row("b")) == (True, False)
        fleet.unreachable.clear()
        await user.until(lambda: "stale" not in user.screen)


async def test_the_last_listing_shows_at_once_marked_stale(fleet):
    run_cli("list")
    fleet.fail("outage", times=None)
    async with running_app() as user:
        await user.sees("PREEMPTED?", "stale", "Showing old data")


async def test_outside_text_is_never_markup_or_escapes(sim):
    nasty = "[/data/x] [bold]\x1b[2J"
    sim.add_node("n1", healthDescription=nasty, description=nasty, labels={"k": nasty})
    async with running_app(toasts=True) as user:
        await user.sees("[/data/x] [bold]")
        for key, heading in (("d", "Description"), ("r", "The same with gcloud")):
            await user.press(key)
            await user.sees(heading, "[/data/x] [bold]")
            assert "\x1b" not in user.screen
            await user.press("escape")
        await user.press("slash", *"[/x]", "enter")
        await user.sees("/[/x]", "No TPU fits")


@pytest.mark.parametrize("setting", [{"NO_COLOR": "1"}, {"TPU_TUI_THEME": "light"}])
async def test_a_state_is_a_word_and_a_symbol_first(fleet, monkeypatch, setting):
    for name, value in setting.items():
        monkeypatch.setenv(name, value)
    async with running_app((80, 24)) as user:
        await user.sees("✗ PREEMPTED", "▌ b", "? help")
        assert "RUNTIME" not in user.screen
        strips = user.app.screen._compositor.render_strips()
        inks = {segment.style.color.triplet for strip in strips for segment in strip if segment.text.strip()}
        assert all(len(set(ink)) == 1 for ink in inks) == ("NO_COLOR" in setting)
        assert user.app.current_theme.dark == ("NO_COLOR" in setting)


async def test_an_unavailable_action_says_why(fleet, monkeypatch):
    async with running_app() as user:
        await user.sees_row("b")
        await user.press("t")
        await user.toasted("spot TPUs cannot be restarted")
        await user.press("ctrl+p")
        await user.type("start or")
        await user.sees("(spot TPUs cannot be restarted")
    monkeypatch.setenv("TPU_TUI_READ_ONLY", "true")
    async with running_app() as user:
        await user.sees("READ-ONLY", "PREEMPTED")
        await user.press("ctrl+d")
        await user.toasted("read-only")


async def test_sorting_the_mouse_the_palette_and_top(fleet):
    fleet.add_node("a", type="v4-128")
    async with running_app(tpus=("[abc]",)) as user:
        await user.sees_row("a")

        def order():
            return "".join(tpu.name for tpu in user.main.fleet.rows)

        await user.press("O")
        assert order() == "cba"
        await user.pilot.click("#fleet", offset=(user.screen.splitlines()[2].index("TYPE"), 1))
        assert order() == "bca"
        await user.pilot.click("#fleet", offset=(5, 2))
        await user.sees("▌ b ")
        for wheel, name in ((MouseScrollDown, "c"), (MouseScrollUp, "b")):
            user.app.post_message(wheel(None, 5, 4, 0, 0, 0, False, False, False))
            await user.sees(f"▌ {name} ", f"· {name} ")
        await user.pilot.double_click("#fleet", offset=(5, 3))
        await user.sees("us-central2-b/c", "Service account")
        await user.press("r")
        await user.sees('"acceleratorType": "v4-8"')
        await user.press("escape", "ctrl+p")
        await user.type("These keys")
        await user.until(
            lambda: "These keys" in user.screen.split("These keys", 1)[-1] and "Quit" not in user.screen
        )
        await user.press("enter")
        await user.sees("Babysit, or stop babysitting", "state:preempted")
        await user.press("escape", *["o"] * 12, "T")
        assert not user.app.current_theme.dark


@pytest.mark.parametrize(
    ("fault", "fix"), [("api_disabled", "gcloud services enable"), ("permission", "add-iam-policy-binding")]
)
async def test_an_obstacle_gets_a_screen_with_its_fix(fleet, fault, fix):
    fleet.fail(fault, times=None)
    async with running_app((80, 24)) as user:
        await user.sees(fix)
        fleet.clear_faults()
        await user.press("ctrl+r")
        await user.sees_row("b")


async def test_with_no_project_it_waits_for_one(fleet, monkeypatch):
    monkeypatch.delenv("CLOUDSDK_CORE_PROJECT")
    async with running_app() as user:
        await user.sees("tpu-tui config set project")
        run_cli("config", "set", "project", fleet.project)
        await user.sees_row("b")


async def test_a_tpu_between_delete_and_create_has_a_row_when_the_app_opens(fleet):
    fleet.fail("stockout", times=None)
    job = start_job("recreate", "b", "--retry=600")
    until(lambda: job.refresh().tasks[0].until)
    run_cli("list")  # so that the first poll finds just what was cached
    async with running_app() as user:
        await user.sees_row("b", "ABSENT", "no capacity")


async def test_a_node_and_a_queued_resource_of_one_name_are_two_rows(fleet):
    fleet.remove_node("c")
    fleet.add_queued("c", state="SUSPENDED")
    async with running_app() as user:
        await user.go_to("c")
        fleet.add_node("c")
        await user.sees("SUSPENDED", "READY")
        assert user.main.fleet.current.kind == "queued_resource"
        await user.press("G")
        visited = []
        for _ in range(4):
            visited.append((user.main.fleet.current.name, user.main.fleet.current.kind))
            assert user.screen.count("▌") == 1
            await user.press("k")
    assert visited == [("d", "node"), ("c", "queued_resource"), ("c", "node"), ("b", "node")]
    assert "tpu-tui sweep" in run_cli("delete", "c", "--yes", code=2).stderr
