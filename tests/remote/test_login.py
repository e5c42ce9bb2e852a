"""Commands and runs get the environment that the user would have in a shell on the worker."""

import asyncio
import subprocess
from pathlib import Path

import pytest

from tests.remote.support import alive, find, notes, printed, running, write
from tests.remote.test_worker import result
from tests.support.helpers import eventually, need
from tpu_tui.remote.deploys.recipes import Recipe

pytestmark = pytest.mark.slow

UBUNTUS_GUARD = "case $- in *i*) ;; *) return;; esac\n"
INSTALL = (
    "mkdir -p ~/.local/bin; printf '#!/usr/bin/env bash\\necho tool\\n' >~/.local/bin/tool; "
    "chmod +x ~/.local/bin/tool"
)


@pytest.fixture
def single(sim, openssh):
    openssh.add_to(sim, "single", openssh.ports[:1])
    return find("single")


def shell_says(command, **env):
    return result(f"""
        import subprocess
        from worker import login
        login.RC_SECONDS = float(os.environ.get("RC_SECONDS", 60))
        process = login.shell({command!r}, "", {env!r}, {{}}, stdout=subprocess.PIPE)
        print(json.dumps(process.stdout.read().decode()))
    """)


async def test_the_first_run_and_later_commands_see_what_setup_changed(openssh, single, bench, project, log):
    write(openssh.home(0), {".bashrc": UBUNTUS_GUARD})
    setup = f"{INSTALL}; tool; echo 'export A=rc' >>~/.bashrc; echo 'export B=profile' >>~/.profile"
    recipe = Recipe(source=project, setup=setup, run='echo "$(tool) $A $B"')
    assert (await bench.deploy(single, recipe, log=log)).ok
    await bench.follow(single, log, forever=False)
    await bench.run(single, recipe.run, log=log)
    assert printed(log) == ["tool", "tool rc profile", "tool rc profile"]


async def test_the_run_starts_from_a_new_login_as_a_new_group_needs(single, bench, project, log):
    recipe = Recipe(source=project, setup="echo $SSH_CONNECTION", run="echo $SSH_CONNECTION")
    assert (await bench.deploy(single, recipe, log=log)).ok
    await bench.follow(single, log, forever=False)
    setup, run = printed(log)
    assert setup != run


async def test_a_kept_connection_catches_up_and_spares_a_command_under_way(openssh, single, bench, log):
    home = openssh.home(0)
    async with running(bench.run(single, "echo up; until [ -e go ]; do sleep 0.05; done", log=log)) as slow:
        await eventually(lambda: printed(log))
        old_login = openssh.connections()
        await bench.run(single, "echo 'export A=new' >>~/.bashrc", log=log)
        await bench.run(single, "echo x >>ran; echo $A", log=log)
        (home / "go").touch()
        assert await slow == {0: 0}
    assert (printed(log), (home / "ran").read_text()) == (["up", "new"], "x\n")
    await eventually(lambda: not any(alive(process.pid) for process in old_login))


@pytest.mark.parametrize(
    "rc",
    [
        "echo hello; echo oops >&2; cd /; set -eu; alias env=false; trap 'sleep 600' EXIT",
        "if then fi (",
        "exit 3",
        "exec sh",
        "read answer",
        "PATH=/nowhere",
        "sleep 600 &",
    ],
)
@pytest.mark.parametrize(("broken", "sound"), [(".bashrc", ".profile"), (".profile", ".bashrc")])
def test_a_chatty_or_broken_rc_file_harms_nothing(rc, broken, sound):
    write(Path.home(), {broken: f"{rc}\n", sound: "export A='two\nlines'\n"})
    assert shell_says('echo "$A" | cat; pwd') == f"two\nlines\n{Path.home()}\n"


def test_an_rc_file_that_never_ends_is_given_up(monkeypatch):
    monkeypatch.setenv("RC_SECONDS", "0.3")
    write(Path.home(), {".bashrc": "sleep 600\n"})
    assert shell_says("echo fine") == "fine\n"


