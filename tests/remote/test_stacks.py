"""`stacks`, with the real py-spy."""

import json
import os
import shutil
import signal
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

from tests.remote.support import find, workbench, write
from tests.support.helpers import eventually, run_cli, until
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Group
from tpu_tui.ops.workers.stacks import Dump, dump_text, read_dump
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.telemetry.stacks import Frame, Process, Thread

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="py-spy needs root elsewhere")

PY_SPY = Path(sys.executable).with_name("py-spy")
SECRET = "hf_0123456789abcdef"
TRAINER = """\
import ctypes, os, sys, threading, time

def stay():
    open(os.path.expanduser("~/pid"), "w").write(str(os.getpid())); time.sleep(600)

def load_batch():
    password = "a local value"
    stay()

def all_reduce():
    stay()

ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)  # anyone may read us, even on Ubuntu
chip, worker = open(os.path.expanduser("~/dev/accel0")), os.environ["TPU_WORKER_ID"]
if worker == "0":
    threading.Thread(target=time.sleep, args=[600], name=f"upload {sys.argv[1:]}").start()
load_batch() if worker == "2" else all_reduce()
"""


def trainer_pid(sim, worker=0):
    path = sim.worker_home("pod", worker) / "pid"
    return int(path.read_text() or 0) if path.exists() else 0


@pytest.fixture
def one(ssh_sim):
    ssh_sim.add_node("pod", type="v4-8")
    return find()


@pytest.fixture
async def hung(ssh_sim, one, bench, tmp_path):
    """One worker with a hung run and no py-spy. Gives its home."""
    next(tmp_path.glob("sim/**/py-spy")).unlink()
    if shutil.which("py-spy", path="/usr/local/bin:/usr/bin"):
        pytest.skip("this computer's py-spy would be found")
    await bench.deploy(
        one, Recipe(source=write(tmp_path / "code", {"train.py": TRAINER}), run="python3 train.py")
    )
    await eventually(lambda: trainer_pid(ssh_sim))
    return ssh_sim.worker_home("pod", 0)


def offer_wheel(home):
    """The real program as a wheel, in a folder that the worker's pip is told of."""
    (home / "wheels").mkdir()
    with zipfile.ZipFile(home / "wheels/py_spy-1-py3-none-any.whl", "w") as wheel:
        wheel.write(PY_SPY, "py_spy-1.data/scripts/py-spy")
        wheel.writestr("py_spy-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: py-spy\nVersion: 1\n")
        wheel.writestr("py_spy-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n")
        wheel.writestr("py_spy-1.dist-info/RECORD", "")
    write(home, {".config/pip/pip.conf": f"[install]\nfind-links = {home}/wheels\nuser = true\n"})


def program(home, name, body):
    write(home, {f".local/bin/{name}": f"#!/bin/sh\n{body}\n"})
    (home / ".local/bin" / name).chmod(0o755)


def test_the_odd_worker_comes_first_and_no_secret_or_local_is_shown(ssh_sim, tmp_path, monkeypatch):
    ssh_sim.add_node("pod", type="v4-32")
    monkeypatch.setenv("HF_TOKEN", SECRET)
    code = write(tmp_path / "code", {"train.py": TRAINER})
    command = 'env -u HF_TOKEN python3 train.py "$HF_TOKEN" | cat'
    run_cli("deploy", "pod", "--source", code, "--secret", "HF_TOKEN", "--run", command)
    pids = [until(lambda worker=worker: trainer_pid(ssh_sim, worker)) for worker in range(4)]
    os.kill(pids[1], signal.SIGSTOP)
    until(lambda: psutil.Process(pids[1]).status() == "stopped")

    text = run_cli("stacks", "pod").stdout
    top, odd, usual, helper = text.split("\n\n")
    assert top.splitlines() == [
        "Worker 2 is not where the other 3 are.",
        f"PID {pids[1]} on worker 1 had been stopped by a signal.",
    ]
    assert odd.startswith(f"ODD: worker 2, PID {pids[2]}, main thread")
    assert odd.splitlines()[2:] == [
        "    stay  train.py:4",
        "    load_batch  train.py:8",
        "    <module>  train.py:17",
    ]
    assert usual.startswith("workers 0-1,3, 3 processes, main thread") and "train.py ***" in usual
    assert helper.startswith(f"worker 0, PID {pids[0]}, upload ['***']")

    printed = run_cli("stacks", "pod", "--format", "json").stdout
    assert [(each["odd"], [one["worker"] for one in each["threads"]]) for each in json.loads(printed)] == [
        (True, [2]),
        (False, [0, 1, 3]),
        (False, [0]),
    ]
    assert SECRET not in text + printed and "a local value" not in text + printed
    assert [psutil.Process(pid).status() == "stopped" for pid in pids] == [False, True, False, False]


