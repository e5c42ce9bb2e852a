"""Sampling over SSH, for `status` and for the app."""

import asyncio
import json
import math
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from tests.remote.support import find, status_when
from tests.support.helpers import eventually, run_cli, until
from tests.support.openssh import make_key
from tpu_tui.ops.monitoring import sampler as sampling
from tpu_tui.ops.monitoring.sampler import Sampler, sample_once
from tpu_tui.ops.session import Session
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.settings import load_settings

TRAIN = "exec 3<~/dev/accel0; echo loss 3; echo loss=2; echo '\"loss\": nan'; exec sleep 600"
CRASH = f'if [ "$TPU_WORKER_ID" = 1 ]; then echo out of memory; exit 3; fi; {TRAIN}'


@pytest.fixture
def own_key(ssh_sim, tmp_path, monkeypatch):
    """One that a worker refuses until it has been added. Name it before `bench`."""
    monkeypatch.setenv("TPU_TUI_SSH_KEY", str(make_key(tmp_path / "key")))


def status(*args, **options):
    rows = json.loads(run_cli("status", *args, "--format", "json", **options).stdout)
    return {row["name"]: row for row in rows}


async def once(tpu, **settings):
    return (await sample_once(Session(load_settings(**settings)), [tpu]))[tpu]


@asynccontextmanager
async def app(tpus, in_view=(), **settings):
    """A sampler that is ticked as an open app would."""
    samples, bugs = [], []
    session = Session(load_settings(**{"refresh_interval": 0.02} | settings))
    sampler = Sampler(session, lambda tpu, activity: samples.append(tpu.name), bugs.append)

    async def tick():
        while True:
            sampler.tick(tpus, in_view, in_view[0] if in_view else None)
            await asyncio.sleep(0.02)

    ticking = asyncio.ensure_future(tick())
    try:
        yield sampler, samples
    finally:
        ticking.cancel()
        await sampler.close()
    assert not bugs


async def test_status_tells_a_busy_a_crashed_an_idle_and_a_stopped_tpu_apart(
    ssh_sim, own_key, pair, bench, project
):
    for name in ("busy", "spare", "foreign"):
        ssh_sim.add_node(name)
    ssh_sim.add_node("off", state="STOPPED")
    await bench.deploy(pair, Recipe(source=project, run=CRASH))
    await bench.deploy(find("busy"), Recipe(source=project, run=TRAIN))
    await bench.run(find("spare"), "true", log=LogBuffer(keep_file=False))
    await status_when(bench, pair, "running 1/2, failed 1")
    await eventually(lambda: status("busy")["busy"]["last_line"] == '"loss": nan')
    keys = ssh_sim.node("foreign").get("metadata")

    rows = status()
    keyed = {name: (row["run"], row["last_line"], row["cost_per_hour"]) for name, row in rows.items()}
    assert keyed == {
        "busy": ("running", '"loss": nan', 12.88),
        "foreign": (None, None, 12.88),
        "off": (None, None, 0),
        "pod": ("failed", "out of memory", 25.76),
        "spare": (None, None, 12.88),
    }
    assert rows["busy"]["duty"] > 75 > rows["pod"]["duty"] > 35 and rows["spare"]["duty"] == 0
    assert [name for name, row in rows.items() if row["idle_seconds"] is not None] == ["spare"]
    assert rows["foreign"]["duty"] is None and "refused" in rows["foreign"]["sample_error"]
    assert ssh_sim.node("foreign").get("metadata") == keys
    assert rows["busy"].keys() >= json.loads(run_cli("list", "--format", "json").stdout)[0].keys()

    [later] = status("--filter", "idle").values()
    assert later["idle_seconds"] > rows["spare"]["idle_seconds"]
    shown = run_cli("status", "--sort", "run")
    assert "running 1/2, failed 1" in shown.stdout.splitlines()[1]
    assert "1 failed run, 1 idle, ~$64.40/h" in shown.stderr and "estimates" in shown.stderr


