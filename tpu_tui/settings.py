"""The `prices` setting: dollars per chip-hour, by family and scheduling."""

import ipaddress
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.gcloud_config import GcloudConfig
from tpu_tui.model import FAMILIES, SCHEDULINGS, Scope
from tpu_tui.storage import config_file, write_atomic
from tpu_tui.text import printable
from tpu_tui.tomlfile import (
    FORMAT,
    checked,
    checked_table,
    is_absent,
    known_key,
    one_of,
    read_text,
    read_toml,
)

Prices = Mapping[str, Mapping[str, float]]

_HIGHEST_PRICE = 1000
_EXAMPLE = "Write it like v6e=2.70,v6e.spot=1.04"


def parse_prices(text: str, where: str) -> Prices:
    """From `v6e=2.70,v6e.spot=1.04`, as typed on the command line or in a variable."""
    entries = []
    for item in re.sub(r"\s*=\s*", "=", text).replace(",", " ").split():
        name, _, amount = item.partition("=")
        try:
            entries.append((name, float(amount.removeprefix("$"))))
        except ValueError:
            raise BadInput(f"{where} cannot hold {item!r}.", _EXAMPLE) from None
    return _prices(entries, where)


def checked_prices(table: Any, where: str) -> Prices:
    """From TOML: `v6e = 2.70`, or a table of schedulings such as `v6e = { spot = 1.04 }`."""
    if isinstance(table, str):
        return parse_prices(table, where)
    return _prices(list(_flattened(checked(table, dict, where))), where)


def prices_text(prices: Prices) -> str:
    return ",".join(
        f"{family}.{scheduling}={amount:.15g}"
        for family, amounts in prices.items()
        for scheduling, amount in amounts.items()
    )


def merged_prices(old: Prices, new: Prices) -> Prices:
    return {family: {**old.get(family, {}), **new.get(family, {})} for family in (*old, *new)}


def _flattened(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for family, value in table.items():
        if isinstance(value, dict):
            for scheduling, amount in value.items():
                yield f"{family}.{scheduling}", amount
        else:
            yield family, value


def _prices(entries: list[tuple[str, Any]], where: str) -> Prices:
    prices: dict[str, dict[str, float]] = {}
    for name, written in entries:
        family, *rest = re.split(r"[.:/_ -]", name.strip().lower(), maxsplit=1)
        family = one_of("v5litepod" if family == "v5e" else family, FAMILIES, f"{where}: a family")
        scheduling = one_of(rest[0], SCHEDULINGS, f"{where}: a scheduling") if rest else "on-demand"
        amount = checked(written, float, f"{where}: {name}")
        if not 0 <= amount <= _HIGHEST_PRICE:
            hint = f"It must be dollars per chip-hour, from 0 to {_HIGHEST_PRICE}."
            raise BadInput(f"{where}: {name} cannot be {written}.", hint)
        if scheduling in prices.setdefault(family, {}):
            raise BadInput(f"{where}: {family}.{scheduling} is set twice.", "Keep one of them.")
        prices[family][scheduling] = amount
    return prices


# How zones are spelled.


_CONTINENTS = {
    "us": "us",
    "eu": "europe",
    "as": "asia",
    "au": "australia",
    "me": "me",
    "af": "africa",
    "na": "northamerica",
    "sa": "southamerica",
}
_DIRECTIONS = {"n": "north", "s": "south", "e": "east", "w": "west", "c": "central"}


def full_zone(zone: str) -> str:
    """`euw4a` is `europe-west4-a`."""
    zone = zone.strip().lower()
    short = re.fullmatch(r"([a-z]{2})([nsewc]{1,2})([0-9]+)([a-z])", zone)
    if short and short[1] in _CONTINENTS:
        direction = "".join(_DIRECTIONS[letter] for letter in short[2])
        return f"{_CONTINENTS[short[1]]}-{direction}{short[3]}-{short[4]}"
    if not re.fullmatch(r"[a-z]+(-[a-z0-9]+){2,}", zone):
        raise BadInput(
            f"{zone!r} is not a zone.", "Write it like europe-west4-a or euw4a. See: tpu-tui zones"
        )
    return zone


def full_zones(zones: str | Iterable[str]) -> tuple[str, ...]:
    listed = zones.split(",") if isinstance(zones, str) else zones
    return tuple(dict.fromkeys(full_zone(zone) for zone in listed if zone.strip()))


def region_of(zone: str) -> str:
    return zone.rpartition("-")[0]


# How a folder in a bucket is spelled.

BUCKET = r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]"
_LONGEST_FOLDER = 800  # an object's name has at most 1,024 bytes


