"""A run whose command leaves the work to other processes, and what a worker says of a run."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.remote.support import agents, alive, find, pids_in, status_when, workbench, write
from tests.remote.test_worker import IN_A_CONTAINER, result, script
from tests.support.helpers import eventually, need, until
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.runs import worker_run
from tpu_tui.remote.status import RunStatus, verdict
from tpu_tui.remote.worker import processes
from tpu_tui.remote.worker.members import _HANDOVER_SECONDS
from tpu_tui.remote.worker.state import boot_id
from tpu_tui.remote.worker.supervisor import LOOK_SECONDS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands a process its orphans")

# It holds the chip until there is a file `told`. If it is `late`, it first waits for one called `take`.
TRAIN = """
import os, signal, sys, time
def wait_for(name):
    while not os.path.exists(os.path.join(sys.path[0], name)):
        time.sleep(0.02)
def save(*_):
    open("saving", "w").close()
    wait_for("save")
    print("saved", flush=True)
    open("saved", "w").close()
    os._exit(0)
if "late" in sys.argv:
    wait_for("take")
if "saves" in sys.argv:
    signal.signal(signal.SIGTERM, save)
chip = open(os.path.join(sys.path[0], "chip"))
with open(os.path.join(sys.path[0], "pid"), "a") as file:
    print(os.getpid(), file=file)
wait_for("told")
if "raises" in sys.argv:
    raise ValueError("bad shape")
if "segfaults" in sys.argv:
    os.kill(os.getpid(), signal.SIGSEGV)
