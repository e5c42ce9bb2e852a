"""The flags that describe a new TPU, for every command that makes one. They are gcloud's."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import click

from tpu_tui.cli.common import Callback, say
from tpu_tui.errors import BadInput
from tpu_tui.model import FLEX_START
from tpu_tui.ops.planning.create_fields import FIELDS, CreateField, CreateOptions
from tpu_tui.ops.planning.create_options import normalized, preset
from tpu_tui.settings import Settings

_Decorator = Callable[[Callback], Callback]
_SCHEDULING_HELP = {
    "spot": "Cheap, and can be preempted at any time.",
    "preemptible": "The older kind of spot, which ends within 24 hours.",
    "reserved": "Use the project's reserved capacity.",
    "on-demand": "Full price. The default, unless a preset or setting says otherwise.",
}
_WITH_ALPHA = "Leave it out, or create this one with: gcloud alpha compute tpus"
_IN_GCLOUD = (
    "Put it in a gcloud configuration (gcloud config set {} ...), and choose that with --configuration."
)
_LIST_IT = "Leave it out, and afterwards run: tpu-tui list --format json"
# gcloud's flags that we cannot honour, each with the next step.
_REFUSED = {
    "--autocheckpoint-enabled": _WITH_ALPHA,
    "--image": _WITH_ALPHA,
    "--workload-type": _WITH_ALPHA,
    "--network-config": "For one network, use --network, --subnetwork and --internal-ips.",
    "--account": _IN_GCLOUD.format("account"),
    "--impersonate-service-account": _IN_GCLOUD.format("auth/impersonate_service_account"),
    "--access-token-file": _IN_GCLOUD.format("auth/access_token_file"),
    "--billing-project": _IN_GCLOUD.format("billing/quota_project"),
    "--flags-file": "Keep the flags in a preset, and use --preset.",
    "--format": _LIST_IT,
    "--flatten": _LIST_IT,
    "--trace-token": "Leave it out.",
}
# These change nothing about the TPU, so a line that has them still works.
_IGNORED_SWITCHES = (
    "--no-async",
    "--no-quiet",
    "--no-autocheckpoint-enabled",
    "--user-output-enabled",
    "--no-user-output-enabled",
)


def create_flags(function: Callback) -> Callback:
    """Adds the flags. The command takes them as `**flags` for `create_options_from`, and also takes `yes`."""
    for option in reversed(list(_options())):
        function = option(function)
    return function


def create_options_from(settings: Settings, flags: Mapping[str, Any]) -> CreateOptions:
    """The preset, if one is named, under the flags. Other keys of `flags` are ignored."""
    written = {key: flags.get(_argument(field)) for key, field in FIELDS.items()}
    given = {key: _value(FIELDS[key], value) for key, value in written.items() if value}
    chosen = [how for how in _SCHEDULING_HELP if flags[how.replace("-", "_")]]
    if len(chosen) > 1:
        raise BadInput(f"--{chosen[0]} and --{chosen[1]} cannot be combined.", "Keep one of them.")
    zone = settings.zone if settings.origins.get("zone") == "flag" else ""
    options = CreateOptions(**given, zone=zone, scheduling="".join(chosen))
    if runtime := flags["runtime_version"]:
        if options.version not in ("", runtime):
            raise BadInput("--version and --runtime-version cannot be combined.", "Keep one of them.")
        # Only gcloud's queued-resources create has both this spelling and a count.
        options = replace(options, version=runtime, queued=options.queued or options.node_count > 0)
    if flags["preset_name"]:
        options = preset(settings, flags["preset_name"]).overlaid(options)
    return _switched_off(options, settings, flags)


def _switched_off(options: CreateOptions, settings: Settings, flags: Mapping[str, Any]) -> CreateOptions:
    """A --no-... flag undoes what a preset or a setting says."""
    off: dict[str, Any] = {
        key: False for key, field in FIELDS.items() if flags.get(_argument(field)) is False
    }
    scheduling = normalized(options).scheduling or settings.scheduling
    if flags.get(scheduling) is False or ("flex_start" in off and scheduling == FLEX_START):
        options = options.overlaid(CreateOptions(scheduling="on-demand"))
    options = replace(options, **off)
    if "queued" in off and options.queueing_flags:
        raise BadInput(
            f"--no-queued and {options.queueing_flags[0]} cannot be combined.", "Keep one of them."
        )
    return options


def _argument(field: CreateField) -> str:
    """Prefixed, as a command's other arguments can have the same names: the planner has a `version` too."""
    return f"tpu_{field.key}"


def _value(field: CreateField, given: Any) -> Any:
    if field.repeated or not isinstance(given, tuple):
        return given
    if len(given) > 1:
        say(f"As in gcloud, only the last {field.flag} counts. Put them all in one, with commas between.")
    return field.parse(given[-1])


def _options() -> Iterator[_Decorator]:
    yield click.option("--preset", "preset_name", metavar="P", help="Start from a preset; flags override it.")
    for field in FIELDS.values():
        if field.key == "scheduling":
            yield from _scheduling_options()
        elif field.help:
            yield _option(field)
        if field.key == "version":
            yield click.option("--runtime-version", metavar="RUNTIME", help="The same as --version.")
    yield click.option("--verbosity", hidden=True, expose_value=False)
    yield click.option(*_IGNORED_SWITCHES, is_flag=True, hidden=True, expose_value=False)
    for flag in _REFUSED:
        yield click.option(
            flag, is_flag=False, flag_value="", hidden=True, expose_value=False, callback=_refuse
        )


def _scheduling_options() -> Iterator[_Decorator]:
    for how, text in _SCHEDULING_HELP.items():
        spelling = "--on-demand" if how == "on-demand" else f"--{how}/--no-{how}"
        yield click.option(spelling, is_flag=True, default=None, help=text)


def _option(field: CreateField) -> _Decorator:
    if field.type is bool:
        return click.option(
            f"{field.flag}/--no-{field.flag[2:]}", _argument(field), default=None, help=field.help
        )
    return click.option(
        field.flag,
        _argument(field),
        type=click.IntRange(1) if field.type is int else str,
        multiple=field.type not in (int, str),
        metavar=field.shape,
        help=field.help,
    )


def _refuse(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None and not context.resilient_parsing:
        flag = option.opts[0]
        raise BadInput(f"tpu-tui cannot honour gcloud's {flag}.", _REFUSED[flag])
