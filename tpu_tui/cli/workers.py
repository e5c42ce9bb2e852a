"""Commands that work on a TPU's workers."""

import asyncio
import functools
import getpass
import os
import re
import shlex
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import click

from tpu_tui.cli.common import (
    Callback,
    command,
    confirm,
    dry_run_option,
    emit,
    force_option,
    format_option,
    report,
    say,
    yes_option,
)
from tpu_tui.cli.log_printing import conclude, folding_log, footer, printing_log
from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.fleet.select import is_glob
from tpu_tui.loading import bulk_import
from tpu_tui.model import Group, Tpu
from tpu_tui.ops.records.runs import Runs
from tpu_tui.ops.runs.opening import wait_for_first_run
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers import groups
from tpu_tui.ops.workers.groups import FreePlan, Outcomes, each_member, unanswered
from tpu_tui.ops.workers.preludes import shown_with_prelude
from tpu_tui.ops.workers.stacks import read_dump
from tpu_tui.remote.deploys.preview import gcloud_ssh
from tpu_tui.remote.logs.buffer import prefix
from tpu_tui.remote.logs.lines import Extent
from tpu_tui.remote.status import RunStatus, name_workers, parse_workers
from tpu_tui.remote.telemetry.readings import Usage, WorkerChips, diagnose, percent_used
from tpu_tui.text import shell_comment, shell_line, shell_word, short_duration

if TYPE_CHECKING:
    from tpu_tui.ops.workers.workbench import Workbench

# gcloud's ssh flags on `ssh` and `run`. Each works, or is refused with what to do instead.


_KEYS_STAY = "A key that tpu-tui adds does not expire. Add an expiring one with gcloud first."
_INSTEAD = {
    "--batch-size": "Limit the connections being opened at once: tpu-tui config set ssh_handshakes N",
    "--node": "Name one slice, or the multislice request for all of them.",
    "--output-directory": "Redirect the output of `tpu-tui run`. Each line starts with its worker.",
    "--ssh-flag": "Put ssh's own flags last: tpu-tui ssh TPU -- -L 6006:localhost:6006",
    "--ssh-key-expiration": _KEYS_STAY,
    "--ssh-key-expire-after": _KEYS_STAY,
    "--strict-host-key-checking": "Host keys are always checked, and a recreated TPU raises no alarm.",
}
_SWITCHES_INSTEAD = {
    "--force-key-file-overwrite": "Move the broken key away, or set ssh_key to another file.",
    "--plain": "For entries that you can edit and give to ssh, run: tpu-tui ssh-config",
}


def gcloud_ssh_flags(function: Callback) -> Callback:
    """For a command whose `tpu` may be USER@NAME. It gets the name, and a Session with these settings."""

    @click.option("--tunnel-through-iap", is_flag=True, help="As the setting ssh_route = iap.")
    @click.option("--internal-ip", is_flag=True, help="As the setting ssh_route = internal.")
    @click.option("--ssh-key-file", metavar="FILE", help="As the setting ssh_key.")
    @functools.wraps(function)
    def with_flags(
        session: Session,
        tpu: str,
        tunnel_through_iap: bool,
        internal_ip: bool,
        ssh_key_file: str | None,
        **arguments: Any,
    ) -> Any:
        if tunnel_through_iap and internal_ip:
            raise BadInput("--tunnel-through-iap and --internal-ip are two routes.", "Leave one out.")
        settings = session.settings
        user, _, name = tpu.rpartition("@")
        route = "iap" if tunnel_through_iap else "internal" if internal_ip else settings.ssh_route
        settings = replace(
            settings,
            ssh_route=route,
            ssh_user=user or settings.ssh_user,
            ssh_key=ssh_key_file or settings.ssh_key,
        )
        return function(Session(settings), tpu=name, **arguments)

    command: Callback = with_flags
    for flag in (*_INSTEAD, *_SWITCHES_INSTEAD):
        is_flag = flag in _SWITCHES_INSTEAD
        command = click.option(flag, is_flag=is_flag, hidden=True, expose_value=False, callback=_refuse)(
            command
        )
    return command