"""
TRACEBACK = "Traceback (most recent call last):"
RAISED = "ValueError: bad shape"
ONCE_LEFT = "until grep -q 0 $TPU_TUI_START/exit; do sleep 0.02; done"  # behind, by a command that succeeded


@pytest.fixture(autouse=True)
def home(monkeypatch):
    programs = {
        "train": f"#!{sys.executable} -I\nimport sys; sys.path.insert(0, {str(Path.home())!r})\n{TRAIN}"
    }
    programs["crash"] = f"#!{sys.executable} -I\nraise ValueError('bad shape')\n"
    programs["docker"] = "#!/bin/sh\n"
    for program in write(Path.home() / "bin", programs).iterdir():
        program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.home() / 'bin'}:{os.environ['PATH']}")
    return write(Path.home(), {"chip": ""})


@pytest.fixture
def tmux(monkeypatch):
    """A server that was there before the run."""
    need("tmux")
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:  # a socket's path must be short
        monkeypatch.setenv("TMUX_TMPDIR", sockets)
        subprocess.run(["tmux", "new", "-d", "-s", "mine", "sleep 600"], check=True)
        yield
        subprocess.run(["tmux", "kill-server"])


@pytest.fixture
def outside(home):
    """Starts a trainer as a daemon would: it is no descendant of the run, and has none of its variables."""
    started = []

    def begin(*words, env=None, **options):
        started.append(subprocess.Popen(words or [home / "bin/train"], env=env or {}, **options))
        return started[-1]

    yield begin
    for process in started:
        if process.poll() is None:  # one that has changed its user does not die with its parent
            processes.send(processes.with_descendants({process.pid}, processes.table()), signal.SIGKILL)
        process.wait()


def start(command, late_seconds=300, busy_share=processes._BUSY_CPU, **terms):
    terms = {"settle": 1, "env": {}, "devices": ["~/chip"], **terms}
    result(f"""
        runs.supervisor.LATE_CHIPS_SECONDS = {late_seconds}
        processes._BUSY_CPU = {busy_share}
        runs.start("id", 0.2, command={command!r}, folder="", defaults={{}}, **{terms!r})
    """)


def look(boot=None):
    setting = f"os.environ['TPU_TUI_BOOT_ID'] = {boot!r}\n" if boot else ""
    return worker_run(0, result(f"{setting}print(json.dumps(reports.status(['~/chip'])))"))


def when(condition):
    return until(lambda: run if condition(run := look()) else None)


def end():
    return when(lambda run: run.state != "running")


def kill(grace=0.2):
    return result(f"print(json.dumps(runs.stop('killed', {grace})))")


def tell(name="told"):
    (Path.home() / name).touch()


def stored(name):
    (path,) = Path.home().glob(f".tpu-tui/runs/0*/{name}")
    return path


def wait_until_the_command_has_exited():
    until(lambda: stored("exit").read_text().strip())


def wait_until_it_is_known_for_a_launcher():
    """It is told from a driver by how long the chips are seen to outlast it."""
    until(lambda: json.loads(stored("facts.json").read_text()).get("outlived"))


def at_work():
    """The trainer's id, once the run is seen to hold the chip."""
    run = when(lambda run: run.used_chips and run.holders)
    assert (run.state, run.alive, run.strays) == ("running", True, ())
    return until(lambda: pids_in(Path.home() / "pid"))[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "state", "code", "cause"),
    [
        ("crash 2>&1 | tee log", "failed", 1, RAISED),
        ("cd . && crash 2>&1 | cat | tee log >/dev/null # quietly", "failed", 1, ""),
        ("set -x; sh -c 'exit 7' | tee log", "failed", 7, ""),
        ("crash | head", "failed", 1, RAISED),
        ("sh -c 'crash 2>&1 | tee log'", "ended", None, RAISED),
        ("crash | tee log; echo done; date", "ended", None, RAISED),
        ("crash 2>&1 | sed 's/^/[rank0]: /'; true", "ended", None, RAISED),
        ("crash & wait", "ended", None, RAISED),
        ("crash || true", "ended", None, RAISED),
        ("touch told; bash -c 'train segfaults; true'", "ended", None, "Segmentation fault"),
        ("bash -c 'trian; true'", "ended", None, "trian: command not found"),
        ("python3 bin/crash >log 2>&1; echo done", "ended", None, ""),
        ("A=1 timeout 5m python3 -c 'exit(3)'; echo done", "ended", None, "exited with code 3"),
        ("set -uC; (python3 -c 'exit(3)'); sh -c 'exit 4'; true", "ended", None, "exited with code 4"),
        ("python3 -c 'exit(3)'; test $? = 3", "ended", None, "exited with code 3"),
        ("grep python /dev/null; cp *.py out; echo done", "finished", 0, ""),
        ("python3 -c 'import absent' 2>/dev/null || echo installing", "finished", 0, ""),
        ("timeout 0.1 python3 -c 'while 1: pass'; echo done", "finished", 0, ""),
        ("yes | head -1", "finished", 0, ""),
        ("yes | read answer && echo next", "finished", 0, ""),
        ("python3 -c 'while 1: print(1)' | head -1", "finished", 0, ""),
        ("python3 -c 'while 1: print(1)' 2>&1 | head -1", "finished", 0, ""),
        ("false | cat; sleep 0.1 &", "finished", 0, ""),
        ("crash; seq 10", "finished", 0, ""),
        ("python3 -c 'class A: __del__ = lambda _: 1 / 0\na = A()'", "finished", 0, ""),
        ("cat <<END\nline\nEND", "finished", 0, ""),
        (f"nohup sh -c '{ONCE_LEFT}; exit 3' &", "failed", 3, ""),
        (f"nohup sh -c '{ONCE_LEFT}; exit 3' | tee out &", "failed", 3, ""),
        (f"nohup sh -c '{ONCE_LEFT}; kill -9 $$' &", "failed", 137, ""),
        ("sh -c 'sleep 0.3; kill $$' &", "finished", 0, ""),
        (f"sleep 600 & setsid -f sh -c '{ONCE_LEFT}; exec crash'", "failed", 1, RAISED),
        ("kill -9 $PPID; sleep 0.3; exit 4", "failed", 4, ""),
        ("kill -9 $PPID; sleep 0.3", "finished", 0, ""),
    ],
)
def test_the_verdict_is_the_works(command, state, code, cause):
    start(command)
    run = end()
    assert (run.state, run.code) == (state, code)
    assert cause in run.cause


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "state", "left"),
    [
        ("nohup train >out 2>&1 &", "finished", False),
        ("nohup train raises >out 2>&1 &", "failed", False),
        ("env -i setsid -f bin/train raises >/dev/null 2>&1", "failed", False),
        ("(train; touch uploaded) &", "finished", False),
        ("sleep 600 & train", "finished", True),
        ("(while echo chat; do sleep 0.1; done) & train &", "finished", True),
        ("(sleep 0.2; exit 9) & train &", "finished", False),
        ("sleep 600 & train raises &", "failed", True),
        ("(train raises 2>/dev/null; sleep 600) &", "ended", True),
    ],
)
def test_the_end_of_what_used_the_chips_is_the_runs_end(command, state, left):
    start(command)
    trainer = at_work()
    if not command.endswith("& train"):
        wait_until_it_is_known_for_a_launcher()
    tell()
    run = end()
    assert (run.state, run.alive, run.used_chips, alive(trainer)) == (state, left, True, False)
    assert kill() == left
    run = look()
    assert (run.state, run.alive, run.cut) == (state, False, False)


