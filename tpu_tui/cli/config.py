"""Settings, the check of a whole set-up, and shell completion."""

from typing import Any

import click
from click.shell_completion import get_completion_class

from tpu_tui.cli.common import command, emit, format_option, global_options, open_session, say
from tpu_tui.ops.doctor import examine
from tpu_tui.ops.session import Session
from tpu_tui.own_prices import merged_prices, parse_prices, prices_text
from tpu_tui.settings import KEYS, load_settings, parse_value, setting_name, store_setting, stored_setting
from tpu_tui.storage import config_file
from tpu_tui.text import printable
from tpu_tui.zones import full_zones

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
    store_setting((key,), parsed)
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
