"""Planning runs that repeat earlier ones: their frozen code and terms, on TPUs got as theirs were."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tpu_tui import codec
from tpu_tui.cloud.source import Spec
from tpu_tui.errors import BadInput, Refused, TpuTuiError
from tpu_tui.model import Ref
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.create_options import create_options_of
from tpu_tui.ops.planning.launch import Again, Confirmed, Launch, joined, plan_launch, start_launches
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.records.journal import Job
from tpu_tui.ops.records.plan import Plan, RunPolicy, Skipped, unlabelled
from tpu_tui.ops.records.runs import Run, Runs
from tpu_tui.ops.records.saved_specs import asked_specs
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.frozen import KEPT_RUNS, KEPT_SECONDS
from tpu_tui.remote.deploys.recipes import MASK, look_up, masked
from tpu_tui.remote.deploys.store import Blobs, StoredDeploy, read_deploy, secret_names_in
from tpu_tui.remote.receipts import RESULTS_FOLDER
from tpu_tui.text import exact_duration, one_line, plural


@dataclass(frozen=True)
class Rerun:
    plan: Plan
    launches: tuple[Confirmed, ...]

    def start(self, session: Session) -> Job:
        for launch in self.launches:  # it may have been pruned while the plan was read
            assert launch.code
            _require_files(launch.code, launch.launch.again[0].rerun_of)
        return start_launches(session, self.launches)


class _Repeat(NamedTuple):
    run: Run
    code: StoredDeploy  # with today's secrets and variables
    tpu: CreateOptions | None  # None if nothing says how to make its TPU again
    terms: RunPolicy
    home: str

    def is_like(self, other: "_Repeat") -> bool:
        """Whether one launch can make both."""

        def shared(each: _Repeat) -> tuple[object, ...]:
            recipe = each.code.recipe
            code = (each.code.listings, replace(recipe, env=recipe.secret_env), each.code.variables)
            return each.run.spec.sweep, code, each.tpu, each.terms, each.home

        return bool(self.run.spec.sweep) and shared(self) == shared(other)


def plan_rerun(planner: Planner, run_ids: Sequence[str], env: Mapping[str, str] | None = None) -> Rerun:
    """It changes nothing. What cannot be repeated is skipped; if that is all, the first reason is raised."""
    session, refusals = planner.session, list[tuple[Run, TpuTuiError]]()
    groups: list[list[_Repeat]] = []
    for run in map(Runs(session.settings).get, run_ids):
        try:
            repeat = _repeat_of(session, run, env or {})
        except Refused as error:
            refusals.append((run, error))
            continue
        if like := next((group for group in groups if repeat.is_like(group[0])), None):
            like.append(repeat)
        else:
            groups.append([repeat])
    launches = []
    for group in groups:
        try:
            launches.append(_planned(planner, group, env or {}))
        except Refused as error:
            refusals += [(each.run, error) for each in group]
    if not launches:
        raise refusals[0][1]
    _require_own_tpus(launches)
    plan = joined([each.plan for each in launches])
    skipped = [Skipped(Ref(run.spec.zones[0], run.spec.name), why.message, why.hint) for run, why in refusals]
    return Rerun(replace(plan, skipped=(*plan.skipped, *skipped)), tuple(launches))


def has_code(run: Run) -> bool:
    return any((run.folder / "code").glob("*.json"))


def _repeat_of(session: Session, run: Run, env: Mapping[str, str]) -> _Repeat:
    """Its results always get a folder of their own: beside the first one's, or else in the working folder."""
    terms, first = run.spec.terms, Path(run.spec.terms.to)
    home = str(first.parent.parent) if first.parent.name == RESULTS_FOLDER else ""
    terms = replace(terms, to="", fallback_zones=())
    return _Repeat(run, _code_of(run, env), _tpu_of(session, run), terms, home if os.path.isdir(home) else "")


def _planned(planner: Planner, group: Sequence[_Repeat], env: Mapping[str, str]) -> Confirmed:
    first, specs = group[0], [each.run.spec for each in group]
    spec, recipe = specs[0], first.code.recipe
    if len({each.name for each in specs}) < len(specs):
        raise _clash(spec.sweep)
    if len(group) > 1 and (secret := set(spec.swept) & set(first.code.secret_names)):
        message = f"The runs of {spec.sweep} differ in {min(secret)}, which is a secret, and so was not kept."
        raise BadInput(message, "Rerun them one at a time, each with its value in this shell.")
    plain = [each.code.recipe.plain_env for each in group]
    differing = (
        *(name for each in specs for name in each.swept),
        *(name for name in env if name in plain[0]),
    )
    swept = tuple(dict.fromkeys(differing)) if spec.sweep else ()
    shared = {
        name: value for name, value in plain[0].items() if all(each.get(name) == value for each in plain)
    }
    again = tuple(Again(each.name, own, each.id, swept) for each, own in zip(specs, plain, strict=True))
    code = replace(first.code, recipe=replace(recipe, env=recipe.secret_env | shared))
    tpu = first.tpu or CreateOptions(spec.zones[0], spec.accelerator_type)
    name, parallel = spec.sweep or spec.name, max(each.parallel for each in specs) or None
    # The rest of its sweep may still be going on the TPUs that it had.
    going = (progress for _, progress in planner.session.jobs.tasks() if progress.unfinished)
    busy = frozenset(ref.name for progress in going for ref in progress.task.claims)
    launch = Launch(
        name, code.recipe, tpu, first.terms, home=first.home, parallel=parallel, again=again, busy=busy
    )
    plan = plan_launch(planner, launch, _about(code, [each.id for each in specs]))
    if first.tpu is None and not plan.tasks[0].watch.target.id:
        message = f"The TPU of run {spec.id} is gone, and its settings were not saved."
        raise Refused(message, f"Create {spec.name} again, and then rerun it.")
    return Confirmed(plan, launch, code)


