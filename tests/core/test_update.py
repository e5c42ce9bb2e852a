"""`update`: what it sends, what it refuses, and that a recreate keeps it."""

import shlex

import pytest

from tests.core.test_create_flags import built_by_gcloud
from tests.support import compute
from tests.support.helpers import run_cli, until
from tests.support.scenes import DISKS, SPOT, ZONE, calls, ended, kill_runner, once_at, session, start_job
from tpu_tui.cli.lifecycle import update
from tpu_tui.cloud.changes import Edit
from tpu_tui.cloud.trace import must_be_hidden
from tpu_tui.errors import Reserved, TpuTuiError
from tpu_tui.model import Requester
from tpu_tui.ops.execution.runner import run_job
from tpu_tui.ops.planning.planner import Options, Planner
from tpu_tui.ops.planning.update import UpdateOptions, edit_of, plan_update

pytestmark = pytest.mark.slow

BEFORE = {
    "labels": {"team": "ml", "old": "x"},
    "metadata": {"keep": "me", "drop": "it", "startup-script": "#!/bin/sh\necho private business\n"},
    "description": "mine",
    "dataDisks": [{"sourceDisk": f"{DISKS}/d0", "mode": "READ_ONLY"}],
}


def planned(name, flags):
    given = update.make_context("update", [name, *shlex.split(flags)]).params
    options = UpdateOptions(**{key: given[key] for key in UpdateOptions.__dataclass_fields__})
    here = session()
    return plan_update(Planner(here), here.find([name], certain=True), edit_of(options))


def run(plan):
    here = session()
    with here.jobs.created(plan) as (job, _):
        run_job(here, job)
    return job.refresh().tasks[0]


def done(plan):
    progress = run(plan)
    assert progress.status == "done", progress.message


def recreate(name):
    here = session()
    done(Planner(here).recreate(here.find([name])))


def test_the_command_shows_the_difference_and_makes_it(sim):
    sim.add_node("n1", **BEFORE)
    flags = "--update-labels team=rl,new=1 --remove-labels old --update-metadata startup-script=true"
    flags += " --description ours --detach-disk d0 --attach-disk source=d1"
    script = run_cli("update", "n1", *flags.split(), "--dry-run").stdout
    assert not calls(sim, "patch")
    for line in ("~ label team: ml → rl", "+ label new=1", "- label old=x", "<2 lines> → true", "- disk d0"):
        assert line in script
    assert "private business" not in script
    run_cli("update", "n1", *flags.split(), "--yes")
    node = sim.node("n1")
    assert (node["labels"], node["description"]) == ({"team": "rl", "new": "1"}, "ours")
    assert node["metadata"] == {"keep": "me", "drop": "it", "startup-script": "true"}
    assert node["dataDisks"] == [{"sourceDisk": f"{DISKS}/d1", "mode": "READ_WRITE"}]
    assert not planned("n1", "--update-labels team=rl --remove-labels old").tasks


