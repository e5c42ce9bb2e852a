from tests.remote.conftest import bench, pair, pod, project  # noqa: F401
from tests.support.openssh import openssh  # noqa: F401