@pytest.mark.slow
def test_what_lets_go_of_the_chips_has_its_time_to_exit_however_long_ago_the_last_look_was(home):
    os.mkfifo(home / "told")  # looking for a file again and again would count as work
    start("(read 9<chip <told; exec sleep 600) &")
    when(lambda run: run.used_chips)
    (supervisor,) = agents(home)
    supervisor.suspend()
    time.sleep(1)  # all of its patience
    (home / "told").write_text("\n")
    when(lambda run: not run.holders)
    let_go = time.time()
    supervisor.resume()
    end()
    assert json.loads(stored("end.json").read_text())["at"] - let_go >= 1


def test_a_holder_is_found_although_its_open_was_told_before_it_had_a_descriptor(home, monkeypatch):
    watch = processes.ChipWatch([str(home / "chip")])
    with open(watch.alarms[0]):
        assert watch.holders() == set()
        with (home / "chip").open():
            with monkeypatch.context() as patch:
                patch.setattr(processes, "chip_holders", lambda patterns: {})
                assert watch.holders() == set()
            assert watch.holders() == {os.getpid()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "state", "cause"),
    [
        ("train raises >log 2>&1; echo done", "ended", RAISED),
        ("sh -c 'train raises 2>>$HOME/errors || true'", "ended", RAISED),
        ("train raises >log 2>&1", "failed", RAISED),
        ("python3 bin/crash >first 2>&1; sleep 0.1; train >second 2>&1; echo done", "finished", ""),
    ],
)
def test_a_crash_counts_wherever_the_output_went(command, state, cause):
    start(command, env={"SHAPE": "bad shape"}, secrets=["SHAPE"])
    at_work()
    tell()
    assert (end().state, look().cause) == (state, cause.replace("bad shape", "***"))


@pytest.mark.slow
def test_a_child_that_opens_the_chips_after_any_wait_is_still_the_run():
    start("train late &", late_seconds=0.5)
    assert (end().state, look().alive) == ("ended", True)
    tell("take")
    at_work()
    tell()
    assert end().state == "finished"


@pytest.mark.slow
def test_a_driver_ends_the_run_although_its_daemons_stay(home, monkeypatch):
    daemon = "setsid -f sh -c 'train; sleep 600'"
    other = write(home / "other", {"unused": ""})
    start(f"{daemon}; until [ -e told ]; do sleep 0.02; done")
    at_work()
    with monkeypatch.context() as patch:
        patch.setenv("HOME", str(other))
        start("sleep 600 &", devices=[])
        idle = when(lambda run: run.helper)
    assert verdict([RunStatus((look(), idle))]).state == "running"
    tell()
    status = RunStatus((end(), idle))
    assert (verdict([status]).state, status.summary) == ("finished", "finished 2/2")


@pytest.mark.slow
def test_what_is_busy_without_the_chips_is_no_helper():
    spin = "python3 -c 'import os\nwhile not os.path.exists(\"done\"): pass'"
    start(f"touch told; train; {spin} & sleep 0.5", busy_share=0.001)  # a crowded machine gives it little
    wait_until_the_command_has_exited()
    began = time.monotonic()
    while time.monotonic() - began < 4:
        time.sleep(1)
        run = look()
        assert (run.state, run.helper) == ("running", False)
    tell("done")
    assert end().state == "finished"


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    ["tmux new -d crash", "tmux neww -t mine: crash", "tmux -L own new -d crash", "tmux new -d; sleep 0.1"],
)
def test_tmux_keeps_the_exit_code_so_its_work_is_never_finished(tmux, command):
    start(command, late_seconds=1)
    assert end().state in ("ended", "failed")  # a pane that outlives its server passes its code to us


