import pytest

from tests.launch.in_process import SkippingClock, is_changing
from tests.launch.support import a_run_is_busy
from tpu_tui.ops.session import Session
from tpu_tui.settings import load_settings


@pytest.fixture(autouse=True)
def brisk(ssh_sim, monkeypatch, tmp_path):
    """Quick looks, and a project folder to launch from."""
    monkeypatch.setenv("TPU_TUI_BABYSIT_INTERVAL", "0.1")
    monkeypatch.setenv("TPU_TUI_SETTLE_TIME", "0.3")
    (project := tmp_path / "project").mkdir()
    (project / "code.txt").write_text("one\n")
    monkeypatch.chdir(project)


@pytest.fixture
def here(ssh_sim, monkeypatch):
    """A session with default settings, whose waits can be skipped once each run has ended or `WAITS`."""
    for name in ("BABYSIT_INTERVAL", "SETTLE_TIME", "POLL_INTERVAL"):
        monkeypatch.delenv(f"TPU_TUI_{name}")
    return Session(load_settings(), SkippingClock(lambda: is_changing(ssh_sim) or a_run_is_busy(ssh_sim)))
