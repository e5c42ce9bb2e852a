"""Which files a deploy takes from a repository, held against real git."""

import os
import random
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from tests.remote.support import write
from tests.support.helpers import need
from tpu_tui.errors import BadInput
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.tree import Reason, every_note, notes, select
from tpu_tui.settings import Settings

pytestmark = pytest.mark.slow

FOLDERS = ["src", "data", "a b", "ü", "new\nline"]
FILES = ["a.py", "b.py", "c.log", "data.bin", "#x", "!y", "*", "[z]", "end ", "-q", 'say"\\', "t\tab"]
PIECES = ["*", "**", "*.py", "*.log", "src", "data", "data*", "?.py", "[ab].py", "[!a].py", "a b", "ü"]
PIECES += [
    "\\#x",
    "#x",
    "\\!y",
    "\\*",
    "\\[z]",
    "end\\ ",
    "new*",
    "[a-c].*",
    "[[:alpha:]].py",
    "[]a].py",
    "*a*a*",
    "***",
]


def git(folder, *arguments):
    settings = ["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "protocol.file.allow=always"]
    done = subprocess.run([need("git"), "-C", folder, *settings, *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr
    return os.fsdecode(done.stdout)


def tracked(folder):
    return set(git(folder, "ls-files", "-z").split("\0")[:-1])


def repository(root, files):
    """With these files committed, whatever ignores them."""
    git(write(root, files), "init", "-q")
    git(root, "add", "--force", ".")
    git(root, "commit", "-qm", "first")
    return root


def tree_of(root, **fields):
    return select(Recipe(source=root, **fields), Settings())


def chosen(root, **fields):
    return set(tree_of(root, **fields).sizes)


def random_rules(rng):
    def rule():
        body = "/".join(rng.choices(PIECES, k=rng.choice([1, 1, 1, 2, 3])))
        return rng.choice(["", "", "!"]) + rng.choice(["", "", "/"]) + body + rng.choice(["", "", "/", " "])

    return "".join(rule() + rng.choice(["\n", "\r\n"]) for _ in range(rng.randint(1, 6)))


@pytest.mark.parametrize("seed", range(25))
def test_we_send_what_git_would_add(tmp_path, seed):
    rng, root = random.Random(seed), tmp_path / "code"
    folders = ["".join(f"{name}/" for name in rng.choices(FOLDERS, k=rng.randint(0, 3))) for _ in range(8)]
    paths = sorted({rng.choice(folders) + rng.choice(FILES) for _ in range(40)})
    write(root, dict.fromkeys([*paths, "anchor"], ""))
    write(root, {f"{folder}.gitignore": random_rules(rng) for folder in rng.sample(folders, 3)})
    write(root, {".gitignore": random_rules(rng) + "!/anchor\n"})
    write(Path.home(), {".config/git/ignore": random_rules(rng)})
    with_no_repository = chosen(root)
    git(root, "init", "-q")
    git(root, "add", "--all")
    assert with_no_repository == tracked(root)

    write(root, {".git/info/exclude": random_rules(rng), f"{rng.choice(folders)}late.py": ""})
    git(root, "--literal-pathspecs", "add", "--force", "--", *rng.sample(paths, 5))
    deleted, now_a_folder = rng.sample(sorted(tracked(root) & set(paths)), 2)
    (root / deleted).unlink()
    (root / now_a_folder).unlink()
    write(root, {f"{now_a_folder}/inner.py": ""})
    tree = tree_of(root)
    assert tree.withheld.keys() == {deleted, now_a_folder}
    git(root, "add", "--all")
    assert set(tree.sizes) == tracked(root)


@pytest.mark.parametrize("in_repository", [True, False])
def test_a_list_of_what_to_keep(tmp_path, in_repository):
    root = write(tmp_path / "code", {".gitignore": "*\n!*/\n!*.py\n", "a/b/c.py": "", "a/b/d.bin": ""})
    if in_repository:
        git(root, "init", "-q")
    assert chosen(root) == {"a/b/c.py"}


def test_a_tracked_file_goes_though_it_is_ignored_from_any_way_into_the_repository(tmp_path, monkeypatch):
    root = repository(tmp_path / "code", {".gitignore": "data/\n", "src/data/load.py": "", "src/a.py": ""})
    git(root, "worktree", "add", "-q", tmp_path / "second")
    other = repository(tmp_path / "other", {"x": ""})
    (tmp_path / "link").symlink_to(root / "src")
    write(root, {"src/data/shard": "", "src/new.py": "", "src/mine.swp": ""})
    write(Path.home(), {".gitconfig": "[core]\nexcludesFile = ~/skip\n", "skip": "*.swp\n"})
    monkeypatch.setenv("GIT_DIR", str(other / ".git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(other / ".git/index"))
    assert chosen(root) == {".gitignore", "src/data/load.py", "src/a.py", "src/new.py"}
    assert chosen(root / "src") == chosen(tmp_path / "link") == {"data/load.py", "a.py", "new.py"}
    assert chosen(tmp_path / "second") == {".gitignore", "src/data/load.py", "src/a.py"}
    assert chosen(root / "src/data") == {"load.py", "shard"}  # itself ignored, but chosen by name


def test_submodules_and_nested_repositories_answer_for_themselves(tmp_path):
    library = repository(tmp_path / "library", {".gitignore": "*.bin\n", "table.bin": ""})
    root = repository(tmp_path / "code", {".gitignore": "*.txt\nscratch/\n"})
    for name in ("used", "unused"):
        git(root, "submodule", "add", "-q", library, f"third/{name}")
    git(root, "submodule", "deinit", "-f", "third/unused")
    write(root, {"third/used/built.bin": "", "third/used/new.txt": ""})
    repository(root / "nested", {"a.txt": ""})
    repository(root / "scratch", {"a.py": ""})
    tree = tree_of(root)
    used = {f"third/used/{name}" for name in (".gitignore", "table.bin", "new.txt")}
    assert set(tree.sizes) == {".gitignore", ".gitmodules", "nested/a.txt", *used}
    assert tree.withheld == {"third/unused": Reason.EMPTY_SUBMODULE}
    assert "library/table.bin" in chosen(tmp_path, include=("library/",))


def test_every_tracked_file_that_stays_home_is_named_with_why(tmp_path):
    reasons = {
        "gone.py": Reason.DELETED,
        "far/a.py": Reason.SPARSE,
        "docs/a.py": Reason.EXCLUDED,
        "notes.md": Reason.NOT_INCLUDED,
        ".ssh/config": Reason.CREDENTIAL,
        "lib/__pycache__/a.pyc": Reason.BYTECODE,
        "env/pyvenv.cfg": Reason.ENVIRONMENT,
    }
    root = repository(tmp_path / "code", dict.fromkeys([*reasons, "train.py"], ""))
    git(root, "sparse-checkout", "set", "--no-cone", "/*", "!/far/")
    (root / "gone.py").unlink()
    tree = tree_of(root, include=("*.py",), exclude=("docs/",))
    assert (set(tree.sizes), tree.withheld) == ({"train.py"}, reasons)
    for path, reason in reasons.items():
        assert f"Tracked by git but not sent ({reason.value}): {path}" in notes(tree)


def test_many_files_are_counted_by_folder_and_the_preview_names_each(tmp_path):
    root = repository(tmp_path / "code", {f"docs/api/{n}.md": "" for n in range(50)} | {"a.md": "", "b": ""})
    tree = tree_of(root, exclude=("*.md",))
    assert notes(tree)[0].endswith(": a.md, 50 in docs/api/ (--dry-run names each)")
    assert len(every_note(tree)) == 51


def test_the_recipe_brings_back_what_git_ignores(tmp_path):
    root = repository(tmp_path / "code", {".gitignore": "*.bin\ncache/\n"})
    write(root, dict.fromkeys(["weights/a.bin", "cache/b.bin", "cache/deep/c"], ""))
    assert chosen(root, exclude=("!*.bin",)) == {".gitignore", "weights/a.bin"}
    assert chosen(root, exclude=("!cache/",)) == {".gitignore", "cache/b.bin", "cache/deep/c"}


@pytest.mark.parametrize("trouble", ["not start", "dubious ownership", "index file"])
def test_when_git_cannot_answer_its_rules_apply_and_the_deploy_says_so(tmp_path, monkeypatch, trouble):
    root = repository(tmp_path / "code", {".gitignore": "*.log\n", "src/a.py": "", "src/b.log": ""})
    if trouble == "not start":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif trouble == "index file":
        write(root, {".git/index": "cut"})
    elif os.getuid() == 0:
        shutil.chown(root, 12345)
    else:
        pytest.skip("only root can give a folder away")
    tree = tree_of(root / "src")
    assert set(tree.sizes) == {"a.py"}
    assert trouble in notes(tree)[0]


def test_a_link_to_what_is_not_sent_is_named(project):
    write(project, {".gitignore": "data/\n", "data/shard": ""})
    loose = {"up": "../elsewhere", "full": str(project / "lib"), "round": "../project/lib", "big": "data"}
    for name, target in (loose | {"fine": "lib", "lib/fine": "../train.py", "lib/top": ".."}).items():
        (project / name).symlink_to(target)
    tree = tree_of(project)
    assert tree.loose_links == loose
    assert any("up leads to ../elsewhere" in note for note in notes(tree))


@pytest.mark.parametrize("place", ["exclude", "include", "plain folder", "repository"])
def test_long_lists_and_hard_patterns_take_a_moment(tmp_path, place):
    names = [
        "a" * 200,
        "a" * 40 + "b",
        "d/" * 40 + "x",
        *(f"data/{number}.txt" for number in range(0, 80_000, 200)),
    ]
    root = write(tmp_path / "code", dict.fromkeys(names, ""))
    lines = ("*a" * 30 + "*b", *(f"data/{number}.txt" for number in range(40_000)))
    if place != "repository":  # there it is up to git
        lines += ("**/d/" * 15 + "y",)
    fitting = {"a" * 40 + "b", *(f"data/{number}.txt" for number in range(0, 40_000, 200))}
    if place == "repository":
        git(root, "init", "-q")
    began = time.process_time()
    if place == "include":
        assert chosen(root, include=lines) == fitting
    elif place == "exclude":
        assert chosen(root, exclude=lines) == set(names) - fitting
    else:
        assert chosen(write(root, {".gitignore": "\n".join(lines)})) == {".gitignore", *names} - fitting
    assert time.process_time() - began < 5


def test_too_many_wildcards_are_refused_by_a_stated_limit(project):
    with pytest.raises(BadInput, match="exclude has over 2000 patterns with wildcards"):
        chosen(project, exclude=tuple(f"*.{number}" for number in range(40_000)))
    for broken in ("a\\", "[z-a]"):
        with pytest.raises(BadInput, match="is not a pattern"):
            chosen(project, exclude=(broken,))
