"""A worker's disk that is really full. The mounts are made in a namespace, and end with it."""

import os
import shutil
import subprocess
import sys

import pytest

from tpu_tui.sim import Simulator

SCRIPT = """
import os, subprocess, sys
from pathlib import Path
from tpu_tui.sim import Simulator

def write(worker):
    command = ["run", "pod", f"--worker={worker}", "--", "head -c 99999 /dev/zero >file"]
    done = subprocess.run([sys.executable, "-m", "tpu_tui", *command], capture_output=True, text=True)
    print("No space left" in done.stdout + done.stderr, done.returncode == 0)

with Simulator(Path("sim"), ssh=True, disk_mb=8) as sim:
    os.environ.update(sim.env)
    sim.add_node("pod", type="v4-16")
    sim.fill_disk("pod", 1)
    write(0), write(1)
    sim.reboot("pod")
    while sim.node("pod")["state"] != "READY":
        pass
    sim.free_disk("pod", 1)
    write(1)
print(os.getcwd() in Path("/proc/mounts").read_text())
"""


@pytest.mark.slow
def test_one_workers_disk_fills_and_is_freed():
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("this system lets us have no mounts of our own")
    done = subprocess.run(["unshare", "-rm", sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["False True", "True False", "False True", "False"], done.stderr


def test_nothing_is_mounted_where_it_could_outlive_the_simulator(tmp_path):
    with pytest.raises(RuntimeError, match="unshare"), Simulator(tmp_path / "own", ssh=True, disk_mb=8):
        pass
    assert not os.path.ismount(tmp_path / "own/workers")


def test_this_computers_disk_is_never_filled(ssh_sim):
    ssh_sim.add_node("pod")
    with pytest.raises(RuntimeError, match="disk_mb"):
        ssh_sim.fill_disk("pod", 0)
