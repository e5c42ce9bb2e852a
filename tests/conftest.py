# ruff: noqa: E402
import gc
import os
import runpy
import signal
import sys

# Container images often turn this off. Every run would then compile the tests and all of hypothesis again.
sys.dont_write_bytecode = False

import hypothesis
import pytest

from tests.support.forking import FORKS
from tests.support.isolation import CLOSED, GUARD_DIR, end_processes_of, isolated_env

# google-auth reads these when it is imported, which can be before any fixture runs.
os.environ.update(GCE_METADATA_HOST=CLOSED, GCE_METADATA_ROOT=CLOSED, GCE_METADATA_IP=CLOSED)
os.environ.update(NO_GCE_CHECK="true")
runpy.run_path(str(GUARD_DIR / "sitecustomize.py"))

# Under nohup or a script's `&`, children would inherit "ignore" and never end. They inherit no handler.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=hypothesis.HealthCheck
)
hypothesis.settings.register_profile("quick", hypothesis.settings.get_profile("seeded"), max_examples=15)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out most slow tests, and try fewer examples")


def pytest_configure(config):
    if config.getoption("quick"):
        hypothesis.settings.load_profile("quick")


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.parent.name != "ui")  # the longest must not be the last to start
    if config.getoption("quick"):
        kept = list(filter(_is_quick, items))
        config.hook.pytest_deselected(items=list(set(items) - set(kept)))
        items[:] = kept


def _is_quick(item):
    slow = item.get_closest_marker("slow") or {"ssh_sim", "openssh"} & set(item.fixturenames)
    return not slow or item.get_closest_marker("smoke")


def pytest_collection_finish():
    """Else the collector would scan every loaded library again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests often wait, so one worker more keeps the cores busy."""
    return os.cpu_count() + 1


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """A scratch HOME and working folder, loopback only, and no process left behind."""
    env = isolated_env(tmp_path)
    for name in os.environ.keys() - env.keys():
        monkeypatch.delenv(name)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    FORKS.expect(env)
    yield
    end_processes_of(tmp_path)
    violations = tmp_path / "violations"
    assert not violations.exists(), violations.read_text()


def _simulator(tmp_path, monkeypatch, **options):
    from tpu_tui.sim import Simulator

    with Simulator(tmp_path / "sim", **options) as simulator:
        for name, value in (simulator.env | {"TPU_TUI_POLL_INTERVAL": "0.02"}).items():
            monkeypatch.setenv(name, value)
        yield simulator


@pytest.fixture
def sim(isolated, tmp_path, monkeypatch):
    """The simulated API, with this process and its children pointed at it."""
    yield from _simulator(tmp_path, monkeypatch)


@pytest.fixture
def ssh_sim(isolated, tmp_path, monkeypatch):
    """The same, with an SSH server for every worker."""
    yield from _simulator(tmp_path, monkeypatch, ssh=True)
