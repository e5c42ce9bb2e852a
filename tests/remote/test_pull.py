"""Bringing files home."""

import asyncio
import os
import resource
import shutil
import signal
import threading

import pytest

from tests.remote.support import listing, workbench, write
from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.ops.workers.results import fetch_results
from tpu_tui.ops.workers.transfers import pull
from tpu_tui.remote.deploys.recipes import Recipe


@pytest.fixture
def homes(ssh_sim, pair):
    return [ssh_sim.worker_home("pod", worker) for worker in range(2)]


@pytest.fixture
def to(tmp_path):
    return tmp_path / "results"


async def test_a_pull_keeps_bytes_modes_times_and_odd_names(pair, homes, bench, to):
    odd = ["a b", "-rf", "new\nline", "é[1]*", os.fsdecode(b"\xff"), "deep/er/.hidden"]
    out = write(homes[0] / "out", dict.fromkeys(odd, "odd") | {"empty": ""})
    (out / "big").write_bytes(big := os.urandom(3_000_001))
    (out / "big").chmod(0o4555)
    (out / "nothing").mkdir(0o750)
    for path in (out / "big", out / "deep"):
        os.utime(path, ns=(0, 1_500_000_000_123_456_789))
    write(to, {"out/mine": "mine"})
    shares = []

    first = await pull(bench, pair, ["out/"], to, on_progress=lambda progress: shares.append(progress.share))
    assert (to / "out/big").read_bytes() == big
    assert all((to / "out" / name).read_text() == "odd" for name in odd)
    assert [(to / "out" / name).stat().st_mode & 0o7777 for name in ("big", "nothing")] == [0o555, 0o750]
    assert {(to / "out" / name).stat().st_mtime_ns for name in ("big", "deep")} == {1_500_000_000_123_456_789}
    assert first.describe("here") == "8 files (3.0 MB) here."
    assert (shares[0], shares[-1], shares) == (0, 1, sorted(shares))

    times = (to / "out/a b").stat()
    (to / "out/a b").write_text("bad")  # only a digest can tell
    os.utime(to / "out/a b", ns=(0, times.st_mtime_ns))
    assert (await pull(bench, pair, ["~/out"], to)).describe("here") == "1 file (3 B) here; 7 unchanged."
    assert ((to / "out/a b").read_text(), (to / "out/mine").read_text()) == ("odd", "mine")


async def test_paths_start_at_the_deploy_and_may_be_globs(pair, homes, bench, project, to):
    await bench.deploy(pair, Recipe(source=project))
    write(homes[0], {"top": "1", "abs": "2", "expanded": "3"})
    write(homes[0] / "project", {"runs/a/m.json": "a", "runs/b/m.json": "b", "x[1].pt": "x", ".y.pt": "y"})
    paths = ["~/top", f"{homes[0]}/abs", os.path.expanduser("~/expanded"), "runs/*/m.json", "x[1].pt", "*.pt"]
    await pull(bench, pair, paths, to)
    assert listing(to) == {
        "top": "1", "abs": "2", "expanded": "3", "a/m.json": "a", "b/m.json": "b", "x[1].pt": "x"
    }  # fmt: skip
    await pull(bench, pair, ["."], to, workers="1")
    await pull(bench, pair, ["**/m.json", "train.py"], to / "both", workers="all")
    assert (to / "project/train.py").exists()
    assert sorted(listing(to / "both")) == [
        "worker-0/runs/a/m.json", "worker-0/runs/b/m.json", "worker-0/train.py", "worker-1/train.py"
    ]  # fmt: skip
    with pytest.raises(
        TpuTuiError, match=r"pod has no 'top' on worker 0.\nA relative path starts at ~/project"
    ):
        await pull(bench, pair, ["top"], to)
    for bad in (["runs/a/m.json", "runs/b/m.json"], ["/"], [""]):
        with pytest.raises(BadInput):
            await pull(bench, pair, bad, to)
    with pytest.raises(BadInput, match="not a folder that you can write to"):
        await pull(bench, pair, ["train.py"], to / "top/inside")


