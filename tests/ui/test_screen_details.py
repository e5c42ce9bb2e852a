"""Small things that a picture of the screen shows."""

import pytest

from tests.support.pilot import running_app, running_demo
from tests.support.scenes import SPOT, calls, kill_runner, start_job

pytestmark = pytest.mark.slow


def bold(user):
    parts = (part for strip in user.app.screen._compositor.render_strips() for part in strip)
    return {part.text.strip() for part in parts if part.style.bold}


async def test_typing_a_filter_keeps_the_cursor_and_the_layout(sim):
    for name in ("alpha", "beta", "zebra"):
        sim.add_node(name)
    async with running_app() as user:
        fleet = user.main.fleet
        await user.go_to("beta")
        height = fleet.size.height
        await user.press("slash", "z")
        assert fleet.current.name == "zebra"
        await user.type("one")
        assert (fleet.rows, fleet.size.height) == ([], height)
        await user.type(":us")
        assert fleet.current.name == "beta"
        await user.press("escape", "slash", *"zeb", "enter", "escape")
        assert (len(fleet.rows), fleet.current.name) == (3, "zebra")


async def test_the_overview_offers_keys_but_never_to_end_a_tpu_whose_use_is_unknown(sim):
    sim.add_node("dead", state="PREEMPTED", schedulingConfig=SPOT)
    sim.add_node("live", schedulingConfig=SPOT)
    async with running_app() as user:
        await user.sees("recreate it with the same settings", "delete it")
        assert "ctrl+d" in bold(user)
        await user.go_to("live")
        await user.sees("open a shell")
        assert "delete it" not in user.screen


async def test_the_overview_offers_to_end_an_idle_tpu_unless_it_is_locked():
    async with running_demo(told=True) as (user, _):
        await user.go_to("llama-pretrain")
        await user.sees("idle for", "delete it")
        await user.press("L", "enter")
        await user.until(lambda: "◆" in user.row("llama-pretrain") and "delete it" not in user.screen)


async def test_the_create_form_grows_for_its_other_settings(sim):
    async with running_app() as user:
        await user.press("n")
        await user.sees("More settings")
        await user.loaded()  # each answer adds a line above it
        await user.pilot.click("CollapsibleTitle")
        await user.sees("More settings", "Other zones", "Boot disk size")


async def test_an_outage_of_one_api_is_not_given_the_age_of_the_other(sim):
    sim.add_node("a-node")
    sim.compute.add_instance("vm", "us-east1-d", "v6e-4")
    async with running_app() as user:
        await user.sees("a-node", "vm", " ago")
        sim.fail("outage", times=None)
        await user.sees("partly stale", "State    ● READY?")
        assert " old" not in user.screen.splitlines()[0]


async def test_host_entries_are_never_wrapped_and_free_names_a_command_once():
    async with running_demo((80, 24), told=True) as (user, _):
        await user.sees_row("diffusion-xl", "running 4/4", "%")
        await user.press("H")
        await user.sees('UserKnownHostsFile "/')
        await user.press(*["right"] * 20)
        await user.sees('0.known_hosts"')
        await user.press("escape")
        await user.until(lambda: (user.main.state.activity_of(user.main.viewed).duty or 0) > 50)
        await user.press("F")
        await user.sees("End these", "worker 0, PID")
        assert user.app.screen._text.count("train.py") == 1


async def test_a_resume_after_the_delete_warns_of_no_loss_and_shows_no_old_state(sim):
    sim.add_node("n1")
    sim.fail("stockout", times=None)
    job = start_job("recreate", "n1", "--retry=600")
    async with running_app() as user:
        await user.sees_row("n1", "ABSENT", "no capacity")
        kill_runner(job)
        await user.sees("Interrupted:")
        await user.press("3", "R")
        await user.sees("Create n1 in", "Cost", "v4-8 · on-demand · tpu-")
        assert "Lost" not in user.screen
        assert "READY" not in user.screen


async def test_a_resume_before_the_delete_still_warns_of_the_loss(sim):
    sim.add_node("n1")
    sim.fail("outage", times=None, verb="delete")
    job = start_job("recreate", "n1")
    async with running_app() as user:
        await user.until(lambda: calls(sim, "delete"))
        kill_runner(job)
        await user.sees("Interrupted:")
        await user.press("3", "R")
        await user.sees("Delete n1", "Lost", "The boot disks")
