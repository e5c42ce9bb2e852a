"""Who holds which TPU: this machine's pool slots, and locks by name."""

from tpu_tui.reservations.processes import current_requester, is_running, require_process
from tpu_tui.reservations.registry import NoFreeTpu, Reservations
from tpu_tui.reservations.reservation import Pool, Reservation, parse_index

__all__ = [
    "NoFreeTpu",
    "Pool",
    "Reservation",
    "Reservations",
    "current_requester",
    "is_running",
    "parse_index",
    "require_process",
]
