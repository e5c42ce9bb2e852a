"""Editing a TPU by keyboard."""

import pytest

from tests.support.pilot import running_app


@pytest.mark.slow
async def test_an_edit_shows_its_difference_and_is_made(sim):
    sim.add_node(
        "pod", type="v4-32", labels={"team": "ml"}, metadata={"token": "hunter2"}, description="mine"
    )
    async with running_app((80, 24)) as user:
        await user.go_to("pod")
        await user.press("e")
        await user.sees("team=ml", "token", "mine")
        assert "hunter2" not in user.screen
        await user.type("team=rl")
        await user.sees("~ label team: ml → rl")
        await user.press(*["tab"] * 5)
        await user.type("source=d")
        await user.sees("can only attach a disk read-only")
        await user.type(",mode=read-only")
        await user.sees("+ disk d, read-only")
        await user.press("enter")
        await user.sees("Attach d to pod")
        await user.confirm()
        await user.toasted("Update pod: done")
    assert sim.node("pod")["dataDisks"]
    assert (sim.node("pod")["labels"], sim.node("pod")["description"]) == ({"team": "rl"}, "mine")
