"""Read-only mode as it is now, so that turning it on or off also reaches work that is under way."""

from contextlib import suppress

from tpu_tui.errors import Refused, TpuTuiError
from tpu_tui.settings import Settings, load_settings
from tpu_tui.storage import config_file


class ReadOnlyMode:
    def __init__(self, settings: Settings) -> None:
        self._configuration, self._on = settings.configuration, settings.read_only
        self._for_good = settings.read_only and settings.origins.get("read_only") != str(config_file())

    def is_on(self) -> bool:
        if not self._for_good:
            with suppress(TpuTuiError):  # someone is editing the file, so its last word stands
                self._on = load_settings(self._configuration).read_only
        return self._on

    def require_off(self) -> None:
        if self.is_on():
            raise Refused("tpu-tui is in read-only mode.", "Drop --read-only, or the read_only setting.")
