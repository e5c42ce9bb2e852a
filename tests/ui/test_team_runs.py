"""The team's runs in the app."""

import asyncio
import re
import time

import pytest

from tests.runs.support import going, objects, plant, publish_as_given, team_of
from tests.support.helpers import run_cli, until
from tests.support.pilot import running_app
from tests.support.scenes import calls, session
from tests.support.stored_runs import store_sweep
from tpu_tui.ops.ledger.published import object_name

pytestmark = pytest.mark.slow


def listings(sim):
    return [each for each in calls(sim, "list_objects") if each.query["prefix"].endswith("/runs/")]


@pytest.mark.parametrize("size", [(80, 24), (160, 45)], ids=["80x24", "160x45"])
async def test_everyones_runs_are_listed_only_in_their_view_and_others_are_read_only(sim, monkeypatch, size):
    monkeypatch.setattr("tpu_tui.ui.state.runs._TEAM_SECONDS", 600)  # so that listings can be counted
    team_of(sim, monkeypatch)
    store_sweep(session().settings, "lr", {"1e-3": 2.5, "3e-4": 2.25})
    publish_as_given("b0", going("lr-0", ago=1, sweep="lr", job="bens", swept={"LR": "[/b]"}))
    publish_as_given("b1", going("big", ago=0.5))
    plant(sim, object_name("odd", time.time() - 9e4), "{")
    async with running_app(size) as user:
        await asyncio.to_thread(until, lambda: len(objects(sim)) == 5)
        assert listings(sim) == []
        await user.press("R")
        await user.sees("Runs (5)", "OWNER")
        rows = [
            ("big", "ben", "running"),
            ("lr ×1", "ben", "running"),
            ("lr ×2", "you", "finished"),
            ("odd", "?", "unknown"),
        ]
        await user.until(lambda: re.findall(r"(big|lr ×\d|odd) +(\S+) +[●✓?] (\w+)", user.screen) == rows)
        await user.press("g")
        await user.sees("ben@lab.org · on another machine")
        for key in "xrelat":
            await user.press(key)
            await user.toasted("big is ben@lab.org's, on another machine")
            user.app.clear_notifications()
        await user.press("enter")
        await user.sees("big · run b1", "train.py")
        await user.press("escape", "v")
        await user.sees("Curves and logs stay")
        await user.press("escape", "1")
        await user.sees("Only its status is shared")
        await user.press("0", "slash", *"mine", "enter")
        await user.sees("Runs (2 of 5)")
        assert len(listings(sim)) == 1


async def test_our_own_runs_show_while_the_bucket_cannot_be_read(sim, monkeypatch):
    team_of(sim, monkeypatch)
    store_sweep(session().settings, "lr", {"1e-3": 2.5})
    sim.fail("outage", "storage", times=None)
    async with running_app() as user:
        await user.sees("1 run finished")
        await user.press("R")
        await user.sees("Runs (1)", "the team's cannot be read", "Cannot use the team's bucket")


async def test_an_open_app_follows_the_setting(sim, monkeypatch):
    team_of(sim, monkeypatch)
    publish_as_given("b1", going("big"))
    monkeypatch.delenv("TPU_TUI_TEAM_BUCKET")
    store_sweep(session().settings, "lr", {"1e-3": 2.5})
    async with running_app() as user:
        await user.sees("1 run finished")
        await user.press("R")
        await user.sees("Runs (1)")
        assert "OWNER" not in user.screen
        await asyncio.to_thread(run_cli, "config", "set", "team_bucket", "gs://lab")
        await user.sees("Runs (2)", "OWNER", "ben")
        await user.until(lambda: len(objects(sim)) == 2)
        await asyncio.to_thread(run_cli, "config", "unset", "team_bucket")
        await user.sees("Runs (1)")
