"""What can go wrong with one worker, and how to report it for many."""

from collections.abc import Iterable, Mapping

from tpu_tui.errors import TpuTuiError


class Unreachable(TpuTuiError):
    """No connection could be made. Nothing ran, so trying again is safe."""


class LoginRefused(Unreachable):
    """The worker answered, but did not accept our key."""


class HostKeyChanged(TpuTuiError):
    """The worker's key is not the one that it published or that we pinned."""


class ConnectionLost(TpuTuiError):
    """The link dropped during a call, so its outcome is unknown."""

    def __init__(self, message: str = "The connection was lost.") -> None:
        super().__init__(message, "Check the TPU's state, and try again.")


def name_workers(numbers: Iterable[int]) -> str:
    """`worker 3`, or `workers 0-2,5` in the form that --worker takes."""
    ordered = sorted(numbers)
    spans: list[list[int]] = []
    for number in ordered:
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    listed = ",".join(str(low) if low == high else f"{low}-{high}" for low, high in spans)
    return f"worker {listed}" if len(ordered) == 1 else f"workers {listed}"


def combined(what: str, errors: Mapping[int, TpuTuiError]) -> TpuTuiError:
    """One error that names each cause once, with the workers that it hit."""
    causes: dict[str, list[int]] = {}
    for number, error in sorted(errors.items()):
        causes.setdefault(error.message, []).append(number)
    lines = [f"  {name_workers(numbers)}: {cause}" for cause, numbers in causes.items()]
    hints = dict.fromkeys(error.hint for error in errors.values() if error.hint)
    return TpuTuiError("\n".join([f"{what}:", *lines]), "\n".join(list(hints)[:3]))
