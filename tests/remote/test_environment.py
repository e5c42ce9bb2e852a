"""Variables, secrets and the prelude."""

import asyncio
import os
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.remote.support import find, listing, printed, redeploy, status_when, write
from tests.support.helpers import run_cli, until
from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.remote.deploys.preview import recipe_lines
from tpu_tui.remote.deploys.recipes import Recipe, choose_recipe, look_up, looks_secret, masked
from tpu_tui.remote.deploys.store import DeployStore, last_deploy
from tpu_tui.remote.worker.files import inflate
from tpu_tui.settings import load_settings

SAMPLES = Path(__file__).parent / "samples"
NAMES = ("DECLARED", "HF_TOKEN", "FROM_FILE", "IN_RECIPE")
# Backwards, so that what proves their arrival is no copy of them.
REPORT = (
    "python3 -c 'import os, sys; print(*(os.environ[n][::-1] for n in sys.argv[1:]))' "
    f"{' '.join(NAMES)} >~/got; sleep 600"
)


def recipe_of(folder, text):
    return choose_recipe(source=write(folder, {"tpu-tui.toml": f"[recipes.a]\n{text}"}))


def holding(canary, root):
    found = []
    for path in (Path(folder, name) for folder, _, names in os.walk(root) for name in names):
        with suppress(FileNotFoundError):  # a run's supervisor renames its drafts
            data = path.read_bytes() if path.is_file() else b""
            if canary.encode() in (
                b"".join(inflate([data])) if path.parent.name == "code" and not path.suffix else data
            ):
                found.append(path)
    return found


def command_lines():
    lines = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            lines += process.cmdline()
    return " ".join(lines)


