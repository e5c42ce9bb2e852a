"""The demo's fleet, project and home."""

import random
import shlex
import shutil
import tempfile
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import asyncssh

from tpu_tui.sim.compute.resources import local_time
from tpu_tui.sim.control import home_at
from tpu_tui.sim.identity import COLLEAGUE
from tpu_tui.sim.records import LOOPBACK, timestamp
from tpu_tui.sim.simulator import DEFAULT_ZONE, Simulator
from tpu_tui.sim.workers.processes import end_marked

# The TPUs that the demo opens on.


POOL = "lab"
TEAM_BUCKET = "demo-team"
_SPOT = {"spot": True}
# In each zone, on demand and spot: Google's defaults, but for room for a few of v5e's single hosts.
_QUOTAS = {
    "tpu-v6e": (512, 1536),
    "tpu-v5p": (128, 768),
    "tpu-v5s-litepod": (512, 1536),
    "tpu-v5s-litepod-serving": (32, 32),
    "tpu-v4s-pod": (0, 0),
}


def populate(sim: Simulator) -> None:
    def node(name: str, zone: str, accelerator: str, hours: float, team: str, **fields: Any) -> None:
        sim.add_node(
            name, zone, accelerator, createTime=timestamp(hours=-hours), labels={"team": team}, **fields
        )

    def queued(name: str, zone: str, accelerator: str, hours: float, team: str, **fields: Any) -> None:
        created = timestamp(hours=-hours)
        extras = {"labels": {"team": team}, "createTime": created}
        sim.add_queued(name, zone, accelerator, node=extras, createTime=created, **fields)

    node(
        "llama-pretrain",
        "us-central2-b",
        "v4-32",
        17.4,
        "pretrain",
        schedulingConfig=_SPOT,
        description="1.3B baseline on the new data mix",
        metadata={"startup-script": "#!/bin/bash\nmkdir -p ~/checkpoints\n"},
    )
    node(f"{POOL}-0", "us-central2-b", "v4-8", 24 * 23, "infra")
    node(f"{POOL}-1", "us-central2-b", "v4-8", 24 * 9, "infra")
    node("gemma-finetune", "europe-west4-a", "v6e-8", 5.2, "posttrain", schedulingConfig=_SPOT, health=None)
    node("eval-harness", "us-west4-a", "v5litepod-4", 1.2, "evals", schedulingConfig=_SPOT)
    node("vit-sweep", "europe-west4-a", "v3-32", 21, "vision", schedulingConfig=_SPOT, state="PREEMPTED")
    node("notebook", "us-central1-a", "v2-8", 24 * 41, "vision", state="STOPPED")
    node("whisper-distill", "us-east1-d", "v3-8", 55, "speech", state="REPAIRING")
    node(
        "moe-ablation",
        "us-east5-a",
        "v5p-64",
        24 * 4,
        "pretrain",
        schedulingConfig={"reserved": True},
        health="UNHEALTHY_MAINTENANCE",
        healthDescription="Worker 5 is being moved to a new host for maintenance.",
        symptoms=[
            {
                "createTime": timestamp(minutes=-12),
                "symptomType": "HBM_OUT_OF_MEMORY",
                "details": "Ran out of HBM: used 96.2G of 95.0G.",
                "workerId": "5",
            }
        ],
        upcomingMaintenance={
            "type": "SCHEDULED",
            "maintenanceStatus": "PENDING",
            "canReschedule": True,
            "windowStartTime": timestamp(hours=30),
            "windowEndTime": timestamp(hours=34),
        },
    )
    queued("diffusion-xl", "us-west4-a", "v5litepod-16", 31, "vision", spot=True)
    queued("long-context", "us-east1-d", "v6e-32", 2.6, "pretrain", state="WAITING_FOR_RESOURCES")
    queued("reward-model", "us-central2-b", "v4-16", 24 * 3, "posttrain", spot=True, state="SUSPENDED")
    for metric, (on_demand, spot) in _QUOTAS.items():
        sim.set_quota(metric, on_demand)
        sim.set_quota(f"{metric}-preemptible", spot)
    sim.set_quota("tpu-v4s-pod", 64, "us-central2-b")  # v4's is 0 until it is granted
    sim.set_quota("tpu-v4s-pod-preemptible", 256, "us-central2-b")
    sim.storage.add_bucket("demo-us-central2", "us-central2")
    sim.storage.add_bucket(TEAM_BUCKET, "us-central1")
    sim.storage.grant(TEAM_BUCKET, COLLEAGUE)
    _populate_compute_engine(sim)


