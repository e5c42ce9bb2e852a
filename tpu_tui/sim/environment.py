"""The variables that point gcloud, google-auth and tpu-tui at a simulator, and at nothing else."""

import site
from pathlib import Path

from tpu_tui.sim.records import LOOPBACK

URL_VARIABLE = "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU"
SECRET_VARIABLE = "CLOUDSDK_AUTH_ACCESS_TOKEN"
_CLOSED = f"{LOOPBACK}:9"
_XDG_FOLDERS = {
    "XDG_CONFIG_HOME": ".config",
    "XDG_CACHE_HOME": ".cache",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
    "XDG_RUNTIME_DIR": ".run",
}


def home_at(home: Path) -> dict[str, str]:
    """Makes a home folder, and gives the variables that move a shell into it."""
    for path in _XDG_FOLDERS.values():
        (home / path).mkdir(0o700, parents=True, exist_ok=True)
    folders = {name: str(home / path) for name, path in _XDG_FOLDERS.items()}
    # Packages installed with --user are found through HOME.
    return folders | {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}


def pointing_at(url: str, project: str, account: str, secret: str, root: Path) -> dict[str, str]:
    return {
        # Without these, gcloud and google-auth look for the cloud's metadata server and Google's hosts.
        "GCE_METADATA_HOST": _CLOSED,
        "GCE_METADATA_ROOT": _CLOSED,
        "GCE_METADATA_IP": _CLOSED,
        "NO_GCE_CHECK": "true",
        "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
        "CLOUDSDK_METRICS_ENVIRONMENT": "test",
        "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
        "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
        "CLOUDSDK_COMPUTE_DISABLE_BATCH_REQUEST": "true",
        # The user's own configuration may name a real login, or a proxy.
        "CLOUDSDK_CONFIG": str(root / "gcloud"),
        URL_VARIABLE: url,
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": f"{url}compute/v1/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_OSLOGIN": f"{url}oslogin/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_CLOUDRESOURCEMANAGER": f"{url}crm/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_SERVICEUSAGE": f"{url}serviceusage/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_LOGGING": f"{url}logging/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_IAMCREDENTIALS": f"{url}iamcredentials/",
        "CLOUDSDK_AUTH_TOKEN_HOST": f"{url}token",
        "CLOUDSDK_CORE_PROJECT": project,
        "CLOUDSDK_CORE_ACCOUNT": account,
        SECRET_VARIABLE: secret,
    }