async def test_secrets_reach_the_run_and_one_private_file(
    ssh_sim, pair, bench, project, tmp_path, monkeypatch
):
    canary = f"canary-{tmp_path.stat().st_ino}"
    write(project, {"vars.txt": f"FROM_FILE={canary}-2\n"})
    recipe_of(project, 'secrets = ["IN_RECIPE"]\nenv = { LR = "3e-4" }')
    for name in ("DECLARED", "HF_TOKEN", "IN_RECIPE"):
        monkeypatch.setenv(name, f"{canary}-{NAMES.index(name)}")
    flags = ["--secret=DECLARED", "--env=HF_TOKEN", "--env-file", project / "vars.txt", "--source", project]

    script = run_cli("deploy", "pod", *flags, "--run", REPORT, "--dry-run").stdout
    assert "LR=3e-4" in script
    assert "DECLARED" in script
    assert "vars.txt" not in script
    failed = run_cli("deploy", "pod", *flags, "--setup=false", code=1)
    done = run_cli("deploy", "pod", *flags, "--run", REPORT)
    expected = " ".join(f"{canary}-{number}"[::-1] for number in range(4)) + "\n"
    home = ssh_sim.worker_home("pod", 1)
    until(lambda: (home / "got").exists() and (home / "got").read_text() == expected)

    recipe = last_deploy(load_settings(), pair.ref)
    plan = "\n".join(recipe_lines(load_settings(), recipe))
    assert "LR=3e-4 HF_TOKEN=*** DECLARED=*** FROM_FILE=*** IN_RECIPE=***" in plan
    shown = [script, failed.stderr, done.stderr, plan, repr(recipe), str(recipe.to_json()), command_lines()]
    assert [text for text in shown if canary in text] == []
    [private] = set(holding(canary, tmp_path)) - {project / "vars.txt"}
    assert (private.parent.name, private.stat().st_mode & 0o777) == ("secrets", 0o600)

    # A recovery needs neither the shell nor the file.
    for name in ("DECLARED", "HF_TOKEN", "IN_RECIPE"):
        monkeypatch.delenv(name)
    for path in (project / "vars.txt", home / "got"):
        path.unlink()
    assert (await redeploy(bench, pair)).ok
    until(lambda: (home / "got").exists() and (home / "got").read_text() == expected)

    assert (await bench.deploy(pair, Recipe("a", run="true"))).ok
    assert holding(canary, tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--env=ABSENT"], "ABSENT is not set"),
        (["--secret=ABSENT", "--secret=GONE"], "ABSENT, GONE are not set"),
        (["--secret=A=hunter2hunter2"], "A comes with a value"),
        (["--env-file=absent.env"], "Cannot read"),
        (["--secret=MINE", "--run=login hunter2hunter2"], "holds the value of the secret MINE"),
    ],
)
def test_a_missing_variable_is_refused_before_any_tpu_is_sought(sim, monkeypatch, flags, complaint):
    monkeypatch.setenv("MINE", "hunter2hunter2")
    refusal = run_cli("deploy", "no-such-tpu", *flags, code=2).stderr
    assert complaint in refusal
    assert "hunter2" not in refusal


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_env_file_reads_as_people_write_it(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("SHELLS", "mine")
    text = "# note\n\nexport A = 1 # why\nB='x ${A}'\nC=\"é\n${A}${NO:-2}\"\nSHELLS\nD=\nE=a=b#c\nF=file"
    (tmp_path / "vars").write_text(text, encoding, newline="\r\n")
    found = look_up(Recipe(env_file=(tmp_path / "vars",), env={"F": "the recipe's"}))
    assert found == {"A": "1", "B": "x ${A}", "C": "é\n12", "SHELLS": "mine", "D": "", "E": "a=b#c"}


@pytest.mark.parametrize("line", ["A hunter2", "A='hunter2", "hunter2", "1A=hunter2", "A=hunter2${ABSENT}"])
def test_a_bad_line_is_named_and_not_quoted(tmp_path, line):
    with pytest.raises(BadInput, match="line 3") as refusal:
        look_up(Recipe(env_file=(write(tmp_path, {"vars": f"OK=1\n\n{line}\n"}) / "vars",)))
    assert "hunter2" not in str(refusal.value)


def test_a_bad_env_table_is_not_quoted(project):
    with pytest.raises(BadInput, match="STEPS is not text") as refusal:
        recipe_of(project, 'env = { HF_TOKEN = "hunter2", STEPS = 5 }')
    assert "hunter2" not in str(refusal.value)


def test_names_that_look_like_secrets():
    secret = ["HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "github_pat", "TOKEN2"]
    plain = ["TOKENIZERS_PARALLELISM", "MAX_TOKENS", "PATH", "LIBTPU_INIT_ARGS", "MONKEY", "AUTHOR"]
    assert [name for name in secret + plain if looks_secret(name, "x")] == secret
    assert looks_secret("DATABASE", "postgres://me:pw@db/x")
    assert not looks_secret("DATA", "https://db:8080/x@y")


@given(st.text("az09/+_.-=", min_size=1, max_size=30), st.sampled_from(["{}", "'{}'", '"{}"']))
def test_a_command_is_shown_without_what_it_gives_to_a_secret_name(value, quoting):
    given_as = quoting.format(value)
    command = f"HF_TOKEN={given_as} x --api-key={given_as} --lr=1 --token=$T"
    assert masked(command) == "HF_TOKEN=*** x --api-key=*** --lr=1 --token=$T"


async def test_the_prelude_precedes_setup_the_run_and_commands(ssh_sim, pair, bench, project, log):
    recipe = recipe_of(
        project,
        """
        env = { VENV = "venv" }
        prelude = "source $VENV/activate"
        setup = ["mkdir -p venv # new", "cd venv", "echo x$ACTIVE >>~/set-up; echo export ACTIVE=1 >activate"]
        run = "echo $ACTIVE >~/ran"
        """,
    )
    for _ in range(2):
        assert (await bench.deploy(pair, recipe)).ok
    await status_when(bench, pair, "finished 2/2")
    home = ssh_sim.worker_home("pod", 0)
    assert [(home / name).read_text() for name in ("set-up", "ran")] == ["x\nx1\n", "1\n"]
    assert await bench.run(pair, "echo $ACTIVE $PWD", "0", log=log) == {0: 0}
    assert printed(log) == [f"1 {home}"]

    script = (await asyncio.to_thread(run_cli, "run", "pod", "--dry-run", "--", "echo $ACTIVE")).stdout
    command = shlex.split(script)[-1].removeprefix("--command=")
    pasted = subprocess.run(["bash", "-c", command], cwd=home, capture_output=True, text=True)
    assert pasted.stdout == "1\n"


async def test_every_item_of_a_setup_must_succeed(ssh_sim, pair, bench, project):
    recipe = recipe_of(project, 'dest = "d"\nsetup = ["touch a", "(exit 3)", "true || true", "touch b"]')
    assert "code 3" in (await bench.deploy(pair, recipe)).error.message
    assert {"a", "b"} & listing(ssh_sim.worker_home("pod", 0) / "d").keys() == {"a"}


@pytest.mark.parametrize(
    "text", ['plot = ["loss"]\nsetup = ["true", "true"]', 'prelude = "true"', 'env = { HF_TOKEN = "x" }']
)
async def test_a_recipe_is_read_back_as_it_was_deployed(pair, bench, project, text):
    recipe = recipe_of(project, text)
    assert (await bench.deploy(pair, recipe)).ok
    assert last_deploy(load_settings(), pair.ref) == recipe


def test_a_record_of_format_2_opens_only_with_its_secrets(pair):
    store = DeployStore(load_settings(), find().ref)
    shutil.copytree(SAMPLES / "deploy-2", store.folder)
    deploy = store.last()
    assert deploy.environment == {"STEPS": "100", "HF_TOKEN": "not-real", "WANDB": "nor-this"}
    assert (deploy.recipe.prelude, deploy.recipe.plot) == ("source venv/bin/activate", ("loss",))
    shutil.rmtree(store.folder / "secrets")
    with pytest.raises(TpuTuiError, match="Cannot read a deploy's secrets"):
        store.last()
