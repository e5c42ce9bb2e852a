import json
import subprocess
from pathlib import Path

from tpu_tui.model import Ref
from tpu_tui.reservations.registry import Reservations
from tpu_tui.reservations.reservation import Pool
from tpu_tui.settings import Settings

ZONE = "us-central2-b"
BOXES = [Ref(ZONE, f"box-{index}") for index in range(3)]
BIG = Ref(ZONE, "big")


def registry(**settings):
    return Reservations(Settings(**{"project": "lab", **settings}), Pool("box"))


def slot_file(name):
    path = Path.home() / ".tpus" / str(name)
    path.parent.mkdir(exist_ok=True)
    return path


def owner_record(index):
    return Path.home() / ".tpus.d" / f"{index}.json"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def lock_file(reservations, lock):
    [path] = reservations.folder.glob(f"*{lock.id}.json")
    return path


def end(process):
    process.kill()
    process.wait()


def dead_pid():
    process = subprocess.Popen(["true"])
    process.wait()
    return process.pid
