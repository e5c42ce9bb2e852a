import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.reservations.support import BOXES, ZONE, dead_pid, edit, end, owner_record, registry, slot_file
from tests.support.helpers import until
from tpu_tui.errors import BadInput, Refused, Reserved, TpuTuiError
from tpu_tui.model import Ref
from tpu_tui.reservations.registry import NoFreeTpu
from tpu_tui.reservations.reservation import Pool, current_requester
from tpu_tui.settings import Endpoints

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")


@given(st.text(min_size=1), st.integers(0, 10**8))
def test_a_pool_knows_its_own_names(name, index):
    pool = Pool(name, ZONE)
    assert pool.index_of(Ref(ZONE, pool.tpu_name(index))) == index
    assert pool.index_of(Ref("europe-west4-a", pool.tpu_name(index))) is None
    assert pool.index_of(Ref(ZONE, f"{name}-0{index}")) is None


@pytest.mark.parametrize(
    "name", ["box", "box-", "box-1-1", "box--1", "box-١", "box-1\n", "boxes-1", "a-box-1"]
)
def test_other_names_are_not_in_the_pool(name):
    assert Pool("box").index_of(Ref(ZONE, name)) is None


def test_the_lowest_free_index_is_taken(reservations, sleeper):
    offered = [Ref(ZONE, name) for name in ("box-10", "other-0", "box-9", "box-2")]
    process = sleeper()
    first, second = (reservations.reserve(process.pid, offered) for _ in range(2))
    assert (first.index, second.index) == (2, 9)
    assert slot_file(2).read_text() == f"{process.pid}\n"
    assert (first.name, first.zone, first.project, first.command) == ("box-2", ZONE, "lab", "sleep 600")
    assert reservations.all() == [first, second]
    reservations.release(first)
    assert reservations.reserve(process.pid, offered).index == 2


def test_a_full_pool_names_its_holders(reservations, sleeper):
    pid = sleeper().pid
    reservations.reserve(pid, BOXES[:1])
    with pytest.raises(NoFreeTpu, match=rf"box-0: .*pid {pid}.*sleep 600"):
        reservations.reserve(os.getpid(), BOXES[:1])


@pytest.mark.parametrize("pid", [0, -1, 2**31, 10**30, None])
def test_only_a_running_process_can_reserve(reservations, pid):
    with pytest.raises(BadInput):
        reservations.reserve(dead_pid() if pid is None else pid, BOXES)
    assert reservations.all() == []


def test_a_dead_holder_is_taken_over_in_place(reservations):
    slot_file(0).write_text("2000000000\n")
    with slot_file(0).open() as before:
        assert reservations.reserve(os.getpid(), BOXES).index == 0
        assert before.read() == f"{os.getpid()}\n"


def test_cleanup_frees_the_dead_and_zombies_only(reservations, sleeper):
    alive, dead, zombie = sleeper(), sleeper(), sleeper()
    for process in (alive, dead, zombie):
        reservations.reserve(process.pid, BOXES)
    end(dead)
    zombie.kill()
    until(lambda: psutil.Process(zombie.pid).status() == psutil.STATUS_ZOMBIE)
    assert [held.alive for held in reservations.all()] == [True, False, False]
    assert [held.index for held in reservations.cleanup()] == [1, 2]
    assert os.listdir(slot_file(0).parent) == ["0"]
    assert not owner_record(1).exists()


@pytest.mark.slow
@linux_only
def test_a_process_whose_first_thread_has_ended_is_still_alive(reservations):
    code = (
        "import ctypes, threading, time;"
        "threading.Thread(target=time.sleep, args=(600,)).start(); ctypes.CDLL(None).pthread_exit(0)"
    )
    process = subprocess.Popen([sys.executable, "-c", code])
    try:
        reservations.reserve(process.pid, BOXES)
        until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE)
        assert reservations.cleanup() == []
    finally:
        end(process)


def test_a_recycled_pid_holds_nothing(reservations, sleeper):
    held = reservations.reserve(sleeper().pid, BOXES)
    edit(owner_record(0), started=held.started - 0.01)
    assert [freed.index for freed in reservations.cleanup()] == [0]


@linux_only
def test_a_reboot_frees_a_slot_but_another_container_does_not(reservations, sleeper):
    process = sleeper()
    boot, namespace = reservations.reserve(process.pid, BOXES).pid_space.split("/")
    edit(owner_record(0), pid_space=f"an-earlier-boot/{namespace}")
    assert not reservations.slot(0).alive
    end(process)
    edit(owner_record(0), pid_space=f"{boot}/1")
    assert reservations.slot(0).alive


def test_another_hosts_slot_is_never_freed_unless_forced(reservations, sleeper):
    process = sleeper()
    reservations.reserve(process.pid, BOXES)
    edit(owner_record(0), host="elsewhere")
    end(process)
    assert reservations.cleanup() == []
    assert reservations.reserve(os.getpid(), BOXES).index == 1
    with pytest.raises(Reserved, match="elsewhere"):
        reservations.release(reservations.slot(0))
    reservations.release(reservations.slot(0), force=True)
    assert not slot_file(0).exists()


def test_a_record_of_an_earlier_file_is_not_believed(reservations, sleeper):
    first, second = sleeper(), sleeper()
    reservations.reserve(first.pid, BOXES)
    end(first)
    slot_file(0).unlink()
    slot_file(0).write_text(f"{second.pid}\n")
    assert reservations.cleanup() == []
    assert reservations.slot(0).pid == second.pid


