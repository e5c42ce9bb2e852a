"""The main screen at a glance: runs, use, cost, the overview and the history."""

import asyncio
import math
import random
import time
from pathlib import Path

import pytest
from textual import events

from tests.support.helpers import run_cli
from tests.support.openssh import make_key
from tests.support.pilot import running_app
from tests.support.scenes import SPOT, ZONE, session
from tpu_tui.model import Ref
from tpu_tui.ops.records import history
from tpu_tui.ui.widgets import looks

pytestmark = pytest.mark.slow

TRAIN = "exec 3<~/dev/accel0; for n in 9 7 4 2; do echo step loss=$n.5; done; exec sleep 600"
CRASH = f'if [ "$TPU_WORKER_ID" = 1 ]; then echo out of memory; exit 3; fi; {TRAIN}'


def names(user):
    return [tpu.name for tpu in user.main.fleet.rows]


async def test_rows_header_filters_order_and_overview_tell_the_same_story(ssh_sim):
    ssh_sim.add_node("busy")
    ssh_sim.add_node("crashed", type="v4-16")
    ssh_sim.add_node("spare", schedulingConfig=SPOT)
    ssh_sim.add_node("off", state="STOPPED")
    Path("code").mkdir()
    Path("code/data").touch()
    await asyncio.gather(
        asyncio.to_thread(run_cli, "deploy", "busy", "--source=code", f"--run={TRAIN}"),
        asyncio.to_thread(run_cli, "deploy", "crashed", "--source=code", f"--run={CRASH}"),
        asyncio.to_thread(run_cli, "run", "spare", "--", "true"),
    )
    ssh_sim.update_node("crashed", health="UNHEALTHY_MAINTENANCE")
    session().reservations.lock(Ref(ZONE, "crashed"))
    async with running_app() as user:
        await user.sees_row("busy", "$12.88", "%", "running 1/1", "step loss=2.5")
        await user.sees_row("crashed", "%", "running 1/2, failed 1", "out of memory")
        await user.sees_row("spare", "≤$12.88", "idle")
        await user.sees(
            "1 failed run", "1 idle", "est. ≤$51.52/h", "Command  exec 3<", "loss 2.5 ─", "9.50 ┤"
        )
        assert "$" not in user.row("off")

        for query, found in (("run:failed", "crashed"), ("idle", "spare")):
            await user.press("slash", *query)
            assert names(user) == [found]
            await user.press("escape")
        await user.press(*"o" * 11)
        assert "USE↑" in user.screen
        assert (names(user)[0], names(user)[-1]) == ("spare", "off")
        await user.press("O")
        assert names(user)[-2:] == ["spare", "off"]  # unknown comes last either way
        await user.press(*"ooo")
        assert names(user)[:2] == ["crashed", "busy"]

        await user.pilot.resize_terminal(80, 24)
        await user.until(lambda: "ZONE" not in user.screen)
        await user.sees_row("crashed", "READY", "maintenance", "◆", "running 1/2, failed 1")
        await user.sees_row("spare", "idle")


@pytest.mark.parametrize("sampling", ["true", "false"])
async def test_a_tpu_that_cannot_be_sampled_is_unknown_and_not_idle(ssh_sim, monkeypatch, tmp_path, sampling):
    monkeypatch.setenv("TPU_TUI_SSH_KEY", str(make_key(tmp_path / "refused")))
    monkeypatch.setenv("TPU_TUI_SAMPLE_USE", sampling)
    ssh_sim.add_node("foreign")
    async with running_app() as user:
        await user.sees_row("foreign", "READY ", " ? ")
        state, tpu = user.main.state, user.main.fleet.current
        await user.until(lambda: state.why_unknown(tpu))
        await user.sees(state.why_unknown(tpu)[:30])
        assert "idle" not in user.screen
        assert (state.activity_of(tpu) is None) == (sampling == "false")


async def test_the_table_takes_the_height_it_needs_and_marks_what_the_filter_shows(sim):
    for number in range(30):
        sim.add_node(f"n{number}", state="STOPPED")
    async with running_app((80, 24)) as user:

        def thumb():
            strips = user.app.screen._compositor.render_strips()
            inks = [part.style.color for strip in strips for part in strip if "┃" in part.text]
            return [ink == inks[0] for ink in inks].count(True) / len(inks)

        await user.sees("n9", "┃")
        assert thumb() < 0.5  # the share of the mark that is above its first change of colour
        await user.press("G")
        assert thumb() > 0.5
        await user.press("slash", *"name:n2", "enter", "slash", *"8,n29", "enter", "ctrl+a")
        await user.until(
            lambda: (user.main.fleet.outer_size.height, user.main.dock.outer_size.height) == (5, 17)
        )
        assert "┃" not in user.screen
        await user.press("escape")
        assert [tpu.name for tpu in user.main.targets] == ["n28", "n29"]
        await user.press("ctrl+a")
        assert len(user.main.targets) == 30
        await user.press("ctrl+a")
        assert not user.main.fleet.marks


