"""`--checkpoints`: what the plan refuses and says, and the path that a run keeps."""

from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.launch.support import run_of
from tests.support.helpers import run_cli, until
from tests.support.scenes import calls, session, start_job
from tpu_tui.errors import BadInput, Refused, TpuTuiError
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.launch import Launch, plan_launch
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.records.plan import RunPolicy
from tpu_tui.ops.records.runs import Runs
from tpu_tui.ops.workers.checkpoints import checkpoint_dir, parse_folders
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.sim.identity import COLLEAGUE

EAST, EAST_TOO, EUROPE = "us-east1-d", "us-east1-c", "europe-west4-a"
SPOT = ["--accelerator-type=v6e-1", "--spot"]


@pytest.fixture(autouse=True)
def sim(ssh_sim):
    ssh_sim.offer(EAST_TOO, "v6e")
    ssh_sim.storage.add_bucket("east", "us-east1")
    ssh_sim.storage.add_bucket("europe", "europe-west4")
    return ssh_sim


def plan(*folders, zone=EAST, cross_region=False, run="train", env=None, **tpu):
    wanted = CreateOptions(zone=zone, accelerator_type="v6e-1", **tpu)
    terms = RunPolicy(checkpoints=folders, cross_region=cross_region)
    return plan_launch(Planner(session()), Launch("pod", Recipe(run=run, env=env or {}), wanted, terms))


def reporting(then="exec sleep 600"):
    """A command that notes where it started and what it was given."""
    return f'--run=echo "$TPU_ZONE $TPU_CHECKPOINT_DIR" >> {Path.cwd().parent}/starts; {then}'


def starts(count):
    path = Path("../starts")
    until(lambda: path.exists() and len(path.read_text().splitlines()) >= count)
    return [tuple(line.split()) for line in path.read_text().splitlines()]


def when_recorded(job, attempts):
    return until(lambda: len(run_of(job).status.attempts) >= attempts and run_of(job))


@pytest.mark.parametrize(
    ("folders", "options", "words"),
    [
        (["gs://nowhere/x"], {"cross_region": True}, "The bucket gs://nowhere does not exist"),
        (["gs://europe"], {}, f"{EAST} is outside .*: gs://europe is in europe-west4"),
        (["gs://east"], {"zone": f"{EAST},{EUROPE}"}, f"^{EUROPE} is outside"),
        (["gs://east/a,gs://east/b"], {}, "are both in us-east1"),
        (
            ["gs://east"],
            {"scopes": ("storage-ro",)},
            "could not write checkpoints: its scopes are storage-ro",
        ),
        (["gs://east"], {"scopes": ("storage-ro",), "api": "compute"}, "are devstorage.read_only"),
        ([""], {}, "names no folder"),
        (["s3://east"], {}, "is not a folder in a bucket"),
        (["gs://east/$USER"], {}, "is not a plain path"),
    ],
)
def test_the_plan_refuses(folders, options, words):
    with pytest.raises(TpuTuiError, match=words):
        plan(*folders, **options)


def test_a_tpu_that_exists_is_judged_by_its_own_scopes(sim):
    account = {"email": "a@b.c", "scope": ["https://www.googleapis.com/auth/devstorage.read_only"]}
    sim.add_node("pod", EAST, "v6e-1", state="STOPPED", serviceAccount=account)
    with pytest.raises(Refused, match="pod could not write checkpoints"):
        plan("gs://east")


@pytest.mark.parametrize(
    ("place", "serves"),
    [
        (["nam4"], True),
        (["eur4"], False),
        (["us"], True),
        (["us", "us-east1", "us-west1"], True),
        (["us", "us-east4", "us-west1"], False),
        (["eu"], False),
    ],
)
def test_dual_and_multi_regions(sim, place, serves):
    sim.storage.add_bucket("wide", *place)
    if serves:
        assert ("multi-region" in plan("gs://wide").describe()) == (place == ["us"])
    else:
        with pytest.raises(Refused, match="outside"):
            plan("gs://wide")


def test_a_bucket_that_cannot_be_read_is_not_missing(sim, monkeypatch):
    for fault in ("missing", "outage"):
        sim.fail(fault, "storage")
        assert "gs://east/pod-" in plan("gs://east").describe()
    for fault in ("outage", "foreign", "misshapen"):
        sim.fail(fault, "storage", times=2)
        with pytest.raises(Refused, match="Cannot tell where gs://east is"):
            plan("gs://east", cross_region=True)

    monkeypatch.setenv("CLOUDSDK_AUTH_ACCESS_TOKEN", sim.token(COLLEAGUE))
    with pytest.raises(Refused, match=r"(?s)Permission denied.*objectUser on gs://east.*--cross-region"):
        plan("gs://east")
    assert "gs://east is in an unknown region" in plan("gs://east", cross_region=True).describe()
    sim.storage.grant("east", COLLEAGUE, "objectUser")  # which may not read the bucket's own record
    assert "unknown" not in plan("gs://east").describe()


