"""What a pull does with answers that a sound worker would never give."""

import errno
import os

import pytest

from tests.remote.support import listing, write
from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.transfer.paths import wanted_paths
from tpu_tui.remote.transfer.pull import Pull
from tpu_tui.remote.worker import wire
from tpu_tui.remote.worker.files import digest
from tpu_tui.remote.worker.listing import Entry


class OddWorker:
    """It lists the given entries, and sends `new` for each file."""

    number = 0

    def __init__(self, *entries, **ending):
        self.entries = entries
        self.ending = {
            "end": "sent",
            "digest": digest(b"new"),
            "size": 3,
            "mode": 0o644,
            "mtime_ns": 0,
        } | ending

    async def connect(self, patience):
        pass

    async def call(self, name, on_output, wanted, run):
        on_output(b"".join(wire.head({"entry": entry}, 0) for entry in self.entries))
        return []

    async def download(self, name, on_output, wanted):
        await on_output((wire.head({}, 3) + b"new" + wire.head(self.ending, 0)) * len(wanted))


def file(name):
    return Entry("file", name, "/there", 0o644, 3)


async def refused(worker, tmp_path, cause, paths=("out",)):
    """Nothing changes, in the destination or beside it."""
    before = listing(write(tmp_path, {"to/.profile": "mine", "to/out/old": "old", "beside": "mine"}))
    with pytest.raises(TpuTuiError, match=cause):
        await Pull(wanted_paths(paths), tmp_path / "to", "1", lambda _: None).take_from(worker, "", 0)
    assert listing(tmp_path) == before
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("name", ["../beside", "out/../../beside", "{root}/beside", "out//x", "out/\0", ""])
async def test_a_name_cannot_leave_the_destination(tmp_path, name):
    name = name.format(root=tmp_path)
    for entry in (file(name), Entry("folder", name, ""), Entry("link", "out/link", name)):
        await refused(OddWorker(entry), tmp_path, "not a name")


async def test_only_what_was_asked_for_lands(tmp_path):
    await refused(OddWorker(file(".profile")), tmp_path, "not asked for", ["out", "*"])
    await refused(OddWorker(Entry("link", "out/link", ".profile")), tmp_path, "not asked for")
    await refused(OddWorker(Entry("device", "out/null", "odd")), tmp_path, "out/null")
    await refused(OddWorker(["file"]), tmp_path, "made no sense")


@pytest.mark.parametrize("ending", [{"digest": digest(b"other")}, {"size": 4}])
async def test_a_file_that_does_not_match_its_digest_or_size_is_dropped(tmp_path, ending):
    await refused(OddWorker(file("out/old"), **ending), tmp_path, "damaged on the way")


async def test_a_full_disk_ends_the_pull_and_leaves_no_half_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    await refused(OddWorker(file("out/old")), tmp_path, "Cannot write in .*No space left")


async def test_two_names_that_the_disk_takes_for_one_are_refused(tmp_path, monkeypatch):
    def folding(call):
        return lambda *names, **options: call(*(str(name).lower() for name in names), **options)

    job = Pull(wanted_paths(["out"]), tmp_path, "1", lambda _: None)
    with monkeypatch.context() as patch, pytest.raises(TpuTuiError, match="the same name as out/A"):
        stat = os.stat
        patch.setattr(os, "stat", lambda name, **at: (folding(stat) if "dir_fd" in at else stat)(name, **at))
        patch.setattr(os, "replace", folding(os.replace))
        await job.take_from(OddWorker(file("out/A"), file("out/a")), "", 0)
