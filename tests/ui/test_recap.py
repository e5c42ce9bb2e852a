"""What the app says of a night, and of many events at once."""

import re
import time

import pytest

from tests.support.pilot import running_app
from tests.support.scenes import SPOT, ZONE, session
from tests.support.stored_runs import store_run, store_sweep
from tpu_tui.model import Ref
from tpu_tui.ops.records import history
from tpu_tui.ops.records.history import Event
from tpu_tui.ui.state.polling import toast_for


def recap(user):
    lines = user.screen.splitlines()
    start = next(number for number, line in enumerate(lines) if line.startswith(" Since "))
    return " ".join(" ".join(lines[start : start + len(user.main._summary.lines)]).split())


@pytest.mark.slow
async def test_the_recap_leads_with_outcomes_and_is_never_cut_off(sim):
    settings, night = session().settings, time.time() - 3600
    store_sweep(settings, "lr", {"1": 2.5, "2": 2.6, "3": "out of HBM"})
    store_run(settings, "long-ago", "failed", hours_ago=80)
    told = [("run_finished", "lr-0"), ("run_finished", "from-elsewhere"), ("preempted", "lr-1")]
    told += [(event, "a-tpu-with-a-long-name") for event in ("kept", "stalled", "recovered", "created")]
    for event, name in told:
        history.record(settings, event, Ref(ZONE, name), "", when=night)
    history.record(settings, "stood_down", Ref(ZONE, "lr-0"), "Stopped watching lr-0: its run has ended.")
    async with running_app() as user:
        await user.sees("✓ 3 runs finished: lr ×2, from-elsewhere · ✗ 1 run failed: lr (out of HBM) · kept")
        assert "1 failed run" in user.screen.splitlines()[0]
        for width in (120, 80, 40):
            await user.pilot.resize_terminal(width, 24)
            await user.until(
                lambda: re.search("3 runs finished.*1 run failed.*created: .*h history", recap(user))
            )
            assert "…" not in recap(user)
        await user.pilot.resize_terminal(160, 45)
        await user.press("h")
        await user.sees("✓ finished", "lr-0 finished.")
        assert "stood" not in user.screen.lower()


@pytest.mark.slow
async def test_a_burst_of_preemptions_is_one_toast_and_quota_is_a_key_away(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_SAMPLE_USE", "false")
    monkeypatch.setenv("TPU_TUI_REFRESH_INTERVAL", "600")
    sim.set_quota("tpu-v4s-pod-preemptible", 100, ZONE)
    for number in range(12):
        sim.add_node(f"n{number}", schedulingConfig=SPOT)
    async with running_app((80, 24)) as user:
        await user.until(lambda: user.main.state.past.caught_up)
        await user.press("Q")
        await user.until(lambda: re.search(rf"{ZONE} +v4 +spot +━+ +96 +100 +4 ", user.screen))
        for number in range(12):
            sim.preempt(f"n{number}")
        await user.press("escape", "ctrl+r")
        await user.toasted("Preempted: 12 TPUs")
        assert len(user.app._notifications) == 1


def test_a_few_events_are_quoted_and_a_success_is_no_warning():
    def event(what, name, text=""):
        return Event(0, ZONE, name, what, text)

    assert toast_for([event("stood_down", "a", "a finished.")]) == ("a finished.", "information")
    two = [event("recovered", "a", "a is back."), event("stood_down", "b", "b failed: code 3.")]
    assert toast_for(two) == ("a is back.\nb failed: code 3.", "error")
    many = [
        *two,
        event("run_failed", "c"),
        event("stood_down", "c", "c failed."),
        event("login", "d", "Log in."),
    ]
    assert toast_for(many)[0] == "Run failed on b, c; recovered: a\nLog in.\nPress h for all 5 events."