async def test_a_link_that_leaves_the_tree_brings_its_data(pair, homes, bench, to):
    out = write(homes[0], {"out/step-9/w": "w", "disk/best/w": "best", "disk/file": "file"}) / "out"
    links = {
        "latest": out / "step-9",
        "best": "../disk/best",
        "file": "../disk/file",
        "loop": ".",
        "no": "no",
    }
    for name, target in links.items():
        (out / name).symlink_to(target)
    (homes[0] / "disk/best/back").symlink_to(out)
    os.mkfifo(out / "pipe")
    done = await pull(bench, pair, ["out"], to)
    kept = {str(path.relative_to(to)): os.readlink(path) for path in to.rglob("*") if path.is_symlink()}
    assert kept == {"out/latest": "step-9", "out/loop": ".", "out/best/back": ".."}
    assert ((to / "out/best/w").read_text(), (to / "out/file").read_text()) == ("best", "file")
    assert done.notes == ["Left out out/no: a link to nothing.", "Left out out/pipe: not a file or a folder."]

    (out / "up").symlink_to("..")
    assert "Left out out/up: a link to" in (await pull(bench, pair, ["out"], to)).notes[-1]
    with pytest.raises(TpuTuiError, match="pipe: not a file"):
        await fetch_results(bench, pair, ["out/pipe"], to, folder="", run="a")


async def test_links_that_are_here_already_are_not_followed(pair, homes, bench, to, tmp_path):
    write(homes[0], {"out/sub/f": "new", "out/file": "new", "out/hard": "old", "out/dir": "new"})
    outside = write(tmp_path / "outside", {"f": "old"})
    before = (outside / "f").stat()
    write(to, {"out/dir/mine": "mine"})
    (to / "out/sub").symlink_to(outside)
    (to / "out/file").symlink_to(outside / "f")
    (to / "out/hard").hardlink_to(outside / "f")
    with pytest.raises(TpuTuiError, match=r"out/dir: a folder .* in the way of the folder out/sub"):
        await pull(bench, pair, ["out"], to)
    assert (listing(outside), (outside / "f").stat().st_mtime_ns) == ({"f": "old"}, before.st_mtime_ns)
    assert ((to / "out/file").read_text(), (to / "out/dir/mine").read_text()) == ("new", "mine")


async def test_a_file_that_changes_is_read_again_or_refused(pair, homes, bench, to):
    file, size = homes[0] / "big", 24 << 20  # more than the window, so the worker is still reading
    file.write_bytes(b"a" * size)

    def rewrite(progress):
        if progress.done and not rewritten:
            rewritten.append(True)
            with file.open("r+b") as stream:
                stream.write(b"b" * size)

    rewritten = []
    await pull(bench, pair, ["big"], to, on_progress=rewrite)
    assert (to / "big").read_bytes() == b"b" * size

    async def download_and_grow(*arguments, **options):
        await download(*arguments, **options)
        with (homes[1] / "log").open("ab") as stream:
            stream.write(b"x")

    link = (await bench.pod(pair)).links[1]
    download, link.download = link.download, download_and_grow
    (homes[1] / "log").touch()
    with pytest.raises(TpuTuiError, match="worker 1: log: it kept changing"):
        await fetch_results(bench, pair, ["log"], to, folder="", run="a")


async def test_no_half_file_is_left_by_a_cancel_a_drop_or_a_refused_write(openssh, pod, bench, to):
    (openssh.home(0) / "big").write_bytes(b"a" * (24 << 20))
    write(to, {"big": "old", ".tpu-tui-part-dead": "left by kill -9"})

    def cancel(progress):
        if progress.done:
            task.cancel()

    task = asyncio.ensure_future(pull(bench, pod, ["big"], to, on_progress=cancel))
    with pytest.raises(asyncio.CancelledError):
        await task
    assert listing(to) == {"big": "old"}

    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16 << 20, limits[1]))
    try:
        with pytest.raises(TpuTuiError, match="big: File too large"):
            await pull(bench, pod, ["big"], to)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert listing(to) == {"big": "old"}

    def drop(progress):
        if progress.done and not dropped:
            dropped.append(True)
            openssh.drop_connections()

    dropped = []
    done = await pull(bench, pod, ["big"], to, on_progress=drop)
    assert (os.listdir(to), (to / "big").stat().st_size, done.share) == (["big"], 24 << 20, 1)

    openssh.stop()
    async with workbench(ssh_wait=0.01) as impatient:
        with pytest.raises(TpuTuiError, match="Not everything came home"):
            await fetch_results(impatient, pod, ["absent"], to, folder="", run="a")


def step(name, text="w"):
    return {f"out/{name}/{file}": text for file in ("_METADATA", "arrays/a", "arrays/b", "z")}