def _refuse(context: click.Context, option: click.Parameter, value: Any) -> None:
    if value and not context.resilient_parsing:
        flag = option.opts[0]
        raise BadInput(f"tpu-tui does not take gcloud's {flag}.", (_INSTEAD | _SWITCHES_INSTEAD)[flag])


# Reaching workers from a command, and the commands that log in to them.


T = TypeVar("T")


def with_workbench(session: Session, work: Callable[["Workbench"], Awaitable[T]]) -> T:
    with bulk_import():
        from tpu_tui.ops.workers.workbench import Workbench

    async def ask(prompt: str) -> str | None:
        try:
            return getpass.getpass(f"{prompt}: ") if sys.stdin.isatty() else None
        except EOFError:
            return None

    async def main() -> T:
        async with Workbench(session, ask_passphrase=ask) as bench:
            return await work(bench)

    try:
        return asyncio.run(main())
    finally:
        footer.close()


def find_group(session: Session, pattern: str, *, certain: bool = False) -> Group:
    """One TPU, a multislice request's slices, or what a glob fits."""
    return Group(tuple(session.find([pattern], certain=certain)))


def on_each(session: Session, group: Group, work: Callable[["Workbench", Tpu], Awaitable[T]]) -> Outcomes[T]:
    return with_workbench(session, lambda bench: each_member(group, lambda member: work(bench, member)))


def finish(outcomes: Outcomes[T], failed: bool = False) -> NoReturn:
    """Report the TPUs on which the work could not be done, and exit."""
    for problem in outcomes.problems:
        report(problem)
    sys.exit(max(outcomes.exit_code, int(failed)))


@command("ssh")
@click.argument("tpu")
@click.argument("words", nargs=-1, metavar="[-- SSH_ARGUMENTS]")
@click.option("--worker", default="0", metavar="N", help="Which worker; 0 by default.")
@click.option("--command", "line", hidden=True)
@gcloud_ssh_flags
def ssh(session: Session, tpu: str, words: tuple[str, ...], worker: str, line: str | None) -> None:
    """Open a shell on one worker. The TPU may be USER@NAME."""
    if line is not None or not re.fullmatch(r"\s*[0-9]{1,9}\s*", worker):
        instead = shell_line(["tpu-tui", "run", tpu, f"--worker={worker}", "--", line or "CMD"])
        raise BadInput(
            "ssh opens a shell on one worker, which --worker names by its number.",
            f"For a command, on one worker or many, run: {instead}",
        )
    target = session.find_one(tpu)
    argv = with_workbench(session, lambda bench: bench.shell_argv(target, int(worker)))
    try:
        os.execvp(argv[0], [*argv, *words])
    except OSError as error:
        raise TpuTuiError(f"Cannot start ssh: {error.strerror}.", "Install an OpenSSH client.") from error


@command("ssh-config")
@click.argument("tpus", nargs=-1, metavar="[TPU...]")
def ssh_config(session: Session, tpus: tuple[str, ...]) -> None:
    """Print Host entries for ssh and editors; by default, for every ready TPU."""
    problems: list[TpuTuiError] = []
    if tpus:
        targets = session.find(tpus)
    else:
        fleet = session.fleet()
        targets = [tpu for tpu in fleet.tpus if tpu.state == "READY" and not tpu.legacy]
        problems += filter(None, [fleet.problem()])
    text, left_out = with_workbench(session, lambda bench: bench.host_entries(targets))
    click.echo(text, nl=False)
    for problem in problems + left_out:
        report(problem)
    sys.exit(bool(problems or left_out))


# Commands that run things on workers and show their output.


worker_option = click.option("--worker", default="all", metavar="W", help="all (the default), 0, 1,4 or 1-3.")


