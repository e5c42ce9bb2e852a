"""The user's notify command."""

import os
import signal
import subprocess
from contextlib import suppress

from tpu_tui.model import Ref, tpu_variables
from tpu_tui.ops.records import history
from tpu_tui.settings import Settings

PATIENCE = 30.0
_QUIET_SECONDS = 3600  # for which a failure is not recorded again
_LONGEST_MESSAGE = 10_000  # the system refuses to start a program with a huge variable
_SHELL_CODES = {126: " (it cannot be run)", 127: " (command not found)"}


def notify(settings: Settings, event: str, tpu: Ref, message: str) -> None:
    """Never raises: a broken notifier must not stop a recovery."""
    if settings.notify_command and (failure := run_notifier(settings, event, tpu, message)):
        text = f"{failure} Notifications are being lost. Test it with: tpu-tui doctor --notify"
        history.record_seldom(settings, "notify_failed", tpu, text, _QUIET_SECONDS)


def run_notifier(settings: Settings, event: str, tpu: Ref, message: str) -> str:
    """Why it failed; empty if it did not. Neither it nor its output is quoted: a webhook's URL is a secret.

    The details travel in variables, so no name or error text becomes shell syntax.
    """
    details = {"TPU_EVENT": event, "TPU_MESSAGE": message.replace("\0", "")[:_LONGEST_MESSAGE]}
    try:
        process = subprocess.Popen(
            ["sh", "-c", settings.notify_command],
            env=os.environ | details | tpu_variables(settings.project, tpu),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
    except OSError as error:
        return f"notify_command could not be started: {error.strerror}."
    try:
        code = process.wait(PATIENCE)
    except subprocess.TimeoutExpired:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return f"notify_command was ended after {PATIENCE:g} seconds."
    if code < 0:
        return f"notify_command was ended by signal {-code}."
    return f"notify_command exited with code {code}{_SHELL_CODES.get(code, '')}." if code else ""
