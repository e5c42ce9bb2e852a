"""Commands that only look: list, describe, zones, types, versions."""

from typing import get_args

import click

from tpu_tui.cli.common import command, emit, format_option
from tpu_tui.errors import BadInput, Gone
from tpu_tui.fleet import details
from tpu_tui.fleet.select import Use, fits, matcher, require_answerable
from tpu_tui.model import Api, Tpu, chip_count
from tpu_tui.ops.monitoring.owners import Owners
from tpu_tui.ops.session import Session
from tpu_tui.settings import full_zones
from tpu_tui.text import natural_key

_COLUMNS = ("name", "zone", "type", "state", "health", "scheduling", "workers", "runtime", "age", "ip")
_api_option = click.option(
    "--api", type=click.Choice(get_args(Api)), default="tpu", help="The Cloud TPU API, or Compute Engine."
)


def print_fleet(
    session: Session, tpus: tuple[str, ...], query: str = "", silent: bool = False, format: str = "text"
) -> None:
    def use(tpu: Tpu) -> Use:
        return Use(owner=owner.name, mine=owner.mine) if (owner := owners.of(tpu)) else Use()

    require_answerable(query, knows_use=False)
    snapshot, owners = session.fleet(), Owners(session)
    wanted = matcher(query, use)
    rows = [t for t in snapshot.tpus if wanted(t) and (not tpus or any(fits(t, name) for name in tpus))]
    rows.sort(key=lambda tpu: (natural_key(tpu.name), tpu.zone))
    if format == "json":
        emit(format, [details.record(tpu, use(tpu).owner) for tpu in rows], ())
    elif silent:
        click.echo("".join(f"{tpu.name}\n" for tpu in rows), nl=False)
    else:
        shown = [_text_row(tpu, use(tpu).owner) for tpu in rows]
        emit(format, shown, (*_COLUMNS, "owner") if any(row["owner"] for row in shown) else _COLUMNS)
    if problem := snapshot.problem():
        raise problem


@command("list")
@click.argument("tpus", nargs=-1, metavar="[TPU]...")
@click.option("--filter", "query", default="", metavar="Q", help="Such as 'mine state:ready !team=ml'.")
@click.option("--silent", is_flag=True, help="Print only names.")
@format_option
def list_(session: Session, tpus: tuple[str, ...], query: str, silent: bool, format: str) -> None:
    """List TPUs and queued resources in all zones."""
    print_fleet(session, tpus, query, silent, format)


@command("describe")
@click.argument("tpu")
@format_option
def describe(session: Session, tpu: str, format: str) -> None:
    """Show one TPU. As JSON, it is the API's own."""
    row = session.find_one(tpu)
    if (found := session.source(row.kind).read_in_full(row.kind, row.ref)) is None:
        raise Gone(row.ref)
    if format == "json":
        click.echo(details.raw_text(found.raw))
        return
    for title, lines in details.sections(*found):
        width = max(len(label) for label, _ in lines)
        click.echo("\n".join([title, *(f"  {label:{width}}  {value}" for label, value in lines)]))


@command("zones")
@_api_option
@format_option
def zones(session: Session, format: str, api: Api = "tpu") -> None:
    """List the zones that offer TPUs."""
    emit(format, [{"zone": zone} for zone in session.api(api).zones()], ["zone"])


@command("types")
@_api_option
@format_option
def types(session: Session, format: str, api: Api = "tpu") -> None:
    """List the accelerator types that a zone offers."""
    from tpu_tui.cloud.sources import recommended_runtime

    records = [
        {
            "zone": zone,
            "accelerator_type": name,
            "chips": chip_count(name),
            "runtime": recommended_runtime(name, api),
        }
        for zone in _chosen_zones(session)
        for name in session.api(api).accelerator_types(zone)
    ]
    emit(format, records, ["zone", "accelerator_type", "chips", "runtime"])


@command("versions")
@_api_option
@format_option
def versions(session: Session, format: str, api: Api = "tpu") -> None:
    """List the runtime versions that a zone offers."""
    records = [
        {"zone": zone, "runtime_version": name}
        for zone in _chosen_zones(session)
        for name in session.api(api).runtime_versions(zone)
    ]
    emit(format, records, ["zone", "runtime_version"])


def _text_row(tpu: Tpu, owner: str) -> dict[str, object]:
    return details.record(tpu, owner) | {
        "type": tpu.accelerator_type,
        "runtime": tpu.runtime_version,
        "age": details.age(tpu),
    }


def _chosen_zones(session: Session) -> tuple[str, ...]:
    if chosen := session.settings.zones or full_zones(session.settings.zone):
        return chosen
    raise BadInput("No zone is chosen.", "Add --zone. See the choices: tpu-tui zones")
