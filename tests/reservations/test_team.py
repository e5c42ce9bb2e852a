"""Named locks in a team's bucket, as people on several machines meet them."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.helpers import need, run_cli, until
from tests.support.scenes import SPOT, ZONE, calls, once_at, session
from tests.support.team import LEASES, held, my_other_machine, share_a_bucket, storage_calls, their_machine
from tpu_tui.cloud.team_bucket import Entry
from tpu_tui.errors import Reserved
from tpu_tui.model import Ref
from tpu_tui.reservations.leases import FORMAT, Terms
from tpu_tui.sim.storage import buckets

SAMPLES = Path(__file__).parent / "samples"
SAMPLE = json.loads((SAMPLES / "lease-lock-1.json").read_text())
POD = Ref(ZONE, "pod")


@pytest.fixture
def lab(sim, monkeypatch):
    share_a_bucket(sim, monkeypatch)
    sim.add_node("pod")
    return sim


def test_a_lock_holds_on_another_machine_until_it_is_released_or_overridden(lab):
    theirs = their_machine(lab)
    assert "for the whole team" in run_cli("lock", "pod", "--for=4h", "--note=ablation", env=theirs).stderr
    [lock] = held()
    assert [lock[key] for key in ("user", "kind", "shared", "note")] == [
        "colleague@example.com",
        "lock",
        True,
        "ablation",
    ]
    for command in (["delete", "--yes"], ["stop", "--yes"], ["recreate", "--yes"], ["lock"], ["unlock"]):
        said = run_cli(*command, "pod", code=1).stderr
        assert "pod is locked by colleague@example.com" in said
        assert "ablation" in said
    assert "locked by colleague" in run_cli("delete", "pod", "--force", "--dry-run").stdout
    assert "reserved by you" in run_cli("delete", "pod", "--dry-run", env=theirs).stdout
    run_cli("unlock", "pod", env=theirs)
    run_cli("lock", "pod")
    run_cli("lock", "pod", "--force", env=theirs)
    run_cli("delete", "pod", "--yes", "--force")
    run_cli("unlock", "pod", "--force")
    assert (lab.nodes(), lab.storage.contents("lab")) == ([], {})


def test_a_lock_taken_after_the_plan_stops_its_job(lab):
    def is_the_jobs_read(request, phase):
        return request.verb == "get" and bool(session().jobs.all())

    with once_at(
        lab,
        is_the_jobs_read,
        lambda: lab.storage.put("lab", f"{LEASES}/pod.lock", **{"tpu-tui": json.dumps(SAMPLE)}),
    ):
        assert "locked by ana@example.com" in run_cli("delete", "pod", "--yes", code=1).stderr
    assert lab.node("pod")


def test_a_person_is_one_holder_everywhere_but_takes_a_lock_on_one_machine_at_a_time(lab):
    run_cli("lock", "pod", "--note=mine")
    since = held()[0]["since"]
    run_cli("lock", "pod", "--for=1h")
    assert [(each["since"], each["note"]) for each in held()] == [(since, "mine")]
    other = my_other_machine(lab)
    run_cli("lock", "pod", env=other, code=1)
    run_cli("stop", "pod", "--dry-run", env=other)
    run_cli("unlock", "pod", env=other)
    assert held() == []


def test_those_who_share_a_service_account_a_login_and_a_host_name_are_still_two(lab):
    lab.storage.grant("lab", account := "lab@demo-project.iam.gserviceaccount.com")
    one = their_machine(lab, account)
    two = one | {"XDG_STATE_HOME": str(lab.root / "two")}
    run_cli("lock", "pod", env=one)
    run_cli("delete", "pod", "--dry-run", env=one)
    for command in (["delete", "--dry-run"], ["lock"], ["unlock"]):
        assert "is locked by" in run_cli(*command, "pod", env=two, code=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("skew", [-86400, 86400])
def test_a_lock_lapses_by_googles_clock_whatever_a_machine_thinks(lab, tmp_path, skew):
    (tmp_path / "skew").write_text(str(skew))
    wrong = their_machine(lab) | {"CLOCK_STEP_FILE": str(tmp_path / "skew")}
    run_cli("lock", "pod", "--for=1h")
    assert "for 59m more" in run_cli("lock", "pod", env=wrong, fresh=True, code=1).stderr.replace(
        "1h 0m", "59m"
    )
    run_cli("unlock", "pod")
    run_cli("lock", "pod", "--for=1s", env=wrong, fresh=True)
    until(lambda: not held()[0]["alive"])
    assert "Freed pod" in run_cli("cleanup").stdout
    assert lab.storage.contents("lab") == {}


@pytest.mark.parametrize(
    "fault", ["lost_reply", "lost_request", "rate_limit", "outage", "misshapen", "foreign"]
)
def test_each_write_happens_once_whatever_becomes_of_its_reply(lab, fault):
    reservations = session().reservations
    lab.fail(fault, "upload", times=2)
    lock = reservations.lock(POD, duration=3600)
    lab.clear_faults()
    lab.fail(fault, "upload")
    longer = reservations.extend(lock, 3600)
    assert longer.expires - lock.expires == pytest.approx(3600, abs=30)
    assert [each.expires for each in reservations.survey().holds] == [longer.expires]
    lab.fail(fault, "delete_object")
    reservations.release(longer)
    assert lab.storage.contents("lab") == {}


def test_of_two_that_read_it_as_free_the_later_writer_is_refused(lab):
    def take_it():
        lab.storage.put("lab", f"{LEASES}/pod.lock", **{"tpu-tui": json.dumps(SAMPLE)})

    with (
        once_at(lab, lambda request, phase: request.verb == "upload", take_it),
        pytest.raises(Reserved, match="ana@"),
    ):
        session().reservations.lock(POD)


def test_a_name_takes_one_write_a_second(lab):
    lab.storage.write_gap = 1
    run_cli("lock", "pod")
    run_cli("unlock", "pod")
    assert held() == []


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("outage", "did not answer"),
        ("permission", "roles/storage.objectUser"),
        ("missing", "does not exist"),
        ("misshapen", "unreadable reply"),
    ],
)
def test_a_lock_that_cannot_be_read_is_not_free(lab, fault, cause):
    lab.fail(fault, "storage", times=None)
    said = run_cli("delete", "pod", "--yes", code=1).stderr
    assert all(words in said for words in ("Cannot tell who holds pod", "gs://lab", cause, "--force"))
    assert lab.node("pod")


def test_a_bucket_that_hangs_is_not_free_either(lab, monkeypatch):
    """Only the guard is asked, since a whole command would have to read the TPU in that time too."""
    monkeypatch.setenv("TPU_TUI_REQUEST_TIMEOUT", "0.1")
    lab.fail("hang", "storage", times=None)
    with pytest.raises(Reserved) as refusal:
        session().guard(POD)
    said = str(refusal.value)
    assert all(words in said for words in ("Cannot tell who holds pod", "gs://lab", "timed out", "--force"))


def test_without_the_bucket_looking_recovering_and_force_go_on(lab, monkeypatch):
    with monkeypatch.context() as before:
        before.delenv("TPU_TUI_TEAM_BUCKET")
        run_cli("lock", "pod")
    lab.add_node("spot", schedulingConfig=SPOT)
    lab.preempt("spot")
    lab.fail("permission", "storage", times=None)
    assert "pod" in run_cli("list").stdout
    run_cli("recreate", "spot", "--yes")
    assert [each["name"] for each in held(code=1)] == ["pod"]
    assert "gs://lab" in run_cli("lock", "spot", code=1).stderr
    assert "Unlocked" in run_cli("unlock", "pod", code=1).stderr
    run_cli("delete", "pod", "--yes", "--force")
    assert [node["state"] for node in lab.nodes()] == ["READY"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{",
        "[]",
        "[" * 4000,
        *(
            json.dumps(SAMPLE | change)
            for change in (
                {"format": 2},
                {"seconds": -1},
                {"seconds": "1"},
                {"seconds": 1e999},
                {"user": ""},
                {"more": 1},
            )
        ),
    ],
    ids=range(10),
)
def test_a_damaged_or_newer_record_counts_as_held(lab, text):
    lab.storage.put("lab", f"{LEASES}/pod.lock", b"x" * 1000, **{"tpu-tui": text})
    assert "damaged, or from a newer" in run_cli("delete", "pod", "--yes", code=1).stderr
    run_cli("cleanup")
    run_cli("unlock", "pod", code=1)
    run_cli("unlock", "pod", "--force")
    assert (held(), calls(lab, "get_object")) == ([], [])


def test_what_is_in_the_bucket_is_text_and_other_objects_are_left_alone(lab):
    lab.storage.put(
        "lab", f"{LEASES}/pod.lock", **{"tpu-tui": json.dumps(SAMPLE | {"note": "a\x1b[2J\n[b]"})}
    )
    lab.storage.put("lab", f"{LEASES}/notes.txt")
    lab.storage.put("lab", f"team/other-project/leases/{ZONE}/pod.lock")
    lab.storage.page_size = 1
    assert [each["note"] for each in held()] == ["a\ufffd[2J [b]"]
    assert "too long" in run_cli("lock", "pod", "--force", f"--note={'😀' * 900}", code=2).stderr


@given(
    st.recursive(st.none() | st.floats() | st.integers() | st.text(), st.lists), st.sampled_from(list(SAMPLE))
)
def test_any_value_in_a_record_reads_as_terms_or_as_none(value, key):
    terms = Entry("", 1, 1.0, json.dumps(SAMPLE | {key: value})).read(Terms, FORMAT)
    assert terms is None or "\x1b" not in terms.note + terms.user


def test_the_samples_open(lab):
    for kind in ("lock", "watch"):
        text = (SAMPLES / f"lease-{kind}-1.json").read_text()
        lab.storage.put("lab", f"{LEASES}/big.{kind}", **{"tpu-tui": text})
    found = {each.kind: each for each in session().reservations.survey().holds}
    assert (found["lock"].note, found["lock"].since, found["lock"].alive) == ("ablation", 1798675200.5, True)
    assert found["watch"].covers(Ref(ZONE, "big-1"))


def test_locks_from_before_the_setting_count_and_pool_slots_stay_here(lab, monkeypatch, sleeper):
    for index in range(2):
        lab.add_node(f"box-{index}")
    monkeypatch.setenv("TPU_TUI_POOL", "box")
    with monkeypatch.context() as before:
        before.delenv("TPU_TUI_TEAM_BUCKET")
        run_cli("lock", "pod", "--note=early")
        for command in (
            ["delete", "pod", "--dry-run"],
            ["reservations"],
            ["cleanup"],
            ["doctor"],
            ["status"],
        ):
            run_cli(*command)
        assert storage_calls(lab) == []
    assert "reserved by you" in run_cli("delete", "pod", "--dry-run").stdout
    run_cli("lock", "box-0", env=their_machine(lab))
    assert run_cli("reserve", sleeper().pid).stdout == "1\n"
    run_cli("lock", "pod")
    assert [(each["name"], each["shared"]) for each in held()] == [
        ("box-0", True),
        ("box-1", False),
        ("pod", True),
    ]
    assert [(each["name"], each["note"]) for each in held(env=their_machine(lab))] == [
        ("box-0", None),
        ("pod", "early"),
    ]


def test_a_plan_for_many_tpus_waits_for_a_dead_bucket_once(lab):
    for index in range(12):
        lab.add_node(f"box-{index}")
    lab.fail("permission", "storage", times=None)
    run_cli("delete", "box-*", "--dry-run", code=1)
    assert len(storage_calls(lab)) < 6


def test_read_only_mode_writes_nothing_to_the_bucket(lab):
    run_cli("lock", "pod")
    for command in ("lock", "unlock"):
        assert "read-only" in run_cli("--read-only", command, "pod", code=1).stderr.lower()
    assert len(calls(lab, "upload") + calls(lab, "delete_object")) == 1


# Setting up.


def doctor_says(**options):
    findings = json.loads(run_cli("doctor", "--format=json", **options).stdout)
    return next(each for each in findings if each["check"] == "team bucket")


@pytest.mark.slow
def test_the_printed_gcloud_lines_make_a_bucket_that_set_up_accepts(sim):
    need("gcloud")
    sim.storage.write_gap = 0.3
    said = run_cli("team", "setup", "gs://lab/team/", code=1).stderr
    make, grant = (line.strip() for line in said.splitlines() if line.strip().startswith("gcloud"))
    assert ("does not exist" in said, session().settings.team_bucket) == (True, "")
    subprocess.run(shlex.split(make), check=True, capture_output=True)
    assert grant in run_cli("team", "setup", "gs://lab/team/").stdout
    assert (session().settings.team_bucket, doctor_says()["status"]) == ("gs://lab/team", "ok")
    theirs = their_machine(sim)
    assert "objectUser" in run_cli("team", "setup", "gs://lab/team", env=theirs, code=1).stderr
    subprocess.run(
        shlex.split(grant.replace("EMAIL", "colleague@example.com")), check=True, capture_output=True
    )
    run_cli("team", "setup", "gs://lab/team", env=theirs)
    assert sim.storage.contents("lab") == {}


def test_doctor_finds_a_role_that_can_only_read(lab):
    lab.storage.grant("lab", "reader@example.com", "objectViewer")
    finding = doctor_says(env=their_machine(lab, "reader@example.com"), code=1)
    assert (finding["status"], "objectUser" in finding["fix"]) == ("failed", True)


def test_a_store_that_ignores_conditions_is_refused(sim, monkeypatch):
    sim.storage.add_bucket("lab")
    monkeypatch.setattr(buckets, "require_conditions", lambda *_: None)  # as some emulators do
    assert "ignores the condition" in run_cli("team", "setup", "gs://lab", code=1).stderr
    run_cli("config", "set", "team_bucket", "gs://lab")
    assert "ignores the condition" in doctor_says(code=1)["detail"]
    assert sim.storage.contents("lab") == {}


@pytest.mark.parametrize("text", ["lab", "s3://lab", "gs://Lab", "gs://lab/../x", "gs://lab/$USER", ""])
def test_a_bucket_that_is_misspelled_is_refused_at_once(sim, text):
    run_cli("team", "setup", text, code=2)
    assert storage_calls(sim) == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", [[], ["--watches"]], ids=["locks", "watches"])
def test_a_short_soak_grants_nothing_twice(kind):
    argv = [sys.executable, "-m", "tests.soak.team", "--processes=6", "--locks=2", "--grants=25", *kind]
    soaked = subprocess.run(argv, cwd=SAMPLES.parents[2], capture_output=True, text=True)
    assert soaked.returncode == 0, soaked.stdout + soaked.stderr
