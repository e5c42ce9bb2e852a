"""The TPUs that the demo opens on."""

from typing import Any

from tpu_tui.sim.compute.resources import local_time
from tpu_tui.sim.records import timestamp
from tpu_tui.sim.simulator import Simulator

POOL = "lab"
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
