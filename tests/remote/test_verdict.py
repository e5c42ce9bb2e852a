"""One verdict for every reader, and secrets in what they read."""

import json
import random

import pytest

from tests.remote.support import pids_in, printed
from tests.support.helpers import run_cli, until
from tpu_tui.remote import runs
from tpu_tui.remote.status import RunStatus, WorkerRun, verdict
from tpu_tui.remote.telemetry.readings import Activity
from tpu_tui.remote.worker.masking import Masker

RAISE = "python3 -c 'raise ValueError(\"bad shape\")'"


def slice_of(*states, run="a", started=0, **facts):
    return RunStatus(
        tuple(
            WorkerRun(number, state, run=run, started=started, **facts) for number, state in enumerate(states)
        )
    )


def row():
    return json.loads(run_cli("status", "pod", "--format", "json").stdout)[0]


@pytest.mark.parametrize(
    ("states", "state"),
    [
        (("unknown", "failed"), "failed"),
        (("finished", "unknown"), "unknown"),
        (("finished", "ended"), "ended"),
        (("failed", "lost"), "lost"),
    ],
)
def test_the_table_says_what_the_verdict_does(states, state):
    status = slice_of(*states)
    assert verdict([status]).state == state
    assert Activity(0, status).run == (None if state == "unknown" else state)


def test_slices_that_were_deployed_apart_are_not_replaced_but_a_half_deployed_one_is():
    older, newer = slice_of("running"), slice_of("running", run="b", started=9)
    assert verdict([older, newer], ["x", "y"]).state == "running"
    assert verdict([RunStatus((*older.workers, *newer.workers))]).state == "replaced"


def test_a_driver_speaks_only_for_the_helpers_of_its_own_start():
    driver = slice_of("finished", used_chips=True)
    assert verdict([driver, slice_of("running", helper=True)], ["x", "y"]).state == "finished"
    assert verdict([driver, slice_of("running", run="b", helper=True)], ["x", "y"]).state == "running"


def test_logs_and_status_blame_the_worker_that_raised_first(ssh_sim, pair, project):
    abort = "echo '*** Check failure stack trace: ***'; echo '    @ 0x7f00 (unknown)'; exit 134"
    run = f"""
        if [ $TPU_WORKER_ID = 1 ]; then {RAISE}; fi; until [ -e ~/go ]; do sleep 0.05; done; {abort}
    """
    run_cli("deploy", "pod", "--source", project, "--run", run)
    peer, raiser = (ssh_sim.worker_home("pod", worker) for worker in range(2))
    until(lambda: any(path.stat().st_size for path in raiser.glob(".tpu-tui/runs/*/times-1")))
    (peer / "go").touch()
    until(lambda: any(peer.glob(".tpu-tui/runs/*/end.json")))
    (raiser / "go").touch()
    said = run_cli("logs", "pod", "--follow", code=1).stderr
    assert "First failure: worker 1 exited with code 134. ValueError: bad shape" in said
    listed = row()
    assert (listed["run"], listed["last_line"]) == ("failed", "ValueError: bad shape")


async def test_following_ends_with_the_driver_although_a_daemon_stays(pair, bench, log, monkeypatch):
    monkeypatch.setattr("tpu_tui.remote.follow.WAIT_SECONDS", 2)  # a read that began before the driver's end
    pod = await bench._pods.of(pair)
    until_seen = "until grep -q used_chips $TPU_TUI_START/facts.json; do sleep 0.05; done"
    command = f"if [ $TPU_WORKER_ID = 0 ]; then {until_seen} 9<~/dev/accel0; else sleep 600 & fi"
    for link in pod.links:
        await link.connect()
        launch = {"command": command, "folder": "", "env": {}, "defaults": pod.variables(link.number)}
        await runs.start(link, "id", settle=1, devices=pod.settings.worker_devices, **launch)
    status = await bench.follow(pair, log, forever=False)
    assert (status.summary, verdict([status]).state, log.first_failure) == ("finished 2/2", "finished", None)


def test_chips_names_a_stray_and_the_way_to_end_it(ssh_sim, pair):
    run_cli("run", "pod", "--worker", "1", "--", "nohup sleep 600 9<~/dev/accel0 & echo $! >pid")
    (pid,) = until(lambda: pids_in(ssh_sim.worker_home("pod", 1) / "pid"))
    said = until(lambda: "not the run" in (text := run_cli("chips", "pod").stderr) and text)
    assert f"worker 1, PID {pid}, " in said
    assert "tpu-tui free pod" in said


async def test_a_setup_does_not_print_a_secret(pair, bench, log):
    link = (await bench._pods.of(pair)).links[0]
    await link.connect()
    command = 'set -x; : $KEY; set +x; printf %s "${KEY:0:4}"; sleep 0.2; echo "${KEY:4}"; printf hf_'
    launch = {"command": command, "folder": "", "env": {"KEY": "hf_s3cret"}, "defaults": {}}
    assert await runs.execute(link, log, secrets=["KEY"], **launch) == 0
    assert printed(log) == ["+ : ***", "+ set +x", "***", "hf_"]


def test_masking_does_not_depend_on_how_the_output_is_cut():
    env, chance = {"A": "abaaba", "B": "abaababb", "C": "bbbbab"}, random.Random(1)
    for _ in range(2000):
        text = "".join(chance.choices("ab", k=30))
        masker, cuts = Masker(list(env), env), sorted(chance.sample(range(1, 30), 8))
        pieces = [text[start:end].encode() for start, end in zip([0, *cuts], [*cuts, 30], strict=True)]
        shown = b"".join(map(masker.feed, [*pieces, b""])).decode()
        assert shown == Masker(list(env), env).whole(text)
        assert not any(value in shown for value in env.values())
