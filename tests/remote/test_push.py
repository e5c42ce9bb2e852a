"""Sending files to workers, and the two commands that copy."""

import os
import subprocess

import pytest

from tests.remote.support import listing, status_when, workbench, write
from tests.support.helpers import run_cli
from tpu_tui.errors import BadInput, Refused, TpuTuiError
from tpu_tui.ops.workers.transfers import push
from tpu_tui.remote.deploys.recipes import Recipe


@pytest.fixture
def homes(ssh_sim, pair):
    return [ssh_sim.worker_home("pod", worker) for worker in range(2)]


async def test_a_push_reaches_every_worker_and_leaves_the_run_alone(pair, homes, bench, project, tmp_path):
    await bench.deploy(pair, Recipe(source=project, run="sleep 600"))
    data = write(tmp_path / "data", {"a b": "one", "deep/tool": "two", "empty": ""})
    (data / "deep/tool").chmod(0o750)
    os.utime(data / "a b", (0, 1_500_000_000))
    (data / "nothing").mkdir()
    (data / "near").symlink_to("deep")
    (data / "far").symlink_to(project / "train.py")
    write(homes[1], {"project/data/theirs": "kept"})

    assert (await push(bench, pair, [str(data)])).describe("there") == "4 files (9 B) there."
    for there in (home / "project/data" for home in homes):
        assert listing(there).items() >= {"a b": "one", "deep/tool": "two", "empty": "", "far": "one"}.items()
        assert ((there / "deep/tool").stat().st_mode & 0o777, (there / "a b").stat().st_mtime) == (
            0o750,
            1.5e9,
        )
        assert (os.readlink(there / "near"), os.listdir(there / "nothing")) == ("deep", [])
    (there / "a b").write_text("bad")
    assert (await push(bench, pair, [f"{data}/"])).describe("there") == "1 file (3 B) there; 3 unchanged."
    assert ((there / "a b").read_text(), (there / "theirs").read_text()) == ("one", "kept")
    await status_when(bench, pair, "running 2/2")


async def test_a_push_says_what_it_cannot_do(pair, homes, bench, tmp_path):
    write(tmp_path, {"a/x": "a", "b/x": "b", "y": "y"})
    for paths, cause in ((["absent"], "no absent"), ([f"{tmp_path}/a/x", f"{tmp_path}/b/x"], "this name")):
        with pytest.raises(BadInput, match=cause):
            await push(bench, pair, paths)
    async with workbench(read_only=True) as looking:
        with pytest.raises(Refused):
            await push(looking, pair, [f"{tmp_path}/y"], "~/in")
    assert not (homes[0] / "in").exists()

    write(homes[1], {"in/x/theirs": "kept"})
    with pytest.raises(TpuTuiError, match="worker 1: x: a folder of that name is in the way"):
        await push(bench, pair, [f"{tmp_path}/a/*", f"{tmp_path}/y"], "~/in")
    assert [listing(home / "in") for home in homes] == [{"x": "a", "y": "y"}, {"x/theirs": "kept", "y": "y"}]


async def test_a_file_that_shrinks_on_the_way_is_not_installed(pair, homes, bench, tmp_path):
    (tmp_path / "big").write_bytes(b"a" * (4 << 20))
    with pytest.raises(TpuTuiError, match="big: it changed while it was sent"):
        await push(
            bench, pair, [f"{tmp_path}/big"], "in", on_progress=lambda _: os.truncate(tmp_path / "big", 9)
        )
    assert [os.listdir(home / "in") for home in homes] == [[], []]


def test_the_commands_take_a_request_and_obey_a_reservation(ssh_sim, project, tmp_path, monkeypatch):
    request = "projects/demo-project/locations/us-central2-b/queuedResources/ms"
    for name in ("ms-0", "ms-1"):
        ssh_sim.add_node(name, queuedResource=request)
    assert "Would copy lib" in run_cli("push", "ms", "lib", "--dry-run", cwd=project).stdout
    assert not (ssh_sim.worker_home("ms-0", 0) / "lib").exists()
    assert "Pushed 1 file (3 B) to ms-1." in run_cli("push", "ms", "lib", cwd=project).stderr
    run_cli("pull", "ms-*", "lib", "--to", tmp_path / "back")
    assert listing(tmp_path / "back") == {"ms-0/lib/model.py": "two", "ms-1/lib/model.py": "two"}
    assert "ms-0 has no 'absent'" in run_cli("pull", "ms-0", "absent", code=1).stderr

    monkeypatch.setenv("TPU_TUI_POOL", "ms")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        run_cli("reserve", other.pid)
        assert "ms-0" in run_cli("push", "ms", "train.py", cwd=project, code=1).stderr
        assert [(ssh_sim.worker_home(f"ms-{n}", 0) / "train.py").exists() for n in (0, 1)] == [False, True]
        run_cli("push", "ms-0", "train.py", "--force", cwd=project)
