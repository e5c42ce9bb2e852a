from pathlib import Path

from tests.support.helpers import run_cli, until
from tests.support.scenes import ZONE, start_job

NEW = ["--zone", ZONE, "--accelerator-type=v4-8", "--spot"]
# Each start adds a line to a file outside the worker, and goes on once `go` is there.
COUNTED = "echo started >> {0}/starts-$TPU_NAME; echo training; until [ -e {0}/go ]; do sleep 0.05; done"


def counted(then="true"):
    return f"--run={COUNTED.format(Path.cwd().parent)}; {then}"


def starts(name="pod"):
    path = Path.cwd().parent / f"starts-{name}"
    return len(path.read_text().splitlines()) if path.exists() else 0


def go():
    (Path.cwd().parent / "go").touch()


def launched(*args, name="pod", workers=1):
    job = start_job("launch", name, *args)
    until(lambda: starts(name) >= workers or job.refresh().status != "running")
    assert job.refresh().status == "running", job.detail
    return job


def babysat(*args, run, workers=1):
    run_cli("deploy", "pod", run)
    until(lambda: starts() >= workers)
    return start_job("babysit", "pod", "--deploy", *args)


def events(job):
    """Under load a job can stand still for long enough to say so, which no test is about."""
    return [alert["what"] for alert in job.refresh().alerts if alert["what"] != "unwatched"]
