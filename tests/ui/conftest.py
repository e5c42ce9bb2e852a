import pytest


@pytest.fixture(autouse=True)
def brisk(isolated, monkeypatch):
    monkeypatch.setenv("TPU_TUI_REFRESH_INTERVAL", "0.2")
    monkeypatch.setenv("TPU_TUI_BABYSIT_INTERVAL", "0.1")
