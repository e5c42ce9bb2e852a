"""The environment that keeps tests and benchmarks off the network and out of the real home folder."""

import os
import runpy
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from tpu_tui.sim.workers.processes import marked

GUARD_DIR = Path(__file__).parent / "guard"
CLOSED = "127.0.0.1:9"
_INHERITED = ("PATH", "CI", "TMPDIR", "PYTEST_CURRENT_TEST", "PYTEST_XDIST_WORKER", "UPDATE_SNAPSHOTS")


def isolated_env(scratch):
    """A whole environment. Everything that Google's tools would contact is a closed loopback port."""
    home = scratch / "home"
    home.mkdir(parents=True, exist_ok=True)
    return {name: os.environ[name] for name in _INHERITED if name in os.environ} | {
        "HOME": str(home),
        "LANG": "C.UTF-8",
        "TERM": "xterm-256color",
        "PYTHONPATH": str(GUARD_DIR),
        "LOOPBACK_VIOLATIONS": str(scratch / "violations"),
        "PIP_NO_INDEX": "1",
        "UV_OFFLINE": "1",
        "GCE_METADATA_HOST": CLOSED,
        "GCE_METADATA_ROOT": CLOSED,
        "GCE_METADATA_IP": CLOSED,
        "NO_GCE_CHECK": "true",
        "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
        "CLOUDSDK_METRICS_ENVIRONMENT": "test",  # else gcloud probes metadata to build its User-Agent
        "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
        "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
        "CLOUDSDK_PYTHON_SITEPACKAGES": "1",  # else gcloud's Python skips the guard
        "CLOUDSDK_CONFIG": str(home / "gcloud"),
        "CLOUDSDK_AUTH_ACCESS_TOKEN": "dummy",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": f"http://{CLOSED}/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": f"http://{CLOSED}/compute/v1/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_OSLOGIN": f"http://{CLOSED}/oslogin/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_CLOUDRESOURCEMANAGER": f"http://{CLOSED}/crm/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_SERVICEUSAGE": f"http://{CLOSED}/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_LOGGING": f"http://{CLOSED}/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE": f"http://{CLOSED}/storage/v1/",
        "STORAGE_EMULATOR_HOST": f"http://{CLOSED}",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_IAMCREDENTIALS": f"http://{CLOSED}/",
        "CLOUDSDK_AUTH_TOKEN_HOST": f"http://{CLOSED}/token",
        "CLOUDSDK_COMPUTE_DISABLE_BATCH_REQUEST": "true",
    }


@contextmanager
def isolation():
    """For scripts, what the `isolated` fixture is for tests. Yields the scratch folder."""
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, isolated_env(Path(folder)), clear=True),
    ):
        scratch = Path(folder)
        runpy.run_path(str(GUARD_DIR / "sitecustomize.py"))
        try:
            yield scratch
        finally:
            end_processes_of(scratch)
        assert not (scratch / "violations").exists(), (scratch / "violations").read_text()


def end_processes_of(scratch):
    """Kill, by id, the processes that inherited this scratch folder's environment, detached ones too."""
    killed, marker = set(), {str(scratch / "violations")}
    # It looks again, as one may fork before its signal comes.
    while found := set(marked("LOOPBACK_VIOLATIONS", marker)) - killed:
        for process in found:
            with suppress(psutil.Error):
                process.kill()
        killed |= found
    return list(killed)
