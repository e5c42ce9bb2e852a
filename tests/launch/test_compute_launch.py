from pathlib import Path

import pytest

from tests.launch.support import after_looks, counted, go, launched, starts
from tests.support.compute import A, B, nothing_left, rows
from tests.support.helpers import until
from tests.support.scenes import calls, ended, happened, kill_runner, start_job

SHAPES = {
    "instance": (["--accelerator-type=v6e-4"], 1, "create_instance"),
    "slice": (["--accelerator-type=v6e-8", "--topology=2x4"], 2, "create_group"),
}
SPOT = ["--api=compute", f"--zone={A},{B}", "--spot"]


@pytest.mark.parametrize("kind", SHAPES)
def test_a_preempted_run_comes_back_in_another_zone_and_leaves_nothing(ssh_sim, kind):
    shape, workers, verb = SHAPES[kind]
    ending = ["--pull=out", "--to=../results", "--when-done=delete"]
    job = launched(*SPOT, *shape, counted("mkdir -p out; cp code.txt out/"), *ending, workers=workers)
    ssh_sim.fail("stockout", verb, zone=A, times=None)
    ssh_sim.preempt("pod")
    until(lambda: starts() == 2 * workers)
    assert rows()["pod"].zone == B
    go()
    assert (ended(job).status, Path("../results/out/code.txt").read_text()) == ("done", "one\n")
    assert nothing_left(ssh_sim)


@pytest.mark.parametrize("kind", SHAPES)
def test_a_spot_tpu_that_was_shut_down_keeps_its_disk(ssh_sim, kind):
    shape, workers, _ = SHAPES[kind]
    job = launched(*SPOT, *shape, counted(), workers=workers)
    ssh_sim.compute.halt("pod")
    until(lambda: len(calls(ssh_sim, "list_operations")) > 15 or job.refresh().status != "running")
    assert (happened(ssh_sim, "deleted"), len(ssh_sim.compute.disks())) == ([], workers)
    if job.refresh().status == "running":
        kill_runner(job)


@pytest.mark.parametrize("kind", SHAPES)
def test_a_run_that_fails_starts_again_on_the_same_tpu(ssh_sim, kind):
    shape, workers, _ = SHAPES[kind]
    job = launched(*SPOT, *shape, counted("exit 3"), "--restarts=1", workers=workers)
    go()
    assert ended(job).status == "failed"
    assert (starts() > workers, happened(ssh_sim, "deleted")) == (True, [])


@pytest.mark.parametrize("outcome", ["TERMINATED", "gone"])
def test_a_vm_that_is_preempted_while_it_is_created_is_asked_for_again(ssh_sim, outcome):
    with ssh_sim.hold("create_instance"):
        shape = ["--zone=us-east1-d", "--api=compute", "--accelerator-type=v6e-4", "--spot"]
        job = start_job("launch", "pod", *shape, "--run=true", "--when-done=delete")
        until(lambda: ssh_sim.compute.instance("pod"))
        ssh_sim.preempt("pod", outcome=outcome)
    assert (ended(job).status, ssh_sim.compute.instances()) == ("done", []), job.detail


def test_a_slice_that_a_few_reads_miss_has_not_been_deleted(ssh_sim):
    shape = ["--zone=us-east1-d", "--api=compute", "--accelerator-type=v6e-8", "--topology=2x4", "--spot"]
    job = launched(*shape, counted(), "--when-done=delete", workers=2)
    ssh_sim.fail("missing", "get_group", times=3)
    after_looks(ssh_sim, job, 8, "get_group")
    go()
    assert (ended(job).status, starts()) == ("done", 2), job.detail
