import pytest

from tests.sidecar.support import Running, reads
from tests.support.helpers import run_cli
from tpu_tui.clock import Clock
from tpu_tui.errors import BadInput, CloudError, TpuTuiError
from tpu_tui.ops.scripting.waiting import wait_until_ready
from tpu_tui.ops.session import Session
from tpu_tui.settings import load_settings


class CountsOnlySleep(Clock):
    """So that a slow read uses up no deadline."""

    slept = 0.0

    def awake(self):
        return self.slept

    def sleep(self, seconds, until=None):
        super().sleep(seconds, until)
        self.slept += seconds


@pytest.fixture(autouse=True)
def patient_requests(monkeypatch):
    """A short timeout would shorten each request's too."""
    monkeypatch.setattr("tpu_tui.ops.scripting.waiting._SHORTEST_REQUEST", 30)


def wait(*patterns, timeout=60, on=None, **settings):
    """Wait in this process. `on` maps words of a progress line to what the cloud does next."""
    on, lines = dict(on or {}), []

    def say(line):
        lines.append(line)
        for words in [words for words in on if words in line]:
            on.pop(words)()

    wait_until_ready(Session(load_settings(**settings), CountsOnlySleep()), patterns, timeout, say)
    assert not on, lines
    return lines


@pytest.mark.slow
def test_it_returns_when_all_are_ready_with_or_without_health(sim):
    sim.add_node("a", health=None)
    sim.add_node("b", state="CREATING")
    waiting = Running("wait", "a", "b")
    waiting.shows("b is CREATING")
    sim.update_node("b", state="READY", health="UNHEALTHY_MAINTENANCE")
    waiting.shows("UNHEALTHY_MAINTENANCE")
    sim.update_node("b", health="HEALTHY")
    assert waiting.ends(0).count("b is CREATING") == 1


@pytest.mark.slow
def test_it_fails_at_its_timeout(sim):
    sim.add_node("a", state="REPAIRING")
    result = run_cli("wait", "a", "--timeout", "0.2", code=1)
    assert "Timed out after 0.2 seconds. a is REPAIRING" in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("state", "next_step"),
    [("PREEMPTED", "recreate"), ("TERMINATED", "recreate"), ("STOPPED", "start"), ("DELETING", "list")],
)
def test_one_final_state_fails_at_once(sim, state, next_step):
    sim.add_node("a", state="CREATING")
    sim.add_node("b", state=state)
    with pytest.raises(TpuTuiError, match=rf"(?s)^b is {state}.*tpu-tui {next_step}"):
        wait("a", "b")


def test_a_tpu_that_vanishes_or_never_was_fails_at_once(sim):
    sim.add_node("a", state="CREATING")
    with pytest.raises(TpuTuiError, match=r"^a is GONE"):
        wait("a", on={"CREATING": lambda: sim.remove_node("a")})
    with pytest.raises(BadInput, match="No TPU matches"):
        wait("a")


@pytest.mark.parametrize("fault", ["outage", "rate_limit", "lost_reply"])
def test_a_failed_read_is_not_a_missing_tpu(sim, fault):
    sim.add_node("a")
    sim.fail(fault, "list", times=3)
    sim.fail(fault, "get", times=3)
    assert "Still trying" in wait("a")[0]


def test_an_unreachable_zone_is_waited_out_and_blamed_at_the_timeout(sim):
    sim.add_node("a")
    sim.unreachable.add("us-central2-b")
    with pytest.raises(TpuTuiError, match=r"^Timed out.*could not reach us-central2-b"):
        wait("a", timeout=0)
    wait("a", on={"Still trying": sim.unreachable.clear})


@pytest.mark.parametrize("pattern", ["a", "us-central2-b/a"])
@pytest.mark.parametrize("fault", ["permission", "unauthenticated"])
def test_being_refused_from_the_start_fails_at_once(sim, fault, pattern):
    sim.add_node("a")
    sim.fail(fault, times=None)
    with pytest.raises(CloudError):
        wait(pattern, timeout=5)


def test_a_login_that_lapses_midway_is_waited_out(sim):
    sim.add_node("a", state="CREATING")

    def recover():
        sim.clear_faults()
        sim.update_node("a", state="READY")

    wait("a", on={"CREATING": lambda: sim.fail("unauthenticated", times=None), "Still trying": recover})


@pytest.mark.slow
def test_a_queued_resource_is_followed_to_its_node(sim):
    node = {"acceleratorType": "v4-8", "runtimeVersion": "tpu-ubuntu2204-base"}
    place = f"projects/{sim.project}/locations/us-central2-b"
    body = {"tpu": {"nodeSpec": [{"parent": place, "nodeId": "a", "node": node}]}}
    with sim.hold("queue"):
        Session(load_settings()).cloud.call(
            "POST", f"{place}/queuedResources", {"queuedResourceId": "q"}, body
        )
        waiting = Running("wait", "a")
        waiting.shows("q is WAITING_FOR_RESOURCES, queued for")
    assert "a is READY" in waiting.ends(0)


def test_only_an_explicit_timeout_counts_time_in_a_queue(sim):
    sim.add_queued("q", state="WAITING_FOR_RESOURCES")
    with pytest.raises(TpuTuiError, match=r"^Timed out.*WAITING_FOR_RESOURCES"):
        wait("q", timeout=0.1)
    enough = reads(sim, "get_queued") + 15  # polls that outlast the setting several times over

    def end_the_wait(request, moment):
        if reads(sim, "get_queued") >= enough:
            sim.fail("permission", "get_queued")

    sim.on_request = end_the_wait
    with pytest.raises(CloudError, match="ermission"):
        wait("q", timeout=None, wait_timeout=0.05)


def test_the_setting_bounds_any_other_wait(sim):
    sim.add_node("a", state="CREATING")
    with pytest.raises(TpuTuiError, match=r"^Timed out after 0.05"):
        wait("a", timeout=None, wait_timeout=0.05)


def test_a_failed_queued_resource_gives_its_reason(sim):
    sim.add_queued("q", state="FAILED")
    with pytest.raises(TpuTuiError, match=r"^q is FAILED: There is no more capacity"):
        wait("q")


def test_a_queued_resource_is_ready_when_every_slice_is(sim):
    sim.add_queued("q", node_count=2)
    sim.update_node("q-1", state="REPAIRING")
    wait("q-0")
    wait("q", on={"q-1 is REPAIRING": lambda: sim.update_node("q-1", state="READY")})