async def test_a_process_is_never_paused_even_for_a_moment(ssh_sim, one, hung, bench):
    """A pause would wake the sleeping thread, which the kernel counts. So none can be left half done."""
    program(hung, "py-spy", f'exec {PY_SPY} "$@"')
    process = psutil.Process(trainer_pid(ssh_sim))
    await eventually(
        lambda: all(psutil.Process(each.id).status() == "sleeping" for each in process.threads())
    )
    before = process.num_ctx_switches()
    assert "all_reduce  train.py:11" in await dump_text(bench, [one])
    assert process.num_ctx_switches() == before
    assert not (hung / ".tpu-tui/py-spy").exists()


@pytest.mark.parametrize("lacking", ["pip", "a py-spy that knows this Python"])
async def test_py_spy_is_installed_once_in_our_own_folder(one, hung, bench, lacking):
    offer_wheel(hung)
    if lacking == "pip":
        program(hung, "python3", "echo 'python3: No module named pip' >&2; exit 1")
    else:
        program(hung, "py-spy", "echo 'Error: Unsupported version of Python: 3.99' >&2; exit 1")
    installs = []
    for _ in range(2):
        dump = await read_dump(bench, Group((one,)), lambda: installs.append(1))
        assert "all_reduce" in dump.text and not dump.problems
    assert installs == [1]
    copies = [path for path in hung.rglob("py-spy") if path.stat().st_size == PY_SPY.stat().st_size]
    assert copies == [hung / ".tpu-tui/py-spy/py-spy"]


async def test_it_says_why_py_spy_cannot_be_had(one, hung, bench):
    async with workbench(read_only=True) as careful:
        with pytest.raises(TpuTuiError, match=r"py-spy is not installed. tpu-tui is in read-only mode"):
            await dump_text(careful, [one])
    assert not (hung / ".tpu-tui/py-spy").exists()
    with pytest.raises(TpuTuiError, match=r"could not be installed: Could not find a version") as raised:
        await dump_text(bench, [one])
    assert "Put py-spy on the workers' PATH" in raised.value.hint


async def test_sudo_is_tried_when_the_kernel_refuses(one, hung, bench, tmp_path):
    program(
        hung,
        "py-spy",
        f'[ "$AS_ROOT" ] && exec {PY_SPY} "$@"; echo "Permission Denied: Try again" >&2; exit 1',
    )
    programs = next(tmp_path.glob("sim/**/journalctl")).parent
    sudo = write(programs, {"sudo": "#!/bin/sh\necho 'sudo: a password is required' >&2; exit 1"}) / "sudo"
    sudo.chmod(0o755)
    with pytest.raises(TpuTuiError, match=r"only root may read it \(sudo: a password is required\)"):
        await dump_text(bench, [one])
    sudo.write_text('#!/bin/sh\nshift; AS_ROOT=1 exec "$@"')
    assert "all_reduce" in await dump_text(bench, [one])


async def test_a_thread_that_py_spy_cannot_place_is_not_called_running(one, hung, bench):
    as_before_python_3_11 = """sed 's/"os_thread_id": [0-9]*/"os_thread_id": null/; s/: false/: true/'"""
    program(hung, "py-spy", f'{PY_SPY} "$@" | {as_before_python_3_11}')
    [_, helper] = (await read_dump(bench, Group((one,)))).records
    assert helper["threads"][0]["active"] is None


async def test_with_no_run_nothing_is_installed(ssh_sim, one, bench):
    assert await dump_text(bench, [one]) == "No Python process of a run is alive on pod.\n"
    assert not (ssh_sim.worker_home("pod", 0) / ".tpu-tui").exists()


@pytest.mark.parametrize(
    ("places", "summary"),
    [
        ("aaaa", "All 4 workers are in the same place."),
        ("aabb", "The 4 workers are in 2 different places."),
        ("aa-a", "Worker 2 is not where the other 3 are."),
        ("ab?a", "Worker 1 is not where the other 2 are."),
    ],
)
def test_only_a_majority_makes_a_worker_odd(sim, places, summary):
    """`-` has no process, and `?` has one that could not be read."""
    sim.add_node("pod", type="v4-32")
    tpu, special = find(), {"-": [], "?": [Process(1, "python", (), error="no")]}
    workers = {
        (tpu, worker): special.get(at, [Process(1, "python", (Thread("", False, (Frame(at, "t.py", 1),)),))])
        for worker, at in enumerate(places)
    }
    assert Dump(Group((tpu,)), workers, []).summary == summary
