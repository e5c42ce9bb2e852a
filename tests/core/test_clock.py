"""The date that decides is Google's. A wrong clock is imitated inside a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.core.loopback_servers import answering

pytestmark = pytest.mark.slow

DAY = 86400
ASK = """
import json, sys, time
real, wrong_by = time.time, float(sys.argv[1])
time.time = lambda: real() + wrong_by
from tests.support.scenes import session
from tpu_tui import clock

def look():
    print(json.dumps([clock.is_checked(), round((clock.now() - real()) / 86400)]))

look()
cloud = session().cloud
cloud.account() if sys.argv[2] == "login" else cloud.listing("node", "-")
look()
wrong_by -= 7 * 86400
look()
"""


def days_off(wrong_by, call):
    """With whether it is checked: at the start, after the call, and after the clock is then set back."""
    argv = [sys.executable, "-c", ASK, str(wrong_by * DAY), call]
    printed = subprocess.check_output(argv, cwd=Path(__file__).parents[2], text=True)
    return [tuple(json.loads(line)) for line in printed.splitlines()]


@pytest.mark.parametrize("wrong_by", [-3, 2])
def test_a_reply_from_google_corrects_the_date(sim, wrong_by):
    assert days_off(wrong_by, "list") == [(False, wrong_by), (True, 0), (True, 0)]


def test_a_login_service_does_not_since_it_may_be_anyones(sim, monkeypatch):
    monkeypatch.delenv("CLOUDSDK_AUTH_ACCESS_TOKEN")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(sim.user_file()))
    with answering(lambda _: (200, {"access_token": "t", "expires_in": 3600})) as port:
        monkeypatch.setenv("CLOUDSDK_AUTH_TOKEN_HOST", f"http://127.0.0.1:{port}/token")
        assert days_off(2, "login") == [(False, 2)] * 3
