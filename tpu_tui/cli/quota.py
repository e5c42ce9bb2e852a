"""The quota command."""

from dataclasses import replace

import click

from tpu_tui.cli.common import command, emit, format_option, say
from tpu_tui.cloud.sources import usual_api
from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.model import Json, chip_count, split_type
from tpu_tui.ops import costs
from tpu_tui.ops.catalog import Catalog
from tpu_tui.ops.monitoring.quotas import Quotas, Room, look_up
from tpu_tui.ops.session import Session

_QUOTA_COLUMNS = ("zone", "metric", "limit", "used", "region_limit", "region_used", "left")
_CAVEAT = "A TPU uses the number in its type. Use is approximate, and quota is not capacity."
_IN_COMPUTE = (
    "{wanted} uses {chips} chips of Compute Engine's quota: TPUS_PER_TPU_FAMILY, or PREEMPTIBLE_TPU7X for "
    "spot. See the limits: gcloud quotas info list --service=compute.googleapis.com --project={project}"
)


@command("quota")
@click.option("--accelerator-type", "--type", "wanted", metavar="TYPE", help="Where it could be asked for.")
@click.option("--spot", is_flag=True, help="The quota that spot, preemptible and flex-start share.")
@format_option
def quota(session: Session, wanted: str | None, spot: bool, format: str) -> None:
    """Show quota limits and approximate use, by zone."""
    if wanted is not None:
        wanted = wanted.strip().lower().replace("v5e-", "v5litepod-")
        if not split_type(wanted)[1]:
            raise BadInput(f"{wanted!r} is not an accelerator type.", "Write it like v6e-16.")
        if usual_api(wanted) == "compute":  # the Cloud TPU API and its quota may be closed to this project
            _print_for_type(session, Quotas({}, ()), wanted, spot, format)
            say(_IN_COMPUTE.format(wanted=wanted, chips=chip_count(wanted), project=session.settings.project))
            return
    snapshot = Session(replace(session.settings, zones=())).fleet()  # a region's use is in all of its zones
    quotas = look_up(session, snapshot.tpus)
    if wanted:
        _print_for_type(session, quotas, wanted, spot, format)
    else:
        _print_all(session, quotas, spot, format)
    if format == "text":
        say(f"\n{_CAVEAT}")
    if problem := snapshot.problem():
        raise TpuTuiError(f"Use may be higher than shown. {problem.message}", problem.hint)


def _print_all(session: Session, quotas: Quotas, spot: bool, format: str) -> None:
    rooms = [room for room in quotas.rooms(session.settings.zones) if room.spot or not spot]
    records = [_record(room) for room in rooms]
    if not session.settings.zones:
        records += [_record(room) for room in quotas.defaults() if room.spot or not spot]
    _print(format, records, _QUOTA_COLUMNS)


def _print_for_type(session: Session, quotas: Quotas, wanted: str, spot: bool, format: str) -> None:
    scheduling = "spot" if spot else "on-demand"
    zones = Catalog(session.api(usual_api(wanted))).zones_offering(wanted)
    chosen = session.settings.zones
    zones = [zone for zone in zones if zone in chosen or not chosen]
    if not zones:
        where = "None of the chosen zones" if chosen else "No zone that answered"
        raise BadInput(f"{where} offers {wanted}.", "See a zone's types: tpu-tui types --zone ZONE")
    records = []
    for zone in zones:
        room = quotas.room(wanted, scheduling, zone)
        price = costs.price(session.settings, wanted, scheduling, zone)
        known = _record(room) if room else dict.fromkeys((*_QUOTA_COLUMNS, "spot")) | {"zone": zone}
        fits = room.fits(wanted) if room else None
        if format == "json":
            cost = {"cost_per_hour": price and price.per_hour, "cost_at_most": price and price.at_most}
            records.append(known | {"accelerator_type": wanted, "fits": fits} | cost)
        else:
            words = {True: "yes", False: "no", None: "?"}
            records.append(known | {"fits": words[fits], "$/hour": price.short if price else "?"})
    _print(format, records, (*_QUOTA_COLUMNS, "fits", "$/hour"))
    if format == "text":
        say(costs.CAVEAT)


def _record(room: Room) -> Json:
    """Scripts depend on these keys."""
    return room._asdict() | {"spot": room.spot, "left": room.left}


def _print(format: str, records: list[Json], columns: tuple[str, ...]) -> None:
    if format == "text":
        for record in records:
            if record["metric"]:
                record |= {
                    key: "unlimited" for key in ("limit", "region_limit", "left") if record[key] is None
                }
    emit(format, records, columns)
