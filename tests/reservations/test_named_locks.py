import json
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.reservations.support import BIG, BOXES, ZONE, edit, lock_file, owner_record, registry
from tests.support.helpers import until
from tpu_tui.errors import BadInput, Refused, Reserved, TpuTuiError
from tpu_tui.model import Ref
from tpu_tui.reservations.reservation import current_requester, decode
from tpu_tui.settings import Endpoints
from tpu_tui.storage import state_dir
from tpu_tui.text import iso_time, printable

SAMPLES = Path(__file__).parent / "samples"
[SAMPLE_LOCK] = SAMPLES.glob("big@*.json")


def stranger():
    return replace(current_requester(), user="other", ancestors=())


def test_a_lock_holds_against_others_but_not_its_owner(reservations):
    lock = reservations.lock(BIG, duration=4 * 3600, note="ablation")
    assert lock.expires - lock.since == 4 * 3600
    assert registry().all() == [lock]
    assert reservations.folder.is_relative_to(state_dir())
    reservations.check(BIG, current_requester())
    with pytest.raises(
        Reserved, match=rf"(?s)big is locked by {lock.user}.*3h 5[0-9]m more: ablation.*--force"
    ):
        reservations.check(BIG, stranger())
    reservations.release(lock)
    reservations.check(BIG, stranger())
    assert os.listdir(reservations.folder) == []


def test_a_lock_is_for_one_name_zone_project_and_endpoint(reservations):
    reservations.lock(BIG)
    reservations.check(Ref("europe-west4-a", "big"), stranger())
    reservations.check(Ref(ZONE, "bigger"), stranger())
    registry(project="other").check(BIG, stranger())
    registry(endpoints=Endpoints(tpu="http://127.0.0.1:1/")).check(BIG, stranger())


def test_locking_again_replaces_the_lock_and_keeps_its_age_and_note(reservations):
    first = reservations.lock(BIG, duration=60, note="ablation")
    second = reservations.lock(BIG)
    reservations.release(first)
    assert reservations.all() == [second]
    assert (second.since, second.note, second.expires) == (first.since, "ablation", None)


def test_an_expired_lock_holds_nothing_and_is_cleaned_up(reservations):
    kept = reservations.lock(BOXES[0], duration=3600)
    reservations.lock(BIG, duration=0.01)
    until(lambda: not reservations.all()[0].alive)
    reservations.check(BIG, stranger())
    assert [freed.name for freed in registry(project="").cleanup()] == ["big"]
    assert reservations.all() == [kept]


def test_extending_adds_to_the_end_or_to_now(reservations):
    lock = reservations.lock(BIG, duration=60)
    reservations.extend(lock, 60)
    assert reservations.extend(lock, 60).expires == pytest.approx(lock.expires + 120, abs=0.01)
    edit(lock_file(reservations, lock), expires=1)
    before = time.time()
    assert before + 60 <= reservations.extend(lock, 60).expires <= time.time() + 60
    assert reservations.all()[0].alive


def test_what_cannot_be_extended(reservations):
    for endless in (reservations.lock(BIG), reservations.reserve(os.getpid(), BOXES)):
        with pytest.raises(Refused, match="no expiry"):
            reservations.extend(endless, 60)
        reservations.release(endless)
        with pytest.raises(Refused, match="gone"):
            reservations.extend(endless, 60)


@pytest.mark.parametrize("duration", [0, -1, 1e14, float("inf"), float("nan")])
def test_an_impossible_duration_is_refused(reservations, duration):
    with pytest.raises(BadInput, match="duration"):
        reservations.lock(BIG, duration=duration)


def test_reserve_skips_only_other_peoples_locks(reservations):
    edit(lock_file(reservations, reservations.lock(BOXES[0])), user="other")
    reservations.lock(BOXES[1])
    assert reservations.reserve(os.getpid(), BOXES).index == 1


def test_a_name_cannot_lead_out_of_the_folder(reservations):
    odd = Ref(ZONE, "../a@b/[*]%41")
    lock = reservations.lock(odd)
    assert lock_file(reservations, lock).parent == reservations.folder
    assert reservations.all()[0].covers(odd)


def test_text_from_a_lock_file_cannot_drive_the_terminal(reservations):
    path = lock_file(reservations, reservations.lock(BIG))
    edit(path, **dict.fromkeys(("user", "host", "note", "command"), "a\x1b]0;x\x07\ud800\nb"))
    [lock] = reservations.all()
    assert (lock.summary + lock.command).isprintable()