@command("run")
@click.argument("tpu")
@click.argument("words", nargs=-1, metavar="-- CMD")
@worker_option
@click.option("--command", "line", hidden=True)
@dry_run_option
@gcloud_ssh_flags
def run(
    session: Session, tpu: str, words: tuple[str, ...], worker: str, line: str | None, dry_run: bool
) -> None:
    """Run a shell command on the workers.

    One argument is a line for the shell. Several are a program and its arguments, passed as they are.
    """

    if bool(words) == (line is not None):
        raise BadInput("run takes one command.", f"Write it like: tpu-tui run {tpu} -- hostname")
    shell_command = line if line is not None else words[0] if len(words) == 1 else shlex.join(words)
    group = find_group(session, tpu, certain=True)
    if dry_run:
        script = ["set -e"]
        for member in group.members:
            numbers = parse_workers(worker, member.worker_count)
            chosen = "all" if len(numbers) == member.worker_count else ",".join(map(str, numbers))
            shown = shown_with_prelude(session.settings, member.ref, shell_command)
            script.append(gcloud_ssh(session.settings, member, shown, chosen))
        click.echo("\n".join(script))
        return

    async def on(bench: "Workbench", member: Tpu) -> dict[int, int | None]:
        return await bench.run(member, shell_command, worker, log=printing_log(member=group.label(member)))

    outcomes = on_each(session, group, on)
    for member, codes in outcomes.results.items():
        start = prefix(None, group.label(member))
        for code in dict.fromkeys(codes.values()):
            workers = name_workers(number for number in codes if codes[number] == code)
            say(f"{start}{workers}: {'no exit code' if code is None else f'exit code {code}'}")
    finish(outcomes, failed=any(set(codes.values()) != {0} for codes in outcomes.results.values()))


@command("logs")
@click.argument("tpu", required=False)
@click.option("--run", "run_id", metavar="ID", help="This run, with its setup, in place of a TPU's latest.")
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="With --run; by default its last.")
@click.option("--follow", "-f", is_flag=True, help="Go on until the run ends; exit 1 unless it succeeds.")
@worker_option
@click.option("--search", default="", metavar="TEXT", help="Only lines that contain this, in any case.")
@click.option("--fold", is_flag=True, help="Print once, after x32, a line that 32 workers print.")
@click.option("--tail", type=click.IntRange(0), metavar="N", help="Start at each worker's last N lines.")
@click.option("--previous", is_flag=True, help="The run before the latest.")
@click.option("--timestamps", is_flag=True, help="Put before each line when it was written, in UTC.")
def logs(
    session: Session,
    tpu: str | None,
    run_id: str | None,
    attempt: int | None,
    follow: bool,
    worker: str,
    search: str,
    fold: bool,
    tail: int | None,
    previous: bool,
    timestamps: bool,
) -> None:
    """Print the detached run's output, from all workers.

    If the TPU is gone or out of reach, it prints the copy that launch or babysit brought home.
    """
    with bulk_import():
        from tpu_tui.ops.ledger.choosing import one_named
        from tpu_tui.ops.ledger.index import RunIndex
        from tpu_tui.ops.ledger.team import named_here
        from tpu_tui.ops.workers.log_copies import RunLogs, find_logged
        from tpu_tui.ops.workers.run_logs import find_attempt, wait_for_start

    if (tpu is None) == (run_id is None):
        raise BadInput("Name a TPU, or a run with --run, and not both.", "For runs' ids: tpu-tui runs")
    if previous if run_id else attempt:
        raise BadInput("--previous goes with a TPU, and --attempt with --run.", "Leave it out.")
    if fold and follow:
        raise BadInput(
            "--fold cannot go with --follow, since a printed count cannot grow.",
            "Leave one out, or follow it folded in the app: press l, then f.",
        )

    async def read(bench: "Workbench", member: Tpu) -> bool:
        label, runs = group.label(member), RunLogs(session, bench, member, worker)
        with ExitStack() as stack:
            if fold:
                log = stack.enter_context(folding_log(search, label, timestamps))
            else:
                log = printing_log("", search, label, timestamps)
            if found:
                status, copied = await found.read(
                    bench, member, log, worker, Extent(tail), follow=follow, with_setup=tail is None
                )
            elif previous:
                status = await runs.previous(log, Extent(tail))
            else:
                status = await runs.latest(log, Extent(tail), follow=follow)
        return conclude(status, log, label, copied=copied if found else runs.copy is not None)

    found, all_began = None, True
    if tpu is None:
        rows = named_here(session, RunIndex(session), [run_id or ""])
        run = Runs(session.settings).get(one_named(rows, run_id or "").id)
        found = find_attempt(session, wait_for_start(session, run, attempt, say) if follow else run, attempt)
        group = Group(tuple(found.tpus))
    else:
        all_began = wait_for_first_run(session, tpu, say) if follow and not previous else True
        group = Group(tuple(find_logged(session, tpu)))
    outcomes = on_each(session, group, read)
    finish(outcomes, failed=follow and not (all_began and all(outcomes.results.values())))