def test_a_damaged_record_leaves_the_pid_in_charge(reservations, sleeper):
    process = sleeper()
    reservations.reserve(process.pid, BOXES)
    owner_record(0).write_text("{")
    assert reservations.cleanup() == []
    end(process)
    assert len(reservations.cleanup()) == 1


def test_an_empty_file_is_held_for_a_while(reservations):
    slot_file(0).touch()
    assert reservations.cleanup() == []
    assert reservations.reserve(os.getpid(), BOXES).index == 1
    os.utime(slot_file(0), (0, time.time() - 60))
    assert reservations.reserve(os.getpid(), BOXES).index == 0


ODD_FILES = {
    "words": lambda path: path.write_text("mine, \x1b[2J hands off"),
    "binary": lambda path: path.write_bytes(b"\xff\x00\xfe"),
    "zero": lambda path: path.write_text("0\n"),
    "negative": lambda path: path.write_text("-1\n"),
    "huge": lambda path: path.write_text("9" * 100_000),
    "fifo": os.mkfifo,
    "dangling link": lambda path: path.symlink_to("../victim"),
    "folder": lambda path: path.mkdir(),
}


@pytest.mark.parametrize("kind", ODD_FILES)
def test_a_slot_that_cannot_be_read_is_held_until_released(reservations, kind):
    ODD_FILES[kind](slot_file(0))
    assert reservations.cleanup() == []
    assert reservations.reserve(os.getpid(), BOXES).index == 1
    assert not slot_file("../victim").exists()
    with pytest.raises(Reserved, match="unreadable lock file"):
        reservations.check(BOXES[0], current_requester())
    if kind == "folder":
        with pytest.raises(TpuTuiError, match=r"Cannot use .*\.tpus/0"):
            reservations.release(reservations.slot(0))
    else:
        reservations.release(reservations.slot(0))
        assert not os.path.lexists(slot_file(0))


@given(st.binary(max_size=12) | st.from_regex(rb"\s?-?[0-9]{0,12}\s?", fullmatch=True))
def test_any_content_is_one_reservation(content):
    slot_file(0).write_bytes(content)
    [held] = registry().all()
    assert held.pid is None or held.pid == int(content) > 0


def test_foreign_files_are_left_alone(reservations):
    for name in ("README", "01", "-1", ".swp"):
        slot_file(name).write_text(f"{dead_pid()}\n")
    assert reservations.all() == reservations.cleanup() == []
    assert reservations.reserve(os.getpid(), BOXES[1:]).index == 1
    assert len(os.listdir(slot_file(0).parent)) == 5


def test_a_file_in_place_of_the_folder_is_explained(reservations, tmp_path):
    (tmp_path / "home/.tpus").touch()
    assert reservations.all() == []
    with pytest.raises(TpuTuiError, match=r"Cannot use .*\.tpus"):
        reservations.reserve(os.getpid(), BOXES)


def test_releasing_late_spares_the_next_holder(reservations):
    first = reservations.reserve(os.getpid(), BOXES)
    reservations.release(first)
    second = reservations.reserve(os.getpid(), BOXES)
    reservations.release(first, force=True)
    assert reservations.all() == [second]
    with pytest.raises(Refused, match="Index 1 is not reserved"):
        reservations.slot(1)


def test_a_slot_lost_just_after_it_was_made_is_not_granted(reservations, sleeper):
    rival = sleeper().pid
    for _ in range(20):  # on a busy machine the rival can come too late to test anything
        with ThreadPoolExecutor() as threads:
            grant = threads.submit(reservations.reserve, os.getpid(), BOXES)
            until(slot_file(0).exists)
            slot_file("../rival").write_text(f"{rival}\n")
            slot_file("../rival").replace(slot_file(0))
        if grant.result().index == 1:
            return
        slot_file(0).unlink()
    pytest.fail("the lost slot was granted every time")


def test_threads_of_one_process_get_different_slots(reservations):
    together = threading.Barrier(3)
    for index in range(3):
        slot_file(index).write_text(f"{dead_pid()}\n")

    def reserve(_):
        together.wait()
        return reservations.reserve(os.getpid(), BOXES).index

    with ThreadPoolExecutor(3) as threads:
        assert sorted(threads.map(reserve, range(3))) == [0, 1, 2]


def test_a_slot_protects_from_all_but_its_own_descendants(reservations, sleeper):
    stranger = sleeper()
    for pid in (os.getpid(), os.getppid(), stranger.pid):
        reservations.reserve(pid, BOXES)
    me = current_requester()
    reservations.check(BOXES[0], me)
    reservations.check(BOXES[1], me)
    reservations.check(Ref("europe-west4-a", "box-2"), me)
    with pytest.raises(Reserved, match=rf"(?s)box-2 .*pid {stranger.pid}.*--force"):
        reservations.check(BOXES[2], me)
    end(stranger)
    reservations.check(BOXES[2], me)


@pytest.mark.parametrize("other", [{"project": "other"}, {"endpoints": Endpoints(tpu="http://127.0.0.1:1/")}])
def test_a_slot_of_another_project_is_unlisted_but_keeps_its_index(reservations, sleeper, other):
    registry(**other).reserve(sleeper().pid, BOXES)
    assert reservations.all() == []
    reservations.check(BOXES[0], current_requester())
    assert reservations.reserve(os.getpid(), BOXES).index == 1
    assert len(registry(project="").all()) == 2
