"""Striking each request of a job in turn."""

import itertools
from collections import Counter
from contextlib import contextmanager

ODDITIES = ("stale", "missing", "permission", "garbled", "stuck")
_GARBLED = ("foreign", "misshapen", "other_resource", "lost_reply")  # all are read as an outage
_APART = 13  # requests between two odd replies, which is more than a plan needs to be made again


@contextmanager
def striking(sim, oddity, is_due):
    """Give an odd reply to each request that `is_due`, given its number. Yields a list of their verbs."""
    seen, struck = itertools.count(), []

    def strike(request, phase):
        if phase == "before" and is_due(number := next(seen), request):
            struck.append(request.verb)
            sim.fail(_GARBLED[number % len(_GARBLED)] if oddity == "garbled" else oddity, request.verb)

    sim.on_request = strike
    yield struck
    sim.on_request = None


def not_yet_in(done):
    """For long jobs, which then meet several odd replies each, until `done` holds every request.

    A request is known by the last change before it, its verb, and whether it is the first, second or a later.
    """
    change, asked, last = None, Counter(), -_APART

    def is_due(number, request):
        nonlocal change, last
        if request.verb.startswith(("create", "delete")):
            change = request.verb
        asked[change, request.verb] += 1
        key = (change, request.verb, min(asked[change, request.verb], 3))
        if key in done or number - last < _APART:
            return False
        done.add(key)
        last = number
        return True

    return is_due
