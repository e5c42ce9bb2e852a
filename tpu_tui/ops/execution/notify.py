"""The user's notify command."""

import os
import subprocess
from contextlib import suppress

from tpu_tui.model import Ref, tpu_variables
from tpu_tui.settings import Settings


def notify(settings: Settings, event: str, tpu: Ref, message: str) -> None:
    """The details travel in variables, so no name or error text becomes shell syntax."""
    if not settings.notify_command:
        return
    details = {"TPU_EVENT": event, "TPU_MESSAGE": message.replace("\0", "")}
    with suppress(OSError, subprocess.TimeoutExpired):  # a broken notifier must not stop a recovery
        subprocess.run(
            ["sh", "-c", settings.notify_command],
            env=os.environ | details | tpu_variables(settings.project, tpu),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=30,
        )