def at_first_bytes(change):
    """An `on_progress` that makes the change once, while the worker is held up in a large file."""
    pending = [change]
    return lambda progress: progress.done and pending and pending.pop()()


async def test_a_step_that_is_renamed_or_removed_arrives_whole_or_not_at_all(pair, homes, bench, to):
    out = (
        write(homes[0], step("1") | step("2") | step("3.tmp") | {"out/1/arrays/aa": "x" * (24 << 20)}) / "out"
    )

    def rotate():
        assert not (to / "out").exists()
        shutil.rmtree(out / "1")
        (out / "3.tmp").rename(out / "3")

    await pull(bench, pair, ["out"], to, on_progress=at_first_bytes(rotate))
    assert (listing(to), sorted(os.listdir(to / "out"))) == (step("2") | step("3"), ["2", "3"])


async def test_a_folder_that_is_replaced_is_not_a_mix_of_old_and_new(pair, homes, bench, to):
    write(to, step("best", "oldest"))
    write(homes[0], step("best", "old") | {"out/best/arrays/aa": "x" * (24 << 20)})
    write(homes[0] / "next", step("best", "the newest"))

    def swap():
        (homes[0] / "out/best").rename(homes[0] / "trash")
        (homes[0] / "next/out/best").rename(homes[0] / "out/best")

    await pull(bench, pair, ["out"], to, on_progress=at_first_bytes(swap))
    assert listing(to) == step("best", "the newest")


async def test_a_step_that_is_slowly_being_removed_does_not_arrive(pair, homes, bench, to):
    shards = {f"out/1/arrays/{number}": "w" for number in range(40)}
    write(homes[0], step("1") | step("2") | shards)

    async def remove():
        for name in shards:
            (homes[0] / name).unlink()
            await asyncio.sleep(0.1)  # as large files take
        shutil.rmtree(homes[0] / "out/1")

    await asyncio.gather(remove(), pull(bench, pair, ["out"], to))
    assert listing(to) == step("2")


async def test_a_pull_beside_a_busy_trainer_brings_only_whole_steps(pair, homes, bench, to):
    def train():
        for number in range(10_000):
            for name, text in step(f"{number}.tmp").items():
                write(homes[0], {name: text})
            (homes[0] / f"out/{number}.tmp").rename(homes[0] / f"out/{number}")
            shutil.rmtree(homes[0] / f"out/{number - 10}", ignore_errors=True)
            if stop.wait(0.03):
                return

    stop = threading.Event()
    write(homes[0], step("kept"))
    (trainer := threading.Thread(target=train)).start()
    try:
        for _ in range(6):
            await pull(bench, pair, ["out"], to)
    finally:
        stop.set()
        trainer.join()
    names = [name for name in os.listdir(to / "out") if not name.endswith(".tmp")]
    assert "kept" in names
    assert all(len(listing(to / "out" / name)) == 4 for name in names)


async def test_a_cancelled_pull_shows_no_folder_and_goes_on_from_there(pair, homes, bench, to):
    write(homes[0], step("1") | {"out/1/big": "x" * (24 << 20)})
    task = asyncio.ensure_future(
        pull(bench, pair, ["out"], to, on_progress=at_first_bytes(lambda: task.cancel()))
    )
    with pytest.raises(asyncio.CancelledError):
        await task
    assert os.listdir(to) == [".tpu-tui-partial"]
    inode = (to / ".tpu-tui-partial/out/1/_METADATA").stat().st_ino
    (homes[0] / "out/1/arrays/a").unlink()
    await pull(bench, pair, ["out"], to)
    assert (os.listdir(to), os.listdir(to / "out/1/arrays")) == (["out"], ["b"])
    assert (to / "out/1/_METADATA").stat().st_ino == inode


async def test_globs_end_whatever_the_pattern_and_the_links(openssh, pod, bench, to, tmp_path):
    write(openssh.home(0), {"a" * 200: "", "a" * 40 + "b": "fits", "d/" * 25 + "m.json": "m"})
    write(tmp_path / "disk", {"far.json": "far"})
    for name, target in {"up": "..", "again": "..", "same": ".", "disk": tmp_path / "disk"}.items():
        (openssh.home(0) / "d" / name).symlink_to(target)
    async with asyncio.timeout(30):
        await pull(bench, pod, ["*a" * 30 + "*b", "d/" + "**/" * 20 + "*.json"], to)
    assert listing(to) == {"a" * 40 + "b": "fits", "d/" * 24 + "m.json": "m", "disk/far.json": "far"}
