"""Loading large libraries quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def bulk_import() -> Iterator[None]:
    """Imports make many objects and no garbage. Scanning those would slow start, keys and exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
