"""Events: the history that keeps them, and the command that is told of them."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tpu_tui import codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Ref, tpu_variables
from tpu_tui.ops.records.last_words import reworded
from tpu_tui.settings import Settings
from tpu_tui.storage import file_key, lock_file, lock_waits, state_dir, unreadable_file
from tpu_tui.text import one_line

# What happened to a project's TPUs: an append-only file of bounded size, which any process may write to.


FORMAT = 1
MAX_FILE_BYTES = 1_000_000  # a full file becomes the older of two, and the one before it goes
_MAX_MESSAGE = 500
_LOCK_PATIENCE = 2.0
_SAME_WITHIN = 900.0  # seconds by which a job's report of an event can trail the app's


@dataclass(frozen=True)
class Event:
    time: float
    zone: str
    name: str
    event: str
    message: str
    noticed: bool = False  # an open app saw it from outside; a job or a command did not report it

    @property
    def ref(self) -> Ref:
        return Ref(self.zone, self.name)


def record(settings: Settings, event: str, ref: Ref, message: str, *, when: float | None = None) -> None:
    """Never raises: a full disk must not stop the work that is being recorded."""
    with suppress(OSError, TpuTuiError), _locked(settings):
        _append(settings, Event(when or time.time(), ref.zone, ref.name, event, message))


def record_seldom(settings: Settings, event: str, ref: Ref, message: str, quiet: float) -> None:
    """For a trouble that repeats: the same words, about any TPU, are recorded once in `quiet` seconds."""
    now = time.time()
    with suppress(OSError, TpuTuiError), _locked(settings):
        if not any(
            old.message == message and abs(now - old.time) < quiet for old in _stored(settings, event)
        ):
            _append(settings, Event(now, ref.zone, ref.name, event, message))


def record_noticed(settings: Settings, event: Event, since: float) -> bool:
    """Records what the app saw, unless someone has reported it since it could have happened. Never raises."""
    with suppress(OSError, TpuTuiError), _locked(settings):
        if any(_alike(event, other) and other.time >= since for other in _stored(settings, event.name)):
            return False
        _append(settings, event)
    return True  # it is news even if the disk is full


def read(settings: Settings, since: float = 0.0) -> list[Event]:
    """Oldest first. Where a job later reported what the app had seen, only the job's words are given."""
    try:
        events = sorted(_stored(settings), key=lambda event: event.time)
    except OSError as error:
        raise unreadable_file(error) from error
    kept: list[Event] = []
    reports: dict[tuple[Ref, str], float] = {}
    for event in reversed(events):
        key = (event.ref, event.event)
        if not event.noticed:
            reports[key] = event.time
        elif key in reports and reports.pop(key) - event.time <= _SAME_WITHIN:
            continue
        if event.time >= since:
            kept.append(event)
    return kept[::-1]


def revision(settings: Settings) -> tuple[int, int]:
    """Changes whenever an event is added. It costs one `stat`, so a screen may ask often."""
    try:
        found = folder(settings).joinpath("events.jsonl").stat()
    except OSError:
        return 0, 0
    return found.st_mtime_ns, found.st_size


def folder(settings: Settings) -> Path:
    return state_dir() / "history" / file_key(*settings.scope)


def _alike(one: Event, other: Event) -> bool:
    return one.event == other.event and one.ref == other.ref


@contextmanager
def _locked(settings: Settings) -> Iterator[None]:
    with lock_file(folder(settings) / "lock") as descriptor:
        with suppress(TpuTuiError):  # a writer that is stuck must not silence the others; appends are whole
            for pause in lock_waits(descriptor, _LOCK_PATIENCE, TpuTuiError("The history is locked.")):
                time.sleep(pause)
        yield


def _append(settings: Settings, event: Event) -> None:
    path = folder(settings) / "events.jsonl"
    if revision(settings)[1] >= MAX_FILE_BYTES:
        os.replace(path, path.with_name("older.jsonl"))
    fields = vars(event) | {"message": one_line(event.message)[:_MAX_MESSAGE]}
    line = json.dumps({"format": FORMAT, **fields}).encode() + b"\n"
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        size = os.fstat(descriptor).st_size
        torn = size and os.pread(descriptor, 1, size - 1) != b"\n"
        os.write(descriptor, b"\n" + line if torn else line)
    finally:
        os.close(descriptor)


def _stored(settings: Settings, mentioning: str = "") -> Iterator[Event]:
    word = json.dumps(mentioning).encode() if mentioning else b""
    # The newer file first: if it becomes the older one in between, lines repeat, but none is missed.
    contents = []
    for name in ("events.jsonl", "older.jsonl"):
        with suppress(FileNotFoundError):
            contents.append(folder(settings).joinpath(name).read_bytes())
    for line in dict.fromkeys(b"\n".join(reversed(contents)).splitlines()):
        if word in line and (event := _decoded(line)):
            yield event


def _decoded(line: bytes) -> Event | None:
    """None for a line that is torn, or in a newer format."""
    try:
        fields = json.loads(line)
        if fields.pop("format") > FORMAT:
            return None
        event = codec.decode(Event, fields | {"message": reworded(fields["message"])})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    return event if 0 <= event.time < 1e11 else None


# The user's notify command.


PATIENCE = 30.0
_QUIET_SECONDS = 3600  # for which a failure is not recorded again
_LONGEST_MESSAGE = 10_000  # the system refuses to start a program with a huge variable
_SHELL_CODES = {126: " (it cannot be run)", 127: " (command not found)"}


def notify(settings: Settings, event: str, tpu: Ref, message: str) -> None:
    """Never raises: a broken notifier must not stop a recovery."""
    if settings.notify_command and (failure := run_notifier(settings, event, tpu, message)):
        text = f"{failure} Notifications are being lost. Test it with: tpu-tui doctor --notify"
        record_seldom(settings, "notify_failed", tpu, text, _QUIET_SECONDS)


def run_notifier(settings: Settings, event: str, tpu: Ref, message: str) -> str:
    """Why it failed; empty if it did not. Neither it nor its output is quoted: a webhook's URL is a secret.

    The details travel in variables, so no name or error text becomes shell syntax.
    """
    details = {"TPU_EVENT": event, "TPU_MESSAGE": message.replace("\0", "")[:_LONGEST_MESSAGE]}
    try:
        process = subprocess.Popen(
            ["sh", "-c", settings.notify_command],
            env=os.environ | details | tpu_variables(settings.project, tpu),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
    except OSError as error:
        return f"notify_command could not be started: {error.strerror}."
    try:
        code = process.wait(PATIENCE)
    except subprocess.TimeoutExpired:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return f"notify_command was ended after {PATIENCE:g} seconds."
    if code < 0:
        return f"notify_command was ended by signal {-code}."
    return f"notify_command exited with code {code}{_SHELL_CODES.get(code, '')}." if code else ""
