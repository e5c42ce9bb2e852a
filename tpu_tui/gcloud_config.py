"""gcloud's configuration, read from its files and variables without starting it."""

import configparser
import os
from pathlib import Path

from tpu_tui.errors import BadInput
from tpu_tui.tomlfile import read_text


def config_dir() -> Path:
    # gcloud uses this folder on macOS too, and ignores XDG_CONFIG_HOME.
    return Path(os.environ.get("CLOUDSDK_CONFIG") or Path.home() / ".config" / "gcloud")


class GcloudConfig:
    def __init__(self, name: str | None = None) -> None:
        chosen = name or os.environ.get("CLOUDSDK_ACTIVE_CONFIG_NAME")
        active = config_dir() / "active_config"
        self.name = chosen or (read_text(active).strip() if active.is_file() else "") or "default"
        self._path = config_dir() / "configurations" / f"config_{self.name}"
        self._file = configparser.ConfigParser(interpolation=None, strict=False)
        if self._path.is_file():
            try:
                self._file.read_string(read_text(self._path))
            except configparser.Error as error:
                raise BadInput(f"Cannot parse {self._path}.", f"Fix the file: {error.message}") from error
        elif chosen and chosen not in ("default", "NONE"):
            raise BadInput(
                f"gcloud has no configuration named {chosen!r}.",
                "List them with: gcloud config configurations list",
            )

    def get(self, prop: str) -> tuple[str, str]:
        """The value of a property such as `core/project`, empty if unset, and where it came from."""
        section, key = prop.split("/")
        variable = f"CLOUDSDK_{section}_{key}".upper()
        if value := os.environ.get(variable):
            return value, variable
        return self._file.get(section, key, fallback=""), f"gcloud configuration {self.name}"
