"""An instance's or a slice's JSON in plain words."""

from tpu_tui.cloud.compute import vms
from tpu_tui.cloud.compute.links import last, local
from tpu_tui.cloud.reading import Particulars
from tpu_tui.model import Json


def particulars(raw: Json) -> Particulars:
    members = raw.get("members", ())
    vm = members[0] if members else raw.get("template", {}).get("properties", raw)
    boot = vms.boot_disk(vm)
    size = boot.get("diskSizeGb") or boot.get("initializeParams", {}).get("diskSizeGb")
    settings = {
        "API": "Compute Engine",
        "Machine type": last(vm.get("machineType", "")),
        "Topology": raw.get("policy", {}).get("workloadPolicy", {}).get("acceleratorTopology", ""),
        "Group": local(raw.get("selfLink", "")) if "template" in raw else "",
        "Template": last(raw.get("instanceTemplate", "")),
        "Workload policy": raw.get("policy", {}).get("name", ""),
        "Boot disk": f"{size} GB" if size else "",
        "Description": raw.get("description", ""),
        "Network": ", ".join(last(each.get("network", "")) for each in vm.get("networkInterfaces", ())),
        "Service account": ", ".join(each.get("email", "") for each in vm.get("serviceAccounts", ())),
        "Tags": ", ".join(vm.get("tags", {}).get("items", ())),
        "Metadata keys": ", ".join(vms.metadata_of(vm)),
        "Deletion protection": "on" if vm.get("deletionProtection") else "",
    }
    disks = [(disk.get("mode", "READ_WRITE"), last(disk.get("source", ""))) for disk in vms.data_disks(vm)]
    return Particulars(settings, {"Data disks": disks})
