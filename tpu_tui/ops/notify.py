"""The user's notify command."""

import os
import subprocess
from contextlib import suppress

from tpu_tui.model import Ref
from tpu_tui.settings import Settings


def notify(settings: Settings, event: str, tpu: Ref, message: str) -> None:
    """The details travel in variables, so no name or error text becomes shell syntax."""
    if not settings.notify_command:
        return
    details = {"TPU_EVENT": event, "TPU_MESSAGE": message.replace("\0", ""), "TPU_PROJECT": settings.project}
    with suppress(OSError, subprocess.TimeoutExpired):  # a broken notifier must not stop a recovery
        subprocess.run(
            ["sh", "-c", settings.notify_command],
            env=os.environ | details | {"TPU_NAME": tpu.name, "TPU_ZONE": tpu.zone},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=30,
        )
