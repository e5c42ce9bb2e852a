import subprocess

import psutil
import pytest

from tests.reservations.support import end, registry
from tests.support.helpers import until


@pytest.fixture
def reservations():
    return registry()


@pytest.fixture
def sleeper():
    """Starts processes that are alive and are not our ancestors."""
    started = []

    def start():
        started.append(subprocess.Popen(["sleep", "600"]))
        until(psutil.Process(started[-1].pid).cmdline)
        return started[-1]

    yield start
    for process in started:
        end(process)
