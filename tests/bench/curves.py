"""What a run's curve costs, in CPU time: python -m tests.bench.curves."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tpu_tui.ops.records import curves
from tpu_tui.remote.logs.traces import Trace

LINE = "step {} loss 2.34567 grad_norm 0.98765 lr 0.00030 tokens/s 1234567 mfu 0.456 epoch 12 of 99 ...\n"
PIECES, LINES = 150, 2000


def seconds_each(work: Callable[[int], object], times: int) -> float:
    began = time.process_time()
    for number in range(times):
        work(number)
    return (time.process_time() - began) / times


def main() -> None:
    pieces = ["".join(map(LINE.format, range(n * LINES, (n + 1) * LINES))).encode() for n in range(PIECES)]
    trace = Trace(("loss",))
    print(f"reading a flood: {LINES / seconds_each(lambda n: trace.feed(pieces[n]), PIECES):,.0f} lines/s")
    with tempfile.TemporaryDirectory() as name:
        folder, traced = Path(name), curves.TracedStart(1, {"": trace})
        print(f"saving: {seconds_each(lambda _: curves.save(folder, 'a', traced), 20) * 1e3:.1f} ms")
        print(f"latest values: {seconds_each(lambda _: curves.read_latest(folder), 5000) * 1e6:.0f} µs")
        print(f"size: {(folder / curves.FILE).stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
