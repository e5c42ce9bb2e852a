"""One resource as one read showed it."""

from typing import NamedTuple

from tpu_tui.model import Json, Tpu


class Reading(NamedTuple):
    tpu: Tpu
    raw: Json  # the API's own JSON, with every field


class Particulars(NamedTuple):
    """What only a full read shows of a TPU, as labels and values."""

    settings: dict[str, str]
    sections: dict[str, list[tuple[str, str]]]
