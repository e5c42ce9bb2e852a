"""Progress bars, as real tqdm draws them."""

import io
import os
import re
import subprocess

from hypothesis import given
from hypothesis import strategies as st
from tqdm import tqdm

from tests.remote.support import printed
from tests.support.helpers import TPU_TUI, run_cli
from tpu_tui.remote.logs.lines import MAX_ROWS, UnfinishedLines

PIECES = [
    b"\r",
    b"\n",
    b"\x1b[A",
    b"\x1b[2A",
    b"\x1b[99F",
    b"\x1b[B",
    b"\x1b[G",
    b"\x1b[K",
    b"\x1b",
    b"ab",
    b" ",
]
TWO_BARS = r"printf '\router 1\n\rinner 1\033[A\router 2\n\rinner 2\033[A'"
UNTIL_TOLD = "until [ -e ~/go ]; do sleep 0.05; done"


class Worker(io.TextIOBase):
    def __init__(self, log):
        self.log = log

    def write(self, text):
        self.log.feed(0, text.encode())

    def bar(self, name, count, **options):
        shape = {"mininterval": 0, "miniters": 1, "bar_format": "{desc} {n}/{total}"}
        return tqdm(range(count), name, file=self, **shape, **options)


def drawn(log):
    return [line.text.strip() for line in log.unfinished()]


def kept(log):
    return [text.strip() for text in printed(log) if text.strip()]


def test_nested_bars_are_drawn_in_place_and_messages_pass_above_them(log):
    worker = Worker(log)
    for epoch in worker.bar("epoch", 3):
        for step in worker.bar("step", 200, leave=False):
            if epoch:
                assert drawn(log) == [f"epoch {epoch}/3", f"step {step}/200"]
            if step == 100:
                tqdm.write(f"saved {epoch}\nto disk", file=worker)
    worker.write("done\n")
    saves = [text for epoch in range(3) for text in (f"saved {epoch}", "to disk")]
    # The first line was given out before anything showed that the cursor would come back to it.
    assert (kept(log), drawn(log)) == (["epoch 0/3", *saves, "epoch 3/3", "done"], [])


def test_three_levels_that_leave_their_bars_make_a_line_for_each_bar(log):
    worker = Worker(log)
    for _ in worker.bar("run", 2):
        for _ in worker.bar("epoch", 2):
            list(worker.bar("step", 100))
    log.finish(0)
    assert (kept(log).count("step 100/100"), kept(log).count("epoch 2/2")) == (4, 2)
    assert "run 2/2" in kept(log)
    assert len(printed(log)) < 15


def test_a_line_that_only_lacks_its_end_is_no_bar(log):
    log.feed(0, b"Compiling... ")
    log.feed(1, b"\r5%")
    assert [line.text for line in log.bars()] == ["5%"]


@given(st.lists(st.sampled_from(PIECES), max_size=60).map(b"".join), st.integers(1, 5))
def test_a_drawing_is_bounded_and_does_not_depend_on_how_it_arrives(output, size):
    whole, pieces = UnfinishedLines(), UnfinishedLines()
    final = [
        line for start in range(0, len(output), size) for line in pieces.feed(output[start : start + size])
    ]
    assert (final, pieces.rows) == (whole.feed(output), whole.rows)
    assert len(whole.rows) <= MAX_ROWS
    assert len(final) <= output.count(b"\n")


def test_a_pipe_gets_the_state_of_a_bar_that_has_not_ended(ssh_sim, pair, project):
    run_cli("deploy", "pod", "--source", project, "--run", rf"printf '\r%s%%' $(seq 99); {UNTIL_TOLD}")
    with subprocess.Popen([*TPU_TUI, "logs", "pod", "-f", "--worker=0"], stdout=subprocess.PIPE) as logs:
        assert logs.stdout.readline() == b"[0] 99%\n"
        (ssh_sim.worker_home("pod", 0) / "go").touch()
        assert logs.stdout.read() == b"[0] 99%\n"


def test_a_terminal_gets_bars_in_place(ssh_sim, pair, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = os.openpty()
    argv = [*TPU_TUI, "run", "pod", "--worker=0", "--", f"{TWO_BARS}; {UNTIL_TOLD}"]
    with subprocess.Popen(argv, stdout=terminal), open(screen, "rb", buffering=0) as output:
        os.close(terminal)
        seen = b""
        while not re.search(rb"\[0\] outer 2\r\n\[0\] inner 2[^\n]*\r\x1b\[A$", seen):
            seen += output.read(4096)
        (ssh_sim.worker_home("pod", 0) / "go").touch()
        seen = b""
        while not seen.endswith(b"inner 2\r\n"):
            seen += output.read(4096)
    assert seen.endswith(b"\x1b[J[0] outer 2\r\n[0] inner 2\r\n")
