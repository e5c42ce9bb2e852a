import json
import subprocess
from pathlib import Path

import pytest

from tests.launch.support import (
    LASTS,
    NEW,
    RESULT,
    TO_THE_END,
    counted,
    events,
    go,
    hold_looks_while_busy,
    launched,
    result,
    seen_running,
    starts,
)
from tests.support.helpers import TPU_TUI, run_cli, until
from tests.support.openssh import make_key
from tests.support.scenes import ZONE, calls, ended, happened, kill_runner, session, start_job
from tpu_tui.remote.logs.copies import run_copies

A, B = "us-central1-a", "europe-west4-a"


def test_one_command_sees_a_run_through_to_its_results(ssh_sim):
    done = run_cli("launch", "pod", *NEW, f"--run=echo loss 1.5; {RESULT}", *TO_THE_END, "--yes")
    assert "[0] loss 1.5" in done.stdout
    assert (result(), ssh_sim.nodes()) == ("one\n", [])
    assert "loss 1.5" in run_cli("logs", "pod").stdout
    told = [each["event"] for each in json.loads(run_cli("history", "pod", "--format=json").stdout)]
    assert [e for e in told if e in ("created", "run_finished", "deleted")] == [
        "created",
        "run_finished",
        "deleted",
    ]


def following(pattern):
    pipe = subprocess.PIPE
    reader = subprocess.Popen([*TPU_TUI, "logs", pattern, "-f"], stdout=pipe, stderr=pipe, text=True)
    assert "Waiting for job" in reader.stderr.readline()
    return reader


def test_following_the_log_waits_for_the_launch_and_skips_an_earlier_run(ssh_sim):
    ssh_sim.add_node("pod")
    run_cli("deploy", "pod", "--run=echo earlier", "--follow")
    gate = f"until [ -e {Path.cwd().parent}/go ]; do sleep 0.05; done"
    start_job("launch", "pod", f"--setup={gate}", "--run=echo launched")
    with following("pod") as reader:
        go()
        printed = reader.stdout.read()
    assert (reader.returncode, printed) == (0, "[0] launched\n")


@pytest.mark.parametrize(("pattern", "printed"), [("hp-0", ""), ("hp-*", "launched\n")])
def test_following_the_log_says_which_launch_started_nothing(ssh_sim, pattern, printed):
    ssh_sim.fail("stockout", name="hp-0", times=None)
    with ssh_sim.hold("create"):
        job = start_job("launch", "hp", *NEW, "--count=2", "--run=echo launched")
        reader = following(pattern)
    with reader:
        session().jobs.cancel(job, job.tasks[0])
        output, errors = reader.communicate()
    assert (reader.returncode, output.partition("] ")[2]) == (1, printed)
    assert "The launch of hp-0 has started no run. Cancelled." in errors


