"""One resource as one read showed it."""

from typing import NamedTuple

from tpu_tui.model import Json, Tpu


class Reading(NamedTuple):
    tpu: Tpu
    raw: Json  # the API's own JSON, with every field
