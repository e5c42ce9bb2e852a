"""Things that many tests set up or look at."""

import json
import os
import signal
import threading
from contextlib import contextmanager

from tests.support.helpers import run_cli, until
from tpu_tui.gcloud_config import config_dir
from tpu_tui.ops.session import Session
from tpu_tui.settings import load_settings

ZONE = "us-central2-b"
SPOT = {"spot": True}
DISKS = f"projects/demo-project/zones/{ZONE}/disks"
EVERY_SETTING = {
    "schedulingConfig": SPOT,
    "description": 'it\'s "mine", $(really)\nsecond line',
    "labels": {"team": "ml", "empty": ""},
    "tags": ["a", "b"],
    "metadata": {"startup-script": "#!/bin/sh\r\necho a,b=c; echo \x1b[1m `id` |#~\n\n", "k": "^v"},
    "serviceAccount": {"email": "sa@demo-project.iam.gserviceaccount.com", "scope": ["storage-ro"]},
    "networkConfig": {"network": "net1", "subnetwork": "sub1", "queueCount": 8},
    "dataDisks": [{"sourceDisk": f"{DISKS}/d1", "mode": "READ_ONLY"}, {"sourceDisk": f"{DISKS}/d2"}],
    "shieldedInstanceConfig": {"enableSecureBoot": True},
    "bootDiskConfig": {
        "customerEncryptionKey": {"kmsKeyName": "projects/p/locations/l/keyRings/r/cryptoKeys/k"}
    },
}
_INCIDENTAL = {"id", "createTime", "networkEndpoints", "state", "health", "cidrBlock"}


def settings_of(node):
    """A node as the simulator holds it, less what any two nodes would differ in, and less empty fields."""

    def solid(value):
        if isinstance(value, list):
            return [solid(item) for item in value]
        if not isinstance(value, dict):
            return value
        return {key: solid(item) for key, item in value.items() if solid(item) not in (False, {}, [], None)}

    return solid({key: value for key, value in node.items() if key not in _INCIDENTAL})


def session():
    return Session(load_settings())


def configure(**projects):
    (folder := config_dir() / "configurations").mkdir(parents=True, exist_ok=True)
    for name, project in projects.items():
        (folder / f"config_{name}").write_text(f"[core]\nproject = {project}\n")
    (folder / "config_broken").write_text("not an ini file")


def happened(sim, what):
    return [event.name for event in sim.events if event.what == what]


def calls(sim, verb):
    return [request for request in sim.requests if request.verb == verb]


def listed(*args):
    return {row["name"]: row for row in json.loads(run_cli("list", "--format", "json", *args).stdout)}


def start_job(*args):
    return session().jobs.get(run_cli(*args, "--yes", "--async").stdout.strip())


def ended(job):
    until(lambda: job.refresh().status != "running")
    return job.tasks[0]


def kill_runner(job):
    os.kill(until(lambda: job.refresh().pid), signal.SIGKILL)
    until(lambda: job.refresh().status != "running")


@contextmanager
def once_at(sim, when, action):
    """Run `action` inside the first request for which `when(request, phase)` holds."""
    fired, first = threading.Event(), threading.Lock()  # requests come on several threads

    def hook(request, phase):
        if not fired.is_set() and when(request, phase) and first.acquire(blocking=False):
            fired.set()
            action()

    sim.on_request = hook
    yield fired
    sim.on_request = None
