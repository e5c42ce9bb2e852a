"""Every benchmark, or those named: python -m tests.bench [NAME...]"""

import sys

from tests.bench import fleet, ssh


def workers():
    for work, ours, peer, target in ssh.measure():
        yield f"{work}: {ours:.2f} s against {peer:.2f} s, {ours / peer:.2f}x (target {target}x)"


BENCHMARKS = {
    each.__name__: each
    for each in (fleet.listing, fleet.launch, fleet.large_fleet, fleet.idle, workers, fleet.log_pane)
}

for name in sys.argv[1:] or BENCHMARKS:
    for line in BENCHMARKS[name]():
        print(line, flush=True)
