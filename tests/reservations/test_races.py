"""The short soak, and the older protocol played against ours."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tests.reservations import older_script
from tests.reservations.support import BIG, BOXES, end, registry, slot_file
from tests.soak.locks import Racer, soak
from tests.support.helpers import until
from tpu_tui.errors import Reserved, TpuTuiError
from tpu_tui.reservations.reservation import current_requester
from tpu_tui.storage import lock_file, lock_waits

pytestmark = pytest.mark.slow


class OlderRacer(Racer):
    def take(self):
        self.index = older_script.reserve(os.getpid(), len(self.refs))
        return self.index

    def give_back(self):
        older_script.release(self.index)


class GreedyRacer(OlderRacer):
    """Takes any file for stale."""

    def take(self):
        self.index = self.rng.randrange(len(self.refs))
        slot_file(self.index).write_text(f"{os.getpid()}\n")
        return self.index

    def give_back(self):
        slot_file(self.index).unlink(missing_ok=True)


def older(*args):
    command = [sys.executable, older_script.__file__, *map(str, args)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_a_short_soak_grants_nothing_twice():
    result = soak(processes=32, slots=8, grants=200, seed=7, limit=120)
    assert result.passed(200) and result.kills, result


def test_the_soak_sees_a_double_grant():
    result = soak(processes=8, slots=2, grants=40, seed=7, limit=120, racers=(Racer, GreedyRacer))
    assert result.double_grants and not result.passed(40), result


def test_racing_the_older_protocol_grants_nothing_twice():
    result = soak(processes=16, slots=8, grants=200, seed=7, limit=120, racers=(Racer, OlderRacer))
    assert result.grants >= 200 and (result.double_grants, result.crashes) == (0, 0), result


def test_each_respects_and_releases_the_others_slots(reservations, sleeper):
    theirs, ours = sleeper(), sleeper()
    assert older("reserve", theirs.pid) == "0"
    assert reservations.reserve(ours.pid, BOXES).index == 1
    assert older("reserve", theirs.pid) == "2"
    older("cleanup")
    assert reservations.cleanup() == []
    assert [held.pid for held in reservations.all()] == [theirs.pid, ours.pid, theirs.pid]
    with pytest.raises(Reserved, match=f"pid {theirs.pid}.*sleep 600"):
        reservations.check(BOXES[0], current_requester())
    older("release", 1)
    reservations.release(reservations.slot(0))
    assert [held.index for held in reservations.all()] == [2]


def test_each_cleans_up_after_the_other(reservations, sleeper):
    for cleanup in (reservations.cleanup, lambda: older("cleanup")):
        process = sleeper()
        older("reserve", process.pid)
        reservations.reserve(process.pid, BOXES)
        end(process)
        cleanup()
        assert reservations.all() == os.listdir(slot_file(0).parent) == []


def test_the_older_scripts_slot_lets_its_own_descendants_through(reservations):
    older("reserve", os.getpid())
    reservations.check(BOXES[0], current_requester())


def test_the_older_script_cannot_see_a_named_lock(reservations):
    reservations.lock(BOXES[0])
    assert older("reserve", os.getpid()) == "0"


def churn(rounds):
    """At least that many rounds, and a bounded number more until the reader has seen both slots."""
    reservations = registry(lock_dir="~/shared")
    for done in range(rounds * 20):
        if done >= rounds and slot_file("../seen").exists():
            break
        lock = reservations.lock(BIG, duration=60)
        slot_file("../stale").write_text("2000000000\n")
        slot_file("../stale").replace(slot_file(0))
        for held in [reservations.reserve(os.getpid(), BOXES) for _ in range(2)] + [lock]:
            reservations.release(held)
        reservations.cleanup()


def test_the_older_cleanup_never_trips_on_what_we_write():
    folder = slot_file(0).parent
    code = "from tests.reservations.test_races import churn; churn(8)"
    writer = subprocess.Popen([sys.executable, "-c", code], cwd=os.path.dirname(__file__) + "/../..")
    until(lambda: os.listdir(folder) or writer.poll() is not None)
    seen = set()
    while writer.poll() is None:
        with suppress(FileNotFoundError):  # it trips on any release, its own too
            seen |= {(int(path.name), int(path.read_text())) for path in folder.iterdir()}
            older_script.cleanup()
        if {(0, writer.pid), (1, writer.pid)} <= seen:
            slot_file("../seen").touch()
    assert writer.returncode == 0
    assert {(0, writer.pid), (1, writer.pid)} <= seen


def test_a_waiter_gives_up_on_one_holder_but_not_on_a_lock_that_keeps_changing_hands(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: clock.now, now=0)
    monkeypatch.setattr("tpu_tui.storage.time", clock)
    path, refusal = tmp_path / "lock", TpuTuiError("It is stuck.")
    with lock_file(path) as waiter:
        waits = lock_waits(waiter, 1, refusal)
        for _ in range(3):
            with lock_file(path) as holder:
                assert list(lock_waits(holder, 0, refusal)) == []
                next(waits)
                clock.now += 2
                time.sleep(0.06)  # so that the next holder's stamp differs
        with lock_file(path) as holder:
            assert list(lock_waits(holder, 0, refusal)) == []
            next(waits)
            clock.now += 2
            with pytest.raises(TpuTuiError, match="stuck"):
                next(waits)