def bucket_folder(text: str, example: str) -> str:
    """`gs://B[/P]`, with no slash at its end."""
    if not (match := re.fullmatch(rf"(?i:gs)://({BUCKET})(/.*)?", text)):
        hint = f"Write it like gs://my-bucket/{example}. A bucket's name is in lower case."
        raise BadInput(f"{text[:100]!r} is not a folder in a bucket.", hint)
    parts = [part for part in (match[2] or "").split("/") if part]
    path = "/".join([match[1], *parts])
    odd = re.search(r"[\s*?#$\[\]{}]", path) or {".", ".."} & set(parts)
    if odd or not path.isprintable() or len(path.encode()) > _LONGEST_FOLDER:
        hint = f"Leave out spaces, wildcards and variables, and keep it to {_LONGEST_FOLDER} bytes."
        raise BadInput(f"{text[:100]!r} is not a plain path.", hint)
    return f"gs://{path}"


# Layered settings: flag, `TPU_TUI_<KEY>`, config.toml, then gcloud's configuration.


def _key(default: Any, doc: str, *, choices: tuple[str, ...] = (), least: float = 0) -> Any:
    return field(default=default, metadata={"doc": doc, "choices": choices, "least": least})


@dataclass(frozen=True)
class Endpoints:
    tpu: str = "https://tpu.googleapis.com/"
    compute: str = "https://compute.googleapis.com/compute/v1/"
    oslogin: str = "https://oslogin.googleapis.com/"
    logging: str = "https://logging.googleapis.com/"
    storage: str = "https://storage.googleapis.com/storage/v1/"


@dataclass(frozen=True)
class Settings:
    project: str = _key("", "The Google Cloud project")
    zone: str = _key("", "Where `create` puts a TPU; a comma list is tried in turn")
    zones: tuple[str, ...] = _key((), "List only these zones; empty means all")
    family: str = _key("", "The accelerator family that `create --size` means", choices=FAMILIES)
    version: str = _key("", "The runtime of new TPUs; empty means the usual one for the type")
    scheduling: str = _key("on-demand", "How new TPUs are scheduled", choices=SCHEDULINGS)
    on_demand_8_core: bool = _key(False, "Create 8-core TPUs on demand, for lack of preemptible quota")
    names: tuple[str, ...] = _key((), "Names that `create` picks from when it is given none")
    pool: str = _key("", "This machine owns the TPUs `<pool>-<index>`; empty means its own name")
    lock_dir: str = _key("", "The folder of named locks; several users of a machine may share one")
    team_bucket: str = _key("", "`gs://BUCKET[/PATH]`, where a team keeps its locks and its runs' status")
    read_only: bool = _key(False, "Refuse every change to the cloud and to workers")
    refresh_interval: float = _key(5.0, "Seconds between refreshes of the table", least=0.01)
    theme: str = _key("dark", "The app's colours", choices=("dark", "light"))
    notify_command: str = _key("", "A shell command run on each preemption, recovery, failure and kept TPU")
    babysit_interval: float = _key(30.0, "Seconds between a babysitter's looks", least=0.01)
    max_recoveries_per_day: int = _key(12, "Babysit gives up after this many in 24 hours", least=1)
    recreate_unhealthy_after: float = _key(0.0, "Babysit recreates a TPU unhealthy for this long; 0 never")
    request_timeout: float = _key(30.0, "Seconds to wait for one API reply", least=0.01)
    poll_interval: float = _key(3.0, "Seconds between a job's looks at the cloud", least=0.001)
    wait_timeout: float = _key(1800.0, "Seconds to wait for one change, or through an outage", least=0.01)
    ssh_user: str = _key("", "The login on workers; empty means your local one, or OS Login's")
    ssh_key: str = _key("~/.ssh/google_compute_engine", "The private key; made if missing")
    ssh_port: str = _key("22", "The workers' SSH port, or a template of it")
    ssh_route: str = _key(
        "auto", "How workers are reached", choices=("auto", "external", "internal", "iap", "proxy")
    )
    ssh_proxy_command: str = _key("", "A template of the command that reaches a worker's SSH port")
    ssh_handshakes: int = _key(
        16, "The most SSH connections being opened at once; if unset, 64 without a proxy or IAP", least=1
    )
    ssh_wait: float = _key(180.0, "Seconds to wait for a fresh VM to accept SSH")
    max_deploy_mb: float = _key(200.0, "A deploy larger than this is refused")
    worker_devices: tuple[str, ...] = _key(
        ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*"), "Globs for the chips' device files on a worker"
    )
    libtpu_lockfile: str = _key("/tmp/libtpu_lockfile", "The file on a worker that `free` removes")
    metrics_port: int = _key(8431, "Where the TPU runtime serves metrics on a worker", least=1)

    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    endpoints: Endpoints = Endpoints()
    configuration: str = "default"
    account: str = ""
    quota_project: str = ""
    origins: Mapping[str, str] = field(default_factory=dict)

    settle_time: float = _key(90.0, "Seconds that a run must stay ended, on a ready TPU, to count as ended")
    stop_grace: float = _key(120.0, "Seconds between TERM and KILL when a limit or a cancel ends a run")
    mirror_interval: float = _key(
        300.0,
        "Seconds between copies of a watched run's --pull paths, on a TPU that can be preempted",
        least=0.01,
    )
    max_mirror_gb: float = _key(
        20.0, "The most that those copies download for one run in a day; that is billed"
    )
    max_log_mb: float = _key(200.0, "The most that is kept here of each TPU's logs", least=0.001)
    sample_use: bool = _key(True, "Look at runs and chips over SSH, for the table and `status`")
    free_zones: tuple[str, ...] = _key((), "Zones that a grant covers, where TPUs cost nothing")
    prices: Prices = field(
        default_factory=dict,
        metadata={"doc": "Your own dollars per chip-hour, like `v6e=2.70,v6e.spot=1.04`", "choices": ()},
    )

    @property
    def scope(self) -> Scope:
        return Scope(self.endpoints.tpu, self.project)

    def require_project(self) -> str:
        if not self.project:
            raise BadInput(
                "No Google Cloud project is set.",
                "Run: tpu-tui config set project PROJECT_ID\nOr try it with no account: tpu-tui demo",
            )
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:-]*", self.project):
            origin = self.origins.get("project", "the settings")
            hint = "Use the ID, not the name. List them with: gcloud projects list"
            raise BadInput(f"{self.project!r}, from {origin}, is not a project ID.", hint)
        return self.project


