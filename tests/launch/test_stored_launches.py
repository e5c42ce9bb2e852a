"""A launch that was interrupted under any release goes on as a run. Each sample is what one left on disk."""

import shutil
from pathlib import Path

import pytest

from tests.launch.support import run_of
from tests.remote.support import write
from tests.support.helpers import run_cli, until
from tests.support.scenes import SPOT, ZONE, ended, session
from tpu_tui.model import Ref
from tpu_tui.ops.records.runs import all_runs_folder
from tpu_tui.remote.deploys.store import Blobs, DeployStore
from tpu_tui.storage import file_key, state_dir

SAMPLES = Path(__file__).parent / "samples"


def restored(sim, name):
    """The launch's job, with its TPU there and its run finished on it."""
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
