"""Planning a new TPU: its name, and what to do about one that already has it."""

import itertools
import random
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tpu_tui.cloud.source import Spec
from tpu_tui.cloud.sources import gcloud_lines
from tpu_tui.errors import BadInput, CloudError, Failure, Refused, TpuTuiError
from tpu_tui.model import FLEX_START, Phase, Ref, Tpu, api_of, is_request, member_kind
from tpu_tui.ops.catalog import NotOffered
from tpu_tui.ops.monitoring.quotas import Quotas
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.create_options import build_specs, create_options_of
from tpu_tui.ops.planning.guards import owner_words
from tpu_tui.ops.planning.planner import Planner, claims_of, summary_of
from tpu_tui.ops.records.plan import Create, Plan, Save, Step, Task, WaitReady, unlabelled, which
from tpu_tui.ops.session import Session
from tpu_tui.settings import store_setting

_ANY_ZONE = "us-central1-a"  # stands in while the zones are yet to be found
_RACE = (
    "The other requests are then withdrawn, and so are all if you cancel. "
    "Each uses quota meanwhile, and two TPUs or more may be billed briefly."
)


def unused_name(session: Session, tpus: Iterable[Tpu]) -> str:
    """One of the `names` setting at random or, without that, the pool's next free index."""
    taken = {name for tpu in tpus for name in (tpu.name, tpu.queued_resource, *tpu.node_names)}
    # A job that is waiting for capacity has no row, but its name is spoken for.
    running = (p.task for _, p in session.jobs.tasks() if p.status == "running")
    taken |= {ref.name for task in running for ref in task.claims}
    if names := session.settings.names:
        if free := [name for name in names if name not in taken]:
            return random.choice(free)
        hint = "Give a name, or add more: tpu-tui config set names NAME,NAME,..."
        raise Refused(f"Every name in the names setting is taken: {', '.join(names)}.", hint)
    return next(name for name in map(session.pool.tpu_name, itertools.count()) if name not in taken)


def with_default_zone(session: Session, wishes: CreateOptions) -> CreateOptions:
    return replace(wishes, zone=wishes.zone or session.settings.zone or session.pool.zone)


def draft_create(planner: Planner, name: str, wishes: CreateOptions) -> Plan:
    """The plan for a name that is free, made with no call to the cloud."""
    session = planner.session
    specs, notes = build_specs(name, with_default_zone(session, wishes), session.settings)
    return planner.assemble("create", (_task(planner, specs, notes, race=wishes.race),))


def plan_create(planner: Planner, name: str, wishes: CreateOptions, *, replace_dead: bool = False) -> Plan:
    session = planner.session
    if wishes.race and not wishes.zone:
        samples, choices = build_specs(name, replace(wishes, zone=_ANY_ZONE), session.settings)
        wanted, found = anywhere(planner, samples)
        choices += found
    else:
        wanted, choices = build_specs(name, with_default_zone(session, wishes), session.settings)

    def task(wanted: list[Spec]) -> Task:
        specs, passed_over = _where_offered(planner, wanted)
        clearing: list[Step] = []
        notes = [*choices, *passed_over]
        races = wishes.race and len({spec.zone for spec in specs}) > 1
        planner.guards.require_no_race(specs, may_wait=races)
        leaving = {key.ref for key in planner.session.jobs.leaving()} if races else ()
        for spec in {spec.zone: spec for spec in specs}.values():  # every type has the same names
            if spec.ref in leaving or (holder := _holder_of_name(planner, spec)) is None:
                continue
            if not replace_dead:
                hint = "Pick another name, or add --replace to replace a dead TPU."
                raise Refused(f"{holder.ref} already exists, and is {holder.state}.", hint)
            if holder.being_created or holder.phase is Phase.READY:
                return replace(_accepted(holder), owner=owner_words(planner.guards.owners.all_of(holder)[:1]))
            subject = planner.subject([holder])
            if not subject.dead:
                hint = "--replace only replaces a dead TPU. Delete this one first, if you mean to."
                raise Refused(f"{holder.ref} is {holder.state}.", hint)
            clearing += [Save(subject.target, subject.spec), subject.deletion()]
            notes.append(f"Replaces {holder.ref}, which is {holder.state}.")
        new = _task(planner, specs, notes, race=wishes.race)
        return replace(new, steps=(*clearing, *new.steps))

    return planner.plan("create", [(wanted[0].ref, wanted)], task)


def _task(planner: Planner, specs: Sequence[Spec], notes: Sequence[str], *, race: bool) -> Task:
    steps, notes = planner.bring_up(specs, race=race), list(notes)
    by_type = {spec.accelerator_type: spec for spec in specs}
    if isinstance(steps[0], Create) and steps[0].race:
        notes.append(_RACE)
    elif race:
        notes.append("With one zone, there is nothing to race.")
    if len(by_type) > 1 and (is_request(specs[0].kind) or specs[0].scheduling == FLEX_START):
        notes.append("A request waits for its type. The next is asked for only if it fails or expires.")
    summary = "; else ".join(map(summary_of, by_type.values()))
    return Task(specs[0].ref, summary, steps, claims_of(specs), tuple(notes))


