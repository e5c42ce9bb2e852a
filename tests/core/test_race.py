"""`--race`, and several types."""

import shutil
from pathlib import Path

import pytest

from tests.soak import fleet, race
from tests.support.helpers import run_cli, until
from tests.support.pilot import running_app
from tests.support.scenes import calls, ended, happened, kill_runner, once_at, session, start_job
from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.new_tpu import plan_create
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.records.journal import Job

ASIA, EUROPE, EAST = "asia-northeast1-b", "europe-west4-a", "us-east1-d"
RACE = ("create", "pod", "--race", "--accelerator-type=v6e-4", f"--zone={EUROPE},{EAST}")


def planned(**options):
    return plan_create(Planner(session()), "pod", CreateOptions(**options))


def asked(plan):
    return [(spec.accelerator_type, spec.zone) for spec in plan.tasks[0].creates]


def race_of(job):
    return until(lambda: session().jobs.race_of(job.refresh().tasks[0]))


def zones(sim):
    requests = {zone for zone in (ASIA, EUROPE, EAST) if sim.queued("pod", zone)}
    return requests | {tpu.zone for tpu in fleet.tpus(sim)}


def state(sim, zone):
    return (sim.queued("pod", zone) or {"state": {}})["state"].get("state")


def won_beside_a_provisioning_loser(sim):
    """The caller holds creates in Europe."""
    with sim.hold("queue", EAST):
        job = start_job(*RACE, "--queued")
        until(lambda: state(sim, EUROPE) == "PROVISIONING")
    assert (ended(job).status, job.tasks[0].place.zone) == ("done", EAST)
    return job


def test_with_no_zone_it_races_where_there_is_quota(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_ZONE", "us-central2-b")
    sim.set_quota("tpu-v6e", 4, ASIA)
    sim.add_node("other", ASIA, "v6e-4")
    plan = planned(accelerator_type="v6e-4,v5p-8", race=True)
    assert asked(plan) == [
        ("v6e-4", EUROPE),
        ("v6e-4", EAST),
        ("v5p-8", "europe-west4-b"),
        ("v5p-8", "us-east5-a"),
    ]
    for words in (
        f"Passes over v6e-4 in {ASIA}, for lack of quota.",
        f"about $11.88 an hour for v6e-4 in {EUROPE}",
        f"about $10.80 an hour for v6e-4 in {EAST}",
        "unknown for v5p-8 in europe-west4-b",
        "may be billed briefly",
    ):
        assert words in plan.describe()
    assert all(
        line.startswith("#") for line in plan.commands().splitlines()
    )  # pasted, it would keep them all
    sim.fail("permission", "quota_limits", times=None)
    assert len(asked(planned(accelerator_type="v6e-4", race=True))) == 3
    monkeypatch.setenv("TPU_TUI_ZONES", f"{EAST},{ASIA}")
    assert asked(planned(accelerator_type="v6e-4", race=True)) == [("v6e-4", ASIA), ("v6e-4", EAST)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"accelerator_type": "v6e-4", "subnetwork": "mine"}, "a subnetwork ties it"),
        ({"accelerator_type": "v6e-4,v4-8", "version": "v2-alpha-tpuv6e"}, "No one runtime suits"),
        ({"accelerator_type": "v6e-3"}, "No zone offers v6e-3"),
        ({"accelerator_type": "v6e-16"}, "too little quota"),
    ],
)
def test_a_race_that_cannot_be_is_refused(sim, options, words):
    sim.set_quota("tpu-v6e", 8)
    with pytest.raises(TpuTuiError, match=words):
        planned(race=True, **options)


