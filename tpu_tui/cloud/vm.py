"""What this machine knows about itself when it is a Compute Engine VM."""

import os
from contextlib import closing
from functools import cache
from pathlib import Path

_PRODUCT_NAME = Path("/sys/class/dmi/id/product_name")


def on_compute_engine() -> bool:
    """Decided with no network call: off Google Cloud, asking the metadata server stalls for seconds."""
    if os.environ.get("NO_GCE_CHECK", "").lower() == "true":
        return False
    return bool(os.environ.get("GCE_METADATA_HOST")) or _is_google_hardware()


def vm_metadata(path: str) -> str | None:
    """A value such as `instance/name`; None when this is no VM or it has no such value."""
    if not on_compute_engine():
        return None
    import http.client  # slow to import, and most machines never get here

    host = os.environ.get("GCE_METADATA_HOST") or "metadata.google.internal"
    try:
        with closing(http.client.HTTPConnection(host, timeout=3)) as connection:
            connection.request("GET", f"/computeMetadata/v1/{path}", headers={"Metadata-Flavor": "Google"})
            reply = connection.getresponse()
            return reply.read().decode(errors="replace") if reply.status == 200 else None
    except (OSError, UnicodeError, http.client.HTTPException):
        return None


@cache
def _is_google_hardware() -> bool:
    try:
        return _PRODUCT_NAME.read_text().startswith("Google")
    except OSError:
        return False
