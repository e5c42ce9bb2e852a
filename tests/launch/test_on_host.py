"""`--on HOST`, through real OpenSSH, between two separate homes."""

import json
import os
import pty
import re
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.launch.support import NEW, counted, go, starts
from tests.remote.support import write
from tests.support.helpers import TPU_TUI, need, run_cli, until
from tests.support.openssh import OpenSsh
from tests.support.scenes import session
from tpu_tui.errors import BadInput
from tpu_tui.ops.hosting.channel import checked_host
from tpu_tui.storage import config_file

SECRET = "hunter2-hunter2"


def program(path, script):
    write(path.parent, {path.name: f"#!/bin/sh\n{script}\n"})
    path.chmod(0o755)


@pytest.fixture
def box(brisk, tmp_path, monkeypatch):
    """The home of the host `box`. Only it has a Google login, and only this machine has a project."""
    with OpenSsh(tmp_path / "box", workers=1) as server:
        home = server.home(0)
        (tmp_path / "ssh_config").write_text(
            f"Host box\nHostName 127.0.0.1\nPort {server.ports[0]}\nIdentityFile {server.key}\n"
            f"UserKnownHostsFile {tmp_path}/known\nStrictHostKeyChecking accept-new\nBatchMode yes\n"
        )
        # ssh finds its own config by the password file, whatever HOME is.
        ssh = f'{need("ssh")} -F {tmp_path}/ssh_config "$@"'
        program(tmp_path / "bin/ssh", f'echo "$@" >> {tmp_path}/ssh_lines\nexec {ssh}')
        own = ("HOME", "PATH", "CLOUDSDK_CONFIG", "CLOUDSDK_CORE_PROJECT", "PYTEST_CURRENT_TEST")
        variables = {name: value for name, value in os.environ.items() if name not in own}
        if "TPU_TUI_SSH_KEY" in variables:
            variables["TPU_TUI_SSH_KEY"] = str(home / "key")
        exports = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
        (home / ".sshrc").write_text("\n".join([*exports, "echo welcome to box", ""]))
        program(home / ".local/bin/tpu-tui", f'exec {shlex.join(TPU_TUI)} "$@"')
        monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
        monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU", "http://127.0.0.1:9/")
        monkeypatch.delenv("CLOUDSDK_AUTH_ACCESS_TOKEN")
        yield home


def holding(root, text):
    """The modes of the files that hold it. A running job's files come and go."""
    modes = set()
    for path in (Path(folder, name) for folder, _, names in os.walk(root) for name in names):
        with suppress(FileNotFoundError):
            if path.is_file() and text.encode() in path.read_bytes():
                modes.add(path.stat().st_mode & 0o777)
    return modes


def test_a_launch_is_seen_through_by_the_host(ssh_sim, box, tmp_path, monkeypatch):
    monkeypatch.setenv("API_TOKEN", SECRET)
    write(Path.cwd(), {"vars.env": "FROM_FILE=file\n"})
    run = counted('mkdir out; echo "$(cat code.txt) ${#API_TOKEN} $FROM_FILE $LR" > out/result')
    flags = [*NEW, run, "--secret=API_TOKEN", "--env-file=vars.env", "--each=LR=3", "--pull=out"]
    started = run_cli("launch", "pod", *flags, "--when-done=delete", "--on=box", "--yes", "--detach")
    job = started.stdout.strip()
    results = box / f"tpu-tui-results/pod-0-{job}"
    assert f"Results go to {results} on box" in started.stderr
    assert (f"Source: {Path.cwd()}" in started.stderr, SECRET in started.stderr) == (True, False)
    Path("code.txt").write_text("edited later\n")
    until(lambda: starts("pod-0"))
    assert session().jobs.all() == []

    listed = json.loads(run_cli("jobs", "--format=json", "--on", "box").stdout)
    assert [(each["id"], each["status"]) for each in listed if each["action"] == "launch"] == [
        (job, "running")
    ]
    assert not holding(Path.home(), SECRET)
    assert SECRET not in (tmp_path / "ssh_lines").read_text()
    assert holding(box, SECRET) == {0o600}

    (row,) = json.loads(run_cli("status", "--format=json", "--on=box").stdout)
    assert (row["name"], row["run"], row["watched"]) == ("pod-0", "running", True)

    pipe = subprocess.PIPE
    with subprocess.Popen([*TPU_TUI, "--on=box", "logs", "pod-0", "-f"], stdout=pipe) as following:
        assert following.stdout.readline() == b"[0] training\n"
        assert handovers(box)
        following.kill()
    until(lambda: not handovers(box))

    go()
    run_cli("jobs", "follow", job, "--on=box")
    assert [path.read_text() for path in results.rglob("result")] == ["one 15 file 3\n"]
    assert ssh_sim.nodes() == []
    events = [each["event"] for each in json.loads(run_cli("history", "--format=json", "--on=box").stdout)]
    assert {"created", "deployed", "run_finished", "deleted"} <= set(events)


