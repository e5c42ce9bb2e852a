"""A worker's side of a push."""

from __future__ import annotations

import os
import time
from contextlib import closing, suppress
from typing import Any, Callable

from . import state
from .landing import DISK_FULL, Landing, reason
from .listing import Entry
from .wire import Payload, Problem


def needed_files(emit: Callable[[bytes], None], places: list[str], offered: list[Any]) -> list[int]:
    """The positions of the files that are not here as offered. Each offer is an entry and its digest."""
    landing, needed, spoke_at = _landing(places), [], time.monotonic()

    def keep_going() -> None:
        """Silence reads as a lost connection."""
        nonlocal spoke_at
        if time.monotonic() - spoke_at > 5:
            emit(b"")
            spoke_at = time.monotonic()

    for position, (fields, digest) in enumerate(offered):
        entry = Entry(*fields)
        with suppress(OSError, Problem):
            if landing.digest(entry.name, entry.size, keep_going) == digest:
                landing.keep(entry.name, entry.mode, entry.mtime_ns)
                continue
        needed.append(position)
    return needed


def take_files(payload: Payload, places: list[str], incoming: list[Any], others: list[Any]) -> dict[str, str]:
    """The payload is the incoming files, end to end. Returns the reason for each name that failed."""
    landing, problems = _landing(places), {}
    for fields, digest in incoming:
        entry = Entry(*fields)
        pieces = payload.take(entry.size)
        try:
            with closing(landing.draft(entry.name)) as draft:
                for piece in pieces:
                    draft.write(piece)
                if draft.digest != digest:
                    raise Problem("it changed while it was sent")
                landing.place(draft, entry.name, entry.mode, entry.mtime_ns)
        except (OSError, Problem) as error:
            problems[entry.name] = reason(error)
            if isinstance(error, OSError) and error.errno in DISK_FULL:
                return problems
            for _ in pieces:  # the next file starts after them
                pass
    return {**problems, **landing.finish([Entry(*fields) for fields in others])}


def _landing(places: list[str]) -> Landing:
    """A second place is for when the first lies in the client's home folder, which we may not have."""
    first = nearest = state.at_home(places[0])
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    return Landing(first if os.access(nearest, os.W_OK) else state.at_home(places[-1]))