@pytest.mark.slow
def test_work_in_tmux_goes_on_and_can_be_killed_but_not_the_users_own_sessions(tmux):
    start("tmux new -d -s train train")
    subprocess.run(["tmux", "new", "-d", "-s", "later", "sleep 600"], check=True, cwd=Path.home())
    trainer = at_work()
    assert kill()
    assert (look().state, alive(trainer)) == ("killed", False)
    until(lambda: subprocess.check_output(["tmux", "ls", "-F", "#S"], text=True).split() == ["later", "mine"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "meanwhile"), [("docker run --rm -d image", "running"), ("true", "finished")]
)
def test_work_that_a_daemon_does_is_watched_until_the_chips_are_let_go(outside, command, meanwhile):
    start(command)
    wait_until_the_command_has_exited()
    when(lambda run: run.state == meanwhile)
    container = outside()
    at_work()
    tell()
    container.wait()
    assert (end().state, look().alive) == ("ended", False)


@pytest.mark.slow
def test_a_client_that_waits_for_its_container_has_its_exit_code(outside):
    start("docker run image; until [ -e exited ]; do sleep 0.02; done")
    until(lambda: list(Path.home().rglob("by-client")))
    container = outside()
    at_work()
    tell()
    container.wait()
    tell("exited")
    assert end().state == "finished"


@pytest.mark.slow
def test_kill_ends_what_was_handed_to_a_daemon(outside):
    start("docker run -d image")
    container = outside()
    at_work()
    assert kill(grace=60)
    assert (container.wait(), look().state) == (-signal.SIGTERM, "killed")


@pytest.mark.slow
@pytest.mark.parametrize("ours", [True, False])
def test_a_container_that_began_after_the_command_had_ended_is_never_killed(outside, home, ours):
    apart = ["unshare", "--pid", "--fork", "--kill-child", "--setuid=54321"]
    if os.getuid() or subprocess.run([*apart, "true"]).returncode:
        pytest.skip("only root can start a container as someone else")
    home.chmod(0o755)
    start("docker run -d image; until [ -e started ]; do sleep 0.02; done")
    if not ours:
        tell("started")
        wait_until_the_command_has_exited()
        time.sleep(_HANDOVER_SECONDS + 2 * LOOK_SECONDS)
    waits = "until [ -e take ]; do sleep 0.02; done; exec 9<chip; exec tail -f /dev/null"
    outside(*apart, "sh", "-c", f"sh -c '{waits}'; true", cwd=home, env={"PATH": os.defpath})
    tell("started")
    wait_until_the_command_has_exited()
    tell("take")
    when(lambda run: run.used_chips)
    kill()
    assert bool(look().holders) != ours


@pytest.mark.slow
@pytest.mark.parametrize("whose", ["there before", "typed later", "another run's", "another user's"])
def test_a_stray_is_named_and_is_never_adopted_or_killed(outside, home, whose):
    if whose == "there before":
        stray = outside()
        assert (when(lambda run: run.strays).state, look().strays[0].pid) == ("none", stray.pid)
    start("true" if whose == "typed later" else "docker run -d image", late_seconds=3)
    wait_until_the_command_has_exited()
    if whose == "another user's":
        if os.getuid():
            pytest.skip("only root can be someone else")
        home.chmod(0o755)
        stray = outside("/bin/sh", "-c", "exec sleep 600 <chip", cwd=home, user=54321)
    elif whose != "there before":
        typed = {"HOME": str(home), "SSH_CONNECTION": "127.0.0.1 1 127.0.0.1 22"}
        stray = outside(env=typed if whose == "typed later" else {"TPU_TUI_START": "/home/ann/run"})
    until(lambda: not agents(home))
    run = when(lambda run: run.strays)
    assert ([each.pid for each in run.strays], run.used_chips, run.alive) == ([stray.pid], False, False)
    assert (kill(), stray.poll()) == (False, None)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train; sleep 600", "train & exec sleep 600"], ids=["gone", "a zombie"])
def test_a_child_that_ends_during_a_look_is_no_stray(command):
    start(command)
    (child,) = when(lambda run: run.holders).holders
    report = result(f"""
        search = processes.chip_holders
        def search_and_pause(devices):
            found = search(devices)
            processes.end(lambda: {{{child.pid}}} & set(processes.table()), 5)
            return found
        processes.chip_holders = search_and_pause
        print(json.dumps(reports.status(["~/chip"])))
    """)
    assert (report["alive"], report["holders"]) == (True, [])