@pytest.mark.slow
def test_types_are_tried_in_order_and_a_resume_knows_which_was_sent(sim):
    sim.stockout(EUROPE, "v6e-8")
    sim.stockout(EAST, "v6e-8")
    types = ("--accelerator-type=v6e-8, V3-8", "--accelerator-type=v6e-4")
    with once_at(
        sim,
        lambda r, _: r.verb == "create" and r.body["acceleratorType"] == "v3-8",
        lambda: kill_runner(session().jobs.all()[0]),
    ) as fired:
        with sim.hold("create"):  # or the kill could come before the command has returned
            job = start_job("create", "pod", *types, f"--zone={EUROPE},{EAST}")
        until(fired.is_set)
        ended(job)
    until(lambda: sim.node("pod"))
    run_cli("jobs", "resume", "--yes")
    sent = [(r.body["acceleratorType"], r.body["runtimeVersion"], r.zone) for r in calls(sim, "create")]
    assert sent == [
        ("v6e-8", "v2-alpha-tpuv6e", EUROPE),
        ("v6e-8", "v2-alpha-tpuv6e", EAST),
        ("v3-8", "tpu-ubuntu2204-base", EUROPE),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("goes_on", "left"), [(("jobs", "resume", "--async"), {EAST}), (("delete", "pod"), set())]
)
def test_a_provisioning_loser_outlives_the_race_a_cancel_and_a_kill(sim, goes_on, left):
    with sim.hold("create", EUROPE):
        job = won_beside_a_provisioning_loser(sim)
        losing = race_of(job)
        assert f"Job {losing.id} goes on withdrawing it from {EUROPE}" in job.tasks[0].hint
        until(lambda: losing.refresh().detail == "lost; waiting while PROVISIONING")
        assert [tpu.zone for tpu in session().find(["pod"], certain=True)] == [EAST]
        said = run_cli(
            "create", "pod", "--replace", "--queued", "--accelerator-type=v6e-4", f"--zone={EUROPE}", code=1
        )
        assert f"Job {losing.id} is still withdrawing" in said.stderr
        session().jobs.cancel(losing)
        kill_runner(losing)
        assert [each.id for each in session().jobs.to_resume()] == [losing.id]
        assert "its losers may be billed" in run_cli("history", "pod").stdout
        run_cli(*goes_on, "--yes")
        until(lambda: losing.refresh().status == "running")
    ended(losing)
    assert (losing.status, zones(sim)) == ("done", left)
    assert [request.zone for request in calls(sim, "delete_queued")].count(EUROPE) == 1


@pytest.mark.slow
@pytest.mark.parametrize("how", ["cancel", "kill and cancel", "delete"])
def test_a_race_that_is_called_off_withdraws_every_request(sim, how):
    with sim.hold("queue", EAST), sim.hold("create", EUROPE):
        job = start_job(*RACE, "--queued")
        until(lambda: (state(sim, EUROPE), state(sim, EAST)) == ("PROVISIONING", "WAITING_FOR_RESOURCES"))
        if "kill" in how:
            kill_runner(job)
            assert [each.id for each in session().jobs.to_resume()] == [job.id]
        if how == "delete":
            run_cli("delete", "pod", "--yes")
        else:
            assert "withdraws its requests" in run_cli("jobs", "cancel", job.id, code=0).stderr
        until(lambda: zones(sim) == {EUROPE})
    ended(losing := race_of(job))
    assert (losing.status, zones(sim)) == ("done", set())


@pytest.mark.slow
def test_a_resumed_race_waits_for_the_name_that_its_loser_has(sim):
    with sim.hold("queue", EAST):
        with sim.hold("create", EUROPE):
            job = start_job(*RACE, "--queued")
            until(lambda: state(sim, EUROPE) == "PROVISIONING")
            loser = sim.queued("pod", EUROPE)["createTime"]
            run_cli("jobs", "cancel", job.id)
            run_cli("jobs", "resume", job.id, "--yes", "--async")
            until(lambda: "withdrawing an earlier request" in job.refresh().detail)
        assert ended(job).status == "done"
    ended(race_of(job))
    assert (zones(sim), sim.queued("pod", EUROPE)["createTime"] != loser) == ({EUROPE}, True)


@pytest.mark.slow
def test_a_namesake_that_took_a_losers_place_is_spared(sim):
    with sim.hold("create", EUROPE):
        with sim.hold("create", EAST):
            job = start_job(*RACE)
            kill_runner(job)
        sim.remove_node("pod", EUROPE)
        theirs = sim.add_node("pod", EUROPE, "v6e-4", createTime="2020-01-01T00:00:00Z")
        run_cli("jobs", "resume", "--yes")
    ended(race_of(job))
    assert (sim.node("pod", EUROPE)["id"], happened(sim, "deleted")) == (theirs["id"], [])


