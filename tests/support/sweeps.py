"""Striking each request of a job in turn."""

import itertools
from contextlib import contextmanager

ODDITIES = ("stale", "missing", "permission", "garbled", "stuck")
_GARBLED = ("foreign", "misshapen", "other_resource", "lost_reply")  # all are read as an outage


@contextmanager
def striking(sim, oddity, nth, apart=None):
    """Give the nth request an odd reply, and more that are `apart`. Yields a list that gets their verbs."""
    seen, struck = itertools.count(), []

    def strike(request, phase):
        if phase != "before":
            return
        number = next(seen)
        if (number % apart if apart else number) == nth:
            struck.append(request.verb)
            sim.fail(_GARBLED[number % len(_GARBLED)] if oddity == "garbled" else oddity, request.verb)

    sim.on_request = strike
    yield struck
    sim.on_request = None
