"""A setup outwaits apt's locks. Real apt-get and dpkg work on a scratch root, never on this machine's."""

import fcntl
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from tests.launch.support import NEW
from tests.remote.support import notes, printed, running, write
from tests.support.helpers import TPU_TUI, eventually, need
from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.deploys.phases import execute_setup
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.settings import load_settings

WAITING = "waiting for apt's lock, which another process holds"
INSTALL = "apt-get -qq install -y"


class Apt(ExitStack):
    def __init__(self, root):
        super().__init__()
        self.root, self.env = root, {"APT_CONFIG": str(root / "apt.conf")}
        config = f'Dir "{root}/"; Dir::State::status "{root}/var/lib/dpkg/status";'
        folders = ("var/lib/apt/lists/partial", "var/cache/apt/archives/partial", "etc/apt/apt.conf.d")
        write(root, {"apt.conf": config, "var/lib/dpkg/status": "", "etc/apt/sources.list": ""})
        for folder in (*folders, "etc/apt/preferences.d", "var/log/apt"):
            (root / folder).mkdir(parents=True)

    def hold(self, lock="lib/dpkg/lock-frontend"):
        fcntl.lockf(self.enter_context((self.root / "var" / lock).open("w")), fcntl.LOCK_EX)


@pytest.fixture
def apt(tmp_path):
    need("apt-get")
    with Apt(tmp_path / "apt") as scratch:
        yield scratch


@pytest.fixture
async def set_up(pair, bench, apt, log, tmp_path):
    pod = await bench.pod(pair)
    await pod.links[0].connect(60)

    def set_up(command, **changes):
        launch = {"command": command, "folder": str(tmp_path), "env": apt.env, "defaults": {}}
        return execute_setup(pod.links[0], log, replace(pod.settings, **changes), **launch)

    return set_up


@pytest.mark.parametrize(
    ("lock", "command"),
    [
        ("lib/dpkg/lock-frontend", f"echo once; {INSTALL}"),
        ("lib/apt/lists/lock", "echo once; apt-get -qq update; true"),
        ("cache/apt/archives/lock", "bash install.sh"),
    ],
)
async def test_a_setup_that_uses_apt_starts_once_the_lock_is_free(set_up, apt, log, lock, command):
    Path("install.sh").write_text(f"echo once\n{INSTALL}\n")
    apt.hold(lock)
    async with running(set_up(command)) as setup:
        await eventually(lambda: notes(log))
        assert (notes(log), printed(log)) == ([WAITING], [])
        apt.close()
        assert (await setup, printed(log)) == (0, ["once"])


@pytest.mark.parametrize(
    "inner", [INSTALL, "dpkg --admindir=apt/var/lib/dpkg --log=log --force-not-root --configure -a"]
)
async def test_one_that_is_turned_away_deep_in_a_script_runs_again(set_up, apt, log, inner):
    write(Path.cwd(), {"outer.sh": "bash inner.sh", "inner.sh": inner})
    apt.hold()
    async with running(set_up("bash outer.sh && echo installed")) as setup:
        await eventually(lambda: WAITING in notes(log))
        apt.close()
        assert (await setup, printed(log)[-1]) == (0, "installed")


@pytest.mark.parametrize(
    ("command", "code"),
    [("echo pip install adapt", 0), ("exit 3", 3), ("echo systemctl stop unattended-upgrades; echo apt", 0)],
)
async def test_a_setup_that_does_not_need_the_lock_is_not_kept_waiting(set_up, apt, log, command, code):
    apt.hold()
    assert (await set_up(command), notes(log)) == (code, [])


async def test_apts_refusal_is_seen_with_a_log_that_keeps_nothing_as_a_jobs_does(pair, bench, tmp_path):
    link, printed = (await bench.pod(pair)).links[0], []
    await link.connect(60)
    command = "[ -e tried ] || { touch tried; echo 'E: Could not get lock /mine'; seq 3; exit 100; }"
    launch = {"command": command, "folder": str(tmp_path), "env": {}, "defaults": {}}
    log = LogBuffer(1, keep_file=False, on_lines=printed.extend)
    assert await execute_setup(link, log, load_settings(), **launch) == 0
    assert any("will run again" in line.text for line in printed)


async def test_the_wait_and_the_tries_have_a_bound(set_up, apt, log):
    assert await set_up("echo 'E: Could not get lock /mine'; exit 100") == 100
    assert len(printed(log)) == 4
    apt.hold()
    with pytest.raises(TpuTuiError, match=r"apt's lock is still held after 0\.2s"):
        await set_up(INSTALL, wait_timeout=0.2)


@pytest.mark.parametrize("command", [["deploy", "old"], ["launch", "pod", *NEW]], ids=["deploy", "launch"])
def test_a_deploy_and_a_launch_say_that_they_wait(ssh_sim, apt, project, monkeypatch, command):
    monkeypatch.setenv("TPU_TUI_SETTLE_TIME", "0")
    monkeypatch.setenv("TPU_TUI_BABYSIT_INTERVAL", "0.1")
    ssh_sim.add_node("old")
    apt.hold()
    flags = [f"--setup={INSTALL}", "--run=true", f"--env=APT_CONFIG={apt.env['APT_CONFIG']}", "--yes"]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*TPU_TUI, *command, *flags], cwd=project, text=True, **streams) as process:
        assert any(WAITING in line for line in process.stdout)
        apt.close()
        rest = process.stdout.read()
    assert process.returncode == 0, rest