def test_beside_a_simulator_cloud_storage_is_off_unless_it_is_moved_too(monkeypatch):
    monkeypatch.delenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE")
    with pytest.raises(TpuTuiError, match="Cloud Storage is off"):
        plan("gs://east")
    assert "the run names" not in plan(run="train gs://europe/data").describe()


def test_a_bucket_that_the_run_names_gets_a_note_if_it_is_elsewhere(sim):
    plan()
    assert not calls(sim, "get_layout")
    env = {"OUT": "gs://tpyo/out", "API_KEY": "gs://hidden"}
    notes = plan(run="train gs://europe/data gs://east gs://data-$REGION gs://europe", env=env).tasks[0].notes
    assert tuple(note for note in notes if "run names" in note) == (
        f"gs://europe is in europe-west4, and the run names it. Its traffic with {EAST} is billed.",
        "The run names gs://tpyo, which does not exist.",
    )
    assert sorted(call.name for call in calls(sim, "get_layout")) == ["east", "europe", "tpyo"]


def test_a_run_keeps_its_path_and_its_region_once_it_has_started(sim):
    sim.stockout(EUROPE)
    zones, folders = f"--zone={EUROPE},{EAST},{EAST_TOO}", "--checkpoints=gs://europe/a/, gs://east/b"
    job = start_job("launch", "pod", zones, *SPOT, folders, reporting(), "--when-done=delete")
    path = f"gs://east/b/pod-{job.id}"
    assert starts(1) == [(EAST, path)]
    assert checkpoint_dir(when_recorded(job, 1)) == path
    sim.stockout(EUROPE, over=True)
    sim.stockout(EAST)
    sim.preempt("pod")
    assert starts(2)[1] == (EAST_TOO, path)
    assert {call.verb for call in sim.requests if "/storage/" in call.path} == {"get_layout"}


def test_babysit_keeps_the_path_and_leaves_the_region_only_when_told(sim):
    folders = ["--checkpoints=gs://east", "--checkpoints=gs://europe"]
    job = start_job("launch", "pod", f"--zone={EAST}", *SPOT, *folders, reporting())
    starts(1)
    when_recorded(job, 1)
    run_cli("jobs", "cancel", job.id)
    until(lambda: job.refresh().status != "running")
    babysit = ["babysit", "pod", "--deploy", f"--fallback-zones={EUROPE}"]
    assert "--cross-region" in run_cli(*babysit, "--yes", "--detach", code=1).stderr
    second = start_job(*babysit, "--cross-region")
    until(lambda: second.refresh().tasks[0].facts.get("run", {}).get("seen") == "running")
    sim.stockout(EAST)
    sim.preempt("pod")
    assert starts(2)[1] == (EUROPE, f"gs://east/pod-{job.id}")

    when_recorded(second, 2)
    run_cli("deploy", "pod", reporting())  # another run, on the terms of the watch
    later = until(lambda: (run := run_of(second)).id != job.id and run)
    assert starts(3)[2] == (EUROPE, f"gs://europe/pod-{later.id}")


def test_a_race_leaves_out_the_zones_that_are_far_from_its_buckets():
    asked = ["launch", "pod", *SPOT, "--race", "--run=train", "--checkpoints=gs://east", "--dry-run"]
    near, anywhere = run_cli(*asked).stdout, run_cli(*asked, "--cross-region").stdout
    assert (EAST in near, EAST_TOO in near, EUROPE in near, EUROPE in anywhere) == (True, True, False, True)


@pytest.mark.parametrize("parallel", [[], ["--parallel=1"]])
def test_a_recipe_gives_each_member_of_a_sweep_a_path_of_its_own(sim, parallel):
    Path("tpu-tui.toml").write_text('[recipes.default]\ncheckpoints = "gs://east/lr"\n')
    start_job("launch", "pod", f"--zone={EAST}", *SPOT, "--each=LR=1,2", *parallel, reporting(then="true"))
    paths = sorted(path for _, path in starts(2))
    runs = Runs(session().settings)
    assert [path.rpartition("-")[0] for path in paths] == ["gs://east/lr/pod-0", "gs://east/lr/pod-1"]
    assert [checkpoint_dir(runs.get(path.rpartition("-")[2])) for path in paths] == paths


def test_a_deploy_takes_its_recipes_buckets_too(sim):
    Path("tpu-tui.toml").write_text('[recipes.default]\ncheckpoints = ["gs://east"]\n')
    sim.add_node("near", EAST, "v6e-1")
    run_cli("deploy", "near", reporting(then="true"))
    assert starts(1)[0][1].startswith("gs://east/near-")
    sim.add_node("far", EUROPE, "v6e-1")
    assert "outside the region" in run_cli("deploy", "far", reporting(), code=1).stderr


@given(st.lists(st.text("gs:/ab.,* \0é", max_size=12).map("gs://abc".__add__), max_size=3))
def test_what_is_parsed_is_plain_and_parses_to_itself(texts):
    with suppress(BadInput):
        folders = parse_folders(texts)
        assert parse_folders(folders) == folders
        assert not any(each.endswith("/") or "//" in each[5:] or {*"* ,\0"} & {*each} for each in folders)
