"""Recipes, and the choice of files."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.remote.support import write
from tests.support.helpers import need
from tpu_tui.errors import BadInput
from tpu_tui.remote.deploys.recipes import ExtraFile, Recipe, choose_recipe, load_recipes
from tpu_tui.remote.deploys.tree import select
from tpu_tui.remote.status import name_workers, parse_workers
from tpu_tui.settings import Settings


def chosen(root, **fields):
    return sorted(select(Recipe(source=root, **fields), Settings()).sizes)


def test_the_recipes_in_the_manual_load_however_they_were_saved(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/deploy.md").read_text()
    text, path = "\n".join(re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)), tmp_path / "tpu-tui.toml"
    path.write_text(text)
    recipes = load_recipes(path)
    assert recipes["train"].source == tmp_path
    assert recipes["train"].files[0].after_setup
    assert (recipes["libtpu"].source, recipes["libtpu"].folder) == (None, "")
    for recipe in recipes.values():
        assert Recipe.from_json(json.loads(json.dumps(recipe.to_json()))) == recipe
    path.write_text(text.replace("\n", " \r\n").replace("after_setup", "After-Setup"), encoding="utf-8-sig")
    assert load_recipes(path) == recipes


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[recipes.a]\nsorce = '.'", "recipes.a: unknown key 'sorce'.\nDid you mean source"),
        ("[recipe.a]", "Did you mean recipes"),
        ("[recipes]\nrun = 'x'", "must be a table"),
        ("[recipes.a]\nexclude = 'data'", "list of text"),
        ("[recipes.a]\nenv = { 'A B' = 'x' }", "cannot name a variable"),
        ("[recipes.a]\nfiles = [{ source = 'x' }]", "needs a source and a dest"),
        ("[recipes.a]\nsetup = 'x'\nsetup_script = 'y'", "both setup and setup_script"),
        ("[recipes.a]\n[recipes.b]", "one of: a, b"),
    ],
)
def test_a_bad_recipe_names_the_cause(tmp_path, text, complaint):
    write(tmp_path, {"tpu-tui.toml": text})
    with pytest.raises(BadInput, match=complaint):
        choose_recipe()


def test_choosing_and_overriding(tmp_path, monkeypatch):
    assert choose_recipe() == Recipe(source=tmp_path)
    text = "[recipes.default]\nsetup_script = 's.sh'\nrun = 'a'\n[recipes.eval]\nsource = 'lib'"
    root = write(Path.home() / "code", {"tpu-tui.toml": text, "lib/x": ""})
    assert choose_recipe("Eval", root).source == root / "lib"
    monkeypatch.chdir(root / "lib")
    with pytest.raises(BadInput, match="Did you mean eval"):
        choose_recipe("evil")
    recipe = choose_recipe()
    assert recipe.override(setup="", run=None) == recipe
    assert recipe.override(source=".", setup="make", run="") == Recipe(source=root / "lib", setup="make")


@pytest.mark.parametrize(
    "dest", ["~", "~/", ".", "a/..", "$HOME", "..", "a/../../b", "/srv", "~bob/x", ".ssh"]
)
def test_a_destination_must_be_inside_the_home_folder(project, dest):
    with pytest.raises(BadInput, match="destination"):
        chosen(project, dest=dest)


def test_deploys_that_cannot_work_are_refused(project):
    for recipe, complaint in [
        (Recipe(source=project / "absent"), "not a folder"),
        (Recipe(source=project, exclude=("*",)), "nothing to send"),
        (Recipe(source=project, files=(ExtraFile(project / "absent", "x"),)), "not a file"),
        (Recipe(setup="pip\xa0install x"), "no-break space"),
        (Recipe(setup_script=project / "absent"), "not a file"),
    ]:
        with pytest.raises(BadInput, match=complaint):
            select(recipe, Settings())
    os.truncate(write(project, {"data/big": ""}) / "data/big", 201_000_000)
    with pytest.raises(BadInput, match=r"over 200 MB\. data is the largest"):
        select(Recipe(source=project), Settings())
    assert select(Recipe(source=project), Settings(max_deploy_mb=300)).size > 201e6


@pytest.mark.slow
def test_ignore_rules_agree_with_git(tmp_path):
    names = (
        "a.log keep.log top build/x sub/top sub/build sub/b.log sub/c.tmp sub/deep/d.tmp out/keep local #x"
    )
    root = write(tmp_path / "repo/code", dict.fromkeys([*names.split(), "wandb/run", "pinned"], ""))
    subprocess.run([need("git"), "init", "-q", root.parent], check=True)
    write(root.parent, {".gitignore": "wandb/\n/code/pinned\n", ".git/info/exclude": "local\n"})
    write(root, {".gitignore": "*.log\r\n!keep.log\n/top\nbuild/\nout/\n!out/keep\n\\#x\nbroken\\\n"})
    write(root, {"sub/.gitignore": "!b.log\n/*.tmp\n"})
    listed = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], cwd=root, text=True)
    assert chosen(root) == sorted(listed.split())
    assert chosen(root / "wandb") == ["run"]


def test_include_narrows_exclude_has_the_last_word_and_tooling_stays_home(project):
    write(
        project, dict.fromkeys([".git/HEAD", "env/pyvenv.cfg", "conda/conda-meta/x", "lib/__pycache__/x"], "")
    )
    write(project, {".gitignore": "*.bin", "a.bin": "", "notes.md": ""})
    os.mkfifo(project / "pipe")
    assert chosen(project) == [".gitignore", "lib/model.py", "notes.md", "train.py"]
    assert chosen(project, include=("*.py",), exclude=("./lib",)) == ["train.py"]
    assert chosen(project, exclude=("!*.bin", "*.py", ".*")) == ["a.bin", "notes.md"]


def test_credentials_stay_home_unless_named(project):
    secrets = {
        ".env": "",
        "lib/.env.prod": "",
        ".netrc": "",
        "sa-1234.json": '{\n "type": "service_account"}',
        "deploy_key": "-----BEGIN OPENSSH PRIVATE KEY-----\n",
    }
    write(project, secrets | {".ssh/config": "", ".env.example": "", "config.json": '{"type": "model"}'})
    assert select(Recipe(source=project), Settings()).credentials == sorted([*secrets, ".ssh"])
    assert chosen(project, include=("*",)) == [".env.example", "config.json", "lib/model.py", "train.py"]
    assert chosen(project, include=("*.json", ".env")) == [".env", "config.json"]
    assert "sa-1234.json" in chosen(project, exclude=("!sa-1234.json",))


@given(st.sets(st.integers(0, 63), min_size=1))
def test_workers_are_named_as_they_are_chosen(numbers):
    assert parse_workers(name_workers(numbers).split()[1], 64) == sorted(numbers)


@pytest.mark.parametrize("text", ["", "4", "3-1", "-1", "1,", "0-99999999", "one", "１"])
def test_bad_worker_choices(text):
    with pytest.raises(BadInput):
        parse_workers(text, 4)