async def test_the_night_is_summed_up_once_and_kept_in_the_history(sim):
    for name in ("a", "b"):
        sim.add_node(name, state="STOPPED")
    settings, night = session().settings, time.time() - 5 * 3600
    history.record(settings, "run_failed", Ref(ZONE, "a"), "It ran out of [/memory].", when=night)
    history.record(settings, "recovered", Ref(ZONE, "b"), "b is back.", when=night + 60)
    clock = time.strftime("%H:%M", time.localtime(night))
    async with running_app() as user:
        await user.sees("✗ 1 run failed: a · recovered: b", "Recent events", "[/memory]", "s ago")
        await user.until(lambda: user.main.state.past.caught_up)
        await user.press("h")
        await user.sees(clock, "✗ run failed", "b is back.")
        assert "1 run failed" not in user.screen
        await user.press("a")
        assert ("[/memory]" in user.screen, "b is back." in user.screen) == (True, False)
        await user.press("a", "slash", *"back", "enter")
        assert ("[/memory]" in user.screen, "b is back." in user.screen) == (False, True)
        await user.press("escape", "escape", "escape")
        await user.sees("Recent events")
    history.record(settings, "deleted", Ref(ZONE, "c"), "Deleted c.")
    async with running_app() as user:
        await user.sees("· deleted: c ")


async def test_unwatched_losses_that_leave_no_dead_node_are_told_once_and_recorded(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_NOTIFY_COMMAND", 'echo "$TPU_EVENT $TPU_NAME" >> notified')
    monkeypatch.setenv("TPU_TUI_SAMPLE_USE", "false")
    sim.add_queued("asked", state="ACTIVE", node_id="pod", spot=True)
    sim.add_node("spot", schedulingConfig=SPOT)
    sim.add_node("long-dead", state="PREEMPTED", schedulingConfig=SPOT)
    async with running_app() as user:
        await user.until(lambda: user.main.state.past.caught_up)
        sim.preempt("pod")
        sim.remove_node("spot")
        await user.toasted("spot vanished")
        await user.toasted("pod is")
        await user.sees("SUSPENDED")
        await user.until(lambda: len(user.main.state.past.events) == 3)
        await user.until(lambda: Path("notified").exists() and Path("notified").read_text().count("\n") > 1)
    assert sorted(Path("notified").read_text().splitlines()) == ["preempted pod", "preempted spot"]


async def test_a_death_that_is_no_preemption_has_one_word_in_history_and_for_notify_command(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_NOTIFY_COMMAND", 'echo "$TPU_EVENT $TPU_NAME" >> notified')
    monkeypatch.setenv("TPU_TUI_SAMPLE_USE", "false")
    sim.add_node("node")
    sim.compute.add_slice("slice")
    async with running_app() as user:
        await user.until(lambda: user.main.state.past.caught_up)
        await user.sees_row("slice", "READY")
        sim.update_node("node", state="TERMINATED")
        sim.compute.halt(sim.compute.members("slice")[1]["name"])
        await user.until(lambda: len(user.main.state.past.events) == 2)
        await user.until(lambda: Path("notified").exists() and Path("notified").read_text().count("\n") > 1)
        recorded = sorted(f"{event.event} {event.name}" for event in user.main.state.past.events)
    assert sorted(Path("notified").read_text().splitlines()) == recorded == ["failed node", "failed slice"]


@pytest.mark.smoke
async def test_a_gke_row_names_its_cluster_and_says_why_it_cannot_be_changed(sim):
    sim.compute.add_gke("serving", cluster="inference")
    async with running_app() as user:
        await user.sees("GKE cluster inference", "Compute Engine")
        for key in ("r", "i", "ctrl+d", "t", "b"):
            user.app.clear_notifications()
            await user.press(key)
            await user.toasted("it belongs to the GKE cluster inference")
            assert user.app.screen is user.main


async def test_a_launch_that_waits_for_capacity_has_a_row_that_says_so(sim):
    sim.fail("stockout", times=None)
    Path("code").mkdir()
    Path("code/data").touch()
    flags = [f"--zone={ZONE}", "--accelerator-type=v4-8", "--source=code", "--run=true", "--yes", "--detach"]
    await asyncio.to_thread(run_cli, "launch", "hp", *flags)
    async with running_app() as user:
        await user.sees_row("hp", "ABSENT", "no capacity")


async def test_text_that_comes_in_one_packet_with_the_slash_is_the_filter(sim):
    for name in ("quick", "slow"):
        sim.add_node(name, state="STOPPED")
    async with running_app() as user:
        await user.sees_row("slow")
        for key, character in (("slash", "/"), *zip("qui", "qui", strict=True), ("enter", "\r")):
            user.app.post_message(events.Key(key, character))
        await user.sees("TPUs (1 of 2) · /qui ", "? help")


def test_a_curve_fills_its_box_whatever_the_values():
    rng = random.Random(0)
    odd = (math.nan, math.inf, -math.inf, 0.0, 1.7e308, -1.7e308, 5e-324)
    for _ in range(300):
        values = tuple(rng.choice([rng.uniform(-9, 9), rng.choice(odd)]) for _ in range(rng.randint(1, 90)))
        width = rng.randint(1, 40)
        assert len(looks.sparkline(values, width)) == min(width, len(values))
    assert looks.sparkline((4.0, math.nan, 0.0), 9) == "▇ ▁"