@command("kill")
@click.argument("tpu")
@force_option
@dry_run_option
@yes_option
def kill(session: Session, tpu: str, force: bool, dry_run: bool, yes: bool) -> None:
    """End the detached run, and every process that it started."""
    group = find_group(session, tpu, certain=True)
    if dry_run:
        plan = "Would end the run on every worker of {}. gcloud has no such command."
        click.echo("\n".join(["set -e", *(shell_comment(plan.format(each.ref)) for each in group.members)]))
        return
    if len(group.members) > 1 and is_glob(tpu) and sys.stdin.isatty():  # a glob may fit more than was meant
        confirm(f"End the runs on {', '.join(map(group.label, group.members))}?", yes)
    outcomes = on_each(session, group, lambda bench, member: bench.kill(member, force=force))
    for member, killed in outcomes.results.items():
        label = group.label(member)
        if killed:
            say(f"Killed the run on {name_workers(killed)}{f' of {label}' if label else ''}.")
        else:
            hint = f"To see what holds the chips: tpu-tui chips {label or tpu}"
            say(f"Nothing of ours is running on {label or member.name}. {hint}")
    finish(outcomes)


# Commands that look after the chips.


_COLUMNS = ["worker", "duty", "hbm_gib", "load", "memory", "disk", "holders"]


@command("chips")
@click.argument("tpu")
@format_option
def chips(session: Session, tpu: str, format: str) -> None:
    """Show each worker's chip use, load, memory and disk, and who holds the chips."""

    async def read(bench: "Workbench", member: Tpu) -> tuple[list[WorkerChips], RunStatus]:
        return await bench.chips(member), await bench.status(member)

    def record(member: Tpu, worker: WorkerChips) -> dict[str, Any]:
        if format == "json":
            return _chips_record(worker) | {"name": member.name, "zone": member.zone}
        return _chips_row(worker) | {"name": group.label(member)}

    group = find_group(session, tpu)
    outcomes, problems = on_each(session, group, read), []
    if records := [
        record(member, each) for member, (workers, _) in outcomes.results.items() for each in workers
    ]:
        emit(format, records, _COLUMNS if len(group.members) == 1 else ["name", *_COLUMNS])
    for member, (workers, status) in outcomes.results.items():
        label = group.label(member)
        if strays := [holder.words(label) for worker in status.workers for holder in worker.strays]:
            lines = [f"Held by something that is not the run: {words}" for words in strays]
            say("\n".join([*lines, f"To end what holds the chips: tpu-tui free {shell_word(member.name)}"]))
        if (verdict := diagnose(workers, status)) == "stalled":
            run, silent = f"The run on {label}" if label else "The run", short_duration(status.silent or 0)
            say(f"{run} looks stalled: its chips are idle, and silent for {silent}.")
        elif verdict == "idle":
            say(f"{label or member.name} is idle.")
        problems += unanswered(group, member, {worker.worker: worker.error for worker in workers})
    for problem in problems:
        report(problem)
    finish(outcomes, failed=bool(problems))


