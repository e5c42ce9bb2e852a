"""The time to a log's newest line, for 1 GB against 1 KB, on real OpenSSH behind a 50 ms round trip."""

import subprocess

from tests.bench.ssh import _medians, _pod, _seconds, _workbench
from tests.bench.terminal import Program
from tests.support.helpers import TPU_TUI, until
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.worker import times

LINE = (
    b"step 1234567 loss 2.34567 grad_norm 0.98765 lr 0.00030 tokens/s 1234567 mfu 0.456 epoch 12 of 99 ...\n"
)
SMALL, LARGE = 1000, 1_000_000_000


def newest_line():
    with _pod(workers=1) as (root, _, openssh):
        (root / "code").mkdir()
        (root / "code/train.py").touch()
        with _workbench() as (wait, bench, tpu):
            assert wait(bench.deploy(tpu, Recipe(source=root / "code", run="true"))).ok
        [folder] = until(lambda: [end.parent for end in openssh.home(0).glob(".tpu-tui/runs/*/end.json")])
        medians = []
        for size in (SMALL, LARGE):
            _fill(folder, size)
            medians.append(_medians(lambda: (_seconds(_tail), _pane())))
    for name, small, large in zip(("logs --tail 10", "The log pane"), *medians, strict=True):
        yield (
            f"{name}, to the newest line: {large:.2f} s in 1 GB against {small:.2f} s in 1 KB, "
            f"{large / small:.2f}x (target 1.5x)"
        )


def _fill(folder, size):
    """As a long run leaves it, with a time for every ten lines."""
    count, step = size // len(LINE), 10 * len(LINE)
    with (folder / "log").open("wb") as log:
        for done in range(0, count, 10_000):
            log.write(LINE * min(10_000, count - done))
        log.write(b"the newest line\n")
    (folder / times.FILE).unlink()
    times.append(str(folder / times.FILE), [(end, 1.8e9 + end / step) for end in range(step, size, step)])


def _tail():
    command = [*TPU_TUI, "logs", "us-central2-b/pod", "--tail", "10"]
    assert subprocess.run(command, capture_output=True, check=True).stdout.endswith(b"the newest line\n")


def _pane():
    with Program(TPU_TUI) as app:
        app.shows("finished 1/1")
        return app.press("l").shows("the newest line")
