"""Whose a TPU is, and what it takes to destroy another person's."""

import json
import socket
import string
import time
from dataclasses import replace
from pathlib import Path

import asyncssh
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.launch.support import HOLD, NEW, colleague, counted, go, launched, same_login, starts
from tests.support.helpers import run_cli, until
from tests.support.pilot import running_app
from tests.support.scenes import SPOT, ended, happened, listed, session, start_job
from tpu_tui.fleet.owners import OWNER_LABEL, owner_in, owner_label
from tpu_tui.model import Tpu
from tpu_tui.ops.monitoring import owners
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.storage import cache_dir, file_key
from tpu_tui.text import one_line

ME, ANA = "owner@example.com", "ana.b@my-lab.edu"
ANAS, MINE = {OWNER_LABEL: "ana-b_my--lab-edu"}, {OWNER_LABEL: "owner_example-com"}


def owners_in(command, *args, **options):
    rows = json.loads(run_cli(command, "--format=json", *args, **options).stdout)
    return {row["name"]: row["owner"] for row in rows}


def with_their_run(sim, who=colleague, **fields):
    sim.add_node("pod", **fields)
    run_cli("run", "pod", "true")
    run_cli("deploy", "pod", counted().replace("=", f"={HOLD}; ", 1), env=who(sim))
    until(lambda: starts() == 1)


def refusal(*args, **options):
    return run_cli(*args, "--yes", code=1, **options).stderr


ADDRESSES = st.builds("{}@{}".format, *[st.text("ab1._-+", min_size=1, max_size=40)] * 2)


@given(ADDRESSES | st.text(min_size=1))
def test_a_label_is_valid_and_never_reads_back_as_someone_else(name):
    label = owner_label(name)
    assert 0 < len(label) <= 63
    assert set(label) <= set(f"{string.ascii_lowercase}{string.digits}_-")
    assert owner_in(label) in (name.lower(), label)


@given(st.text())
def test_any_label_reads_as_one_short_line(label):
    assert owner_in(label).strip() == one_line(owner_in(label))
    assert len(owner_in(label)) <= 64


def test_people_with_like_names_have_different_labels():
    names = ["a.b@x.com", "a-b@x.com", "a+b@x.com", "a_b@x.com", "a" * 70 + "@x.com", "a" * 70 + "@y.com"]
    assert len(set(map(owner_label, names))) == len(names)


@pytest.mark.parametrize("command", ["list", "status"])
def test_labels_give_owners_to_show_and_filter_by(ssh_sim, command):
    ssh_sim.add_node("minerva", labels=ANAS)
    ssh_sim.add_node("own", labels=MINE)
    ssh_sim.add_node("dianas", labels={OWNER_LABEL: "diana_lab"})
    ssh_sim.add_node("plain", labels={"owner": "ana"})
    assert owners_in(command) == {"minerva": ANA, "own": ME, "dianas": "diana@lab", "plain": None}
    assert ANA in run_cli(command).stdout
    for query, names in {
        "mine": "own",
        "owner:ana": "minerva plain",
        "!is:mine !owner:di": "minerva plain",
    }.items():
        assert list(owners_in(command, f"--filter={query}")) == names.split()


def test_an_account_that_no_label_can_spell_still_knows_its_own(ssh_sim):
    env = colleague(ssh_sim) | ssh_sim.env_of("bo+tpu@example.com")
    ssh_sim.add_node("pod", labels={OWNER_LABEL: owner_label("bo+tpu@example.com")})
    assert owners_in("list", "--filter=mine", env=env) == {"pod": "bo+tpu@example.com"}
    assert owners_in("list", "--filter=mine") == {}


@pytest.mark.parametrize(
    "command",
    [
        "delete",
        "stop",
        "recreate",
        "reimage",
        "update --remove-labels=tpu-tui-owner",
        "launch --run=true --when-done=delete",
        "babysit --idle-timeout=1h --when-done=stop",
    ],
)
def test_whatever_would_end_anothers_tpu_needs_force(ssh_sim, command):
    ssh_sim.add_node("pod", labels=ANAS)
    said = refusal(*command.split(), "pod")
    assert f"pod belongs to {ANA}, who launched it.\nAsk them, or override with --force." in said
    plan = run_cli(*command.split(), "pod", "--force", "--dry-run").stdout
    assert (f"Owner: {ANA}" in plan, f"Overridden: pod belongs to {ANA}" in plan) == (True, True)


