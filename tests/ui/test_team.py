"""A team's locks and watches in the app."""

import asyncio
import time

import pytest

from tests.support.helpers import run_cli
from tests.support.pilot import running_app
from tests.support.scenes import calls
from tests.support.team import held, share_a_bucket, their_machine
from tpu_tui.sim.identity import COLLEAGUE

pytestmark = pytest.mark.slow


def our_listings(sim):
    return sum(request.account != COLLEAGUE for request in calls(sim, "list_objects"))


async def test_the_teams_locks_are_shown_taken_and_released_and_a_dead_bucket_is_named(sim, monkeypatch):
    share_a_bucket(sim, monkeypatch)
    monkeypatch.setenv("TPU_TUI_REFRESH_INTERVAL", "0.2")
    for name in ("free", "theirs", "watched"):
        sim.add_node(name)
    run_cli("lock", "theirs", "--note=[b]paper", env=their_machine(sim))
    run_cli("babysit", "watched", "--yes", "--async", env=their_machine(sim))
    async with running_app() as user:
        await user.sees_row("theirs", "◆ colleague")
        await user.sees_row("watched", "watched by colleague")
        began, listings, refreshes = time.monotonic(), our_listings(sim), len(calls(sim, "list"))
        await user.until(lambda: len(calls(sim, "list")) > refreshes + 10)
        assert our_listings(sim) - listings <= 1 + (time.monotonic() - began) / 0.4  # two intervals apart
        await user.go_to("free")
        await user.press("L")
        await user.sees("Lock free")
        await user.press("enter")
        await user.sees_row("free", "◆ owner")
        await user.press("4")
        await user.sees("the team", "[b]paper", "◉ watching")
        await user.press("g", "e")
        await user.sees("Extend the lock on free")
        await user.press("enter")
        await user.sees("in 4h 59m")
        await user.press("j", "j", "x")
        await user.sees("ends with its job")
        await user.press("escape")
        await user.at_main()
        await user.press("k", "x")
        await user.sees("Release theirs?")
        await user.press("y")
        await user.toasted("Released theirs")
        assert [each["name"] for each in await asyncio.to_thread(held)] == ["free", "watched"]
        sim.fail("permission", "storage", times=None)
        await user.sees("Cannot use the team's bucket")
        await user.sees_row("theirs", "?")
