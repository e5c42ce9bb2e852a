"""Commands that set tpu-tui up: settings, checks, and the service that resumes jobs."""

import sys
from dataclasses import replace
from typing import Any

import click
from click.shell_completion import get_completion_class

from tpu_tui.cli.common import (
    command,
    dry_run_option,
    emit,
    format_option,
    global_options,
    open_session,
    report,
    say,
)
from tpu_tui.errors import CloudError, Failure, Refused, TpuTuiError
from tpu_tui.ops import team
from tpu_tui.ops.doctor import examine
from tpu_tui.ops.hosting.service import interrupted_anywhere, resume_interrupted, service_for
from tpu_tui.ops.session import Session
from tpu_tui.settings import (
    KEYS,
    bucket_folder,
    full_zones,
    load_settings,
    merged_prices,
    parse_prices,
    parse_value,
    prices_text,
    setting_name,
    store_setting,
    stored_setting,
)
from tpu_tui.storage import config_file
from tpu_tui.text import printable, shell_comment, shell_word

# Settings, the check of a whole set-up, and shell completion.


key_argument = click.argument(
    "key", shell_complete=lambda _context, _parameter, typed: [key for key in KEYS if key.startswith(typed)]
)


def as_typed(value: Any) -> str:
    """A value as `config set` would take it."""
    if isinstance(value, tuple):
        return ",".join(value)
    if isinstance(value, dict):
        return prices_text(value)
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        return f"{value:.15g}"
    return str(value)


@command("get")
@key_argument
def get(session: Session, key: str) -> None:
    """Print a setting's value."""
    click.echo(printable(as_typed(getattr(session.settings, setting_name(key)))))


@click.command("set", params=[*global_options()])
@key_argument
@click.argument("value")
def set_(key: str, value: str) -> None:
    """Store a setting. Write a list with commas. A key such as prices.v6e.spot sets one price."""
    if key.lower().startswith("prices."):
        one = parse_prices(f"{key.partition('.')[2]}={value}", "config set")
        key, value = "prices", prices_text(merged_prices(stored_setting("prices") or {}, one))
    key = setting_name(key)
    parsed = parse_value(key, value, "config set")
    if key == "zones":
        parsed = full_zones(parsed)
    elif key == "zone":
        parsed = ",".join(full_zones(parsed))
    _store(key, parsed)


def _store(key: str, value: Any) -> None:
    store_setting((key,), value)
    if (origin := load_settings().origins[key]) != str(config_file()):
        say(f"Stored, but {origin} overrides it.")


@click.command("unset", params=[*global_options()])
@key_argument
def unset(key: str) -> None:
    """Remove a setting from the file."""
    store_setting((setting_name(key),), None)


@command("list")
@format_option
def list_(session: Session, format: str) -> None:
    """List every setting, and where its value came from."""
    settings = session.settings
    records = []
    for key in KEYS:
        value = getattr(settings, key)
        shown = as_typed(value) if format == "text" else value
        records.append({"key": key, "value": shown, "origin": settings.origins.get(key, "default")})
    emit(format, records, ["key", "value", "origin"])


@click.command("path", params=[*global_options()])
def path() -> None:
    """Print where the settings file is."""
    click.echo(config_file())


@click.command("doctor", params=[*global_options()])
@click.option("--notify", is_flag=True, help="Also send a test notification through notify_command.")
@format_option
@click.pass_context
def doctor(context: click.Context, notify: bool, format: str) -> None:
    """Check the whole set-up, and print the fix for each failure."""
    findings = list(examine(lambda: open_session(context), notify=notify))
    if format == "json":
        emit(format, [finding._asdict() for finding in findings], ())
    else:
        for finding in findings:
            symbol = {"ok": "✓", "failed": "✗", "skipped": "-"}[finding.status]
            fix = "".join(f"\n{'':17}{line}" for line in finding.fix.splitlines())
            click.echo(printable(f"{symbol} {finding.check:14} {finding.detail}{fix}"))
    context.exit(int(any(finding.status == "failed" for finding in findings)))


@click.command("completion", params=[*global_options()])
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a completion script: eval "$(tpu-tui completion bash)"."""
    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(context.find_root().command, {}, "tpu-tui", "_TPU_TUI_COMPLETE").source())


config = click.Group("config", [get, set_, unset, list_, path], help="Read and change settings.")


# A team's bucket.


@command("setup")
@click.argument("folder", metavar="[gs://BUCKET[/PATH]]", required=False)
def setup(session: Session, folder: str | None) -> None:
    """Test an existing bucket, and keep the team's locks and runs there.

    With no bucket, it prints the gcloud commands that make one.
    """
    if folder is None:
        click.echo(_how_to_share(session, "gs://BUCKET"))
        return
    folder = bucket_folder(folder.strip(), "tpu-tui")
    how = _how_to_share(session, folder)
    if old := [job.id for job in session.jobs.all() if job.outdated]:
        message = f"An older version runs job {old[0]}, and would not see the team's locks."
        raise Refused(message, "Take it over first: tpu-tui jobs resume")
    try:
        team.try_writing(Session(replace(session.settings, team_bucket=folder)))
    except CloudError as error:
        hints = {Failure.NOT_FOUND: how, Failure.PERMISSION: f"{error.hint}\n{how}"}
        raise CloudError(error.kind, error.message, hints.get(error.kind, error.hint)) from error
    _store("team_bucket", folder)
    say(f"{folder} honours conditional writes, and is now the team_bucket.")
    if any(held.alive and held.kind == "lock" for held in session.reservations.survey("last").holds):
        say("The locks on this machine still count here. Lock them again for the team to see them.")
    click.echo(how)


def _how_to_share(session: Session, folder: str) -> str:
    make, grant = team.gcloud_lines(session.settings, "/".join(folder.split("/")[:3]))
    return (
        f"# To make the bucket, if there is none:\n{make}\n"
        f"# To let a colleague in (or serviceAccount:EMAIL):\n{grant}\n"
        f"# Then on each machine:\ntpu-tui team setup {shell_word(folder)}"
    )


team_group = click.Group("team", [setup], help="Share locks and runs with a team, through a bucket.")


# The service that resumes jobs after a reboot.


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