def test_gcloud_makes_the_same_change_for_every_flag(sim):
    cases = [
        "--update-labels team=rl,empty= --remove-labels old",
        "--remove-labels team,old",
        "--update-metadata '^;^a=1,2;keep=it'\\''s' --remove-metadata drop",
        "--description '-a, b'",
        "--description ''",
        "--attach-disk source=d1",
        f"--attach-disk source={DISKS}/d1,mode=read-only",
        "--detach-disk d0",
    ]
    plans = []
    for number, flags in enumerate(cases):
        sim.add_node(f"n{number}", **BEFORE)
        plans.append(planned(f"n{number}", flags))
    theirs = built_by_gcloud(sim, [shlex.split(plan.commands())[1:] for plan in plans])
    for plan, built in zip(plans, theirs, strict=True):
        done(plan)
        ours = calls(sim, "patch")[-1]
        assert sorted(built["mask"]) == sorted(ours.query["updateMask"].split(",")), built
        assert {key: built["node"].get(key) or None for key in ours.body} == {
            key: value or None for key, value in ours.body.items()
        }


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("one", "", "Nothing to change"),
        ("one", "--update-labels owner=Bob@x.com", "cannot be a label"),
        ("one", "--update-labels " + ",".join(f"k{n}=" for n in range(63)), "65 labels"),
        ("one", "--update-labels a=1 --remove-labels a", "both set and removed"),
        ("one", "--remove-labels team=ml", "key alone"),
        ("one", "--update-metadata 'a b=1'", "metadata key"),
        ("one", f"--description {'x' * 513}", "512"),
        ("pod", "--attach-disk source=d1", "read-only"),
        ("one", "--attach-disk source=d0", "twice"),
        ("one", "--attach-disk source=d1 --attach-disk source=d1", "twice"),
        ("one", "--attach-disk source=projects/p/zones/us-east5-a/disks/d1", "is in us-east5-a"),
        ("one", "--attach-disk source=../d1", "does not name a disk"),
        ("one", "--attach-disk source=fast", "takes only pd-balanced"),
        ("one", "--detach-disk d9", "not attached"),
        ("dead", "--update-labels a=1", "PREEMPTED"),
        ("waiting", "--update-labels a=1", "WAITING"),
    ],
)
def test_what_google_would_refuse_is_refused_here(sim, name, flags, words):
    sim.add_node("one", **BEFORE)
    sim.add_node("pod", type="v4-32")
    sim.add_node("dead", state="PREEMPTED")
    sim.add_queued("waiting", state="WAITING_FOR_RESOURCES")
    sim.compute.add_disk("fast", ZONE, type="hyperdisk-balanced")
    with pytest.raises(TpuTuiError, match=words) as refusal:
        planned(name, flags)
    assert refusal.value.hint


def test_a_disks_mode_changes_by_detaching_it_too(sim):
    sim.add_node("n1", **BEFORE)
    done(planned("n1", "--detach-disk d0 --attach-disk source=d0"))
    assert sim.node("n1")["dataDisks"] == [{"sourceDisk": f"{DISKS}/d0", "mode": "READ_WRITE"}]


def test_a_key_added_since_the_plan_is_kept(sim):
    sim.add_node("n1", metadata={"a": "1"})
    plan = planned("n1", "--update-metadata a=2")
    sim.update_node("n1", metadata={"a": "1", "ssh-keys": "ann:ssh-ed25519 AAAA"})
    done(plan)
    assert sim.node("n1")["metadata"] == {"a": "2", "ssh-keys": "ann:ssh-ed25519 AAAA"}


@pytest.mark.parametrize("fault", ["busy", "outage", "rate_limit", "lost_reply"])
def test_passing_trouble_is_outlasted(sim, fault):
    sim.add_node("n1")
    plan = planned("n1", "--attach-disk source=d1")
    sim.fail(fault, "patch")
    done(plan)
    assert len(sim.node("n1")["dataDisks"]) == 1


def test_a_namesake_is_left_alone(sim):
    sim.add_node("n1")
    plan = planned("n1", "--update-labels a=1")
    recreate("n1")
    assert "no longer the TPU" in run(plan).message
    assert not calls(sim, "patch")


def test_a_killed_update_resumes(sim):
    sim.add_node("n1")
    with sim.hold("patch"):
        job = start_job("update", "n1", "--update-labels=a=1", "--attach-disk=source=d1")
        kill_runner(job)
    session().jobs.resume(job)
    assert ended(job).status == "done"
    assert (sim.node("n1")["labels"], len(calls(sim, "patch"))) == ({"a": "1"}, 2)


def test_guards(sim):
    sim.add_node("n1")
    run_cli("--read-only", "update", "n1", "--update-labels=a=1", "--yes", code=1)
    here = session()

    def by_another(**options):
        planner = Planner(here, Options(**options), Requester("another", "host"))
        return plan_update(planner, here.find(["n1"]), Edit({"a": "1"}))

    before_the_lock = by_another()
    run_cli("lock", "n1")
    with pytest.raises(Reserved):
        by_another()
    assert "locked" in run(before_the_lock).message
    assert not calls(sim, "patch")
    done(by_another(force=True))
    assert sim.node("n1")["labels"] == {"a": "1"}


