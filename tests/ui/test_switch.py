"""Nothing of one session reaches the next."""

import asyncio
from dataclasses import replace

import pytest

from tests.support.pilot import running_app
from tests.support.scenes import session
from tpu_tui.errors import BadInput
from tpu_tui.ops.session import Session
from tpu_tui.ui.screens.dialogs import Question

pytestmark = pytest.mark.slow


def other_zone():
    return Session(replace(session().settings, zones=("europe-west4-a",)))


async def test_marks_dialogs_work_and_toasts_end_with_their_session(sim):
    sim.add_node("here", state="STOPPED")
    sim.add_node("there", zone="europe-west4-a", type="v3-8", state="STOPPED")
    async with running_app() as user:
        await user.mark("here")
        old = user.main
        forward = old.spawn(asyncio.Event().wait())
        old.say("of the old one")
        await user.press("ctrl+d")
        await user.sees("Delete here")
        await old.switch_to(other_zone, "Switched.")
        await user.until(lambda: user.main is not old and forward.is_finished and not old.is_attached)
        await user.sees_row("there", "STOPPED")
        old.say("a late result")
        assert await old.ask(Question("Late", "", "Yes")) is None
        await user.toasted("Switched.")
        assert [toast.message for toast in user.app._notifications] == ["Switched."]
        assert (user.app.screen_stack, user.main.fleet.marks, user.row("here")) == ([user.main], set(), "")
        await user.press("ctrl+d")
        await user.sees("Delete there")
    assert not session().jobs.all()


async def test_a_session_that_cannot_be_opened_changes_nothing(sim):
    def refused():
        raise BadInput("There is no such configuration.")

    sim.add_node("here", state="STOPPED")
    async with running_app() as user:
        await user.mark("here")
        old = user.main
        with pytest.raises(BadInput):
            await old.switch_to(refused)
        await user.press("c")
        await user.toasted("Copied here")
        assert user.main is old
