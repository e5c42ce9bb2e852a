"""Confirming a plan, and following, cancelling and resuming jobs."""

import codecs
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from tpu_tui.cli.common import (
    Callback,
    command,
    confirm,
    dry_run_option,
    emit,
    format_option,
    say,
    yes_option,
)
from tpu_tui.errors import Refused
from tpu_tui.model import Json
from tpu_tui.ops.records.journal import Job, Progress
from tpu_tui.ops.records.plan import Plan, Watch
from tpu_tui.ops.records.statuses import UNFINISHED
from tpu_tui.ops.runs.opening import remaining
from tpu_tui.ops.session import Session
from tpu_tui.text import iso_time, one_line, printable, short_duration

if TYPE_CHECKING:
    from tpu_tui.cli.launch_log import LaunchLog

# Showing a plan, asking, and following its job.


def plan_options(function: Callback) -> Callback:
    detach = click.option("--async", "detach", is_flag=True, help="Print the job's id, and do not wait.")
    return yes_option(dry_run_option(detach(function)))


def carry_out(
    session: Session,
    plan: Plan,
    *,
    yes: bool,
    dry_run: bool,
    detach: bool,
    start: Callable[[], Job] | None = None,
) -> None:
    """`start` is for a plan whose job needs more than its journal."""
    succeeded = True
    if dry_run:
        click.echo(plan.script())
    else:
        session.require_writable()
        say(f"{plan.describe()}\n")
        if commands := plan.commands():
            say(f"The same with gcloud:\n{commands}\n")
        confirm(f"{plan.title}?", yes, typed=plan.typed_confirmation)
        job = start() if start else session.jobs.start(plan)
        succeeded = see_through(session, job, detach=detach)
    if plan.skipped or not succeeded:
        raise click.exceptions.Exit(1)


def see_through(session: Session, job: Job, *, detach: bool) -> bool:
    """Follow a job that has just started or, with `detach`, print its id. False if it failed."""
    if detach:
        click.echo(job.id)
        return _wait_until_sent(job)
    return follow(session, job, owner=job.plan.action == "babysit")


def _wait_until_sent(job: Job) -> bool:
    """Like gcloud's --async, return once Google has the first request, so that the next command sees it."""
    while any(progress.status == "running" and not progress.under_way for progress in job.refresh().tasks):
        time.sleep(0.02)
    failed = [progress for progress in job.tasks if progress.status not in ("running", "done")]
    for progress in failed:
        _report_end(job, progress)
    return not failed


def follow(session: Session, job: Job, *, owner: bool = False) -> bool:
    """Report on a job until it ends, and say whether it succeeded. Ctrl-C cancels it only for its `owner`."""
    shown: dict[int, object] = {}
    announced: dict[int, int] = {}  # the step of each task whose title has been printed
    alerts = 0
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    say(f"Job {job.id}")
    launch_log = _launch_log(session, job)
    job.output_file.touch(0o600)
    try:
        with job.output_file.open("rb") as output:
            while True:
                running = job.refresh().status == "running"
                for number, progress in enumerate(job.tasks):
                    state = (
                        progress.status,
                        progress.step,
                        progress.note,
                        progress.until,
                        bool(progress.times),
                    )
                    if shown.get(number) != state and progress.status == "running" and progress.times:
                        _say_doing(progress, announced.get(number) == progress.step)
                        announced[number] = progress.step
                    shown[number] = state
                click.echo(printable(decode(output.read())), nl=False, err=True)
                if launch_log:
                    launch_log.print_news()
                if job.plan.watches:
                    for alert in job.alerts[alerts:]:
                        say(f"{time.strftime('%H:%M:%S', time.localtime(alert['time']))} {alert['text']}")
                alerts = len(job.alerts)
                if not running:
                    break
                time.sleep(0.05)
    except KeyboardInterrupt:
        if owner:
            session.jobs.cancel(job)
            say("\nStopped watching.")
        else:
            say(f"\nThe job goes on. See it with: tpu-tui jobs follow {job.id}, or cancel it the same way.")
        return False
    if launch_log:
        launch_log.finish()
    for progress in job.tasks:
        _report_end(job, progress)
    return job.succeeded


def _launch_log(session: Session, job: Job) -> "LaunchLog | None":
    if job.plan.action != "launch":
        return None
    from tpu_tui.cli.launch_log import LaunchLog  # only a launch needs the code that reads logs

    return LaunchLog(replace(session.settings, project=job.plan.project, endpoints=job.plan.endpoints), job)


def _say_doing(progress: Progress, announced: bool) -> None:
    """A watch lasts for days, so after its title only its news is printed."""
    name = progress.task.ref.name
    if not (announced and isinstance(progress.task.steps[progress.step], Watch)):
        say(f"{name}: {_doing(progress)}")
    elif progress.note:
        say(f"{name}: {progress.activity}")


def _doing(progress: Progress) -> str:
    steps = progress.task.steps
    title = f"[{progress.step + 1}/{len(steps)}] {one_line(steps[progress.step].title)}"
    return f"{title} ({progress.activity})" if progress.note else title


def _report_end(job: Job, progress: Progress) -> None:
    task = progress.task
    if progress.status == "done":
        ending = progress.message or f"{job.plan.action} done in {short_duration(progress.took)}"
        click.echo(printable(f"{progress.place}: {ending}"))
    elif progress.status == "interrupted":
        say(f"{task.ref}: interrupted.\nTo go on: tpu-tui jobs resume {job.id}")
    else:
        say(f"{'Error: ' if progress.status == 'failed' else ''}{task.ref}: {progress.message}")
    if progress.hint:
        say(progress.hint)


