"""What TPUs cost: an estimate from a dated table, which the user's own prices and grants override."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from tpu_tui.model import FLEX_START, INTERRUPTIBLE, Phase, Tpu, chip_count, split_type
from tpu_tui.settings import Settings, region_of

if TYPE_CHECKING:
    from tpu_tui.ops.records.runs import Run

PRICES_DATE = "October 2026"
CAVEAT = f"Costs are estimates from list prices of {PRICES_DATE}; set yours with `prices` and `free_zones`."

# US dollars per chip-hour, by region.
_ON_DEMAND = {
    "tpu7x": {"us-central1": 12.00, "us-east1": 12.00, "us-east5": 12.00},
    "v6e": {
        "us-central1": 2.70,
        "us-east1": 2.70,
        "us-east5": 2.70,
        "europe-west4": 2.97,
        "asia-northeast1": 3.24,
        "asia-south1": 3.24,
    },
    "v5p": {"us-central1": 4.20, "us-east1": 4.20, "us-east5": 4.20, "asia-south1": 4.212},
    "v5litepod": {
        "us-central1": 1.20,
        "us-east5": 1.20,
        "us-west1": 1.20,
        "us-west4": 1.20,
        "us-south1": 1.416,
        "europe-west1": 1.32132,
        "europe-west4": 1.56,
        "asia-southeast1": 1.56,
        "asia-south1": 1.248,
    },
    "v4": {"us-central2": 3.22},
    "v3": {"europe-west4": 2.00},
    "v3-8": {"europe-west4": 2.20},
    "v2": {"us-central1": 1.50, "europe-west4": 1.50},
    "v2-8": {"europe-west4": 1.2375, "asia-east1": 1.305},
}
_SPOT = {
    "v6e": {"us-central1": 0.5838, "asia-south1": 1.3556, "us-east5": 1.4033},
    "v5p": {"us-central1": 0.9261, "asia-south1": 0.3791},
    "v5litepod": {"us-central1": 0.3593, "asia-south1": 0.1123},
}
_FLEX_START = {"v6e": 1.35, "v5p": 2.10, "v5litepod": 0.60}


class Price(NamedTuple):
    """Dollars an hour."""

    per_hour: float
    at_most: bool = False  # spot with no known price, for which the on-demand one stands in
    own: bool = False  # from `prices` or `free_zones`, not from the table

    @property
    def short(self) -> str:
        """For a column: `$21.60`, `≤$21.60` or `free`."""
        if not self.per_hour:
            return "free"
        return f"{'≤' if self.at_most else ''}{dollars(self.per_hour)}"

    @property
    def phrase(self) -> str:
        if not self.per_hour:
            return "free"
        return f"{'at most' if self.at_most else 'about'} {dollars(self.per_hour)} an hour"


class BurnRate(NamedTuple):
    per_hour: float
    at_most: bool
    unpriced: int  # TPUs that may be billed at a price that we do not know, and so are not in the sum

    @property
    def short(self) -> str:
        """For a header: `~$412/h`, `≤$412/h` or `~$412/h + 2 unpriced`."""
        rate = f"{'≤' if self.at_most else '~'}{dollars(self.per_hour)}/h" if self.per_hour else "$0/h"
        if not self.unpriced:
            return rate
        return f"{rate} + {self.unpriced} unpriced" if self.per_hour else f"{self.unpriced} unpriced"


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount < 100 else f"${amount:,.0f}"


def price(settings: Settings, accelerator_type: str, scheduling: str, zone: str) -> Price | None:
    """Of one such TPU while it is ready. None if unknown."""
    if zone in settings.free_zones:
        return Price(0.0, own=True)
    chips = chip_count(accelerator_type)
    rate = _chip_price(settings, accelerator_type, scheduling, region_of(zone))
    if rate is None or not chips:
        return None
    return rate._replace(per_hour=round(rate.per_hour * chips, 4))


def cost(settings: Settings, tpu: Tpu) -> Price | None:
    """What it is billed now. None if unknown."""
    if share := tpu.billed_share:
        whole = price(settings, tpu.accelerator_type, tpu.scheduling, tpu.zone)
        return whole and whole._replace(per_hour=round(whole.per_hour * share, 4))
    exists = tpu.id and not tpu.is_request  # a row can also stand for a TPU that a job has yet to make
    if exists and tpu.phase is Phase.UNKNOWN and tpu.zone not in settings.free_zones:
        return None
    return Price(0.0)


def burn_rate(settings: Settings, tpus: Iterable[Tpu]) -> BurnRate:
    costs = [cost(settings, tpu) for tpu in tpus]
    known = [each for each in costs if each is not None]
    per_hour = round(sum(each.per_hour for each in known), 4)
    return BurnRate(per_hour, any(each.at_most for each in known), len(costs) - len(known))


def bill_note(settings: Settings, accelerator_type: str, scheduling: str, zones: str, count: int = 1) -> str:
    """The sentence that a plan shows if it starts a bill. Of several zones, it gives the dearest."""
    what = accelerator_type if count == 1 else f"{count} x {accelerator_type}"
    prices = {zone: price(settings, accelerator_type, scheduling, zone) for zone in zones.split(",")}
    known = {zone: each for zone, each in prices.items() if each}
    if not known:
        return f"Cost: unknown. {what} is billed while it is ready; set its price with the prices setting."
    zone = max(known, key=known.__getitem__)
    one = known[zone]
    others = "".join(
        f" In {other}: {each._replace(per_hour=each.per_hour * count).phrase if each else 'not known'}."
        for other, each in prices.items()
        if each != one
    )
    if zone in settings.free_zones:
        return f"Cost: none for {what}, since {zone} is in your free_zones.{others}"
    whole = one._replace(per_hour=one.per_hour * count)
    basis = "from your prices" if one.own else f"an estimate from list prices of {PRICES_DATE}"
    if one.at_most:
        basis += f"; the {scheduling} price is not known"
    return f"Cost: {whole.phrase} for {what} while ready ({basis}).{others}"


def _chip_price(settings: Settings, accelerator_type: str, scheduling: str, region: str) -> Price | None:
    family = split_type(accelerator_type)[0]
    own = settings.prices.get(family, {})
    alike = INTERRUPTIBLE if scheduling in INTERRUPTIBLE else ()
    for name in (scheduling, *alike):
        if name in own:
            return Price(own[name], own=True)
    if scheduling == FLEX_START and family in _FLEX_START:
        return Price(_FLEX_START[family])
    if scheduling in INTERRUPTIBLE and region in _SPOT.get(family, {}):
        return Price(_SPOT[family][region])
    discounted = scheduling != "on-demand"
    if "on-demand" in own:
        return Price(own["on-demand"], at_most=discounted, own=True)
    listed = _ON_DEMAND.get(accelerator_type) or _ON_DEMAND.get(family, {})
    return Price(listed[region], at_most=discounted) if region in listed else None


# What has been spent.


Period = tuple[float, float]


class Spend(NamedTuple):
    dollars: float = 0.0
    at_most: bool = False
    unpriced: int = 0  # in a sum: the parts that have no known cost, and so are not in it

    @property
    def short(self) -> str:
        """`$3.20`, `≤$3.20` or `$3.20 + 2 unpriced`."""
        amount = f"{'≤' if self.at_most else ''}{dollars(self.dollars)}"
        if not self.unpriced:
            return amount
        return f"{amount} + {self.unpriced} unpriced" if self.dollars else "?"


class Billed(NamedTuple):
    """A time for which one TPU was up."""

    tpu_id: str
    name: str
    zone: str
    accelerator_type: str
    scheduling: str
    slices: float  # a part of one, if only some of its VMs ran
    began: float
    ended: float

    def spend(self, settings: Settings) -> Spend | None:
        rate = price(settings, self.accelerator_type, self.scheduling, self.zone)
        return rate and Spend(rate.per_hour * self.slices * (self.ended - self.began) / 3600, rate.at_most)


def total(parts: Iterable[Spend | None]) -> Spend:
    known = [each or Spend(unpriced=1) for each in parts]
    amount, unpriced = sum(each.dollars for each in known), sum(each.unpriced for each in known)
    return Spend(amount, any(each.at_most for each in known), unpriced)


def run_cost(settings: Settings, run: "Run", now: float) -> Spend | None:
    """So far, with whatever is open running until `now`. None if any of its TPUs has no known price."""
    whole = total(each.spend(settings) for each in billed_for(run, now))
    return None if whole.unpriced else whole


def billed_for(run: "Run", now: float) -> list[Billed]:
    """Its tenures, and whatever of its attempts lies outside them, as it does when nothing watches."""
    spec, billed = run.spec, []
    for held in run.status.tenures:
        what = (held.tpu_id, held.name, held.zone, held.accelerator_type, held.scheduling, held.slices)
        billed.append(Billed(*what, held.began, max(held.began, now) if held.ended is None else held.ended))
    tenures = list(billed)
    for attempt in run.status.attempts:
        what = (attempt.tpu_id, spec.name, attempt.zone, spec.accelerator_type, spec.scheduling, spec.slices)
        usual = Billed(*what, 0, 0)
        tpu = next((each for each in tenures if each.tpu_id == attempt.tpu_id), usual)
        period = (attempt.began, now if attempt.ended is None else attempt.ended)
        rest = outside(period, [(each.began, each.ended) for each in tenures])
        billed += [tpu._replace(began=began, ended=ended) for began, ended in rest]
    return billed


def outside(period: Period, taken: Iterable[Period]) -> list[Period]:
    """The parts of `period` that none of `taken` covers."""
    (start, end), parts = period, []
    for began, ended in sorted(taken):
        if began >= end:
            break
        if ended > began:
            parts += [(start, began)] if began > start else []
            start = max(start, ended)
    return [*parts, (start, end)] if start < end else parts
