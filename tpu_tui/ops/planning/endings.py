"""What a babysitter's plan says that it will do, and every way in which it can end."""

from tpu_tui.ops.records.steps import Watch
from tpu_tui.settings import Settings
from tpu_tui.text import exact_duration, plural

_AFTERWARDS = {
    "keep": "leaves the TPU up, and billed",
    "stop": "stops the TPU, unless it is locked or in use, or the results are not home",
    "delete": "deletes the TPU, unless it is locked or in use, or the results are not home",
}


def watch_notes(settings: Settings, watch: Watch) -> list[str]:
    policy, notes = watch.policy, []
    if others := [zone for zone in policy.fallback_zones if zone != watch.spec.zone]:
        tie = watch.spec.tied_to_zone
        zones = ", ".join(others)
        notes.append(f"It cannot come back in {zones}: {tie} ties it." if tie else f"It may move to {zones}.")
    endings = []
    if watch.deploy is not None:
        endings.append(f"the run has stayed finished for {exact_duration(settings.settle_time)}")
        after = f" after {plural(policy.restarts, 'restart')}" if policy.restarts else ""
        endings.append(f"the run fails{after}, or you kill it")
    if policy.max_time is not None:
        endings.append(f"it has run, or waited for capacity, for {exact_duration(policy.max_time)}")
    cap = f"{settings.max_recoveries_per_day} recoveries in a day are not enough"
    endings += [cap, *(["its flex-start time is over"] if watch.spec.scheduling == "flex-start" else [])]
    if watch.deploy is None and policy.max_time is None:
        notes.append(f"Ends when {'; or when '.join(endings)}.")
    else:
        results = f" and {', '.join(policy.pull)} (to {policy.to})" if policy.pull else ""
        notes.append(f"Ends when {'; or when '.join(endings)}.")
        notes.append(f"Then it brings home the logs{results}, and {_AFTERWARDS[policy.when_done]}.")
    notes.append(
        "Stands down if you cancel it, or the TPU is deleted or replaced. Other trouble is tried again."
    )
    return notes
