"""Starting the app where the folder, the settings or the terminal are not as they should be."""

import subprocess

import pytest

from tests.support.helpers import TPU_TUI
from tests.support.tmux import terminal

pytestmark = pytest.mark.slow


def in_terminal(script):
    """`"$@"` in the script is tpu-tui."""
    return terminal(["sh", "-c", f'{script}; echo "ended with $?"; exec sleep 600', "sh", *TPU_TUI])


@pytest.mark.parametrize(
    "script",
    [
        'mkdir gone; cd gone; rmdir ../gone; "$@"',
        '"$@" 2>errors',
        'PYTHONIOENCODING=ascii COLUMNS=wide "$@" 2>&-',
    ],
)
def test_the_app_opens(sim, script):
    sim.add_node("mine")
    with in_terminal(script) as window:
        window.sees("mine", "n create")
        window.press("q")
        window.sees("ended with 0")


@pytest.mark.parametrize("script", ['"$@" </dev/null', '"$@" <&-', 'TERM=dumb "$@"'])
def test_without_keys_or_a_cursor_it_prints_the_list(sim, script):
    sim.add_node("mine")
    with in_terminal(script) as window:
        window.sees("mine", "ended with 0")


@pytest.mark.smoke
def test_broken_settings_are_named_in_place_of_the_app(sim):
    with in_terminal('TPU_TUI_REFRESH_INTERVAL=soon "$@"') as window:
        window.sees("Error:", "soon", "ended with 2")


def test_a_closed_output_gives_no_traceback(sim):
    sim.add_node("mine")
    result = subprocess.run(["sh", "-c", '"$@" >&-', "sh", *TPU_TUI], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_port_in_use_is_named(sim):
    port = sim.url.rstrip("/").rpartition(":")[2]
    result = subprocess.run([*TPU_TUI, "sim", "--port", port], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "Try another --port" in result.stderr


def test_a_terminal_with_no_size_is_given_one(sim):
    sim.add_node("mine")
    with in_terminal('stty rows 0 cols 0; "$@"; stty size') as window:
        window.sees("mine", "n create")
        window.press("q")
        window.sees("24 80", "ended with 0")