@pytest.mark.parametrize("command", ["update --update-labels=a=b", "launch --run=true", "babysit"])
def test_what_harms_nobody_only_names_the_owner(ssh_sim, command):
    ssh_sim.add_node("pod", labels=ANAS)
    assert f"Owner: {ANA}" in run_cli(*command.split(), "pod", "--dry-run").stdout


def test_a_glob_passes_over_other_peoples(ssh_sim):
    for name, labels in {"pod-a": ANAS, "pod-b": MINE, "pod-c": {}}.items():
        ssh_sim.add_node(name, labels=labels)
    assert f"Owner: {ME} (you)" in refusal("delete", "pod-*")
    assert list(listed()) == ["pod-a"]


@pytest.mark.parametrize(
    "shape",
    [
        ["--accelerator-type=v4-8", "--queued"],
        ["--accelerator-type=v4-8", "--queued", "--node-count=2"],
        ["--accelerator-type=v6e-16", "--api=compute", "--zone=us-east1-d"],
    ],
)
def test_requests_and_slices_have_owners_and_keep_them_through_a_forced_recreate(ssh_sim, shape):
    zone = [] if "--api=compute" in shape else NEW[:2]
    run_cli("create", "pod", *zone, *shape, f"--labels={OWNER_LABEL}={ANAS[OWNER_LABEL]}", "--yes")
    assert ANA in refusal("delete", "pod")
    assert f"the new TPU belongs to {ANA}" in run_cli("recreate", "pod", "--force", "--yes").stderr
    assert set(owners_in("list").values()) == {ANA}
    run_cli("delete", "pod", "--force", "--yes")
    assert f"Owner: {ANA}" in run_cli("restore", "pod", "--dry-run").stdout


def test_anyone_may_bring_back_a_dead_tpu_as_it_was_but_not_remove_it(ssh_sim):
    ssh_sim.add_node("pod", labels=ANAS, schedulingConfig=SPOT)
    ssh_sim.preempt("pod")
    replacing = ["create", "pod", *NEW[:2], "--accelerator-type=v4-16", "--replace"]
    assert ANA in refusal("delete", "pod")
    assert ANA in refusal(*replacing)
    run_cli(*replacing, "--force", "--dry-run")
    run_cli("recreate", "pod", "--yes")
    assert (listed()["pod"]["state"], listed()["pod"]["owner"]) == ("READY", ANA)


def test_sweep_leaves_other_peoples_requests(ssh_sim):
    for name, labels in {"anas": ANAS, "own": MINE}.items():
        run_cli("create", name, *NEW, "--queued", f"--labels={OWNER_LABEL}={labels[OWNER_LABEL]}", "--yes")
        ssh_sim.preempt(name)
    until(lambda: {row["state"] for row in listed().values()} == {"SUSPENDED"})
    assert f"anas belongs to {ANA}" in run_cli("sweep", "--yes").stderr
    assert list(listed()) == ["anas"]


@pytest.mark.parametrize(
    ("who", "name"), [(colleague, "colleague@pod"), (same_login, "colleague@example.com")]
)
def test_a_run_makes_a_hand_made_tpu_its_owners_and_list_remembers_it(ssh_sim, who, name):
    with_their_run(ssh_sim, who)
    assert owners_in("list") == {"pod": None}
    assert owners_in("status", "--filter=owner:colleague") == owners_in("list") == {"pod": name}
    assert "tpu-tui free" not in run_cli("status").stderr
    assert owners_in("status", "--filter=mine", env=who(ssh_sim)) == {"pod": "colleague@example.com"}


@pytest.mark.parametrize("who", [colleague, same_login])
def test_a_delete_looks_for_itself_and_a_run_outweighs_our_own_label(ssh_sim, who):
    with_their_run(ssh_sim, who, labels=MINE)
    assert "who is at work on it" in refusal("delete", "pod")
    assert owners_in("list", "--filter=mine") == {}
    assert f"belongs to {ME}" in refusal("delete", "pod", env=who(ssh_sim))
    go()
    until(lambda: owners_in("status") == {"pod": ME})
    run_cli("delete", "pod", "--yes")


def test_an_ended_run_still_says_whose_an_unlabelled_tpu_is(ssh_sim):
    with_their_run(ssh_sim, same_login)
    go()
    until(lambda: "who last ran on it" in refusal("stop", "pod"))


