"""gcloud's ssh flags on `ssh` and `run`. Each works, or is refused with what to do instead."""

import functools
from dataclasses import replace
from typing import Any

import click

from tpu_tui.cli.common import Callback
from tpu_tui.errors import BadInput
from tpu_tui.ops.session import Session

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
