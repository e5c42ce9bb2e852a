"""Striking each request of a job in turn."""

import itertools
from contextlib import contextmanager

ODDITIES = ("stale", "missing", "permission", "garbled", "stuck")
_GARBLED = ("foreign", "misshapen", "other_resource", "lost_reply")  # all are read as an outage


@contextmanager
def striking(sim, oddity, nth):
    """Give the nth request an odd reply. Yields a list that gets its verb."""
    seen, struck = itertools.count(), []

    def strike(request, phase):
        if phase == "before" and next(seen) == nth:
            struck.append(request.verb)
            sim.fail(_GARBLED[nth % len(_GARBLED)] if oddity == "garbled" else oddity, request.verb)

    sim.on_request = strike
    yield struck
    sim.on_request = None
