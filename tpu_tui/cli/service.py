"""The service that resumes jobs after a reboot."""

import sys

import click

from tpu_tui.cli.common import command, dry_run_option, report, say
from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.hosting.service import interrupted_anywhere, resume_interrupted, service_for
from tpu_tui.ops.session import Session
from tpu_tui.text import shell_comment


@click.group("service")
def service() -> None:
    """Resume interrupted jobs after a reboot."""


@command("install")
@dry_run_option
def install(session: Session, dry_run: bool) -> None:
    """Add a systemd user unit or, on macOS, a launchd agent."""
    wanted = service_for()
    if dry_run:
        click.echo(shell_comment(f"Would write {wanted.path}:\n\n{wanted.text}"))
        return
    session.require_writable()
    wanted.install()
    say(f"Installed {wanted.path}. After a reboot, it resumes the interrupted jobs of every project.")
    if wanted.systemd:
        say("So that it starts with nobody logged in, turn on lingering: loginctl enable-linger")
    else:
        say("It starts when you log in.")
    for job in interrupted_anywhere(session.jobs):
        say(f"It will also resume {job.id} ({job.plan.title}), unless you run: tpu-tui jobs cancel {job.id}")


@click.command("remove")
def remove() -> None:
    """Take it away again. Running jobs go on."""
    installed = service_for()
    say(f"Removed {installed.path}." if installed.remove() else "The service is not installed.")


@command("resume")
def resume(session: Session) -> None:
    """What the service runs: resume the interrupted jobs of every project, without asking."""
    session.require_writable()
    failed = False
    for outcome in resume_interrupted(session.jobs):
        if isinstance(outcome, TpuTuiError):
            report(outcome)
            failed = True
        else:
            say(f"Resumed job {outcome.id} of {outcome.plan.project}: {outcome.plan.title}")
    sys.exit(failed)


for _subcommand in (install, remove, resume):
    service.add_command(_subcommand)
