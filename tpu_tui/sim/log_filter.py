"""The part of Cloud Logging's query language that searches of the audit log use. The rest is refused."""

import operator
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

from tpu_tui.sim.errors import ApiError, invalid
from tpu_tui.sim.records import Json

Test = Callable[[Json], bool]
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[<>!]=|[=:<>()]|[^\s"=:<>!()]+|\S')
_ORDERS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
_ORDERS |= {">": operator.gt, ">=": operator.ge}
_FILTER_FIELDS = ("protoPayload", "resource", "operation", "logName", "severity", "timestamp", "insertId")
_SEVERITIES = ("DEFAULT", "DEBUG", "INFO", "NOTICE", "WARNING", "ERROR", "CRITICAL", "ALERT", "EMERGENCY")
_LONGEST = 20_000


def parse_filter(text: str) -> Test:
    if len(text) > _LONGEST:
        raise invalid(f"The filter is longer than {_LONGEST} characters.")
    tokens = ["(", *_TOKEN.findall(text), ")"][::-1]
    try:
        test = _term(tokens, None) if text.strip() else lambda entry: True
    except (IndexError, RecursionError):
        raise _unparseable("the end") from None
    if tokens and text.strip():
        raise _unparseable(tokens[-1])
    return test


def _term(tokens: list[str], comparing: tuple[str, str] | None) -> Test:
    """`comparing` is the field and the operator before a bracket, as in `a=("b" OR "c")`."""
    token = tokens.pop()
    if token == "NOT":
        negated = _term(tokens, comparing)
        return lambda entry: not negated(entry)
    if token == "(":
        clauses = [[_term(tokens, comparing)]]
        while tokens[-1] != ")":  # OR binds tighter than AND, which may be left out
            joint = tokens.pop() if tokens[-1] in ("AND", "OR") else "AND"
            if joint == "AND":
                clauses.append([])
            clauses[-1].append(_term(tokens, comparing))
        tokens.pop()
        return lambda entry: all(any(test(entry) for test in clause) for clause in clauses)
    if token in ("AND", "OR") or not re.fullmatch(r'".*"|[\w.*-]+', token):
        raise _unparseable(token)
    if comparing is None and tokens[-1] in (":", *_ORDERS):
        return _term(tokens, (token, tokens.pop()))
    value = re.sub(r"\\(.)", r"\1", token[1:-1]) if token.startswith('"') else token
    if comparing is None:
        return lambda entry: value.lower() in str(entry).lower()
    return _comparison(*comparing, "" if token == "*" else value)


def _comparison(path: str, sign: str, value: str) -> Test:
    if path.partition(".")[0] not in _FILTER_FIELDS:
        raise invalid(f"Field not found: '{path}'.")
    keys: dict[str, Callable[[str], Any]] = {"timestamp": _instant, "severity": _SEVERITIES.index}
    key = str.lower if sign == ":" else keys.get(path, str.lower)
    try:
        wanted = key(value)
    except ValueError:
        raise invalid(f"Invalid value for {path}: '{value}'.") from None

    def test(entry: Json) -> bool:
        found: Any = entry
        for name in path.split("."):
            found = found.get(name) if isinstance(found, dict) else None
        return found is not None and bool(_ORDERS.get(sign, operator.contains)(key(str(found)), wanted))

    return test


def _instant(text: str) -> datetime:
    instant = datetime.fromisoformat(text if "T" in text else f"{text}T00:00:00Z")
    if instant.tzinfo is None:
        raise ValueError(text)
    return instant


def _unparseable(near: str) -> ApiError:
    return invalid(f"Unparseable filter: syntax error at {near}")
