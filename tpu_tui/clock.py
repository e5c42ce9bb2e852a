"""Time for deadlines. It stands still while this process is suspended, since nothing was looked at then."""

import threading
import time

_TICK = 0.25
_lock = threading.Lock()
_last_tick: float | None = None
_awake = 0.0


def awake() -> float:
    """Seconds for which this process has run since it first asked."""
    global _last_tick, _awake
    with _lock:
        now = time.monotonic()
        if _last_tick is None:
            threading.Thread(target=_tick, name="clock", daemon=True).start()
        else:
            _awake += min(now - _last_tick, 2 * _TICK)
        _last_tick = now
        return _awake


def _tick() -> None:
    while True:
        time.sleep(_TICK)
        awake()
