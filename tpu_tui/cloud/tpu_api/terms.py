"""The terms of a TPU that v2 hides: there a flex-start looks on-demand, and a reservation has no name.

Only a TPU that could be hiding some is looked up in v2alpha1. Its terms never change, so what is learnt is
kept on disk, and later listings need no extra request.
"""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tpu_tui import codec
from tpu_tui.cloud.tpu_api import convert
from tpu_tui.cloud.tpu_api.alpha import FLEX_START_MODEL, SPOT_MODEL
from tpu_tui.errors import CloudError, TpuTuiError
from tpu_tui.model import FLEX_START, Tpu, split_type
from tpu_tui.settings import Settings
from tpu_tui.storage import cache_dir, file_key, write_record

_FORMAT = 1
_MOST_KEPT = 5000
_SECONDS_AFTER_REFUSAL = 300
_SCHEDULINGS = {FLEX_START_MODEL: FLEX_START, SPOT_MODEL: "spot"}
_BEFORE_FLEX_START = ("v2", "v3", "v4")


@dataclass(frozen=True)
class Terms:
    state: str  # when they were read; the end of a run is set only once it has begun
    scheduling: str
    ends: float | None = None
    reservation: str = ""


@dataclass(frozen=True)
class _Stored:
    terms: dict[str, Terms]


def may_hide_terms(tpu: Tpu) -> bool:
    if tpu.scheduling == "reserved":
        return not tpu.is_request  # a request shows its reservation's name
    queued = tpu.is_request or bool(tpu.queued_resource)
    has_flex_start = split_type(tpu.accelerator_type)[0] not in _BEFORE_FLEX_START
    return tpu.scheduling == "on-demand" and queued and has_flex_start


class KnownTerms:
    def __init__(self, settings: Settings, project: str) -> None:
        self._path = cache_dir() / f"terms-{file_key(*settings.scope)}.json"
        self._project = project
        self._lock = threading.Lock()
        self._quiet_until = 0.0

    def applied(self, tpu: Tpu) -> Tpu:
        if (terms := self.of(tpu)) is None:
            return tpu
        reservation = terms.reservation or tpu.reservation
        return replace(tpu, scheduling=terms.scheduling, ends=terms.ends, reservation=reservation)

    def of(self, tpu: Tpu) -> Terms | None:
        with self._lock:
            return self._known.get(_key(tpu))

    def due(self, tpu: Tpu) -> bool:
        terms = self.of(tpu)
        return (terms is None or terms.state != tpu.state) and time.monotonic() >= self._quiet_until

    def learn(self, tpus: Iterable[Tpu], look: Callable[[], Iterable[Any]]) -> CloudError | None:
        """`look` gives v2alpha1's messages for these TPUs, which are of one kind. Returns why it failed."""
        wanted = {_key(tpu): tpu for tpu in tpus}
        try:
            messages = list(look())
        except CloudError as error:
            if not error.transient:
                self._quiet_until = time.monotonic() + _SECONDS_AFTER_REFUSAL
            return error
        kind = next(iter(wanted.values())).kind
        shown = ((convert.from_message(kind, message, self._project), message) for message in messages)
        self._keep({_key(tpu): _terms(tpu, message) for tpu, message in shown if _key(tpu) in wanted})
        return None

    def _keep(self, learnt: dict[str, Terms]) -> None:
        with self._lock:
            if learnt.items() <= self._known.items():
                return
            self._known.update(learnt)
            newest = dict(list(self._known.items())[-_MOST_KEPT:])
            with suppress(OSError):  # losing it costs one request
                write_record(self._path, _FORMAT, codec.encode(_Stored(newest)))

    @cached_property
    def _known(self) -> dict[str, Terms]:
        try:
            return codec.read(_Stored, self._path, _FORMAT).terms
        except (OSError, TpuTuiError):
            return {}


def _key(tpu: Tpu) -> str:
    return f"{tpu.kind}/{tpu.ref}/{tpu.id}"


def _terms(tpu: Tpu, message: Any) -> Terms:
    if tpu.is_request:
        return Terms(tpu.state, _SCHEDULINGS.get(message.provisioning_model, tpu.scheduling))
    config = message.scheduling_config
    ends = config.termination_timestamp.seconds or None
    if config.reservation_name:
        return Terms(tpu.state, "reserved", ends, convert.reservation_name(config.reservation_name))
    # Google's schema has no FLEX_START for a node, so an end may be the only sign of it.
    scheduling = FLEX_START if ends and tpu.scheduling == "on-demand" else tpu.scheduling
    if scheduling == "on-demand":
        scheduling = _SCHEDULINGS.get(config.provisioning_model, scheduling)
    return Terms(tpu.state, scheduling, ends)
