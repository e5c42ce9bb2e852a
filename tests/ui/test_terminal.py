"""The real program in a real terminal."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from rich.console import Console
from rich.text import Text

from tests.support.helpers import TPU_TUI, need, until
from tests.support.scenes import calls, happened
from tests.support.tmux import terminal

pytestmark = pytest.mark.slow
# Keys wait for their dialog on a slow machine too.
UNHURRIED = """
from tpu_tui.__main__ import main as run
from tpu_tui.ui import boundary, main
main._HOLD_SECONDS = boundary._STUCK_SECONDS = 60
run()
"""


def test_a_recreate_finishes_after_the_terminal_is_closed(sim):
    sim.add_node("n1", state="PREEMPTED")
    with sim.hold("delete"), terminal(TPU_TUI) as first:
        first.sees("PREEMPTED")
        first.press("r")
        first.sees("The same with gcloud")
        first.press("y")
        until(lambda: calls(sim, "operation"))
    with terminal(TPU_TUI, 80, 24) as second:
        second.sees("READY")
        second.press("3")
        second.sees("Recreate n1", "✓ done")
    assert happened(sim, "created") == ["n1"]


def test_keys_that_arrive_together_act_in_order_and_confirm_nothing_unseen(ssh_sim):
    ssh_sim.add_node("alpha")
    ssh_sim.add_node("vit-sweep", state="PREEMPTED")
    Path("unhurried.py").write_text(UNHURRIED)
    with terminal([sys.executable, "unhurried.py"]) as window:
        window.sees("alpha", "PREEMPTED", "s ago")
        window.press("/", "vix", "BSpace", "t-sweep", "Enter", "r", "y", "Tab", "Enter")
        window.sees("vit-sweep", "The same with gcloud")
        window.press("n", "/", "C-u", "alpha", "Enter", "!", "echo $((6 * 7))x", "Enter")
        window.sees("[0] 42x")
        window.press("n", "train")
        window.sees("Create a TPU", "create train")
    assert not ssh_sim.events


@pytest.mark.parametrize("theme", ["dark", "light"])
@pytest.mark.parametrize("term", ["xterm", "xterm-256color"])
def test_the_cursor_row_stands_out_with_fewer_colours(sim, term, theme):
    for name in ("first", "second"):
        sim.add_node(name)

    def backgrounds():
        drawn = Text.from_ansi(window.tmux("capture-pane", "-p", "-e"))
        styles = (
            drawn.get_style_at_offset(Console(), drawn.plain.index(name)) for name in ("first", "second")
        )
        return [style.bgcolor.number for style in styles]

    with terminal(["env", "-u", "COLORTERM", f"TERM={term}", f"TPU_TUI_THEME={theme}", *TPU_TUI]) as window:
        window.sees("first", "second", "s ago")
        cursor, other = backgrounds()
    assert cursor != other
    if (term, theme) == ("xterm-256color", "dark"):
        assert min(cursor, other) >= 232  # the grey ramp, not navy or teal


def test_s_hands_the_terminal_to_ssh_and_takes_it_back(ssh_sim):
    need("ssh")
    ssh_sim.add_node("pod", type="v4-16")
    with terminal(TPU_TUI) as window:
        window.sees("READY")
        window.press("s")
        window.sees("worker 1")
        window.press("j", "Enter")
        until(lambda: window.tmux("display", "-p", "#{alternate_on}").strip() == "0")
        window.press("touch ~/was-here; exit", "Enter")
        window.sees("n create")
    assert (ssh_sim.worker_home("pod", 1) / "was-here").exists()


def test_a_deploy_and_the_polling_go_on_behind_a_shell(ssh_sim, monkeypatch):
    need("ssh")
    monkeypatch.setenv("TPU_TUI_NOTIFY_COMMAND", "touch notified")
    ssh_sim.add_node("one")
    ssh_sim.add_node("spot", schedulingConfig={"spot": True})
    home = ssh_sim.worker_home("one", 0)
    Path("code").mkdir()
    Path("code/data.txt").touch()
    setup = "until test -e ~/go; do echo waiting; sleep 0.1; done"
    setup += "; for n in $(seq 40); do echo $n; sleep 0.1; done"
    Path("tpu-tui.toml").write_text(
        f"[recipes.train]\nsource = 'code'\nsetup = '{setup}'\nrun = 'touch ~/started; sleep 600'\n"
    )
    with terminal(TPU_TUI) as window:
        window.sees("READY")
        window.press("p")
        window.sees("only differences")
        window.press("y")
        window.no_longer_sees("only differences")
        window.sees("[0] waiting")
        window.press("s")
        until(lambda: window.tmux("display", "-p", "#{alternate_on}").strip() == "0")
        window.press("touch ~/go", "Enter")
        until((home / "started").exists)  # after more frames than Textual would queue
        ssh_sim.preempt("spot")
        until(Path("notified").exists)
        assert "TPUs (2)" not in window.tmux("capture-pane", "-p")
        window.press("exit", "Enter")
        window.sees("spot is PREEMPTED")  # a toast, which does not stay
        window.sees("running 1/1", "TPUs (2)")


@pytest.mark.parametrize("ending", ["quit", "hang up", "hang up under make"])
def test_the_demo_leaves_no_process_or_file(tmp_path, monkeypatch, ending):
    scratch = tmp_path / "tmp"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))

    def processes():
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("LOOPBACK_VIOLATIONS") == os.environ["LOOPBACK_VIOLATIONS"]:
                    found.append(process)
        return found

    # Like make as the terminal's own process, this gets the signal, keeps it, and waits.
    shell = ["sh", "-c", 'trap : HUP; "$@"; exit', "sh"] if ending.endswith("make") else []
    with terminal([*shell, *TPU_TUI, "demo"]) as window:
        window.sees("DEMO", "llama-pretrain", "running 4/4")  # or the demo's own deploy could replace ours
        window.press("p")
        window.sees("only differences")
        window.press("y")
        window.no_longer_sees("only differences")
        window.sees("running 4/4", "[0] step", "[3] step")  # the log is followed once the deploy is over
        window.press("b")
        window.sees("After each recovery")
        window.press("Enter")
        window.sees("It also ends if")
        window.press("y")
        window.sees("Jobs (2)")  # the sweep, and this babysitter
        if ending == "quit":
            window.quit()
            until(lambda: not processes())
    until(lambda: not processes())
    assert not list(scratch.glob("tpu-tui-*"))
    assert not list((tmp_path / "home").iterdir())
