import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_short_night():
    command = [sys.executable, "-m", "tests.soak.night", "--launches=8", "--events=16", "--seed=2"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(event in done.stdout for event in ("kills", "reboots", "their deploys", "their namesakes"))