def test_in_the_foreground_it_prints_the_log_and_gives_the_outcome(ssh_sim, box):
    launch = ["launch", "pod", *NEW, "--run=cat code.txt; false", "--on=box"]
    assert run_cli(*launch, "--dry-run").stdout.count("tpu-vm create pod") == 1
    assert not ssh_sim.events
    done = run_cli(*launch, "--yes", code=1)
    assert ("[0] one" in done.stdout, "welcome" in done.stdout) == (True, False)


def test_files_that_flags_and_presets_name_are_read_here(ssh_sim, box):
    write(box, {"s.sh": "echo on the host\n"})
    write(Path.cwd(), {"s.sh": "echo typed here\n"})
    write(Path.home(), {"notes": "from my home"})
    preset = '[presets.mine]\nmetadata_from_file = { notes = "~/notes" }\n'
    write(config_file().parent, {config_file().name: preset})
    launch = ["launch", "pod", *NEW, "--run=true", "--on=box", "--dry-run"]
    assert "echo typed here" in run_cli(*launch, "--metadata-from-file=startup-script=s.sh").stdout
    assert "from my home" in run_cli(*launch, "--preset=mine").stdout
    write(box, {"only-there": ""})
    assert "Cannot read only-there" in run_cli(*launch, "--metadata-from-file=k=only-there", code=2).stderr


def handovers(home):
    found = []
    for process in psutil.process_iter(["cmdline", "environ"]):
        words, variables = process.info["cmdline"] or (), process.info["environ"] or {}
        if "handover" in words and variables.get("HOME") == str(home):
            found.append(process)
    return found


def test_nothing_is_created_unless_the_host_is_fit_and_the_user_agrees(ssh_sim, box):
    def refusal(*flags, code=1):
        return run_cli("launch", "pod", *NEW, "--run=true", "--on=box", *flags, code=code).stderr

    assert "Add --yes" in refusal(code=2)
    assert "read-only" in refusal("--yes", "--read-only")
    with (box / ".sshrc").open("a") as login:
        login.write("unset CLOUDSDK_AUTH_ACCESS_TOKEN\n")
    assert re.search(r"On box: .*auth.* login.*is on box, not here", refusal("--yes"), re.DOTALL)
    program(box / ".local/bin/tpu-tui", "echo \"Error: No such command '$1'.\" >&2; exit 2")
    assert "tpu-tui on box is too old" in refusal("--yes")
    (box / ".local/bin/tpu-tui").unlink()
    assert "tpu-tui is not installed on box" in refusal("--yes")
    assert (ssh_sim.events, list(box.rglob("plan.json"))) == ([], [])


def test_a_host_that_would_not_see_the_teams_locks_launches_nothing(ssh_sim, box):
    run_cli("config", "set", "team_bucket", "gs://lab")
    said = run_cli("launch", "pod", *NEW, "--run=true", "--on=box", "--yes", code=1).stderr
    assert ("Run there: tpu-tui team setup gs://lab" in said, ssh_sim.nodes()) == (True, [])


def test_the_app_of_the_host_opens_on_this_terminal(ssh_sim, box):
    ssh_sim.add_node("far-away")
    screen, terminal = pty.openpty()
    with subprocess.Popen([*TPU_TUI, "--on", "box"], stdin=terminal, stdout=terminal, stderr=terminal) as app:
        os.close(terminal)
        drawn = b""
        while b"far-away" not in drawn:
            drawn += os.read(screen, 1 << 16)
        assert b"\x1b[?1049h" in drawn  # the app, and not the plain list
        assert b"on box" in drawn
        os.write(screen, b"q")
        with pytest.raises(OSError, match="Input/output"):
            while os.read(screen, 1 << 16):
                pass
            raise OSError("Input/output ended")  # as macOS reports it
    os.close(screen)
    assert app.returncode == 0


def test_a_host_is_only_a_name(ssh_sim):
    for host in ("box", "ada@box.example.com", "ada@lab@10.0.0.1", "::1", "ssh://ada@box:2222"):
        assert checked_host(host) == host
    for host in ("", "-V", "ada@-V", "box two", "box;true", "$(true)", "box\n", "a`b`@box"):
        with pytest.raises(BadInput):
            checked_host(host)
    ssh_sim.add_node("pod")
    assert "does not take --on" in run_cli("--on=box", "delete", "pod", "--yes", code=2).stderr
    assert "not an SSH host" in run_cli("status", "--on=", code=2).stderr
    assert len(ssh_sim.nodes()) == 1
