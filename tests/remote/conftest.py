import pytest

from tests.remote.support import find, workbench, write
from tests.support.openssh import openssh  # noqa: F401
from tpu_tui.remote.logs.buffer import LogBuffer


@pytest.fixture
def project(tmp_path):
    return write(tmp_path / "project", {"train.py": "one", "lib/model.py": "two"})


@pytest.fixture
def log():
    buffer = LogBuffer()
    yield buffer
    buffer.close()


@pytest.fixture
def pod(openssh):  # noqa: F811
    """The TPU whose eight workers are real OpenSSH."""
    return find()


@pytest.fixture
def pair(ssh_sim):
    """A simulated TPU with two workers."""
    ssh_sim.add_node("pod", type="v4-16")
    return find()


@pytest.fixture
async def bench():
    """Name it after `pod` or `pair`, which set the environment that it reads."""
    async with workbench() as opened:
        yield opened
