import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.reservations.support import ZONE, dead_pid, edit, end, slot_file
from tests.sidecar.support import Running, reads, serve_metadata
from tests.sim.liveness import is_alive
from tests.support.helpers import TPU_TUI, run_cli, until
from tpu_tui.errors import Reserved
from tpu_tui.model import Ref, Requester
from tpu_tui.ops.session import Session
from tpu_tui.settings import load_settings
from tpu_tui.storage import state_dir

pytestmark = pytest.mark.slow

# Reports each signal, until SIGTERM ends it with code 7.
REPORTER = """
import os, signal
numbers = {signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print("started", os.getpid(), flush=True)
while (number := signal.sigwait(numbers)) != signal.SIGTERM:
    print(signal.Signals(number).name, flush=True)
raise SystemExit(7)
"""


@pytest.fixture
def box(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_POOL", "box")
    sim.add_node("box-0")
    return sim


def listed(*flags):
    return json.loads(run_cli("reservations", "--format", "json", *flags).stdout)


@pytest.mark.smoke
def test_reserve_prints_the_lowest_free_ready_index(box, sleeper):
    box.add_node("box-1", state="PREEMPTED")
    box.add_node("box-2", health="UNHEALTHY_MAINTENANCE")
    box.add_node("box-03")
    box.add_node("box-10", health=None)
    pid = sleeper().pid
    assert [run_cli("reserve", pid).stdout for _ in range(2)] == ["0\n", "10\n"]
    full = run_cli("reserve", pid, code=1)
    assert full.stdout == ""
    for words in (f"pid {pid}", "box-1: PREEMPTED", "box-2: UNHEALTHY_MAINTENANCE", "--wait"):
        assert words in full.stderr
    run_cli("release", 0)
    assert [(row["index"], row["pid"], row["command"]) for row in listed()] == [(10, pid, "sleep 600")]


def test_the_pool_defaults_to_the_host_name(sim):
    name = socket.gethostname().partition(".")[0].lower()
    assert f"Create {name}-0" in run_cli("reserve", os.getpid(), code=1).stderr


def test_on_a_vm_the_pool_is_its_name_in_its_zone(sim, monkeypatch):
    sim.add_node("head-0", zone="europe-west4-a")
    sim.add_node("head-1")
    with serve_metadata(monkeypatch, {"name": "head", "zone": f"projects/1/zones/{ZONE}"}):
        assert run_cli("reserve", os.getpid()).stdout == "1\n"


def test_a_failed_listing_is_not_an_empty_pool(box):
    box.unreachable.add(ZONE)
    error = run_cli("reserve", os.getpid(), code=1).stderr
    assert ZONE in error and "has no TPUs" not in error


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        (("reserve", 0), 2, "above zero"),
        (("reserve", -1), 2, "above zero"),
        (("reserve", 2_000_000_000), 2, "is not running"),
        (("release", 3), 1, "Index 3 is not reserved"),
        (("release", "01"), 2, "not a pool index"),
        (("release", -1), 2, "not a pool index"),
        (("release", "../x"), 2, "not a pool index"),
        (("with-tpu", "--wait", "--", "no-such-command"), 127, "PATH"),
        (("lock", "big", "--for", "soon"), 2, "not a duration"),
        (("unlock", "big", "--project", "lab"), 1, "big is not locked"),
    ],
)
def test_bad_input_is_explained(args, code, words):
    assert words in run_cli(*args, code=code).stderr


def test_release_and_cleanup_need_no_project_and_no_heavy_library(monkeypatch):
    slot_file(0).write_text(f"{os.getpid()}\n")
    slot_file(1).write_text(f"{dead_pid()}\n")
    slot_file(2).write_text("garbled")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    results = [run_cli("cleanup"), run_cli("release", 0)]
    assert "-1 from" in results[0].stdout
    assert os.listdir(slot_file(0).parent) == ["2"]
    for result in results:
        loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
        assert "click" in loaded
        assert not loaded & {"google", "grpc", "asyncssh", "kubernetes", "textual"}


def test_with_tpu_sets_variables_and_passes_on_input_and_the_exit_code(box):
    script = 'echo "$TPU_NAME $TPU_ZONE $TPU_PROJECT $1"; cat; [ "$(cat ~/.tpus/0)" = $$ ] && exit 3'
    result = run_cli("with-tpu", "--", "sh", "-c", script, "sh", "--zone", input="fed\n", code=3)
    assert result.stdout == f"box-0 {ZONE} {box.project} --zone\nfed\n"
    assert not slot_file(0).exists()


def test_with_tpu_reports_a_death_by_signal_as_a_shell_would(box):
    run_cli("with-tpu", "sh", "-c", "kill -PIPE $$", code=128 + signal.SIGPIPE)
    assert not slot_file(0).exists()


def test_with_tpu_releases_when_the_command_cannot_start(box, tmp_path):
    (tmp_path / "train").write_text("#!/no/such/interpreter\n")
    (tmp_path / "train").chmod(0o755)
    assert "Cannot run ./train" in run_cli("with-tpu", "./train", code=126).stderr
    assert not slot_file(0).exists()


def test_with_tpu_passes_on_signals(box):
    wrapper = Running("with-tpu", "--", sys.executable, "-c", REPORTER)
    wrapper.shows("started")
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        wrapper.process.send_signal(number)
        wrapper.shows(number.name)
    wrapper.process.terminate()
    wrapper.ends(7)
    assert not slot_file(0).exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who sent a signal")