@command("stacks")
@click.argument("tpu")
@format_option
def stacks(session: Session, tpu: str, format: str) -> None:
    """Show where the run's Python processes are, with the odd worker first.

    Equal stacks are shown once, innermost frame first. No process is paused.
    """
    group = find_group(session, tpu)
    installing = functools.cache(lambda: say("Installing py-spy under ~/.tpu-tui on the workers."))
    dump = with_workbench(session, lambda bench: read_dump(bench, group, installing))
    if format == "json":
        emit(format, dump.records, ())
    else:
        click.echo(dump.text)
    for problem in dump.problems:
        report(problem)
    sys.exit(bool(dump.problems))


@command("free")
@click.argument("tpu")
@yes_option
@force_option
@dry_run_option
def free(session: Session, tpu: str, yes: bool, force: bool, dry_run: bool) -> None:
    """End the processes that hold the chips, and remove libtpu's stale lock file."""

    async def look(bench: "Workbench", member: Tpu) -> list[WorkerChips]:
        if not dry_run:  # nobody is asked to agree to what a guard would then refuse
            await bench.guard(member, force=force)
        return await bench.chips(member)

    group = find_group(session, tpu, certain=True)
    plan = groups.FreePlan(on_each(session, group, look))
    if not plan.holders:
        finish(plan.readings)
    if dry_run:
        click.echo("\n".join(_free_script(session, plan)))
        for problem in plan.unread:
            report(problem)
        finish(plan.readings, failed=bool(plan.unread))
    if lines := plan.lines:
        say("\n".join(lines))
        confirm(f"End {'this process' if len(lines) == 1 else f'these {len(lines)} processes'}?", yes)
    else:
        say("No process was found holding the chips.")
    result = with_workbench(session, lambda bench: groups.free_chips(bench, plan, force=force))
    for member, workers in result.freed.results.items():
        for freed in workers:
            done = [f"ended {pid}" for pid in freed.ended]
            if freed.lock_removed:
                done.append(f"removed {session.settings.libtpu_lockfile}")
            if done:
                say(prefix(freed.worker, group.label(member)) + ", ".join(done))
    for problem in result.problems:
        report(problem)
    sys.exit(max(result.freed.exit_code, int(bool(result.problems))))


def _free_script(session: Session, plan: FreePlan) -> list[str]:
    settings, lockfile = session.settings, session.settings.libtpu_lockfile
    path = f"~/{shell_word(lockfile[2:])}" if lockfile.startswith("~/") else shell_word(lockfile)
    lines = ["set -e"]
    for member, holders in plan.holders.items():
        for holder in holders:
            lines.append(shell_comment(holder.words(plan.readings.group.label(member))))
            lines.append(gcloud_ssh(settings, member, f"sudo kill {holder.pid}", str(holder.worker)))
        lines.append(gcloud_ssh(settings, member, f"sudo rm -f {path}"))
    return lines


def _chips_record(worker: WorkerChips) -> dict[str, Any]:
    def sizes(usage: Usage | None) -> dict[str, int] | None:
        return usage._asdict() if usage else None

    listed = [{"duty": chip.duty, "hbm": sizes(chip.hbm)} for chip in worker.chips or ()]
    return vars(worker) | {
        "chips": listed or None,
        "memory": sizes(worker.memory),
        "disk": sizes(worker.disk),
        "holders": [{"pid": one.pid, "user": one.user, "command": one.command} for one in worker.holders],
        "error": worker.error or None,
    }


def _chips_row(worker: WorkerChips) -> dict[str, Any]:
    def share(usage: Usage | None) -> str | None:
        return None if (percent := percent_used(usage)) is None else f"{percent:.0f}%"

    chips = worker.chips or ()
    hbm = (f"{chip.hbm.used / 2**30:.1f}/{chip.hbm.total / 2**30:.0f}" if chip.hbm else "-" for chip in chips)
    return {
        "worker": worker.worker,
        "duty": " ".join("-" if chip.duty is None else f"{chip.duty:.0f}%" for chip in chips)
        or worker.why_no_chips,
        "hbm_gib": " ".join(hbm),
        "load": None if worker.load is None else f"{worker.load:.1f}",
        "memory": share(worker.memory),
        "disk": share(worker.disk),
        "holders": ", ".join(f"{one.user} {one.pid} {one.command[:40]}" for one in worker.holders),
    }
