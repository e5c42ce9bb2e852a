"""A node's or queued resource's JSON in plain words."""

import re

from tpu_tui.cloud.reading import Particulars
from tpu_tui.cloud.tpu_api.alpha import nodes_of
from tpu_tui.model import Json
from tpu_tui.text import exact_duration


def particulars(raw: Json) -> Particulars:
    size = next(iter(nodes_of(raw)), {}).get("bootDiskConfig", {}).get("diskSizeGb")
    seconds = raw.get("runDuration", {}).get("maxRunDuration")
    settings = {
        "Topology": raw.get("acceleratorConfig", {}).get("topology", ""),
        "Boot disk": f"{size} GB" if size else "",
        "Runs for": exact_duration(float(seconds.removesuffix("s"))) if seconds else "",
        "Description": raw.get("description", ""),
        "Network": raw.get("networkConfig", {}).get("network", ""),
        "Service account": raw.get("serviceAccount", {}).get("email", ""),
        "Tags": ", ".join(raw.get("tags", ())),
        "Metadata keys": ", ".join(raw.get("metadata", ())),
    }
    symptoms = [
        (f"Worker {each.get('workerId', '?')}", f"{each.get('symptomType', '')}  {each.get('details', '')}")
        for each in raw.get("symptoms", ())
    ]
    disks = [(disk.get("mode", "READ_WRITE"), disk.get("sourceDisk")) for disk in raw.get("dataDisks", ())]
    maintenance = _maintenance(raw.get("upcomingMaintenance", {}))
    return Particulars(
        settings, {"Symptoms": symptoms, "Upcoming maintenance": maintenance, "Data disks": disks}
    )


def _maintenance(upcoming: Json) -> list[tuple[str, str]]:
    """The API's fields in plain words, with times to the second."""
    lines = []
    for key, value in upcoming.items():
        label = re.sub("[A-Z]", r" \g<0>", key.removeprefix("maintenance").removesuffix("Time")).strip()
        text = ("yes" if value else "no") if isinstance(value, bool) else str(value)
        lines.append((label.capitalize(), re.sub(r"\.[0-9]+Z$", "Z", text)))
    return lines
