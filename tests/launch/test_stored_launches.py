"""A launch that was interrupted under any release goes on as a run. Each sample is what one left on disk."""

import shutil
from pathlib import Path

import pytest

from tests.launch.support import run_of
from tests.remote.support import write
from tests.runs.support import listed
from tests.support.helpers import run_cli, until
from tests.support.scenes import SPOT, ZONE, ended, session
from tpu_tui.model import Ref
from tpu_tui.ops.records.runs import all_runs_folder
from tpu_tui.remote.deploys.store import Blobs, DeployStore
from tpu_tui.storage import file_key, state_dir

SAMPLES = Path(__file__).parent / "samples"


def unpacked(sim, name):
    sample, settings = SAMPLES / name, session().settings
    places = {
        "jobs": state_dir() / "jobs",
        "code": Blobs().folder,
        "deploys/*": DeployStore(settings, Ref(ZONE, "pod")).folder,
        "runs/*": all_runs_folder() / file_key(*settings.scope),
    }
    for pattern, place in places.items():
        for folder in sample.glob(pattern):
            shutil.copytree(folder, place)
    for path in state_dir().rglob("*.json"):
        text = path.read_text().replace("http://127.0.0.1:9/", sim.url)
        path.write_text(text.replace("/home/ada/project", str(Path.cwd())))
    [job] = session().jobs.to_resume()
    return job


def restored(sim, name):
    """The launch's job, with its TPU there and its run finished on it."""
    job, sample = unpacked(sim, name), SAMPLES / name
    sim.add_node("pod", schedulingConfig=SPOT, id=job.tasks[0].created.id)
    home = sim.worker_home("pod", 0)
    [start] = shutil.copytree(sample / "worker-runs", home / ".tpu-tui/runs").iterdir()
    (start / "end.json").write_text('{"format": 1, "state": "finished", "code": 0, "at": 1798616600}')
    write(home, {"project/out/result": "as it was left\n"})
    return job


@pytest.mark.parametrize("sample", ["launch-2", "launch-3"])
def test_its_finished_run_is_fetched(ssh_sim, sample):
    job = restored(ssh_sim, sample)
    run_cli("run", "pod", "true")
    run_cli("jobs", "resume", "--yes")
    assert (ended(job).status, ssh_sim.nodes()) == ("done", []), job.detail
    assert Path("results/out/result").read_text() == "as it was left\n"
    run = run_of(job)
    assert (run.id, run.spec.origin, run.spec.terms.restarts, run.status.state) == (
        job.id,
        "launch",
        1,
        "finished",
    )
    assert [attempt.cause for attempt in run.status.attempts] == ["finished"]


@pytest.mark.parametrize("sample", ["launch-2", "launch-3"])
def test_a_recovery_has_its_code_and_its_secrets(ssh_sim, sample):
    job = restored(ssh_sim, sample)
    ssh_sim.preempt("pod")
    run_cli("jobs", "resume", "--yes")
    until(lambda: job.refresh().tasks[0].recoveries)
    (ssh_sim.worker_home("pod", 0) / "go").touch()
    assert (ended(job).status, ssh_sim.nodes()) == ("done", []), job.detail
    assert Path("results/out/result").read_text() == "one sample-secret\n"


def test_one_of_format_2_does_not_take_a_later_run_for_its_own(ssh_sim):
    job = restored(ssh_sim, "launch-2")
    [start] = (ssh_sim.worker_home("pod", 0) / ".tpu-tui/runs").iterdir()
    start.rename(start.with_name("00000002-0123456789ab"))
    run_cli("run", "pod", "true")
    run_cli("jobs", "resume", "--yes")
    assert ("was kept" in ended(job).message, ssh_sim.removals) == (True, [])


def test_a_sweep_that_takes_turns_goes_on_and_a_run_of_it_can_be_repeated(ssh_sim):
    """It was killed in its second run, and its TPU has been preempted since."""
    job = unpacked(ssh_sim, "sweep-3")
    ssh_sim.add_node("pod-0", schedulingConfig=SPOT, id=job.tasks[0].created.id)
    ssh_sim.preempt("pod-0")
    run_cli("jobs", "resume", "--yes")
    assert ended(job).status == "done", job.detail
    run_cli("runs", "rerun", "pod-0", "--yes")
    runs = sorted((each["env"]["A"], each["attempts"], each["state"]) for each in listed())
    assert runs == [("a", 1, "finished"), ("a", 1, "finished"), ("b", 2, "finished"), ("c", 1, "finished")]
    assert ssh_sim.nodes() == []
