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


def not_yet_in(done, apart=_APART, alike=3):
    """Due are the requests that `done` lacks, at least `apart` from each other. Repeat until none is.

    A request is known by the last change before it, its verb, and how many such came before, up to `alike`.
    Its number would not do: how often a job polls depends on the machine.
    """
    change, asked, last = None, Counter(), -apart

    def is_due(number, request):
        nonlocal change, last
        if request.verb.startswith(("create", "delete")):
            change = request.verb
        asked[change, request.verb] += 1
        key = (change, request.verb, min(asked[change, request.verb], alike))
        if key in done or number - last < apart:
            return False
        done.add(key)
        last = number
        return True

    return is_due
