"""The `prices` setting: dollars per chip-hour, by family and scheduling."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tpu_tui.errors import BadInput
from tpu_tui.model import FAMILIES, SCHEDULINGS
from tpu_tui.tomlfile import checked, one_of

Prices = Mapping[str, Mapping[str, float]]

_HIGHEST_PRICE = 1000
_EXAMPLE = "Write it like v6e=2.70,v6e.spot=1.04"


def parse_prices(text: str, where: str) -> Prices:
    """From `v6e=2.70,v6e.spot=1.04`, as typed on the command line or in a variable."""
    entries = []
    for item in re.sub(r"\s*=\s*", "=", text).replace(",", " ").split():
        name, _, amount = item.partition("=")
        try:
            entries.append((name, float(amount.removeprefix("$"))))
        except ValueError:
            raise BadInput(f"{where} cannot hold {item!r}.", _EXAMPLE) from None
    return _prices(entries, where)


def checked_prices(table: Any, where: str) -> Prices:
    """From TOML: `v6e = 2.70`, or a table of schedulings such as `v6e = { spot = 1.04 }`."""
    if isinstance(table, str):
        return parse_prices(table, where)
    return _prices(list(_flattened(checked(table, dict, where))), where)


def prices_text(prices: Prices) -> str:
    return ",".join(
        f"{family}.{scheduling}={amount:.15g}"
        for family, amounts in prices.items()
        for scheduling, amount in amounts.items()
    )


def merged_prices(old: Prices, new: Prices) -> Prices:
    return {family: {**old.get(family, {}), **new.get(family, {})} for family in (*old, *new)}


def _flattened(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for family, value in table.items():
        if isinstance(value, dict):
            for scheduling, amount in value.items():
                yield f"{family}.{scheduling}", amount
        else:
            yield family, value


def _prices(entries: list[tuple[str, Any]], where: str) -> Prices:
    prices: dict[str, dict[str, float]] = {}
    for name, written in entries:
        family, *rest = re.split(r"[.:/_ -]", name.strip().lower(), maxsplit=1)
        family = one_of("v5litepod" if family == "v5e" else family, FAMILIES, f"{where}: a family")
        scheduling = one_of(rest[0], SCHEDULINGS, f"{where}: a scheduling") if rest else "on-demand"
        amount = checked(written, float, f"{where}: {name}")
        if not 0 <= amount <= _HIGHEST_PRICE:
            hint = f"It must be dollars per chip-hour, from 0 to {_HIGHEST_PRICE}."
            raise BadInput(f"{where}: {name} cannot be {written}.", hint)
        if scheduling in prices.setdefault(family, {}):
            raise BadInput(f"{where}: {family}.{scheduling} is set twice.", "Keep one of them.")
        prices[family][scheduling] = amount
    return prices
