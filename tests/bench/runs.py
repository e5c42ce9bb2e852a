"""How long a run stands still: after a preemption, and between the runs of a sweep. Default settings."""

import os
import time
from contextlib import contextmanager, suppress
from statistics import median

import psutil

from tests.support.helpers import until
from tests.support.isolation import isolation
from tests.support.scenes import ZONE, session, start_job
from tpu_tui.settings import Settings
from tpu_tui.sim import Simulator
from tpu_tui.text import plural

NEW = ["--zone", ZONE, "--accelerator-type=v4-8", "--spot", "--pull=out", "--when-done=delete"]
STAMP = "date +%s.%N >> {0}/$TPU_NAME"


def _launch(scratch, run, *flags):
    (folder := scratch / "code").mkdir()
    (folder / "train.py").touch()
    os.chdir(folder)
    return start_job("launch", "pod", *NEW, f"--run={run.format(scratch)}", *flags)


def _stamps(path):
    return list(map(float, path.read_text().split())) if path.exists() else []


def recovery():
    with _simulator() as (sim, scratch):
        job, gaps = _launch(scratch, f"{STAMP}; exec sleep 600"), []
        for count, outcome in enumerate(["PREEMPTED", "gone"] * 3, 1):
            until(lambda: len(_stamps(scratch / "pod")) == count)  # noqa: B023
            time.sleep(Settings.babysit_interval + 5)  # until its looks are a whole interval apart
            began = time.time()
            sim.preempt("pod", outcome=outcome)
            gaps.append(until(lambda: _stamps(scratch / "pod")[count:], 120)[0] - began)  # noqa: B023
        session().jobs.cancel(job)
        until(lambda: job.refresh().status != "running")
    yield f"From a preemption to the run's next start: {median(gaps):.1f} s, at most {max(gaps):.1f} s"


def between_runs():
    yield from _sweep(runs=8, tpus=1)


def large_sweep():
    yield from _sweep(runs=256, tpus=32)


def _sweep(runs, tpus):
    run = f"{STAMP}; exec 9<~/dev/accel0; mkdir out; echo 1 > out/result; sleep 2; {STAMP}"
    with _simulator() as (sim, scratch):
        sim.set_quota("tpu-v4s-pod-preemptible", -1)
        job, peak = _launch(scratch, run, f"--count={runs}", f"--parallel={tpus}"), 0
        runner, deadline = psutil.Process(until(lambda: job.refresh().pid)), time.time() + 1800
        while job.refresh().status == "running" and time.time() < deadline:
            with suppress(psutil.Error):
                peak = max(peak, runner.memory_info().rss)
            time.sleep(0.5)
        assert job.succeeded, job.detail
        stamps = [_stamps(path) for path in scratch.glob("pod-*")]
    assert sum(map(len, stamps)) == 2 * runs
    gaps = [start - end for each in stamps for end, start in zip(each[1::2], each[2::2], strict=False)]
    yield (
        f"{runs} runs on {plural(tpus, 'TPU')}: idle for {median(gaps):.1f} s between runs, "
        f"at most {max(gaps):.1f} s; {peak / 1e6:.0f} MB"
    )


@contextmanager
def _simulator():
    with isolation() as scratch, Simulator(scratch / "sim", ssh=True) as sim:
        os.environ.update(sim.env)
        yield sim, scratch
