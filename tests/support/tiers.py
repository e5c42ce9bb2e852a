"""Which tests `make quick` runs, judged by the names that they, their helpers and their fixtures use."""

import inspect
from functools import cache

# Each starts processes, SSH servers or the app. Mark a test `slow` by hand if it is slow for another reason.
_SLOW_NAMES = {"run_cli", "TPU_TUI", "executable", "jobs", "soak", "need", "ssh_sim", "Demo", "run_test"}


def quick_ones(items):
    """Every fast test, and the first of each folder that goes end to end."""
    unmarked = [item for item in items if not item.get_closest_marker("slow")]
    samples = {}
    for item in filter(_goes_end_to_end, unmarked):
        samples.setdefault(item.path.parent, item)
    return [item for item in unmarked if item in samples.values() or not _goes_end_to_end(item)]


@cache
def _goes_end_to_end(item):
    fixtures = [each.func for stack in item._fixtureinfo.name2fixturedefs.values() for each in stack]
    names, seen, waiting = set(item.fixturenames), set(), [item.function, *fixtures]
    while waiting:
        thing = inspect.unwrap(waiting.pop())
        if thing in seen or not thing.__module__.startswith("tests."):
            continue
        seen.add(thing)
        if inspect.isclass(thing):
            found = vars(thing).values()
        else:
            names |= _names_in(thing.__code__)
            found = [thing.__globals__.get(name) for name in _names_in(thing.__code__)]
        waiting += [each for each in found if inspect.isfunction(each) or inspect.isclass(each)]
    return not names.isdisjoint(_SLOW_NAMES)


@cache
def _names_in(code):
    inner = [_names_in(constant) for constant in code.co_consts if inspect.iscode(constant)]
    return set(code.co_names).union(*inner)