KEYS: dict[str, Field[Any]] = {key.name: key for key in fields(Settings) if key.metadata}
_GCLOUD_PROPERTIES = {"project": "core/project", "zone": "compute/zone"}
_MOST = 1_000_000
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def load_settings(configuration: str | None = None, **flags: Any) -> Settings:
    """Settings from every layer. A flag that is None was not given."""
    gcloud = GcloudConfig(configuration)
    found = {key: gcloud.get(prop) for key, prop in _GCLOUD_PROPERTIES.items() if gcloud.value(prop)}
    stored = _read_file(config_file())
    presets = stored.pop("presets", {})
    found |= {key: (value, str(config_file())) for key, value in stored.items()}
    for key in KEYS:
        variable = f"TPU_TUI_{key.upper()}"
        if text := os.environ.get(variable):
            found[key] = (parse_value(key, text, variable), variable)
    found |= {key: (value, "flag") for key, value in flags.items() if value is not None}
    values: dict[str, Any] = {key: value for key, (value, _) in found.items()}
    return Settings(
        **values,
        presets=presets,
        endpoints=_endpoints(gcloud),
        configuration=gcloud.name,
        account=gcloud.value("core/account"),
        quota_project=_quota_project(gcloud, values.get("project", "")),
        origins={key: origin for key, (_, origin) in found.items()},
    )


def parse_value(key: str, text: str, where: str) -> Any:
    """A setting's value from text typed on the command line or in a variable."""
    wanted = KEYS[key].type
    if printable(text) != text:
        raise BadInput(f"{where}: {key} holds a control character, or is not UTF-8.", "Type it again.")
    value: Any = text
    if wanted is bool:
        value = _TRUTH.get(text.strip().lower(), text)
    elif wanted == tuple[str, ...]:
        value = text.replace(",", " ").split()
    elif wanted in (int, float):
        try:
            value = int(text) if wanted is int else float(text)
        except ValueError:
            value = text
    return _valid(key, value, where)


