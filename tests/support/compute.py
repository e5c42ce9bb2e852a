"""What the tests of Compute Engine's TPUs set up and look at."""

from tests.support.scenes import session
from tpu_tui.ops.execution.runner import run_job
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.new_tpu import plan_create
from tpu_tui.ops.planning.planner import Options, Planner

A, B = "us-east1-d", "europe-west4-a"
_OWN_METADATA = ("created-by", "instance-template", "worker-network-endpoints", "ssh-port")


def carry_out(plan):
    """In this process, which costs far less than a runner."""
    mine = session()
    with mine.jobs.created(plan) as (job, _):
        run_job(mine, job)
    return job.refresh().tasks[0]


def create(name="t", run=True, **options):
    plan = plan_create(Planner(session()), name, CreateOptions(**{"zone": A, "api": "compute"} | options))
    return carry_out(plan) if run else plan


def plan_of(action, pattern="t", **options):
    mine = session()
    planner, found = Planner(mine, Options(**options)), mine.find([pattern], certain=True)
    return planner.power(found, on=False) if action == "stop" else getattr(planner, action)(found)


def rows():
    return {tpu.name: tpu for tpu in session().fleet().tpus}


def members(sim, name="t"):
    return sim.compute.members(name) if sim.compute.group(name) else [sim.compute.instance(name)]


def everything(sim):
    kinds = ("instances", "groups", "disks", "templates", "policies")
    return {kind: found for kind in kinds if (found := getattr(sim.compute, kind)())}


def nothing_left(sim):
    assert everything(sim) == {}
    return True


def settings_of(sim, name="t"):
    """Each VM as the simulator holds it, less what any two would differ in."""
    disks = {disk["selfLink"]: disk for disk in sim.compute.disks()}

    def of_disk(attached):
        disk = disks[attached["source"]]
        made = [disk.get(key) for key in ("sourceImage", "sizeGb", "type")]
        return (attached["mode"], attached["autoDelete"], made if attached["boot"] else disk["name"])

    def of_vm(vm):
        same = (
            "machineType",
            "scheduling",
            "labels",
            "serviceAccounts",
            "reservationAffinity",
            "description",
        )
        same += ("shieldedInstanceConfig", "advancedMachineFeatures", "canIpForward")
        items = vm["metadata"].get("items", ())
        return {key: vm.get(key) or None for key in same} | {
            "metadata": {item["key"]: item["value"] for item in items if item["key"] not in _OWN_METADATA},
            "tags": vm["tags"].get("items"),
            "disks": list(map(of_disk, vm["disks"])),
            "networks": [
                (n["network"], n["subnetwork"], "accessConfigs" in n) for n in vm["networkInterfaces"]
            ],
        }

    return [(sim.compute.group(name) or {}).get("description"), *map(of_vm, members(sim, name))]
