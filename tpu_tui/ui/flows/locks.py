"""What the app does to reservations."""

from tpu_tui.errors import Reserved
from tpu_tui.reservations import Reservation, Reservations
from tpu_tui.text import parse_duration, plural
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.flows.host import Host
from tpu_tui.ui.screens.dialogs import Prompt, Question, entry


class LockFlows:
    def __init__(self, screen: Host) -> None:
        self._host = screen

    @property
    def _store(self) -> Reservations:
        return self._host.state.session.reservations

    async def toggle(self) -> None:
        host = self._host
        holders = {tpu: host.state.holder(tpu) for tpu in host.targets}
        free = [tpu for tpu, held in holders.items() if not (held and held.alive)]
        if not free:
            for held in filter(None, holders.values()):
                await self._release(held)
            return
        fields = {"For": entry("4h", "until you unlock it"), "Note": entry("", "what it is for")}
        heading = f"Lock {', '.join(tpu.name for tpu in free)}"
        terms = await host.ask(
            Prompt(heading, fields, lambda time, note: (parse_duration(time) if time.strip() else None, note))
        )
        if terms:
            refs = [ref for tpu in free for ref in tpu.refs]
            await in_thread(lambda: [self._store.lock(ref, duration=terms[0], note=terms[1]) for ref in refs])
            host.read_local_soon()

    async def extend(self) -> None:
        if held := self._host.reservations.current:
            prompt = Prompt(f"Extend the lock on {held.name}", {"By": entry("1h")}, parse_duration)
            if (seconds := await self._host.ask(prompt)) is not None:
                await in_thread(lambda: self._store.extend(held, seconds))
                self._host.read_local_soon()

    async def release(self) -> None:
        if held := self._host.reservations.current:
            await self._release(held)

    async def clean_up(self) -> None:
        freed = await in_thread(self._store.cleanup)
        self._host.say(f"Freed {plural(len(freed), 'reservation')}.")
        self._host.read_local_soon()

    async def _release(self, held: Reservation) -> None:
        question = Question(f"Release {held.name}?", f"It is held by {held.summary}.", "Release")
        try:
            if held.alive and held.pid:
                raise Reserved("A running process has it.")
            await in_thread(lambda: self._store.release(held))
        except Reserved:
            if not await self._host.ask(question):
                return
            await in_thread(lambda: self._store.release(held, force=True))
        self._host.say(f"Released {held.name}.")
        self._host.read_local_soon()