def anywhere(planner: Planner, samples: Sequence[Spec]) -> tuple[list[Spec], list[str]]:
    """For a race with no zones: each of these wherever it is offered and has quota, with notes."""
    if tie := samples[0].tied_to_zone:
        raise BadInput(f"It cannot race in any zone: {tie} ties it.", "Name its zones with --zone.")
    settings, types = planner.session.settings, " or ".join(spec.accelerator_type for spec in samples)
    offered: list[Spec] = []
    for sample in samples:
        catalog = planner.catalog_of(api_of(sample.kind))
        catalog.zones()  # if that is refused, it is the thing to say
        offered += map(sample.in_zone, catalog.zones_offering(sample.accelerator_type))
    if not offered:
        raise NotOffered(f"No zone offers {types}.", "See the choices: tpu-tui types")
    # A TPU outside the zones setting would never be listed.
    specs = [
        each
        for each in offered
        if each.zone in (settings.zones or (each.zone,)) and planner.allows_zone(each.zone)
    ]
    if not specs:
        zones = ", ".join(dict.fromkeys(spec.zone for spec in offered))
        message = f"Only {zones} can have {types}, and the zones setting or the run's buckets rule that out."
        raise BadInput(message, "Name the zones with --zone.")
    found = {spec.accelerator_type for spec in specs}
    notes = [
        f"No zone can have {each.accelerator_type}." for each in samples if each.accelerator_type not in found
    ]
    if (quotas := planner.quotas) is None:
        return specs, [*notes, "Quota could not be read, so it asks in every zone that offers the type."]
    short = [spec for spec in specs if not _has_quota(quotas, spec)]
    places = ", ".join(f"{spec.accelerator_type} in {spec.zone}" for spec in short)
    if len(short) == len(specs):
        raise Refused(
            f"There is too little quota for {places}.", "See: tpu-tui quota. Or name zones with --zone."
        )
    notes += [f"Passes over {places}, for lack of quota."] if short else []
    return [spec for spec in specs if spec not in short], notes


def _has_quota(quotas: Quotas, spec: Spec) -> bool:
    """Or may have: Compute Engine's quotas, and some others, are not known."""
    room = (
        quotas.room(spec.accelerator_type, spec.scheduling, spec.zone) if api_of(spec.kind) == "tpu" else None
    )
    return room is None or room.fits(spec.accelerator_type, len(spec.node_names))


def _where_offered(planner: Planner, specs: Sequence[Spec]) -> tuple[list[Spec], list[str]]:
    """The specs whose zones can have this TPU, and why each of the others is passed over."""
    offered: list[Spec] = []
    reasons: dict[str, TpuTuiError] = {}
    for spec in specs:
        try:
            _require_offered(planner, spec)
            offered.append(spec)
        except BadInput as error:
            reasons[which(specs, spec)] = error
        except CloudError as error:
            if error.transient or error.kind is Failure.API_DISABLED:
                raise
            reasons[which(specs, spec)] = error
    if offered:
        return offered, [f"Passes over {zone}. {error.message}" for zone, error in reasons.items()]
    last, wanted = reasons[which(specs, specs[-1])], specs[0].accelerator_type
    if len(reasons) > 1:
        lines = "".join(f"\n  {zone}: {error.message}" for zone, error in reasons.items())
        last.message = f"No zone can create it.{lines}"
    unoffered = all(isinstance(error, NotOffered) for error in reasons.values())
    if unoffered and (elsewhere := planner.catalog_of(api_of(specs[0].kind)).zones_offering(wanted)):
        last.hint = f"These zones offer {wanted}: {', '.join(elsewhere)}."
    raise last


def _require_offered(planner: Planner, spec: Spec) -> None:
    try:
        planner.require_offered(spec)
    except CloudError:  # one refusal must not cost the user a zone
        planner.require_offered(spec)


def _holder_of_name(planner: Planner, spec: Spec) -> Tpu | None:
    """Locks and deploys go by zone and name, so a TPU of any kind holds its name against the others."""
    api = api_of(spec.kind)
    found, troubles = planner.session.named(spec.refs, api)
    if api in troubles:
        raise troubles[api]
    requests = [tpu for tpu in found if tpu.is_request and (tpu.kind, tpu.ref) == (spec.kind, spec.ref)]
    tpus = [tpu for tpu in found if not tpu.is_request and tpu.name in spec.node_names]
    return next(iter(requests + tpus), None)


def waiting_for(holder: Tpu) -> WaitReady:
    nodes = tuple(Ref(holder.zone, name) for name in holder.node_names or (holder.name,))
    return WaitReady(nodes, holder.name if holder.is_request else "", member_kind(holder.kind))


def _accepted(holder: Tpu) -> Task:
    wait, summary = waiting_for(holder), f"{holder.accelerator_type} · {holder.scheduling} · {holder.state}"
    return Task(holder.ref, summary, (wait,), wait.nodes, ("It already exists, and is accepted as it is.",))


def save_preset(session: Session, name: str, tpu: Tpu) -> str:
    """Store a TPU's settings under a name, and return words for the user."""
    if name in session.settings.presets:
        raise Refused(
            f"There is already a preset {name!r}.", f"Remove it first: tpu-tui preset remove {name}"
        )
    if not name.strip():
        raise BadInput("A preset needs a name.", "Give one, such as big-spot.")
    spec = unlabelled(Planner(session).subject([tpu], whole=False).spec)
    store_setting(("presets", name), create_options_of(spec).given())
    no_flag = [field for line in gcloud_lines(spec.change, tpu.project) for field in line.inexpressible]
    left_out = ", ".join((*spec.unsupported, *no_flag))
    return f"Saved preset {name}." + (f" It leaves out: {left_out}." if left_out else "")
