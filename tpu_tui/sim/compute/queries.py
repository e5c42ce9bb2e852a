"""What a read's query asks for: a field mask, a filter and a page."""

import re
from typing import Any

from tpu_tui.sim.compute.errors import ComputeError, invalid
from tpu_tui.sim.records import Json

Mask = dict[str, "Mask"]  # an empty one keeps everything
_COMPARISON = re.compile(r"""\s*([\w.]+)\s*(!=|=|:|\seq\s|\sne\s)\s*(?:"(.*)"|'(.*)'|([^\s"']+))\s*""")


def parse_mask(text: str) -> Mask:
    """As in `nextPageToken,items/*/instances(name,scheduling/preemptible)`."""
    malformed = ComputeError(400, "invalidParameter", f"Invalid field selection {text}")
    mask: Mask = {}
    open_lists = [mask]
    current, expects_name = mask, True
    for token in re.findall(r"[\w*-]+|\S", text):
        is_name = re.fullmatch(r"[\w*-]+", token) is not None
        if is_name != expects_name:
            raise malformed
        if is_name:
            current = current.setdefault(token, {})
        elif token == "(":
            open_lists.append(current)
        elif token == ")" and len(open_lists) > 1:
            open_lists.pop()
        elif token == ",":
            current = open_lists[-1]
        elif token not in "/.":
            raise malformed
        expects_name = not is_name and token != ")"
    if text and (expects_name or len(open_lists) > 1):
        raise malformed
    return mask


def masked(value: Any, mask: Mask) -> Any:
    if mask and isinstance(value, list):
        return [masked(item, mask) for item in value]
    if not mask or not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        inner = mask.get(key, mask.get("*"))
        if inner is not None and ((part := masked(item, inner)) != {} or not inner):
            kept[key] = part
    return kept


def passes(data: Json, text: str) -> bool:
    """Comparisons joined by AND, OR or brackets side by side. An unknown field matches nothing."""
    text = text.strip()
    if not text:
        return True
    if re.search(r"\s(eq|ne)\s", text) and re.search(r"(^|\()\s*[\w.]+\s*!?=", text):
        raise invalid("filter", text, "Regular expressions cannot be mixed with comparisons.")
    return all(
        any(_compares(data, comparison, text) for comparison in re.split(r"\s+OR\s+", term))
        for term in re.split(r"\s+AND\s+|(?<=\))\s*(?=\()", text)
    )


def page(keys: list[str], query: dict[str, str], most: int) -> tuple[list[str], Json]:
    """The keys to serve, and the reply's token. That holds the last key, so no row is skipped or repeated."""
    size = int(query.get("maxResults", 500))
    if not 0 <= size <= 500:
        raise invalid("maxResults", size, "Must be from 0 to 500.")
    size, last = min(size or 500, most), bytes.fromhex(query.get("pageToken", "")).decode()
    rest = sorted(key for key in keys if key > last)
    return rest[:size], {"nextPageToken": rest[size - 1].encode().hex()} if len(rest) > size else {}


def _compares(data: Json, comparison: str, whole: str) -> bool:
    bare = comparison.lstrip("(").rstrip(")") if whole.startswith("(") else comparison
    if not (match := _COMPARISON.fullmatch(bare)):
        raise invalid("filter", whole, "Invalid list filter expression.")
    value: Any = data
    for key in match[1].split("."):
        value = value.get(key, "") if isinstance(value, dict) else ""
    operator, wanted = match[2].strip(), match[3] or match[4] or match[5] or ""
    if operator in ("eq", "ne"):
        return (re.fullmatch(wanted, str(value)) is not None) == (operator == "eq")
    if operator == ":" and wanted == "*":
        return bool(value != "")
    return (str(value) == wanted) == (operator != "!=")