@pytest.mark.slow
def test_a_loser_that_cannot_be_deleted_is_told_of(sim):
    sim.fail("permission", "delete_queued", times=None)
    with sim.hold("queue", EUROPE):
        with sim.hold("queue", EAST):
            job = start_job(*RACE, "--queued")
        ended(job)
        losing = race_of(job)
        ended(losing)
        assert f"Withdrawing {EUROPE}/pod failed. Permission denied" in run_cli("history", "pod").stdout
        sim.clear_faults()
        run_cli("jobs", "resume", losing.id, "--yes")
    assert zones(sim) == {EAST}


@pytest.mark.slow
def test_when_no_zone_can_it_gives_each_ones_reason(sim):
    sim.set_quota("queued-resources", 0, EAST)
    sim.set_quota("external-addresses", 0, "europe-west4")
    said = run_cli(*RACE, "--queued", "--yes", code=1).stderr
    assert (
        f"{EAST}: This project has no quota for that: Quota limit 'QueuedResourcePerProjectPerZone'" in said
    )
    assert f"{EUROPE}: The quota of external addresses is used up" in said
    until(lambda: {job.status for job in session().jobs.all()} == {"failed", "done"})
    assert zones(sim) == set()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["locked", "deployed to"])
def test_a_loser_that_the_user_has_taken_up_is_spared(ssh_sim, how):
    Path("code").mkdir()
    Path("code/train.py").touch()
    with ssh_sim.hold("create"):
        job = start_job(*RACE)
        kill_runner(job)
    until(lambda: [tpu.state for tpu in fleet.tpus(ssh_sim)] == ["READY", "READY"])
    for zone in (EUROPE, EAST):
        if how == "locked":
            run_cli("lock", f"{zone}/pod")
        else:
            run_cli("deploy", f"{zone}/pod", "--source=code")
    run_cli("jobs", "resume", "--yes")
    losing = race_of(job)
    until(lambda: ("reserved" if how == "locked" else "You have deployed to it") in losing.refresh().detail)
    assert zones(ssh_sim) == {EUROPE, EAST}


@pytest.mark.slow
def test_provisioning_may_outlast_the_wait_timeout(sim, monkeypatch):
    def after_several_timeouts():
        until(lambda: state(sim, EUROPE) == "PROVISIONING")
        before = len(calls(sim, "get_queued"))
        until(lambda: len(calls(sim, "get_queued")) > before + 40)

    monkeypatch.setenv("TPU_TUI_WAIT_TIMEOUT", "0.1")
    with sim.hold("create", EUROPE):
        with sim.hold("create", EAST):
            job = start_job(*RACE, "--queued")
            after_several_timeouts()
            until(lambda: job.refresh().detail == "racing: creating in 2 zones")
        assert ended(job).status == "done"
        after_several_timeouts()
    ended(losing := race_of(job))
    assert (losing.status, zones(sim)) == ("done", {EAST})


@pytest.mark.slow
def test_short_soak(sim):
    result = race.soak(sim, races=8, seed=1)
    assert race.passed(result), result
    assert result["won"] and result["losers deleted"], result


@pytest.mark.slow
async def test_the_form_races_several_types_wherever_they_are_offered(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_ZONE", EAST)
    monkeypatch.setenv("TPU_TUI_FAMILY", "v6e")
    for zone in (ASIA, EUROPE, EAST):
        sim.stockout(zone)
    async with running_app() as user:
        await user.sees("Press n to create one")
        await user.press("n")
        await user.sees("--accelerator-type=v6e-8")
        form = user.app.screen
        form.query_one("#name").value, form.query_one("#other_types").value = "pod", "v4-8"
        form.query_one("#race").value = True
        await user.sees("it races wherever")
        await user.press("ctrl+s")
        await user.sees("at once", "v4-8 in us-central2-b")
        await user.confirm()
        await user.until(lambda: [job.status for job in session().jobs.all()] == ["done", "done"])
    assert [(node["acceleratorType"], node["runtimeVersion"]) for node in sim.nodes()] == [
        ("v4-8", "tpu-ubuntu2204-base")
    ]


def test_a_stored_race_opens(tmp_path):
    job = Job(shutil.copytree(Path(__file__).parent / "samples/race-job-3", tmp_path / "job")).refresh()
    (loser,) = job.losers
    assert (job.status, job.tasks[job.winner].place.zone) == ("interrupted", EAST)
    assert (loser.spec_of(loser.created).zone, loser.activity) == (EUROPE, "waiting while PROVISIONING")