@pytest.mark.parametrize("preempted", [False, True])
def test_a_recreate_keeps_removals_from_a_requests_slices(sim, preempted):
    create = f"create q --zone {ZONE} --accelerator-type v4-8 --queued --spot --node-count 2 --yes"
    run_cli(*create.split(), "--labels=old=x", "--metadata=drop=it", "--description=mine")
    done(planned("q", "--remove-labels old --remove-metadata drop --update-metadata a=1 --description ''"))
    if preempted:
        sim.preempt("q-0")
        until(lambda: sim.queued("q")["state"]["state"] == "SUSPENDED")
    recreate("q")
    for node in map(sim.node, ("q-0", "q-1")):
        assert (node.get("labels"), node["metadata"], node.get("description")) == (None, {"a": "1"}, None)


@pytest.mark.parametrize("queued", [False, True])
def test_a_recovery_keeps_an_edit_that_the_babysitter_never_saw(sim, queued):
    if queued:
        sim.add_queued("n1", spot=True)
        sim.update_node("n1", labels={"old": "x"})
    else:
        sim.add_node("n1", schedulingConfig=SPOT, labels={"old": "x"})
    first = sim.node("n1")["id"]
    plan = planned("n1", "--update-labels new=1 --remove-labels old")
    watcher = start_job("babysit", "n1", "--interval=2")
    until(lambda: session().saved.all() and watcher.refresh().tasks[0].facts)
    done(plan)
    sim.preempt("n1", **{} if queued else {"outcome": "gone"})
    until(lambda: (sim.node("n1") or {}).get("id") not in (None, first))
    assert sim.node("n1")["labels"] == {"new": "1"}


def test_an_edit_is_saved_even_if_the_tpu_goes_as_it_ends(sim):
    sim.add_node("n1", schedulingConfig=SPOT)
    plan = planned("n1", "--update-labels a=1")

    def reads_the_result(request, phase):
        polled = any("/operations/" in each.path for each in sim.requests)
        return request.verb == "get" and polled and "labels" in sim.node("n1")

    with once_at(sim, reads_the_result, lambda: sim.preempt("n1", outcome="gone")) as fired:
        run(plan)
    assert fired.is_set()
    assert session().saved.all()[0].spec.body["labels"] == {"a": "1"}


def test_a_secret_is_set_but_never_shown(sim):
    sim.add_node("n1", metadata={"wandb-key": "old-one"})
    plan = planned("n1", "--update-metadata wandb-key=new-one")
    assert "-one" not in plan.script()
    assert all(line.startswith("#") for line in plan.commands().splitlines())
    done(plan)
    assert sim.node("n1")["metadata"] == {"wandb-key": "new-one"}


@pytest.mark.parametrize(
    ("key", "value", "secret"),
    [
        ("HF_TOKEN", "x", True),
        ("note", "hf_abcdefghijkl", True),
        ("note", "0123456789abcdef0123456789abcdef01234567", True),
        ("db", "postgres://me:pw@host/db", True),
        ("startup-script", "export API_KEY=abcdefg\n", True),
        ("startup-script", "export API_KEY=$(cat /etc/k)\n", False),
        ("enable-oslogin", "TRUE", False),
        ("data", "gs://bucket/run-2030/checkpoints", False),
        ("monkey", "author", False),
    ],
)
def test_what_looks_like_a_secret(key, value, secret):
    assert must_be_hidden(key, value) is secret


@pytest.mark.parametrize("size", [4, 16])
def test_in_compute_engine_labels_and_metadata_change_and_a_recreate_keeps_them(sim, size):
    compute.create(accelerator_type=f"v6e-{size}", labels={"old": "x"}, metadata={"drop": "it"})
    with pytest.raises(TpuTuiError, match="cannot change the description"):
        planned("t", "--description x")
    done(planned("t", "--update-labels a=1 --remove-labels old --update-metadata b=2 --remove-metadata drop"))
    recreate("t")
    for vm in compute.settings_of(sim)[1:]:
        assert (vm["labels"].get("a"), vm["metadata"].get("b")) == ("1", "2")
        assert {"old", "drop"}.isdisjoint(vm["labels"] | vm["metadata"])


def test_a_tpu_of_gke_is_not_edited(sim):
    sim.compute.add_gke("g", compute.A, "v6e-4", cluster="prod")
    with pytest.raises(TpuTuiError, match="GKE cluster prod"):
        planned("*", "--update-labels a=1")
