"""`Cloud` is itself a source."""

from tpu_tui.cloud.tpu_api.client import Cloud

TpuApi = Cloud
