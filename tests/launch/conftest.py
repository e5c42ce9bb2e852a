import pytest


@pytest.fixture(autouse=True)
def brisk(ssh_sim, monkeypatch, tmp_path):
    """Quick looks, and a project folder to launch from."""
    monkeypatch.setenv("TPU_TUI_BABYSIT_INTERVAL", "0.1")
    monkeypatch.setenv("TPU_TUI_SETTLE_TIME", "0.3")
    (project := tmp_path / "project").mkdir()
    (project / "code.txt").write_text("one\n")
    monkeypatch.chdir(project)
