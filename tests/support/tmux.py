"""A private tmux server, for what only a real terminal shows."""

import subprocess
import tempfile
from contextlib import contextmanager

from tests.support.helpers import need, until
from tpu_tui.text import shell_line


class Terminal:
    def __init__(self, socket):
        self._command = [need("tmux"), "-u", "-f", "/dev/null", "-S", socket]

    def tmux(self, *args, check=True):
        return subprocess.run([*self._command, *args], capture_output=True, text=True, check=check).stdout

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def quit(self):
        """While a deploy is under way the app asks first, so decline until it no longer does."""

        def gone():
            asks = "Quit?" in self.tmux("capture-pane", "-p", check=False)
            self.tmux("send-keys", "Escape" if asks else "q", check=False)
            return not self.tmux("list-sessions", check=False)

        until(gone)

    def no_longer_sees(self, text):
        until(lambda: text not in self.tmux("capture-pane", "-p"))

    def sees(self, *texts):
        try:
            until(lambda: all(text in self.tmux("capture-pane", "-p") for text in texts))
        except AssertionError:
            raise AssertionError(f"{texts} never showed:\n{self.tmux('capture-pane', '-p')}") from None


@contextmanager
def terminal(argv, width=120, height=36):
    """Leaving the block closes the terminal, as a dropped SSH connection would."""
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        window = Terminal(f"{folder}/tmux")
        window.tmux("new-session", "-d", "-x", str(width), "-y", str(height), f"exec {shell_line(argv)}")
        try:
            yield window
        finally:
            window.tmux("kill-server", check=False)
