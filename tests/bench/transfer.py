"""`pull` against rsync, on real OpenSSH behind a 50 ms round trip."""

import filecmp
import random
import shlex
import shutil
import statistics
import subprocess
import time

import psutil

from tests.bench.ssh import _pod, _resident, _ssh
from tests.support.helpers import TPU_TUI, need

MEGABYTES = 500
ROUNDS = 3


def pull():
    with _pod(workers=1) as (root, [port], openssh):
        original, copy, generator = openssh.home(0) / "model.bin", root / "to/model.bin", random.Random(0)
        with original.open("wb") as file:
            for _ in range(MEGABYTES):
                file.write(generator.randbytes(1_000_000))

        def measured(*argv):
            """Its seconds, the processor's seconds, and the most megabytes that it held."""
            start, processor, memory = time.perf_counter(), 0, 0
            with psutil.Popen(argv, stderr=subprocess.PIPE) as command:
                while command.poll() is None:
                    processor, memory = sum(command.cpu_times()[:2]), max(memory, _resident(command))
                    time.sleep(0.05)
                assert command.returncode == 0, command.stderr.read().decode()
            seconds = time.perf_counter() - start
            assert filecmp.cmp(original, copy, shallow=False)
            shutil.rmtree(copy.parent)
            return seconds, processor, memory

        shell, ours, theirs = shlex.join(_ssh(openssh, port)), [], []
        for _ in range(ROUNDS):
            ours.append(measured(*TPU_TUI, "pull", "pod", "model.bin", "--to", copy.parent))
            theirs.append(
                measured(need("rsync"), "-a", "-e", shell, "127.0.0.1:model.bin", f"{copy.parent}/")
            )
    times, processor_times, memories = zip(*ours, strict=True)
    seconds, rsync = statistics.median(times), statistics.median(each[0] for each in theirs)
    yield (
        f"pull of {MEGABYTES} MB, against rsync: {seconds:.1f} s against {rsync:.1f} s, "
        f"{seconds / rsync:.2f}x (target 1.5x); {max(memories):.0f} MB (target 150); "
        f"{statistics.median(processor_times):.1f} s of CPU"
    )