def test_what_was_last_seen_counts_while_the_workers_cannot_be_read(ssh_sim, monkeypatch):
    with_their_run(ssh_sim)
    run_cli("status")
    monkeypatch.setenv("TPU_TUI_SSH_PORT", "9")
    assert "colleague@pod" in refusal("delete", "pod")
    [remembered] = (cache_dir() / "owners").iterdir()
    remembered.write_text(remembered.read_text()[:30])
    assert "may not show" in run_cli("delete", "pod", "--yes").stderr


@pytest.mark.parametrize(("hours", "name"), [(23, "colleague@shared"), (25, None)])
def test_a_stored_sighting_opens_and_is_believed_for_a_day(hours, name):
    here, sample = session(), json.loads((Path(__file__).parent / "samples/owners-1.json").read_text())
    [(key, seen)] = sample["tpus"].items()
    seen[0] = time.time() - hours * 3600
    (folder := cache_dir() / "owners").mkdir(parents=True)
    (folder / f"{file_key(*here.settings.scope)}.json").write_text(json.dumps(sample))
    zone, tpu_name, tpu_id = key.split("/")
    tpu, known = Tpu("p", zone, tpu_name, id=tpu_id, state="READY"), owners.Owners(here)
    assert [owner.name for owner in known.all_of(tpu)] == ([name] if name else [])
    assert known.of(replace(tpu, id="a later one")) is None


def test_the_look_adds_no_key(ssh_sim, monkeypatch, tmp_path):
    ssh_sim.add_node("pod")
    asyncssh.generate_private_key("ssh-ed25519").write_private_key(tmp_path / "unknown-key")
    monkeypatch.setenv("TPU_TUI_SSH_KEY", str(tmp_path / "unknown-key"))
    assert "may not show" in run_cli("delete", "pod", "--dry-run").stdout
    assert "ssh-keys" not in {**ssh_sim.project_metadata, **ssh_sim.nodes()[0].get("metadata", {})}
    run_cli("run", "pod", "true")
    assert "may not show" not in run_cli("delete", "pod", "--dry-run").stdout


def test_workers_that_never_answer_hold_up_a_plan_once(ssh_sim, monkeypatch):
    for number in range(40):
        ssh_sim.add_node(f"pod-{number}")
    run_cli("run", "pod-0", "true")
    monkeypatch.setattr(owners, "LOOK_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0), backlog=100) as silent:
        monkeypatch.setenv("TPU_TUI_SSH_PORT", str(silent.getsockname()[1]))
        tpus = (here := session()).find(["*"])  # which loads Google's library
        began = time.monotonic()
        plan = Planner(here).delete(tpus)
    assert time.monotonic() - began < 15
    assert plan.describe().count("may not show") == 40


def test_a_forced_launch_ends_anothers_tpu_as_its_terms_say(ssh_sim):
    ssh_sim.add_node("pod", labels=ANAS)
    assert ended(start_job("launch", "pod", "--run=true", "--when-done=delete", "--force")).status == "done"
    assert listed() == {}


def test_a_launch_is_its_owners_to_everyone_and_comes_back_so(ssh_sim):
    launched(*NEW, counted())
    assert f"belongs to {ME}" in refusal("delete", "pod", env=colleague(ssh_sim))
    assert not happened(ssh_sim, "deleted")
    ssh_sim.preempt("pod")
    until(lambda: starts() == 2)
    assert owners_in("list", env=colleague(ssh_sim)) == {"pod": ME}


@pytest.mark.slow
async def test_the_app_shows_and_filters_by_owner_and_asks_twice(ssh_sim):
    ssh_sim.add_node("anas", labels=ANAS)
    ssh_sim.add_node("odd", labels={OWNER_LABEL: "[/b]\x1b[2J"})
    ssh_sim.add_node("own", labels=MINE)
    async with running_app() as user:
        await user.sees_row("anas", "@ana.b")
        await user.sees_row("odd", "@[/b]")
        await user.sees_row("own", " you")
        await user.press("/", *"mine")
        await user.until(lambda: [tpu.name for tpu in user.main.fleet.rows] == ["own"])
        await user.press("escape")
        await user.go_to("anas")
        await user.press("ctrl+d")
        await user.confirm("anas")
        await user.sees("all the same?", f"anas belongs to {ANA}")
        assert len(ssh_sim.nodes()) == 3
        await user.press("y")
        await user.until(lambda: len(ssh_sim.nodes()) == 2)
