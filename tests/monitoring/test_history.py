"""The history file, its command, and the summary since the app was last open."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.helpers import run_cli
from tpu_tui.model import Ref
from tpu_tui.ops.monitoring.noticer import Recap, summed_up
from tpu_tui.ops.records import history
from tpu_tui.ops.records.history import Event
from tpu_tui.settings import load_settings
from tpu_tui.storage import private_dir, state_dir

SAMPLES = Path(__file__).with_name("samples")
POD = Ref("us-central2-b", "pod")


@pytest.fixture
def settings(monkeypatch):
    monkeypatch.setenv("CLOUDSDK_CORE_PROJECT", "lab")
    return load_settings()


def messages(settings):
    return [event.message for event in history.read(settings)]


def test_the_first_format_opens(settings):
    folder = private_dir(history.folder(settings))
    shutil.copy(SAMPLES / "history-1.jsonl", folder / "events.jsonl")
    shutil.copy(SAMPLES / "last-open-1.json", folder / "last-open.json")
    assert history.read(settings) == [
        Event(1790000000.5, *POD, "created", "pod was created."),
        Event(1790003600.0, *POD, "preempted", "pod is PREEMPTED.", noticed=True),
    ]
    assert [event.event for event in history.read(settings, Recap(settings).since)] == ["preempted"]


@pytest.mark.parametrize(
    "junk", [b'{"format": 1, "time": 17', b"\0\xff\0", b"[1]\n", b"null\n", b'{"format": 2, "when": 1}\n']
)
def test_a_torn_or_newer_line_hides_no_other(settings, junk):
    history.record(settings, "created", POD, "before")
    with (history.folder(settings) / "events.jsonl").open("ab") as file:
        file.write(junk)
    history.record(settings, "deleted", POD, "after")
    assert messages(settings) == ["before", "after"]


def test_many_writers_lose_nothing_but_the_oldest(settings, monkeypatch):
    monkeypatch.setattr(history, "MAX_FILE_BYTES", 10_000)
    monkeypatch.setattr(history, "_LOCK_PATIENCE", 60)  # a writer that is only slow is not stuck

    def write(writer):
        for number in range(100):
            history.record(settings, "deployed", POD, f"{writer} {number}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert 10_000 < sum(path.stat().st_size for path in history.folder(settings).iterdir()) < 21_000
    kept = [tuple(map(int, message.split())) for message in messages(settings)]
    assert len(kept) > 60
    for writer in range(4):
        numbers = [number for who, number in kept if who == writer]
        assert numbers == list(range(100 - len(numbers), 100))


def test_recording_never_raises_and_keeps_projects_apart(settings):
    private_dir(state_dir()).joinpath("history").write_text("in the way")
    history.record(settings, "created", POD, "lost")
    (state_dir() / "history").unlink()
    history.record(settings, "created", POD, "\x1b[2Jtwo\nlines \udc80" + "x" * 9999)
    [message] = messages(settings)
    assert message.startswith("\ufffd[2Jtwo lines") and len(message) == 500
    assert messages(load_settings(project="other")) == []


def test_a_jobs_report_and_an_apps_are_one_event_whichever_comes_first(settings):
    now = time.time()
    seen = Event(now - 20, *POD, "preempted", "the app's", noticed=True)
    assert history.record_noticed(settings, seen, since=now - 60)
    assert not history.record_noticed(settings, seen, since=now - 60)
    history.record(settings, "preempted", POD, "the job's")
    assert messages(settings) == ["the job's"]
    again = Event(now + 60, *POD, "preempted", "a second time", noticed=True)
    assert history.record_noticed(settings, again, since=now + 30)
    assert messages(settings) == ["the job's", "a second time"]


@pytest.mark.slow
def test_the_command_needs_no_network_and_no_living_tpu(settings):
    history.record(settings, "deleted", POD, "pod is gone.")
    history.record(settings, "created", POD, "pod was created.", when=time.time() - 86400)
    history.record(settings, "created", Ref("europe-west4-a", "box-3"), "box-3 was created.")

    def events(*args):
        return json.loads(run_cli("history", *args, "--format", "json").stdout)

    assert [each["event"] for each in events("pod")] == ["created", "deleted"]
    assert [each["name"] for each in events("--since", "12h")] == ["pod", "box-3"]
    [only] = events("euw4a/box-*")
    assert list(only) == ["time", "zone", "name", "event", "message"] and only["time"].endswith("Z")
    assert "pod is gone." in run_cli("history").stdout


def test_the_summary_covers_the_time_since_the_app_was_last_open(settings):
    history.record(settings, "created", POD, "old news")
    Recap(settings).still_open()
    assert summed_up(history.read(settings, Recap(settings).since)) == ""
    for event in ("preempted", "recovered", "preempted", "run_failed"):
        history.record(settings, event, POD, "")
    for name in "abc":
        history.record(settings, "deleted", Ref(POD.zone, name), "")
    told = summed_up(history.read(settings, Recap(settings).since))
    assert told == "run failed on pod; preempted: pod (2 times); recovered: pod; deleted: 3 TPUs"
