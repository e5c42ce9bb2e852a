"""What a deploy must not take for code: results, what a pull brought, the home folder and our own state."""

import os
import shutil
from pathlib import Path

import pytest

from tests.remote.support import listing, redeploy, write
from tests.remote.test_deploy_choice import chosen, git, tree_of
from tpu_tui.errors import BadInput
from tpu_tui.ops.workers.results import fetch_results
from tpu_tui.ops.workers.transfers import pull, push
from tpu_tui.remote.deploys.preview import preview
from tpu_tui.remote.deploys.recipes import Recipe, choose_recipe
from tpu_tui.remote.deploys.tree import notes, select
from tpu_tui.remote.receipts import Receipts, pulled_among
from tpu_tui.settings import Settings
from tpu_tui.storage import config_file, state_dir

CODE = {"train.py", "lib/model.py"}


@pytest.fixture
def there(ssh_sim, pair):
    """The code folder on each worker."""
    return [ssh_sim.worker_home("pod", worker) / "project" for worker in range(2)]


async def test_results_are_never_sent(pair, bench, there, project):
    await bench.deploy(pair, Recipe(source=write(project, {"out/plot.py": "code"})))
    for run, to in [("a", project / "tpu-tui-results/pod-a"), ("a", project), ("b", project)]:
        for folder in there:
            write(folder, {"out/step/w": run, "m.json": run})
        await fetch_results(bench, pair, ["out", "m.json"], to, folder="project", run=run)
    await fetch_results(bench, pair, ["."], project, folder="project", run="c")
    (project / "tpu-tui-results/.gitignore").unlink()
    code = CODE | {"out/plot.py"}
    assert chosen(project) == code
    assert "Not sent, as they are a run's results: m.json, " in notes(tree_of(project))[0]
    assert chosen(project / "out") == {"plot.py"}

    moved = project.rename(project.with_name("renamed"))
    assert chosen(moved) == code
    assert chosen(moved, exclude=("!/out/step",)) == code | {"out/step/w"}
    write(moved, {"m.json": "the user's now"})
    git(moved, "init", "-q")
    assert chosen(moved) == code | {"m.json"}
    git(moved, "add", "out/step/w")
    assert chosen(moved) == code | {"m.json", "out/step/w"}


async def test_what_a_pull_brought_does_not_undo_the_workers_progress(pair, bench, there, project):
    recipe = Recipe(source=project)
    await bench.deploy(pair, recipe)
    write(there[0], {"out/latest": "100", "out/100/w": "w", "out/same": "same", "train.py": "fixed there"})
    await pull(bench, pair, ["out", "train.py"], project)
    write(there[0], {"out/latest": "90000"})
    shutil.rmtree(there[0] / "out/100")
    assert (await bench.deploy(pair, recipe)).ok
    assert listing(there[0] / "out") == {"latest": "90000", "same": "same"}
    assert ((there[1] / "train.py").read_text(), (there[1] / "out/latest").read_text()) == (
        "fixed there",
        "100",
    )

    write(there[1], {"out/latest": "500"})  # it went on from the copy that it was sent
    await pull(bench, pair, ["out"], project)
    await redeploy(bench, pair)
    await bench.deploy(pair, recipe)
    assert [(folder / "out/latest").read_text() for folder in there] == ["90000", "500"]

    shutil.rmtree(project / "out")
    await bench.deploy(pair, recipe)
    assert listing(there[0] / "out") == {"latest": "90000", "same": "same"}
    await bench.deploy(pair, Recipe(source=write(project, {"out/latest": "the user's"})))
    assert (there[0] / "out/latest").read_text() == "the user's"


def test_receipts_of_format_1_are_read(project):
    shutil.copytree(Path(__file__).parent / "samples/receipts-1", Receipts(project).fetch_lock.parent)
    write(project, {"out/model": "m", "out/.gitkeep": "", "out.before-a/model": "old"})
    os.utime(project / "out/model", (1, 1))
    assert chosen(project) == CODE | {"out/.gitkeep"}
    assert pulled_among(project, {"log": "0123456789abcdef" * 2})["log"].source == "/home/me/project/log"


@pytest.mark.parametrize(("recipe_file", "where"), [("", "."), ("", ".."), ("[recipes.a]\nrun = 'x'", "sub")])
def test_the_home_folder_is_no_default_source(monkeypatch, recipe_file, where):
    monkeypatch.chdir(write(Path.home(), {"sub/a.py": "", "tpu-tui.toml": recipe_file}) / where)
    with pytest.raises(BadInput, match="your whole home folder"):
        select(choose_recipe(), Settings())
    assert "a.py" in select(choose_recipe().override(source="~/sub"), Settings()).sizes


async def test_our_own_folders_are_never_sent(pair, bench, there, tmp_path, monkeypatch):
    home = write(tmp_path / "me", {"a.py": "", ".bash_history": "", ".tpu-tui/runs/log": ""})
    with monkeypatch.context() as patch:
        for name, folder in {"HOME": "", "XDG_STATE_HOME": "s/state", "XDG_CONFIG_HOME": "s/config"}.items():
            patch.setenv(name, str(home / folder))
        write(state_dir(), {"deploys/secrets": "token"})
        write(config_file().parent, {"config.toml": ""})
        named = Recipe(exclude=("!s/state/tpu-tui/deploys/secrets",)).override(source="~")
        assert set(select(named, Settings()).sizes) == {"a.py"}
        with pytest.raises(BadInput, match="own state"):
            chosen(state_dir() / "deploys")

    write(state_dir(), {"secret": "token"})
    (write(tmp_path / "data", {"a": "a"}) / "state").symlink_to(state_dir())
    done = await push(bench, pair, [str(tmp_path / "data")])
    assert listing(there[0].parent / "data") == {"a": "a"}
    assert done.notes == ["Left out data/state: tpu-tui's own state or settings."]


@pytest.mark.parametrize("start", [b"", b"#!/bin/bash\r\n", b"\xef\xbb\xbf#!/usr/bin/env bash\r\n"])
async def test_a_setup_script_from_windows_runs(pair, bench, there, project, tmp_path, start):
    (script := tmp_path / "setup.sh").write_bytes(
        start + b"set -e\r\nif true; then\r\n echo ok >done\r\nfi\r\n"
    )
    recipe = Recipe(source=project, setup_script=script)
    assert (await bench.deploy(pair, recipe)).ok
    assert (there[1] / "done").read_bytes() == b"ok\n"
    assert "tr -d '\\r' <" in preview(Settings(), [pair], recipe).script