@pytest.mark.slow
def test_status_shows_a_tpu_that_a_job_is_bringing_back(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_SAMPLE_USE", "off")
    sim.add_node("pod", schedulingConfig={"spot": True})
    sim.add_node("other")
    run_cli("babysit", "pod", "--interval", "0.1", "--detach", "--yes")
    assert {name: row["watched"] for name, row in status().items()} == {"other": False, "pod": True}
    sim.fail("stockout", "create", times=None)
    sim.preempt("pod")
    until(lambda: sim.node("pod") is None)
    row = status("pod")["pod"]
    assert (row["state"], row["watched"], row["cost_per_hour"]) == ("ABSENT", True, 0)
    assert "Did you mean other" in run_cli("status", "otter", code=2).stderr


async def test_real_openssh_is_read_and_left_as_it_was(sim, openssh, pod):
    activity = await once(pod)
    assert (activity.error, activity.run, activity.duty) == ("", None, 0)
    assert activity.idle_seconds < 60
    assert [list(home.iterdir()) for home in openssh.homes] == [[]] * 8
    await eventually(lambda: not openssh.connections())

    openssh.add_to(sim, "half", ports=[openssh.ports[0], 9])
    partly = await once(find("half"))
    assert (partly.duty, partly.idle_seconds) == (None, None) and "Cannot connect" in partly.error


async def test_a_finished_run_dates_the_idleness_and_a_long_log_gives_a_whole_curve(pair, bench, project):
    (project / "train.py").write_text(
        "for step in range(100_000): print(f'step {step} loss {100_000 - step} val_loss 7', 'x' * 20)"
    )
    await bench.deploy(pair, Recipe(source=project, run="python3 train.py >out; cat out"))
    await status_when(bench, pair, "finished 2/2")
    async with app([pair], [pair]) as (sampler, _):
        activity = await eventually(lambda: sampler.activity(pair))
    assert activity.run == "finished" and "python3 train.py" in activity.command
    assert math.isclose(activity.idle_since, activity.ended, abs_tol=0.01)
    curve = activity.curves["loss"]
    assert list(curve) == sorted(curve, reverse=True) and 100 < len(curve) <= 240
    assert curve[0] > 99_000 and curve[-1] == 1


async def test_a_recipe_names_the_values_and_any_worker_may_print_them(pair, bench, project):
    async with app([pair], [pair]) as (sampler, _):
        await eventually(lambda: sampler.activity(pair))
        run = 'if [ "$TPU_WORKER_ID" = 1 ]; then echo loss 2 acc=0.5; echo loss 1 acc=0.75; fi'
        await bench.deploy(pair, Recipe(source=project, run=run, plot=("acc",)))
        await eventually(lambda: sampler.activity(pair).curves == {"acc": (0.5, 0.75)})


async def test_a_refused_login_is_not_tried_again_until_another_has_worked(ssh_sim, own_key, pair, bench):
    async with app([pair], [pair], refresh_interval=0.01) as (sampler, samples):
        await eventually(lambda: "refused" in sampler.why_unknown(pair))
        calls = len(ssh_sim.requests)  # every attempt asks the cloud which login to use
        await eventually(lambda: len(samples) > 4)
        assert len(ssh_sim.requests) == calls and "refused" in sampler.why_unknown(pair)
        await bench.run(pair, "true", log=LogBuffer(keep_file=False))
        await eventually(lambda: sampler.activity(pair).idle_since)


@pytest.mark.slow
@pytest.mark.parametrize("off", [{"sample_use": False}, {}])
async def test_no_tunnel_is_opened_unasked(sim, tmp_path, off):
    sim.add_node("pod")
    tpu, opened = find(), tmp_path / "iap-tunnel"
    settings = {"ssh_proxy_command": f"touch {opened}", "ssh_key": str(make_key(tmp_path / "key")), **off}
    async with app([tpu], [tpu], **settings) as (sampler, samples):
        sampler.tick([tpu], [tpu], tpu)
        assert ("setting is off" if off else "IAP tunnel") in sampler.why_unknown(tpu)
        assert len(asyncio.all_tasks()) == 2  # this test and its ticks
        if not off:
            sampler.ask(tpu)
            await eventually(lambda: samples)
    assert opened.exists() != bool(off)


async def test_only_rows_in_view_keep_connections_and_only_so_many(openssh, pod, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_KEPT_WORKERS", 1)
    for pause in ("OUT_OF_VIEW_PAUSE", "LONGEST_PAUSE"):  # so that none comes round, however long this takes
        monkeypatch.setattr(sampling, pause, 6000)
    tpus = [replace(pod, name=f"t{n}", workers=(pod.workers[n]._replace(number=0),)) for n in range(4)]
    async with app(tpus, tpus[:2], refresh_interval=0.2) as (_, samples):
        await eventually(lambda: samples.count("t0") >= samples.count("t1") + 3 and len(set(samples)) == 4)
        assert samples.count("t3") == 1
    logins = (openssh.root / f"{openssh.ports[0]}.log").read_text().count("Accepted publickey")
    assert 3 + samples.count("t1") <= logins <= 4 + samples.count("t1")
    await eventually(lambda: not openssh.connections())


async def test_two_thousand_tpus_out_of_view_are_rationed(sim):
    sim.add_node("pod")
    one = find()
    tpus = [replace(one, name=f"t{number}") for number in range(2000)]
    async with app(tpus, refresh_interval=1000) as (_, samples):
        await eventually(lambda: len(samples) >= 64 and len(asyncio.all_tasks()) == 2)
        assert len(samples) <= 66