# Looking at, following, cancelling and resuming jobs.


_SYMBOLS = {"done": "✓", "running": "▸", "pending": " "}


@command("jobs", cls=click.Group, invoke_without_command=True)
@format_option
def jobs(session: Session, format: str) -> None:
    """List cloud changes, under way and past."""
    if click.get_current_context().invoked_subcommand is None:
        found = session.jobs.all()
        ids = {job.id for job in found}
        if format == "text":  # a watch's own jobs are listed by its `jobs show`
            found = [job for job in found if job.listed_under not in ids]
        records = [_record(job) if format == "json" else _row(job) for job in found]
        emit(format, records, ["id", "job", "status", "age", "detail"])
        _name_unreadable(session)


@command("show")
@click.argument("job_id", metavar="ID")
@format_option
def show(session: Session, job_id: str, format: str) -> None:
    """Show a job's steps, commands, timings and errors."""
    job = session.jobs.get(job_id)
    if format == "json":
        emit(format, [_record(job)], ())
        return
    lines = [f"{job.id}  {job.plan.title}: {job.status}"]
    for task in _record(job)["targets"]:
        lines += ["", f"{task['zone']}/{task['name']}: {task['status']}"]
        for step in task["steps"]:
            took = "" if step["seconds"] is None else f"  ({short_duration(step['seconds'])})"
            lines.append(f"  {_SYMBOLS.get(step['status'], '✗')} {step['title']}{took}")
            lines += [f"      {step['command']}"] if step["command"] else []
        lines += [f"  {line}" for text in (task["message"], task["hint"]) for line in text.splitlines()]
    if own := [each for each in session.jobs.all() if job.id in (each.plan.parent, each.plan.race_of)]:
        lines += ["", "Its own jobs:"]
        lines += [f"  {each.id}  {each.plan.title}: {each.status}" for each in reversed(own)]
    click.echo(printable("\n".join(lines)))


@command("follow")
@click.argument("job_id", metavar="ID")
def follow_(session: Session, job_id: str) -> None:
    """Report on a job until it ends."""
    raise click.exceptions.Exit(0 if follow(session, session.jobs.get(job_id)) else 1)


@command("cancel")
@click.argument("job_id", metavar="ID")
def cancel(session: Session, job_id: str) -> None:
    """Stop a job where it is. That deletes nothing but a race's losers."""
    job = session.jobs.get(job_id)
    if job.status not in UNFINISHED:
        raise Refused(f"Job {job.id} has already ended: {job.status}.", f"See: tpu-tui jobs show {job.id}")
    session.jobs.cancel(job)
    follow(session, job)


@command("resume")
@click.argument("job_id", metavar="[ID]", required=False)
@yes_option
@dry_run_option
@click.option("--async", "detach", is_flag=True, help="Print each job's id, and do not wait.")
def resume(session: Session, job_id: str | None, yes: bool, dry_run: bool, detach: bool) -> None:
    """Go on with a job or, with no ID, with every one that is interrupted or run by an older version."""
    chosen = [session.jobs.get(job_id)] if job_id else session.jobs.to_resume()
    succeeded = bool(job_id) or not _name_unreadable(session)
    if not chosen and succeeded:
        say("No job is interrupted.")
    plans = [remaining(session, job) for job in chosen]
    if dry_run:
        click.echo("\n".join(plan.script() for plan in plans))
        return
    session.require_writable()
    for job, plan in zip(chosen, plans, strict=True):
        say(f"What remains of job {job.id}. {plan.describe()}\n")
        confirm(f"Resume {job.id}?", yes, typed=plan.typed_confirmation)
    for job in chosen:
        session.jobs.resume(job)
    for job in chosen:
        if detach or job.plan.watches:  # that may not end for days
            click.echo(job.id)
        else:
            succeeded &= follow(session, job)
    raise click.exceptions.Exit(0 if succeeded else 1)


def _name_unreadable(session: Session) -> bool:
    for error in session.jobs.unreadable():
        say(f"A job is left out. {error.message} {error.hint}")
    return bool(session.jobs.unreadable())


def _row(job: Job) -> Json:
    age = short_duration(time.time() - job.created)
    return {"id": job.id, "job": job.plan.title, "status": job.status, "age": age, "detail": job.detail}


def _record(job: Job) -> Json:
    """Scripts depend on these keys."""
    targets = [
        {
            "name": progress.place.name,
            "zone": progress.place.zone,
            "status": progress.status,
            "message": progress.message,
            "hint": progress.hint,
            "recoveries": progress.recoveries,
            "steps": [
                {
                    "title": step.title,
                    "command": job.plan.command(step),
                    "status": progress.status_of(number),
                    "seconds": progress.seconds(number),
                }
                for number, step in enumerate(progress.task.steps)
            ],
        }
        for progress in job.tasks
    ]
    return {
        "id": job.id,
        "action": job.plan.action,
        "project": job.plan.project,
        "status": job.status,
        "create_time": iso_time(job.created),
        "pid": job.pid if job.status == "running" else None,
        "outdated": job.outdated,
        "targets": targets,
    }


assert isinstance(jobs, click.Group)
for _subcommand in (show, follow_, cancel, resume):
    jobs.add_command(_subcommand)
