"""What the app's state needs from whoever shows it."""

from collections.abc import Coroutine
from typing import Any, Literal, Protocol

from tpu_tui.model import Tpu
from tpu_tui.ui.state.fleet import FleetState

Severity = Literal["information", "warning", "error"]


class Spawned(Protocol):
    @property
    def is_finished(self) -> bool: ...


class Listener(Protocol):
    state: FleetState

    @property
    def chips_in_view(self) -> Tpu | None:
        """The TPU whose chips are worth reading often."""

    def update(self) -> None:
        """Something has changed."""

    def say(self, text: str, severity: Severity = "information") -> None: ...

    def report(self, error: Exception) -> None:
        """Show an error that nobody was waiting for."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> Spawned:
        """Run it until it ends or the app does. What it raises is reported."""

    async def ask_passphrase(self, prompt: str) -> str | None: ...