@pytest.mark.parametrize("where", ["prelude", "command", "script"])
async def test_micromamba_activates_through_the_hook_in_bashrc(openssh, single, bench, project, log, where):
    home, activate = openssh.home(0), "micromamba activate env"
    write(home, {".bashrc": UBUNTUS_GUARD, "mm/envs/env/conda-meta/history": ""})
    write(home, {"mm/envs/env/bin/python": "#!/bin/sh\necho its own\n"})
    (home / "mm/envs/env/bin/python").chmod(0o755)
    init = [need("micromamba"), "shell", "init", "--shell=bash", f"--root-prefix={home}/mm"]
    subprocess.run(init, env={"HOME": str(home)}, check=True, capture_output=True)
    write(project, {"train.sh": f"set -e\n{activate}\npython\n"})
    command = {"prelude": "python", "command": f"{activate} && python", "script": "bash train.sh"}[where]
    recipe = Recipe(source=project, setup=command, run=command, prelude=activate * (where == "prelude"))
    assert (await bench.deploy(single, recipe, log=log)).ok
    await bench.follow(single, log, forever=False)
    await bench.run(single, f"{activate}; python", log=log)
    assert printed(log) == ["its own"] * 3


async def test_a_run_has_the_hook_that_its_setup_installed(single, bench, project, log):
    setup = """echo 'conda() { export ACTIVE=$2; }' >>~/.bashrc"""
    recipe = Recipe(source=project, setup=setup, run="conda activate flax && echo $ACTIVE")
    assert (await bench.deploy(single, recipe, log=log)).ok
    await bench.follow(single, log, forever=False)
    assert printed(log) == ["flax"]


@pytest.mark.parametrize("rc", [".bashrc", ".profile"])
def test_any_function_works_with_the_unexported_variables_that_it_uses(rc):
    hook = """
        shopt -s extglob; _root=/opt; _kinds=(a b); CHOSEN=rc; unused=1
        workon() { case $1 in x|@(y|z)) export AT="$_root/$1 ${_kinds[1]} $CHOSEN";; esac; }
        module() { eval "$(echo export LOADED=$2)"; }
    """
    write(Path.home(), {rc: hook, "job.sh": "module load cuda; echo $LOADED; type -t workon"})
    said = shell_says('workon x; echo "$AT$unused"; bash job.sh', CHOSEN="mine")
    assert said == "/opt/x b mine\ncuda\n"


def test_functions_change_nothing_else_about_a_command():
    command = "cd /; ls -d /; absent; echo $BASH_ENV $OWN; shopt extglob; ls /dev/fd/; set -o"
    write(Path.home(), {"own.sh": "OWN=read"})
    plain = [shell_says(command), shell_says(command, BASH_ENV="own.sh")]
    wrappers = "cd() { echo no; }; ls() { echo no; }; command_not_found_handle() { echo no; }"
    big = f"big() {{ : {'x' * 200_000}; }}"
    write(Path.home(), {".bashrc": f"{wrappers}\n{big}\n"})
    assert [shell_says(command), shell_says(command, BASH_ENV="own.sh")] == plain
    assert "own.sh read" in plain[1]
    assert shell_says("big && echo defined") == "defined\n"


def test_a_chosen_path_keeps_bash_and_beats_the_rc_files():
    write(Path.home(), {".bashrc": "export A=rc PATH=/from/rc:$PATH\n"})
    assert (
        shell_says(f"{INSTALL}; tool; echo $A ${{PATH%%:*}}", PATH="/opt/x", A="mine")
        == "tool\nmine /opt/x\n"
    )
    assert shell_says("echo $PATH", PATH="/usr/bin:/bin") == "/usr/bin:/bin\n"
    assert shell_says("echo $PATH", PATH="$HOME/x:$PATH").startswith(f"{Path.home()}/x:/from/rc:")


@pytest.mark.parametrize("rc", ["head -c 3000000 /dev/zero | tr '\\0' x", "tr '\\0' x </dev/zero"])
async def test_a_login_that_floods_its_output_is_refused(openssh, single, bench, log, rc):
    write(openssh.home(0), {".sshrc": rc})
    async with asyncio.timeout(25):  # less than any timeout of ours
        assert await bench.run(single, "true", log=log) == {0: None}
    assert any(".bashrc" in note for note in notes(log))
