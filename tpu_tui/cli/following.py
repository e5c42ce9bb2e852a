"""Showing a plan, asking, and following its job."""

import codecs
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from tpu_tui.cli.common import Callback, confirm, dry_run_option, say, yes_option
from tpu_tui.ops.records.journal import Job, Progress
from tpu_tui.ops.records.plan import Plan
from tpu_tui.ops.records.steps import Watch
from tpu_tui.ops.session import Session
from tpu_tui.text import one_line, printable, short_duration

if TYPE_CHECKING:
    from tpu_tui.cli.launch_log import LaunchLog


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