def _populate_compute_engine(sim: Simulator) -> None:
    compute = sim.compute
    compute.add_slice("xl-pretrain", "us-central1-c", "tpu7x-32", labels={"team": "pretrain"})
    compute.update_group("xl-pretrain", creationTimestamp=local_time(hours=-9.5))
    compute.add_gke(
        "yolo-serving", "us-west4-a", "v5litepod-4", cluster="inference", labels={"team": "vision"}
    )
    compute.add_instance("zero-shot", "us-east1-d", "v6e-4", model="FLEX_START", labels={"team": "evals"})
    ends = {"terminationTimestamp": local_time(hours=3.5)}
    compute.update_instance("zero-shot", resourceStatus={"scheduling": ends})
    for name, hours in (("xl-pretrain", 9.5), ("yolo-serving", 24 * 12), ("zero-shot", 0.5)):
        started = local_time(hours=-hours)
        compute.update_instance(name, creationTimestamp=started, lastStartTimestamp=started)


# A simulator with a fleet, a sample project and a home folder, all of which vanish on exit.


MARKER = "TPU_SIM_DEMO"
_REAL_SETTINGS = ("TPU_TUI_", "CLOUDSDK_", "GOOGLE_")


class Demo:
    sim: Simulator
    project_dir: Path
    env: dict[str, str]  # has no marker, so it is safe to export in a shell whose programs must live on

    def __init__(
        self, pace: float = 1.0, preempt_every: float | None = 90.0, seed: int | None = None, port: int = 0
    ) -> None:
        self._pace, self._port = pace, port
        self._preempt_every = preempt_every
        self._random = random.Random(seed)
        self._ending = threading.Event()

    def __enter__(self) -> Self:
        with ExitStack() as started:
            folder = tempfile.TemporaryDirectory(prefix="tpu-tui-demo-", ignore_cleanup_errors=True)
            root = Path(started.enter_context(folder)).resolve()
            self._home = root / "home"
            self._at_home = home_at(self._home)
            self.project_dir = self._home / "demo-train"
            sample = Path(__file__).with_name("sample")
            shutil.copytree(sample, self.project_dir, ignore=shutil.ignore_patterns("__pycache__"))
            self.sim = started.enter_context(
                Simulator(root / "sim", pace=self._pace, ssh=True, port=self._port)
            )
            # Jobs end before the server does, so none of them meets another program on its port.
            started.callback(end_marked, MARKER, {str(self._home)})
            populate(self.sim)
            self.env = self.sim.env | {
                "CLOUDSDK_COMPUTE_ZONE": DEFAULT_ZONE,
                "TPU_TUI_POOL": POOL,
                # Simulated changes take seconds, not minutes.
                "TPU_TUI_POLL_INTERVAL": "0.5",
                "TPU_TUI_BABYSIT_INTERVAL": "2",
                "TPU_TUI_MIRROR_INTERVAL": "6",
            }
            if self._preempt_every:
                thread = threading.Thread(
                    target=self._keep_preempting, args=[self._preempt_every], daemon=True
                )
                thread.start()
                started.callback(thread.join)
                started.callback(self._ending.set)
            self._started = started.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._started.close()

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """A whole environment that sees none of the user's settings. What inherits it ends with the demo."""
        kept = {name: value for name, value in base.items() if not name.startswith(_REAL_SETTINGS)}
        own = {MARKER: str(self._home), "no_proxy": LOOPBACK}
        user_base = {name: base[name] for name in ["PYTHONUSERBASE"] if name in base}
        return kept | self._at_home | user_base | own | self.env

    def colleagues_shell(self) -> Path:
        """A file of the lines that make a shell a second person's."""
        env, path = self.env | self.sim.env_of(), self.sim.root / "colleague.sh"
        path.write_text("".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items()))
        return path

    def trust_new_key(self, user: str) -> None:
        """As if the user had once run `gcloud compute ssh`: a key on this machine, and in the project."""
        key, path = asyncssh.generate_private_key("ssh-ed25519"), Path(self.env["TPU_TUI_SSH_KEY"])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        key.write_private_key(path)
        key.write_public_key(f"{path}.pub")
        self.sim.project_metadata["ssh-keys"] = f"{user}:{key.export_public_key().decode().strip()}"

    def _keep_preempting(self, interval: float) -> None:
        while not self._ending.wait(interval * self._random.uniform(0.75, 1.25)):
            spot = [
                node["name"].split("/")
                for node in self.sim.nodes()
                if node.get("state") == "READY" and node.get("schedulingConfig", {}).get("spot")
            ]
            if len(spot) > 1:  # the last one is spared, so a demo left open does not die out
                *_, zone, _, name = self._random.choice(spot)
                with suppress(KeyError):  # the user has just deleted it
                    self.sim.preempt(name, zone)
