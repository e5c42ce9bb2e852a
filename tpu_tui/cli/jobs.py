"""Looking at, following, cancelling and resuming jobs."""

import time

import click

from tpu_tui.cli.common import command, confirm, dry_run_option, emit, format_option, say, yes_option
from tpu_tui.cli.following import follow
from tpu_tui.errors import Refused
from tpu_tui.model import Json
from tpu_tui.ops.records.journal import Job
from tpu_tui.ops.records.statuses import UNFINISHED
from tpu_tui.ops.runs.opening import remaining
from tpu_tui.ops.session import Session
from tpu_tui.text import iso_time, printable, short_duration

_SYMBOLS = {"done": "✓", "running": "▸", "pending": " "}


@command("jobs", cls=click.Group, invoke_without_command=True)
@format_option
def jobs(session: Session, format: str) -> None:
    """List cloud changes, under way and past."""
    if click.get_current_context().invoked_subcommand is None:
        found = session.jobs.all()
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
    click.echo(printable("\n".join(lines)))


@command("follow")
@click.argument("job_id", metavar="ID")
def follow_(session: Session, job_id: str) -> None:
    """Report on a job until it ends."""
    raise click.exceptions.Exit(0 if follow(session, session.jobs.get(job_id)) else 1)


@command("cancel")
@click.argument("job_id", metavar="ID")
def cancel(session: Session, job_id: str) -> None:
    """Stop a job where it is. Cancelling never deletes."""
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
