"""What the app does to reservations."""

from tpu_tui.ops import locks
from tpu_tui.reservations.registry import Reservations
from tpu_tui.reservations.reservation import Reservation
from tpu_tui.text import parse_duration, plural
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.flows.host import ActionScreen
from tpu_tui.ui.flows.targets import names_of, raise_any
from tpu_tui.ui.screens.dialogs import Prompt, Question, entry


class LockFlows:
    def __init__(self, host: ActionScreen) -> None:
        self._host = host

    @property
    def _store(self) -> Reservations:
        return self._host.state.session.reservations

    async def toggle(self) -> None:
        host = self._host
        holders = {tpu: host.state.holder(tpu) for tpu in host.targets}
        free = [tpu for tpu, held in holders.items() if not (held and held.alive)]
        if not free:
            await self._release([held for held in holders.values() if held])
            return
        fields = {"For": entry("4h", "until you unlock it"), "Note": entry("", "what it is for")}
        if not (terms := await host.ask(Prompt(f"Lock {names_of(free)}", fields, _lock_terms))):
            return
        duration, note = terms
        outcome = await in_thread(lambda: locks.lock(host.state.session, free, duration=duration, note=note))
        host.read_local_soon()
        raise_any(outcome.refusals)

    async def extend(self) -> None:
        if held := self._host.reservations.current:
            prompt = Prompt(f"Extend the lock on {held.name}", {"By": entry("1h")}, parse_duration)
            if (seconds := await self._host.ask(prompt)) is not None:
                await in_thread(lambda: self._store.extend(held, seconds))
                self._host.read_local_soon()

    async def release(self) -> None:
        if held := self._host.reservations.current:
            await self._release([held])

    async def clean_up(self) -> None:
        freed = await in_thread(self._store.cleanup)
        self._host.say(f"Freed {plural(len(freed), 'reservation')}.")
        self._host.read_local_soon()

    async def _release(self, chosen: list[Reservation]) -> None:
        """Ours go at once. A running process's, or someone else's, only after a question."""
        session = self._host.state.session
        idle = [held for held in chosen if not (held.alive and held.pid)]
        released = (await in_thread(lambda: locks.unlock(session, idle))).done
        gone = {held.id for held in released}
        if left := [held for held in chosen if held.id not in gone]:
            text = "\n".join(f"{held.name} is held by {held.summary}." for held in left)
            heading = f"Release {', '.join(held.name for held in left)}?"
            if await self._host.ask(Question(heading, text, "Release")):
                released += (await in_thread(lambda: locks.unlock(session, left, force=True))).done
        if released:
            self._host.say(f"Released {', '.join(held.name for held in released)}.")
        self._host.read_local_soon()


def _lock_terms(duration: str, note: str) -> tuple[float | None, str]:
    return (parse_duration(duration) if duration.strip() else None), note
