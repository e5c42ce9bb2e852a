"""Every benchmark, or those named: python -m tests.bench [NAME...]"""

import sys

from tests.bench import fleet, log_tail, mirror, runs, ssh, status, stored_runs, transfer
from tpu_tui.text import plural


def workers():
    for work, ours, peer, target in ssh.measure():
        yield f"{work}: {ours:.2f} s against {peer:.2f} s, {ours / peer:.2f}x (target {target}x)"


def first_deploy():
    ours, rsync = ssh.first_deploy()
    yield (
        f"A first deploy of 40 MB in 1,400 files, against rsync: {ours:.2f} s against {rsync:.2f} s, "
        f"{ours / rsync:.2f}x (target 0.9x)"
    )


def deploy_memory():
    for files, megabytes in [(1, 40), (1, 400), (14_000, 400)]:
        here, there = ssh.deploy_memory(files, megabytes)
        yield (
            f"Memory to deploy {megabytes} MB in {plural(files, 'file')}: {here:.0f} MB here, "
            f"{there:.0f} MB on a worker (target 200, and flat in the size)"
        )


BENCHMARKS = {
    each.__name__: each
    for each in (
        fleet.listing,
        fleet.launch,
        fleet.large_fleet,
        fleet.idle,
        workers,
        first_deploy,
        deploy_memory,
        transfer.pull,
        mirror.mirror,
        status.status,
        log_tail.newest_line,
        fleet.log_pane,
        runs.recovery,
        runs.between_runs,
        runs.large_sweep,
        stored_runs.stored_runs,
    )
}

for name in sys.argv[1:] or BENCHMARKS:
    for line in BENCHMARKS[name]():
        print(line, flush=True)
