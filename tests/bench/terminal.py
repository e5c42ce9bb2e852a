"""A program on a pseudo-terminal, timed by when its output arrives."""

import fcntl
import os
import re
import select
import struct
import subprocess
import termios
import time

import psutil

ESCAPES = re.compile(r"\x1b\[[0-9;?<>=$ ]*[a-zA-Z]")


class Program:
    def __init__(self, argv, **env):
        self._screen, device = os.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("HHHH", 45, 160, 0, 0))
        self._since = time.perf_counter()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
        self._child = subprocess.Popen(argv, env=os.environ | env, start_new_session=True, **streams)
        self.process = psutil.Process(self._child.pid)
        os.close(device)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._child.kill()
        self._child.wait()
        os.close(self._screen)

    @property
    def cpu(self):
        return sum(self.process.cpu_times()[:2])

    @property
    def megabytes(self):
        return self.process.memory_info().rss / 1e6

    def press(self, keys):
        while self._read(0):  # so that only what follows the key is timed
            pass
        self._since = time.perf_counter()
        os.write(self._screen, keys.encode())
        return self

    def shows(self, text, timeout=120):
        """Seconds from the launch, or the last key, until the text was drawn."""
        seen = b""
        while text not in ESCAPES.sub("", seen.decode(errors="ignore")):
            assert time.perf_counter() - self._since < timeout, f"{text!r} was never drawn"
            seen = seen[-4000:] + self._read(0.1)
        return time.perf_counter() - self._since

    def idle(self, seconds):
        end = time.perf_counter() + seconds
        while (left := end - time.perf_counter()) > 0:
            self._read(left)

    def idle_share(self, after, seconds):
        """The part of a core that it takes once it has settled."""
        self.idle(after)
        cpu = self.cpu
        self.idle(seconds)
        return (self.cpu - cpu) / seconds

    def _read(self, timeout):
        return os.read(self._screen, 1 << 16) if select.select([self._screen], [], [], timeout)[0] else b""