def kill_the_supervisor():
    (supervisor,) = until(lambda: agents(Path.home()))
    supervisor.kill()
    until(lambda: not alive(supervisor.pid))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "state"),
    [("train", "finished"), ("train raises | tee log", "failed"), ("nohup train &", "ended")],
)
def test_a_run_outlives_its_supervisors_and_keeps_its_verdict(command, state):
    start(command)
    trainer = at_work()
    if command.endswith("&"):
        wait_until_it_is_known_for_a_launcher()
    kill_the_supervisor()
    kill_the_supervisor()
    start(command)
    assert at_work() == trainer
    until(lambda: agents(Path.home()))
    tell()
    assert (end().state, pids_in(Path.home() / "pid")) == (state, [trainer])
    until(lambda: not agents(Path.home()))


@pytest.mark.slow
@pytest.mark.parametrize("standby_too", [False, True])
def test_kill_ends_all_of_a_run_whose_supervisor_was_killed(home, standby_too):
    start("setsid -f sh -c 'echo $$ >>pids; exec sleep 600'; env -i sleep 600 & echo $! $$ >>pids; train")
    at_work()
    pids = until(lambda: len(found := pids_in(home / "pids") + pids_in(home / "pid")) == 4 and found)
    if standby_too:
        (standby,) = (each for each in agents(home)[0].children() if "read over" in " ".join(each.cmdline()))
        standby.kill()
    kill_the_supervisor()
    assert (look().state, kill(), look().state) == ("running", True, "killed")
    assert not any(map(alive, pids))


async def test_a_pkill_for_python_or_the_script_finds_nothing_of_ours(openssh, pod, bench):
    await bench.deploy(pod, Recipe(run="echo $$ >~/pid; sleep 600; python train.py"))
    (shell,) = await eventually(lambda: pids_in(openssh.home(0) / "pid"))
    supervisor = psutil.Process(int(shell)).parent().parent()
    for process in (*agents(openssh.home(0)), *supervisor.children(recursive=True)):
        line = " ".join(process.cmdline()).replace(str(openssh.root), "")
        assert "python" not in line
        assert "train.py" not in line


@pytest.mark.slow
@pytest.mark.parametrize("saved", [True, False])
def test_a_stop_lets_the_work_save_and_says_when_it_cut_that_short(home, saved):
    start("train saves | tee log")
    at_work()
    with script("runs.stop('killed', 120)") as stopping:
        until((home / "saving").exists)
        began = time.monotonic()
        until(lambda: time.monotonic() - began > 0.5)  # past the grace that the run began with
        tell("save") if saved else kill()
        assert stopping.wait() == 0
    run = look()
    assert (run.state, run.cut, run.alive, (home / "saved").exists()) == ("killed", not saved, False, saved)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "state"), [("true", "finished"), ("false", "failed")])
def test_an_end_is_the_shutdowns_doing_only_if_the_worker_goes_down_soon_after(command, state):
    start(command, settle=2)
    assert end().state == state
    ended = json.loads(stored("end.json").read_text())["at"]
    assert look(boot="another").state == "lost" or time.time() - ended > 2
    until(lambda: look(boot="another").state == state)
    assert (look(boot="another").rebooted, time.time() - ended > 2) == (True, True)


@pytest.mark.slow
def test_the_worker_that_raised_first_is_blamed_although_it_exits_last(home, monkeypatch):
    abort = (
        "echo 'F0101 00:05:00.000000 1 client.h:80] Terminating process'; "
        "echo '*** Check failure stack trace: ***'; echo '    @ 0x7f00 (unknown)'; exit 134"
    )
    start(f"seq 50; crash; until [ -e told ]; do sleep 0.02; done; {abort}")
    waiting = replace(when(lambda run: run.cause == RAISED), worker=1)
    with monkeypatch.context() as patch:
        patch.setenv("HOME", str(write(home / "other", {"unused": ""})))
        start(f"crash; seq 50; {abort}")
        peer = end()
    assert "Terminating process" in peer.cause
    assert verdict([RunStatus((peer, waiting))]).detail == f"worker 1 raised an exception: {RAISED}"
    tell()
    aborted = replace(end(), worker=1)
    assert verdict([RunStatus((peer, aborted))]).detail == f"worker 1 exited with code 134: {RAISED}"


@pytest.mark.slow
def test_only_the_first_start_of_a_run_marks_its_beginning(home):
    times = []
    for attempt in (1, 2):
        tag = {"run": "r1", "attempt": attempt, "owner": "ann"}
        result(f"runs.start('s{attempt}', 1, tag={tag}, command='true', folder='', env={{}}, defaults={{}})")
        assert end().tag.attempt == attempt
        times.append((home / ".tpu-tui/began/r1").stat().st_mtime_ns)
    assert times[0] == times[1]


