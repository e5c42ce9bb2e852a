"""The filter language of `/` and `list --filter`: every word must hold."""

from collections.abc import Callable

from tpu_tui.model import Tpu

_FIELDS: dict[str, Callable[[Tpu], str]] = {
    "name": lambda tpu: tpu.name,
    "zone": lambda tpu: tpu.zone,
    "type": lambda tpu: tpu.accelerator_type,
    "state": lambda tpu: tpu.state,
    "health": lambda tpu: _health(tpu),
    "scheduling": lambda tpu: tpu.scheduling,
    "runtime": lambda tpu: tpu.runtime_version,
    "kind": lambda tpu: tpu.kind,
}
# These match from the start, or else `health:healthy` would find the unhealthy.
_BY_PREFIX = ("state", "health", "zone", "scheduling", "kind")


def matcher(query: str) -> Callable[[Tpu], bool]:
    """Any text is a query, since the live filter sees every half-typed one."""
    words = [word for word in query.lower().split() if word.lstrip("!")]
    tests = [(word.startswith("!"), _test(word.lstrip("!"))) for word in words]
    return lambda tpu: all(test(tpu) != negated for negated, test in tests)


def _test(word: str) -> Callable[[Tpu], bool]:
    key, colon, wanted = word.partition(":")
    if colon and key in _FIELDS:
        field, choices = _FIELDS[key], tuple(filter(None, wanted.split(","))) or ("",)
        if key in _BY_PREFIX:
            return lambda tpu: field(tpu).lower().startswith(choices)
        return lambda tpu: any(choice in field(tpu).lower() for choice in choices)
    if colon and key == "label":
        return _label_test(wanted)
    if colon or "=" in word:
        return _label_test(word.replace(":", "=", 1))
    return lambda tpu: word in _all_text(tpu)


def _label_test(text: str) -> Callable[[Tpu], bool]:
    key, _, value = text.partition("=")
    return lambda tpu: key in tpu.labels and value in ("", tpu.labels[key].lower())


def _health(tpu: Tpu) -> str:
    return "unhealthy_timeout" if tpu.health == "TIMEOUT" else tpu.health or "none"


def _all_text(tpu: Tpu) -> str:
    addresses = (address for worker in tpu.workers for address in (worker.internal_ip, worker.external_ip))
    words = (tpu.name, tpu.zone, tpu.accelerator_type, tpu.state, tpu.scheduling, tpu.runtime_version)
    return " ".join((*words, tpu.health or "", *tpu.labels, *tpu.labels.values(), *addresses)).lower()