@pytest.mark.parametrize("content", ["", "{", "[]", '{"format": 2}', "[" * 60_000])
def test_a_damaged_or_newer_lock_still_holds(reservations, content):
    lock_file(reservations, reservations.lock(BIG)).write_text(content)
    assert reservations.cleanup() == []
    with pytest.raises(Reserved, match="unreadable lock file"):
        reservations.check(BIG, stranger())
    reservations.release(reservations.all()[0])
    assert reservations.all() == []


@settings(max_examples=300)
@given(
    st.sampled_from(sorted(json.loads(SAMPLE_LOCK.read_text()))),
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.lists(st.integers()),
)
def test_any_value_in_any_field_is_rejected_or_safe_to_show(key, value):
    lock = decode(json.dumps(json.loads(SAMPLE_LOCK.read_text()) | {key: value}).encode())
    if lock:
        assert printable(lock.summary) == lock.summary
        assert iso_time(lock.since) and (lock.expires is None or iso_time(lock.expires))


def test_planted_links_are_not_followed(reservations, tmp_path):
    lock = reservations.lock(BIG, duration=60)
    path, victim = lock_file(reservations, lock), tmp_path / "victim"
    path.rename(victim)
    path.symlink_to(victim)
    os.mkfifo(path.with_name(path.name.replace(lock.id, "0" * 16)))
    before = victim.read_bytes()
    assert reservations.all() == reservations.cleanup() == []
    with pytest.raises(Refused, match="gone"):
        reservations.extend(lock, 60)
    reservations.release(reservations.lock(BIG))
    assert victim.read_bytes() == before


def test_an_unusable_folder_is_explained_and_leaves_no_slot(tmp_path):
    (tmp_path / "file").touch()
    broken = registry(lock_dir=str(tmp_path / "file"))
    for change in (lambda: broken.lock(BIG), lambda: broken.reserve(os.getpid(), BOXES)):
        with pytest.raises(TpuTuiError, match=r"(?s)Cannot use .*file.*lock_dir"):
            change()
    assert broken.all() == []


def test_the_sample_lock_and_its_cancellation_are_read(reservations):
    reservations.folder.mkdir(parents=True)
    shutil.copy(SAMPLE_LOCK, reservations.folder)
    [lock] = reservations.all()
    assert (lock.name, lock.zone, lock.user, lock.note, lock.alive) == (
        "big",
        ZONE,
        "user1",
        "ablation",
        True,
    )
    shutil.copy(*SAMPLES.glob("*.void"), reservations.folder)
    assert reservations.all() == []


def test_the_sample_slot_record_is_read(reservations):
    written = reservations.reserve(os.getpid(), BOXES)
    shutil.copy(SAMPLES / "0.json", owner_record(0))
    edit(owner_record(0), id=written.id)  # it names an inode, which no sample can bring along
    slot = reservations.slot(0)
    assert (slot.holder, slot.host, slot.command) == ("user1 (pid 4312)", "box", "python train.py")


def test_what_we_write_has_the_fields_of_the_samples(reservations):
    reservations.reserve(os.getpid(), BOXES)
    pairs = {
        SAMPLE_LOCK: lock_file(reservations, reservations.lock(BIG)),
        SAMPLES / "0.json": owner_record(0),
    }
    for sample, written in pairs.items():
        expected, actual = json.loads(sample.read_text()), json.loads(written.read_text())
        assert actual.keys() >= expected.keys()  # other users may run an older release, which skips extras
        assert actual["format"] == expected["format"]


STEPS = st.tuples(st.sampled_from(["lock", "give away", "expire", "release", "cleanup"]), st.integers(0, 1))


@settings(max_examples=40)
@given(steps=st.lists(STEPS, max_size=12))
def test_locks_follow_a_simple_model(tmp_path_factory, steps):
    reservations = registry(lock_dir=str(tmp_path_factory.mktemp("locks")))
    me, model = current_requester().user, {}
    for step, index in steps:
        ref = BOXES[index]
        held = next((lock for lock in reservations.all() if lock.covers(ref)), None)
        theirs = model.get(ref.name) == ("other", True)
        if step == "cleanup":
            reservations.cleanup()
            model = {name: state for name, state in model.items() if state[1]}
        elif step in ("lock", "release") and theirs:
            with pytest.raises(Reserved):
                reservations.lock(ref) if step == "lock" else reservations.release(held)
        elif step == "lock":
            reservations.lock(ref)
            model[ref.name] = (me, True)
        elif held and step == "release":
            reservations.release(held)
            del model[ref.name]
        elif held:
            edit(lock_file(reservations, held), **({"expires": 1} if step == "expire" else {"user": "other"}))
            model[ref.name] = (held.user, False) if step == "expire" else ("other", held.alive)
        assert [(lock.name, (lock.user, lock.alive)) for lock in reservations.all()] == sorted(model.items())
