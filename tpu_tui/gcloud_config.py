"""gcloud's configuration, read from its files and variables without starting it."""

import configparser
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.tomlfile import is_absent, read_text

# Here, as in gcloud, an empty variable switches a stored value off.
_CLEARABLE_SECTIONS = ("auth", "billing", "proxy")
_PATH_VARIABLES = (
    "GOOGLE_APPLICATION_CREDENTIALS",
    "CLOUDSDK_CONFIG",
    "CLOUDSDK_AUTH_ACCESS_TOKEN_FILE",
    "CLOUDSDK_AUTH_CREDENTIAL_FILE_OVERRIDE",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
)


def config_dir() -> Path:
    # gcloud uses this folder on macOS too, and ignores XDG_CONFIG_HOME.
    return Path(os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud"))


def anchor_path_variables() -> None:
    """Makes them absolute, so that a job has our login whichever folder it runs in."""
    for variable in _PATH_VARIABLES:
        if path := os.environ.get(variable):
            os.environ[variable] = os.path.abspath(os.path.expanduser(path))


class GcloudConfig:
    def __init__(self, name: str | None = None) -> None:
        chosen = name or os.environ.get("CLOUDSDK_ACTIVE_CONFIG_NAME")
        self.name = chosen or _active_name()
        path = config_dir() / "configurations" / f"config_{self.name}"
        if is_absent(path) and self.name not in ("default", "NONE") and self.name != _active_name():
            raise BadInput(
                f"gcloud has no configuration named {chosen!r}.",
                "List them with: gcloud config configurations list",
            )
        self._files = {f"gcloud configuration {self.name}": _read_properties(path)}
        if installed := _installation_file():
            self._files[str(installed)] = _read_properties(installed)

    def get(self, prop: str) -> tuple[str, str]:
        """The value of a property such as `core/project`, empty if unset, and where it came from."""
        section, key = prop.split("/")
        variable = f"CLOUDSDK_{section}_{key}".upper()
        if os.environ.get(variable) or (variable in os.environ and section in _CLEARABLE_SECTIONS):
            return os.environ[variable].strip(), variable
        for origin, file in self._files.items():
            if file.has_option(section, key):
                return file.get(section, key), origin
        return "", f"gcloud configuration {self.name}"

    def value(self, prop: str) -> str:
        return self.get(prop)[0]


def stored_projects() -> dict[str, str]:
    """The project of each configuration that names one and can be read."""
    projects = {}
    for path in sorted((config_dir() / "configurations").glob("config_*")):
        with suppress(OSError, TpuTuiError):
            if project := _read_properties(path).get("core", "project", fallback=""):
                projects[path.name.removeprefix("config_")] = project
    return projects


def _active_name() -> str:
    path = config_dir() / "active_config"
    name = "" if is_absent(path) else read_text(path).strip()
    if not re.fullmatch(r"[\w.-]{0,200}", name):
        hint = "Choose one with: gcloud config configurations activate NAME"
        raise BadInput(f"{path} does not hold a configuration's name.", hint)
    return name or "default"


def _installation_file() -> Path | None:
    """What `gcloud config set --installation` writes: it lies beside the folder of the program."""
    gcloud = shutil.which("gcloud")
    if gcloud is None:
        return None
    root = Path(os.path.realpath(gcloud)).parent.parent
    return root / "properties" if os.access(root / "properties", os.R_OK) else None


def _read_properties(path: Path) -> configparser.ConfigParser:
    file = configparser.ConfigParser(interpolation=None, strict=False)
    if is_absent(path):
        return file
    try:
        file.read_string(read_text(path))
    except (configparser.Error, AttributeError) as error:  # its text quotes the line, which may be a password
        hint = "Fix the file: each line is a [section] or, below one, key = value."
        raise BadInput(f"Cannot parse {path}.", hint) from error
    if any("\0" in value for section in file.values() for value in section.values()):
        raise BadInput(f"{path} is damaged.", "Repair it, or move it away.")
    return file