def test_the_plan_says_how_it_can_end_and_changes_nothing(ssh_sim):
    script = run_cli("launch", "pod", *NEW, "--run=true", *TO_THE_END, "--max-time=12h", "--dry-run").stdout
    for words in ("gcloud compute tpus tpu-vm create pod", "12h", "deletes the TPU", "recoveries in a day"):
        assert words in script
    assert (ssh_sim.events, session().jobs.all()) == ([], [])


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        ([], 2, "no run"),
        (["--run=true", "--when-done=stop"], 1, "spot TPUs cannot"),
        (["--run=true", "--env=NOT_SET_ANYWHERE"], 2, "NOT_SET_ANYWHERE"),
        (["--run=true", "--pull=out", "--to=code.txt"], 2, "not a folder"),
        (["--run=true", "--pull=a/out", "--pull=b/out"], 2, "would both arrive"),
        (["--run=true", "--each=LR=1,,2"], 2, "none empty"),
        (["--run=true", "--count=100000"], 2, "256"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_created(ssh_sim, flags, code, words):
    assert words in run_cli("launch", "pod", *NEW, *flags, "--yes", code=code).stderr
    assert not ssh_sim.events


def test_a_key_that_the_job_could_not_use_is_refused_before_anything_is_created(
    ssh_sim, tmp_path, monkeypatch
):
    monkeypatch.setenv("TPU_TUI_SSH_KEY", str(make_key(tmp_path / "locked", passphrase="sesame")))
    assert "ssh-add" in run_cli("launch", "pod", *NEW, "--run=true", "--yes", code=1).stderr
    assert (ssh_sim.events, session().jobs.all()) == ([], [])


def test_a_tpu_that_arrives_later_gets_the_code_as_it_was(ssh_sim):
    with ssh_sim.hold("queue"):
        job = start_job("launch", "pod", *NEW, "--queued", f"--run={RESULT}", *TO_THE_END)
        until(lambda: "in the queue" in job.refresh().detail)
        Path("code.txt").write_text("edited since\n")
    assert ended(job).status == "done"
    assert (result(), ssh_sim.queued("pod")) == ("one\n", None)


def test_a_preempted_run_comes_back_in_another_zone_and_its_log_survives(ssh_sim):
    job = launched(f"--zone={A},{B}", "--accelerator-type=v2-8", "--spot", counted(RESULT), *TO_THE_END)
    until(lambda: any(copy.segments(0).end() for copy in run_copies(session().settings, "pod")))
    ssh_sim.fail("stockout", zone=A, times=None)
    ssh_sim.preempt("pod")
    until(lambda: starts() == 2)
    assert [node["name"].split("/")[3] for node in ssh_sim.nodes()] == [B]
    go()
    assert (ended(job).place.zone, job.succeeded, result(), ssh_sim.nodes()) == (B, True, "one\n", [])
    assert "training" in run_cli("logs", "pod", "--previous").stdout


def test_a_data_disk_keeps_it_in_its_zone(ssh_sim):
    disk = {"sourceDisk": f"projects/{ssh_sim.project}/zones/{A}/disks/d"}
    ssh_sim.add_node("pod", zone=A, type="v2-8", schedulingConfig={"spot": True}, dataDisks=[disk])
    job = start_job("babysit", "pod", f"--fallback-zones={B}")
    ssh_sim.fail("stockout", times=2)
    ssh_sim.preempt("pod")
    until(lambda: job.refresh().tasks[0].recoveries)
    assert {request.zone for request in calls(ssh_sim, "create")} == {A}


def test_a_failure_on_one_worker_stops_the_rest_and_restarts_until_the_limit(ssh_sim):
    file = Path.cwd().parent / "starts-pod"
    both_began = f"until [ $(wc -l < {file}) -ge $((2 * TPU_RUN_ATTEMPT)) ]; do sleep 0.05; done"
    run = f"--run=echo x >> {file}; {both_began}; [ $TPU_WORKER_ID = 1 ] && exit 3; exec sleep 600"
    said = run_cli(
        "launch",
        "pod",
        "--zone",
        ZONE,
        "--accelerator-type=v4-16",
        run,
        "--restarts=1",
        *TO_THE_END,
        "-y",
        code=1,
    ).stderr
    assert "worker 1 exited with code 3" in said
    assert (starts(), ssh_sim.nodes()) == (4, [])
    assert events(session().jobs.all()[-1]) == ["run_restarted", "run_failed", "stood_down"]


@pytest.mark.parametrize("trouble", ["missing", "unwritable"])
def test_a_tpu_is_kept_if_its_results_could_not_be_fetched(ssh_sim, trouble):
    job = launched(*NEW, counted("true" if trouble == "missing" else RESULT), *TO_THE_END, "--interval=0.03")
    if trouble == "unwritable":
        Path("../home-results").write_text("a file is in the way")
    go()
    assert (ended(job).status, "was kept" in job.detail) == ("failed", True)
    assert ssh_sim.node("pod")["state"] == "READY"


def test_max_time_ends_a_run_and_brings_home_what_there_is(ssh_sim):
    hold_looks_while_busy(ssh_sim)
    flags = [f"--run={RESULT}; {LASTS}", "--max-time=1s", "--pull=never-made", *TO_THE_END, "-y"]
    assert "time is up" in run_cli("launch", "pod", *NEW, *flags, code=1).stderr
    assert (result(), ssh_sim.nodes()) == ("one\n", [])


def test_max_time_withdraws_a_request_that_is_still_waiting(ssh_sim):
    with ssh_sim.hold("queue"):
        run_cli("launch", "pod", *NEW, "--queued", "--run=true", "--max-time=2s", "-y", code=1)
        assert ssh_sim.queued("pod") is None


def test_an_existing_tpu_is_used_stopped_and_started_again(ssh_sim):
    ssh_sim.add_node("pod")
    for _ in range(2):
        run_cli("launch", "pod", "--run=true", "--when-done=stop", "--yes")
        assert ssh_sim.node("pod")["state"] == "STOPPED"
    assert not ssh_sim.events
    assert (
        "not v4-16" in run_cli("launch", "pod", "--run=true", "--accelerator-type=v4-16", "-y", code=1).stderr
    )


def test_deleting_a_tpu_that_it_did_not_create_takes_typing_its_name(ssh_sim):
    ssh_sim.add_node("pod")
    for name, flags, typed in (("pod", [], "pod"), ("new", NEW, "")):
        job = start_job("launch", name, *flags, counted(), "--when-done=delete")
        assert job.plan.typed_confirmation == typed


def test_a_reservation_made_meanwhile_keeps_the_tpu(ssh_sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_POOL", "box")
    job = launched(*NEW, counted(), "--when-done=delete", name="box-0")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as holder:
        run_cli("reserve", holder.pid)
        go()
        assert f"pid {holder.pid}" in ended(job).message
    assert (job.status, happened(ssh_sim, "deleted")) == ("failed", [])


def test_a_later_deploy_replaces_the_run_and_stays_watched(ssh_sim):
    job = launched(*NEW, counted(), *TO_THE_END)
    Path("code.txt").write_text("two\n")
    run_cli("deploy", "pod", counted(RESULT))
    until(lambda: starts() == 2)
    ssh_sim.preempt("pod")
    until(lambda: starts() == 3)
    go()
    assert (ended(job).status, result()) == ("done", "two\n")


def test_a_run_that_you_kill_leaves_its_tpu_alone(ssh_sim):
    job = launched(*NEW, counted(), "--when-done=delete")
    run_cli("kill", "pod")
    assert (ended(job).status, ssh_sim.node("pod")["state"]) == ("failed", "READY")


def test_it_goes_on_after_kill_9_and_says_how_long_nothing_watched(ssh_sim):
    job = launched(*NEW, counted(RESULT), *TO_THE_END)
    kill_runner(job)
    subprocess.run(["touch", "-d", "3 hours ago", job.folder / "watched-0"], check=True)
    go()
    run_cli("jobs", "resume", "--yes")
    assert (ended(job).status, starts(), result()) == ("done", 1, "one\n")
    assert "Nothing watched pod for 3h" in str(job.alerts)


def test_a_sweep_gives_each_member_its_value_and_they_are_independent(ssh_sim):
    run = '--run=mkdir out; echo "$TPU_SWEEP_INDEX $LR" > out/result; [ $LR != bad ]'
    said = run_cli("launch", "hp", *NEW, "--each=LR=1e-3,bad,1e-4", run, *TO_THE_END, "-y", code=1)
    assert [result(f"hp-{index}") for index in range(3)] == ["0 1e-3\n", "1 bad\n", "2 1e-4\n"]
    assert ("hp-0: Finished" in said.stdout, "hp-1: Failed" in said.stderr, ssh_sim.nodes()) == (
        True,
        True,
        [],
    )


def test_slices_are_one_job_and_come_back_as_a_whole(ssh_sim):
    job = start_job("launch", "ms", *NEW, "--queued", "--node-count=2", counted(RESULT), *TO_THE_END)
    until(lambda: starts("ms-0") == starts("ms-1") == 1)
    seen_running(job)
    ssh_sim.update_node("ms-1", state="PREEMPTED")
    until(lambda: starts("ms-0") == starts("ms-1") == 2)
    go()
    assert (ended(job).status, result("ms-0"), result("ms-1")) == ("done", "one\n", "one\n")
    assert (ssh_sim.nodes(), ssh_sim.queued("ms")) == ([], None)


def test_detach_returns_once_google_has_the_request(ssh_sim):
    with ssh_sim.hold("create"):
        start_job("launch", "pod", *NEW, "--run=true")
        assert ssh_sim.node("pod")["state"] == "CREATING"
