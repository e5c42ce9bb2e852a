"""A lock folder shared by two real user ids."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from tests.reservations import older_script
from tests.reservations.support import BIG, BOXES, end, registry
from tests.support.helpers import until
from tpu_tui.errors import Refused, Reserved, TpuTuiError
from tpu_tui.reservations.reservation import current_requester

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become two other users")
GROUP = 61000


def become(uid, home):
    os.setgroups([])
    os.setgid(GROUP)
    os.setuid(uid)
    os.umask(0o077)
    os.environ["HOME"] = str(home)
    os.chdir(home)


def call(folder, method, args, options):
    if method == "check":
        args = (*args, current_requester())
    return getattr(registry(lock_dir=str(folder)), method)(*args, **options)


class User:
    """`Reservations`, called in a forked process that has dropped to this user id."""

    def __init__(self, uid, root):
        self.name, self.folder, home = f"uid {uid}", root / "locks", root / str(uid)
        home.mkdir(mode=0o700)
        os.chown(home, uid, GROUP)
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), become, (uid, home))

    def __getattr__(self, method):
        return lambda *args, **options: self.process.submit(call, self.folder, method, args, options).result()


@pytest.fixture(params=[0o1777, 0o777, 0o2770], ids=["sticky", "open", "group"])
def users(request):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # pytest's own folders are closed to others
        root = Path(folder)
        root.chmod(0o755)
        (root / "locks").mkdir()
        os.chown(root / "locks", 0, GROUP)
        (root / "locks").chmod(request.param)
        pair = User(61001, root), User(61002, root)
        with pair[0].process, pair[1].process:
            yield pair


def test_one_users_lock_holds_against_the_other(users):
    one, two = users
    lock = one.lock(BOXES[0], duration=3600, note="ablation")
    assert two.all() == [lock]
    for attempt in (lambda: two.check(BOXES[0]), lambda: two.lock(BOXES[0]), lambda: two.release(lock)):
        with pytest.raises(Reserved, match=f"{one.name}.*ablation"):
            attempt()
    with pytest.raises(Refused, match="Only they"):
        two.extend(lock, 60)
    assert two.cleanup() == []
    assert two.reserve(os.getpid(), BOXES).index == 1
    one.check(BOXES[0])
    one.release(one.extend(lock, 60))
    two.lock(BOXES[0])


def test_force_takes_a_lock_for_good(users):
    one, two = users
    lost = one.lock(BIG, duration=3600)
    taken = two.lock(BIG, force=True)
    assert one.all() == two.all() == [taken]
    one.release(taken, force=True)
    assert one.all() == two.all() == []
    with pytest.raises(Refused, match="gone"):
        one.extend(lost, 60)
    for user in (one, two, one):
        assert user.cleanup() == []
    assert os.listdir(one.folder) == []


def test_anyone_cleans_up_an_expired_lock_once(users):
    one, two = users
    one.lock(BIG, duration=0.01)
    until(lambda: not two.all()[0].alive)
    assert [freed.user for freed in two.cleanup()] == [one.name]
    assert two.cleanup() == one.all() == []


def test_an_expired_lock_is_not_revived_over_a_newer_holder(users):
    one, two = users
    lock = one.lock(BOXES[0], duration=0.01)
    until(lambda: not two.all()[0].alive)
    two.reserve(os.getpid(), BOXES)
    with pytest.raises(Reserved, match=two.name):
        one.extend(lock, 60)


def test_one_users_pool_slot_holds_against_the_other(users, sleeper):
    one, two = users
    process = sleeper()
    slot = one.reserve(process.pid, BOXES)
    assert one.all() == two.all() == [slot] == [two.slot(0)]
    for attempt in (two.check, two.lock):
        with pytest.raises(Reserved, match=rf"{one.name} \(pid {process.pid}\)"):
            attempt(BOXES[0])
    assert two.reserve(os.getpid(), BOXES).index == 1
    end(process)
    assert two.reserve(os.getpid(), BOXES).index == 0
    assert one.reserve(os.getpid(), BOXES).index == 2


def test_a_released_slot_is_free_for_the_other_user(users):
    one, two = users
    one.release(one.reserve(os.getpid(), BOXES))
    assert two.all() == []
    one.reserve(os.getpid(), BOXES)
    one.process.submit(older_script.release, 0).result()
    assert one.all() == one.cleanup() == two.all() == []


def test_a_closed_folder_is_an_error_and_not_an_all_clear(users):
    one, two = users
    one.lock(BIG)
    one.folder.chmod(0o755)
    with pytest.raises(TpuTuiError, match=r"(?s)Permission denied.*1777"):
        two.reserve(os.getpid(), BOXES)
    assert len(two.all()) == 1
    one.folder.chmod(0o700)
    assert two.all() == []
    with pytest.raises(Reserved, match="Cannot tell who holds big"):
        two.check(BIG)