def store_setting(keys: tuple[str, ...], value: Any) -> None:
    """Write one value to config.toml, or remove it if None, and keep the user's comments."""
    import tomlkit.exceptions  # slow to import, and only writes need it

    path = Path(os.path.realpath(config_file()))
    _read_file(path)  # a broken file is never overwritten
    exists = path.exists()
    try:
        document = tomlkit.parse(read_text(path) if exists else f"format = {FORMAT}\n")
    except tomlkit.exceptions.TOMLKitError as error:
        raise BadInput(f"Cannot edit {path}: {error}.", "Edit it by hand; it was not changed.") from error
    table: Any = document
    *parents, last = keys
    for parent in parents:
        table = table.setdefault(parent, tomlkit.table(is_super_table=True))
    if not parents:
        last = next((key for key in table if key.strip().lower().replace("-", "_") == last), last)
    if value is None:
        table.pop(last, None)
    else:
        table[last] = list(value) if isinstance(value, tuple) else value
    mode = path.stat().st_mode & 0o777 if exists else 0o600
    try:
        write_atomic(path, tomlkit.dumps(document).encode(), mode)
    except OSError as error:
        hint = "Check its folder's permissions and the disk."
        raise TpuTuiError(f"Cannot write {path}: {error.strerror}.", hint) from error


def stored_setting(key: str) -> Any:
    """What config.toml says, whatever overrides it; None if it says nothing."""
    return _read_file(config_file()).get(key)


def setting_name(key: str) -> str:
    return known_key(key, KEYS, "Settings")


def _read_file(path: Path) -> dict[str, Any]:
    if is_absent(path):
        return {}
    table = checked_table(read_toml(path), dict.fromkeys(KEYS, Any) | {"presets": dict}, str(path))
    return {key: value if key == "presets" else _valid(key, value, str(path)) for key, value in table.items()}


def _valid(key: str, value: Any, source: str) -> Any:
    where, rules = f"{source}: {key}", KEYS[key].metadata
    if key == "prices":
        return checked_prices(value, where)
    if key == "free_zones":
        return _zones(value, where)
    if key == "ssh_port" and type(value) is int:
        value = str(value)
    value = checked(value, KEYS[key].type, where)
    if isinstance(value, str | tuple) and "\0" in "".join(value):
        raise BadInput(f"{where} holds a control character.", "Type it again.")
    if isinstance(value, tuple):
        return tuple(item.strip() for item in value if item.strip())
    if key == "team_bucket" and value.strip():
        return _team_folder(value.strip(), where)
    if key == "family" and value.strip().lower() == "v5e":
        return "v5litepod"
    if rules["choices"]:
        return one_of(value, rules["choices"], where)
    if isinstance(value, str):
        return value.strip().lower() if key in ("project", "zone", "version") else value.strip()
    if not rules["least"] <= value <= _MOST:
        raise BadInput(f"{where} cannot be {value}.", f"It must be from {rules['least']} to {_MOST}.")
    return value


def _zones(value: Any, where: str) -> tuple[str, ...]:
    listed = value if isinstance(value, str) else checked(value, tuple[str, ...], where)
    try:
        return full_zones(listed)
    except BadInput as error:
        raise BadInput(f"{where}: {error.message}", error.hint) from error


def _team_folder(text: str, where: str) -> str:
    try:
        return bucket_folder(text, "tpu-tui")
    except BadInput as error:
        raise BadInput(f"{where}: {error.message}", error.hint) from error


def is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def checked_endpoint(url: str, origin: str) -> str:
    """`url`, if a secret can be sent there."""
    secure = re.match(r"https://[^/]", url, re.IGNORECASE)
    if not (secure or (url.lower().startswith("http://") and is_loopback(url))):
        raise BadInput(
            f"{origin} names the endpoint {url!r}, which would expose your token.",
            "Use https://, or http:// on a loopback address.",
        )
    return url


def _endpoints(gcloud: GcloudConfig) -> Endpoints:
    overrides = {}
    for api in fields(Endpoints):
        url, origin = gcloud.get(f"api_endpoint_overrides/{api.name}")
        if url:
            overrides[api.name] = checked_endpoint(url, origin).rstrip("/") + "/"
    return Endpoints(**overrides)


def _quota_project(gcloud: GcloudConfig, project: str) -> str:
    named = gcloud.value("billing/quota_project")
    if named == "CURRENT_PROJECT":
        return project
    return "" if named.isupper() else named  # gcloud's other modes, such as LEGACY, name no project