@pytest.mark.slow
def test_a_full_disk_is_named_by_the_run_that_filled_it_and_by_the_next_start(home):
    if not shutil.which("unshare") or subprocess.run([*IN_A_CONTAINER, "true"]).returncode:
        pytest.skip("this system does not allow a mount namespace")
    mount = f'mount -t tmpfs -o size=2m small {shlex.quote(str(home))} && exec "$@"'
    code = """
        import time
        start("yes")
        while (report := reports.status())["state"] == "running":
            time.sleep(0.02)
        try:
            runs.start("next", 1, command="true", folder="", env={}, defaults={})
        except runs.Problem as problem:
            print(json.dumps([report["state"], reports.status()["disk_full"], str(problem)]))
    """
    told = result(code, [*IN_A_CONTAINER, "sh", "-c", mount, "sh"])
    assert told == ["failed", True, "the disk is full, so the run cannot start"]


@pytest.mark.slow
@pytest.mark.parametrize("supervisor_dies", [False, True])
def test_a_secret_is_in_no_file_and_no_report(home, supervisor_dies):
    halves = 'printf %s "${KEY:0:7}"; sleep 0.2; echo "${KEY:7}"'
    command = f'train "$KEY"; set -x; A=$KEY; set +x; {halves}; env | grep ^PIN=; printf "on hf"; exit 1'
    start(command, env={"KEY": "hf_it's-s3cret", "PIN": "1234"}, secrets=["KEY", "PIN"])
    at_work()
    assert look().holders[0].command.endswith("train ***")
    if supervisor_dies:
        kill_the_supervisor()
    tell()
    end()
    until(lambda: not agents(home))  # the log's last bytes are held back until nothing can add to them
    assert stored("log").read_text().splitlines() == ["++ A='***'", "++ set +x", "***", "PIN=***", "on hf"]
    assert not [
        path for path in home.glob(".tpu-tui/runs/*/*") if path.is_file() and b"s3cret" in path.read_bytes()
    ]


@pytest.mark.slow
def test_times_are_by_our_clock_whatever_the_workers_says():
    run = worker_run(
        0, {"state": "failed", "run": "00000002-ab", "now": 5000, "started": 4000, "ended": 4900}
    )
    assert run.run == "ab"
    assert (time.time() - run.started, time.time() - run.ended) == pytest.approx((1000, 100), abs=5)


async def test_a_reboot_shows_even_on_a_run_that_had_ended(ssh_sim, pair, bench):
    async with workbench(settle_time=0) as settled_at_once:
        await settled_at_once.deploy(pair, Recipe(run="HF_TOKEN=hunter2 true"))
    first, second = (await status_when(bench, pair, "finished 2/2")).workers
    assert first.run == second.run != ""
    assert (first.command, first.rebooted) == ("HF_TOKEN=*** true", False)
    assert first.started <= first.ended <= time.time()

    ssh_sim.reboot("pod")
    await eventually(lambda: find().ready and find().workers != pair.workers)
    assert [run.rebooted for run in (await status_when(bench, find(), "finished 2/2")).workers] == [True] * 2
    await bench.deploy(find(), Recipe(run="true"))
    again = (await bench.status(find())).workers[0]
    assert (again.rebooted, again.run == first.run) == (False, False)


@pytest.mark.slow
@pytest.mark.parametrize(("log", "state"), [("", "finished"), (f"{TRACEBACK}\n{RAISED}\n", "ended")])
def test_a_run_of_the_last_release_is_judged_by_its_log_too(home, log, state):
    shutil.copytree(Path(__file__).parent / "samples/worker-2", home / ".tpu-tui")
    with stored("log").open("a") as file:
        file.write(log)
    assert (look().state, look().command, look().rebooted) == (state, "python train.py | tee log", True)


@pytest.mark.slow
def test_a_run_of_the_last_release_that_lost_its_supervisor_can_be_stopped(home, outside):
    shutil.copytree(Path(__file__).parent / "samples/worker-2", home / ".tpu-tui")
    stored("end.json").unlink()
    stored("start.json").write_text(stored("start.json").read_text().replace("an earlier boot", boot_id()))
    with stored("log").open("a") as log:
        trainer = outside(stdout=log)
    assert (when(lambda run: run.holders).state, look().strays) == ("running", ())
    assert (kill(), trainer.wait(), look().state) == (True, -signal.SIGTERM, "killed")
