"""An upgrade under a running job."""

import os
import shutil
from pathlib import Path

import pytest

import tpu_tui
from tests.launch.support import NEW, RESULT, TO_THE_END, counted, events, go, result, seen_running, starts
from tests.remote.support import alive
from tests.support.helpers import run_cli, until
from tests.support.scenes import ended, session


@pytest.fixture
def installed(tmp_path):
    """Runs a command from a copy of the package, and gives its job."""
    site = tmp_path / "site"
    shutil.copytree(Path(tpu_tui.__file__).parent, site / "tpu_tui")
    env = os.environ | {"PYTHONPATH": f"{site}:{os.environ['PYTHONPATH']}"}

    def start(*args):
        return session().jobs.get(run_cli(*args, "--yes", "--async", env=env, fresh=True).stdout.strip())

    start.folder = site / "tpu_tui"
    return start


@pytest.mark.parametrize(
    "shape", [NEW, ["--zone=us-east1-d", "--api=compute", "--accelerator-type=v6e-4", "--spot"]]
)
def test_a_launch_needs_none_of_its_files_once_it_has_begun(ssh_sim, installed, shape):
    ssh_sim.fail("stockout", name="pod", times=None)
    ssh_sim.stockout("us-east1-d")
    job = installed("launch", "pod", *shape, counted(RESULT), *TO_THE_END)
    shutil.rmtree(installed.folder)
    ssh_sim.clear_faults()
    ssh_sim.stockout("us-east1-d", over=True)
    seen_running(job)
    ssh_sim.preempt("pod", outcome="gone")
    until(lambda: starts() == 2)
    go()
    assert (ended(job).status, result(), events(job).count("failed")) == ("done", "one\n", 0)


def test_nor_does_a_job_that_only_changes_the_cloud(ssh_sim, installed):
    ssh_sim.add_node("pod")
    with ssh_sim.hold("delete"):
        job = installed("recreate", "pod")
        shutil.rmtree(installed.folder)
    assert ended(job).status == "done"


def test_a_job_of_an_older_version_is_marked_and_a_resume_takes_it_over(ssh_sim, installed):
    with (installed.folder / "__init__.py").open("a") as file:
        file.write('__version__ = "0.0.1"\n')
    job = seen_running(installed("launch", "pod", *NEW, counted(RESULT), *TO_THE_END))
    old_process = job.pid
    assert "older version" in run_cli("jobs").stdout
    assert f"tpu-tui jobs resume {job.id}" in run_cli("status").stderr
    run_cli("jobs", "resume", "--yes")
    assert (alive(old_process), job.refresh().status, job.outdated) == (False, "running", False)
    go()
    assert (ended(job).status, starts(), result()) == ("done", 1, "one\n")