def _require_own_tpus(launches: Sequence[Confirmed]) -> None:
    taken: set[str] = set()
    for launch in launches:
        names = {ref.name for task in launch.plan.tasks for ref in task.claims}
        if names & taken:
            raise _clash(min(names & taken))
        taken |= names


def _clash(name: str) -> BadInput:
    return BadInput(
        f"Several of those runs would need the TPUs named {name}.", "Rerun them one after another."
    )


# The TPU.


@dataclass(frozen=True)
class _Asked:
    specs: tuple[Spec, ...]


def _tpu_of(session: Session, run: Run) -> CreateOptions | None:
    spec = run.spec
    try:
        specs = codec.read(_Asked, run.folder / "tpu.json", 1).specs
    except FileNotFoundError:  # it was deployed to a TPU that was there already
        ref = Ref(run.status.machine.zone or spec.zones[0], spec.name)
        saved = [session.saved.get(ref), asked_specs(session.settings).get(ref)]
        specs = tuple(
            each.spec for each in saved if each and each.spec.accelerator_type == spec.accelerator_type
        )[:1]
    if not specs:
        return None
    zones = dict.fromkeys((*(each.zone for each in specs), *spec.terms.fallback_zones))
    types = dict.fromkeys(each.accelerator_type for each in specs)
    options = replace(create_options_of(unlabelled(specs[0])), zone=",".join(zones))
    if len({each.runtime_version for each in specs}) > 1:  # each had its usual one
        options = replace(options, version="")
    return replace(options, accelerator_type=",".join(types), topology=options.topology * (len(types) == 1))


# The code.


def _code_of(run: Run, env: Mapping[str, str]) -> StoredDeploy:
    if not (paths := sorted((run.folder / "code").glob("*.json"))):
        raise _code_is_gone(run.id)
    code, *others = found = [read_deploy(path, with_secrets=False)[1] for path in paths]
    if problem := next((each for each in found if isinstance(each, TpuTuiError)), None):
        raise Refused(problem.message, "Launch it again from its folder.")
    assert isinstance(code, StoredDeploy)
    if any(other != code for other in others):
        raise Refused(f"The slices of run {run.id} each had code of their own.", "Deploy to each again.")
    _require_files(code, run.id)
    return _with_secrets(code, secret_names_in(paths[0]), env)


def _with_secrets(code: StoredDeploy, names: Sequence[str], env: Mapping[str, str]) -> StoredDeploy:
    """From this shell. What came from an env file is read from it again, while that is there."""
    recipe = replace(code.recipe, env_file=tuple(path for path in code.recipe.env_file if path.is_file()))
    in_files = look_up(replace(recipe, secrets=()))
    wanted = [*recipe.secrets, *(name for name in names if name not in in_files or name in env)]
    in_shell = {name: os.environ[name] for name in wanted if name in os.environ}
    recipe = recipe.override(env=in_shell | dict(env), secrets=wanted)
    return replace(code, recipe=recipe, variables=look_up(recipe))


def _require_files(code: StoredDeploy, run_id: str) -> None:
    folder = Blobs().folder
    if not all(os.path.exists(f"{folder}/{digest}") for digest in code.digests):
        raise _code_is_gone(run_id)


def _code_is_gone(run_id: str) -> Refused:
    kept = f"it is kept for {exact_duration(KEPT_SECONDS)}, and for the last {KEPT_RUNS} runs"
    return Refused(
        f"The code of run {run_id} is gone: {kept}.",
        f"Launch it again from its folder. For its commit and terms: tpu-tui runs show {run_id}",
    )


def _about(code: StoredDeploy, run_ids: Sequence[str]) -> list[str]:
    recipe, files = code.recipe, plural(sum(map(len, code.listings.values())), "file")
    commit = f", commit {code.commit[:10]}{' with changes' * code.dirty}" if code.commit else ""
    variables = [f"{name}={value}" for name, value in recipe.plain_env.items()]
    commands = {"Prelude": recipe.prelude, "Setup": recipe.setup_command, "Run": recipe.run}
    parts = {
        "Repeats": ", ".join(run_ids),
        "Source": f"the copy that was frozen then ({files}{commit}), to ~/{recipe.folder}",
        **{label: masked(text, recipe.secret_env.values()) for label, text in commands.items()},
        "Variables": " ".join([*variables, *(f"{name}={MASK}" for name in code.secret_names)]),
    }
    return [one_line(f"{label}: {text}") for label, text in parts.items() if text]
