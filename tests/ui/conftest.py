import pytest

from tests.support.pilot import require_no_bugs


@pytest.fixture(autouse=True)
def brisk(isolated, monkeypatch):
    monkeypatch.setenv("TPU_TUI_REFRESH_INTERVAL", "0.2")
    monkeypatch.setenv("TPU_TUI_BABYSIT_INTERVAL", "0.1")


@pytest.fixture(autouse=True)
def no_bugs(brisk):
    """Also for an app in a real terminal."""
    yield
    require_no_bugs()