def test_ctrl_c_reaches_the_command_once(box, tmp_path):
    keyboard, terminal = os.openpty()
    log = tmp_path / "log"
    with log.open("w") as output:
        wrapper = subprocess.Popen(
            ["setsid", "--ctty", *TPU_TUI, "with-tpu", sys.executable, "-c", REPORTER],
            stdin=terminal,
            stdout=output,
        )
    until(lambda: "started" in log.read_text())
    for presses in range(1, 4):
        wrapper.send_signal(signal.SIGUSR1)  # once this is through, so is whatever came before it
        until(lambda count=presses: log.read_text().count("SIGUSR1") == count)
        wrapper.send_signal(signal.SIGSTOP)  # else two SIGINTs could merge into one
        until(lambda: psutil.Process(wrapper.pid).status() == psutil.STATUS_STOPPED)
        os.write(keyboard, b"\x03")
        until(lambda count=presses: log.read_text().count("SIGINT") >= count)
        wrapper.send_signal(signal.SIGCONT)
    wrapper.terminate()
    assert wrapper.wait() == 7
    assert log.read_text().count("SIGINT") == 3
    os.close(keyboard)
    os.close(terminal)


def test_the_slot_outlives_a_killed_wrapper(box):
    wrapper = Running("with-tpu", "--", sys.executable, "-c", REPORTER)
    wrapper.shows("started")
    end(wrapper.process)
    assert run_cli("cleanup").stdout == ""
    os.kill(int(slot_file(0).read_text()), signal.SIGTERM)
    until(lambda: "box-0" in run_cli("cleanup").stdout)


def test_with_tpu_waits_only_when_asked_and_through_an_outage(box, sleeper, tmp_path):
    holder = sleeper()
    slot_file(0).write_text(f"{holder.pid}\n")
    assert "is free" in run_cli("with-tpu", "touch", "ran", code=1).stderr
    waiting = Running("with-tpu", "--wait", "touch", "ran")
    waiting.shows(f"pid {holder.pid}")
    box.fail("outage", "list", times=None)
    waiting.shows("unavailable")
    assert not (tmp_path / "ran").exists()
    box.clear_faults()
    end(holder)
    waiting.ends(0)
    assert (tmp_path / "ran").exists()


def test_with_tpu_does_not_wait_for_a_permission(box):
    box.fail("permission", times=None)
    assert "ermission" in run_cli("with-tpu", "--wait", "--zone", ZONE, "true", code=1).stderr


def test_a_wrapper_killed_while_it_waits_never_runs_the_command(box, tmp_path):
    slot_file(0).write_text(f"{os.getpid()}\n")
    waiting = Running("with-tpu", "--wait", "touch", "ran")
    until(lambda: reads(box, "list"))
    [child] = psutil.Process(waiting.process.pid).children()
    end(waiting.process)
    until(lambda: not is_alive(child.pid))
    assert not (tmp_path / "ran").exists()


def test_a_lock_is_listed_survives_a_recreate_and_outlives_its_tpu(sim):
    sim.add_node("big")
    run_cli("lock", "big", "--for", "4h", "--note", "ablation [x]")
    [record] = listed()
    assert (record["name"], record["kind"], record["note"]) == ("big", "lock", "ablation [x]")
    heading, row = run_cli("reservations").stdout.splitlines()
    assert heading.split() == ["TPU", "ZONE", "HOLDER", "ALIVE", "AGE", "EXPIRES", "NOTE", "COMMAND"]
    assert "yes" in row and "in 3h" in row and "ablation [x]" in row
    sim.remove_node("big")
    sim.add_node("big")
    with pytest.raises(Reserved):
        Session(load_settings()).guard(Ref(ZONE, "big"), requester=Requester("other", "host"))
    sim.remove_node("big")
    run_cli("unlock", "big")
    assert listed() == []


def test_another_users_lock_takes_force_and_stops_no_other_target(box):
    box.add_node("box-1")
    run_cli("lock", "0")
    edit(*(state_dir() / "locks").iterdir(), user="other")
    assert "locked by other" in run_cli("lock", "box-*", code=1).stderr
    assert [row["name"] for row in listed()] == ["box-0", "box-1"]
    assert "--force" in run_cli("unlock", "box-*", code=1).stderr
    assert [row["user"] for row in listed()] == ["other"]
    run_cli("unlock", "0", "--force")
    assert listed() == []


def test_a_lock_folder_that_cannot_be_read_is_not_taken_for_empty(sim, tmp_path, monkeypatch):
    (loop := tmp_path / "locks").symlink_to("locks")  # unreadable even for root
    monkeypatch.setenv("TPU_TUI_LOCK_DIR", str(loop))
    for command in (["reservations"], ["unlock", "pod"]):
        assert f"Cannot use {loop}" in run_cli(*command, code=1).stderr


def test_unlock_never_guesses_between_zones(sim):
    sim.add_node("big")
    sim.add_node("big", zone="europe-west4-a")
    run_cli("lock", "big*")
    assert "several" in run_cli("unlock", "big", code=2).stderr
    run_cli("unlock", "big", "--zone", "euw4a")
    assert [row["zone"] for row in listed()] == [ZONE]


def test_locking_a_queued_resource_covers_its_future_nodes(sim):
    sim.add_queued("request", state="WAITING_FOR_RESOURCES", node_id="big")
    run_cli("lock", "big")
    assert [row["name"] for row in listed()] == ["big", "request"]
