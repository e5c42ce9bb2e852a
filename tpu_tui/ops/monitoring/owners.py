"""Whose a TPU is, by its label and by what was seen on its workers."""

import asyncio
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

from tpu_tui import codec
from tpu_tui.cloud.account import as_login
from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet.owners import OWNER_LABEL, owner_in, owner_label
from tpu_tui.fleet.poller import in_background
from tpu_tui.model import Tpu
from tpu_tui.ops.session import Session
from tpu_tui.remote.status import WorkerRun
from tpu_tui.remote.telemetry.readings import Users
from tpu_tui.storage import cache_dir, file_key, write_record
from tpu_tui.text import one_line, short_duration

FORMAT = 1
LOOK_SECONDS = 8.0
_BELIEVED_SECONDS = 86400
_FRESH_SECONDS = 120
_LONGEST_NAME = 100
_NOBODY = Users()
_SIGNS = {"at work": "who is at work on it", "label": "who launched it", "last run": "who last ran on it"}


class Owner(NamedTuple):
    name: str
    mine: bool
    sign: Literal["at work", "label", "last run"]
    seen: float = 0.0  # when the workers showed it

    @property
    def is_another_at_work(self) -> bool:
        return self.sign == "at work" and not self.mine

    @property
    def words(self) -> str:
        return f"{self.name} (you)" if self.mine else self.name

    @property
    def why(self) -> str:
        age = time.time() - self.seen
        is_old = self.sign != "label" and age > _FRESH_SECONDS
        return _SIGNS[self.sign] + (f", as seen {short_duration(age)} ago" if is_old else "")


@dataclass(frozen=True)
class _Stored:
    tpus: dict[str, Users]


class Owners:
    """What the workers showed is kept in the cache, for `list` and for when they cannot be reached."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._path = cache_dir() / "owners" / f"{file_key(*session.settings.scope)}.json"
        self._seen = self._read()
        self._is_me = cache(self._means_me)
        self.unsaved = False

    def of(self, tpu: Tpu, users: Users | None = None) -> Owner | None:
        """The one to show. Without `users`, what was last seen counts."""
        return next(iter(self.all_of(tpu, users)), None)

    def all_of(self, tpu: Tpu, users: Users | None = None) -> list[Owner]:
        """Whoever is at work on it, and then its launcher. Failing those, whoever last ran on it."""
        users = users or self._seen.get(_key(tpu), _NOBODY)
        working = () if tpu.hopeless else users.working
        found = [Owner(name, self._is_me(name), "at work", users.at) for name in working]
        found.sort(key=lambda owner: owner.mine)
        found += self.labelled(tpu.labels)
        if not found and (last := next(iter(users.working), users.last)):
            return [Owner(last, self._is_me(last), "last run", users.at)]
        return found

    def labelled(self, labels: Mapping[str, str]) -> list[Owner]:
        if not (name := owner_in(labels.get(OWNER_LABEL, ""))):
            return []
        return [Owner(self._session.owner if self._is_me(name) else name, self._is_me(name), "label")]

    def note(self, tpu: Tpu, workers: Sequence[WorkerRun], login: str) -> Users | None:
        """What these workers show, read as `login`. One that was not read may still have what it had."""
        read = [worker for worker in workers if worker.state != "unknown"]
        tagged = sorted((each for each in read if each.tag), key=lambda each: -(each.started or 0))
        runs = [(one_line(each.tag.owner)[:_LONGEST_NAME], each.alive) for each in tagged if each.tag]
        # Each login has its own home, so another's run shows only by the chips that it holds.
        logins = {stray.user for worker in read for stray in worker.strays} - {login, "root"}
        people = [self._person(tpu, each) for each in sorted(logins) if re.match("[A-Za-z_]", each)]
        working = tuple(dict.fromkeys([*(name for name, alive in runs if alive and name), *people]))
        before = self._seen.get(_key(tpu))
        if not working and len(read) < len(tpu.workers) and (before or not read):
            return before
        users = Users(time.time(), working, runs[0][0] if runs else "")
        if before or working or users.last:
            self._seen[_key(tpu)], self.unsaved = users, True
        return users

    def look(self, tpus: Sequence[Tpu]) -> set[Tpu]:
        """Those whose workers did not all answer in LOOK_SECONDS. It blocks, and adds no key."""
        from tpu_tui.ops.workers.connections import Connections  # SSH is slow to import
        from tpu_tui.remote.runs import worker_run
        from tpu_tui.remote.ssh.pod import Link

        found: dict[Tpu, list[WorkerRun]] = {tpu: [] for tpu in tpus}
        logins: dict[Tpu, str] = {}

        async def read(pods: Connections, tpu: Tpu) -> None:
            async def on(link: Link) -> None:
                logins[tpu] = (await link.connect(quietly=True)).pin.user
                report = await link.ask("status", devices=self._session.settings.worker_devices)
                found[tpu].append(worker_run(link.number, report))

            with suppress(TpuTuiError):
                await (await pods.of(tpu, quietly=True)).each(on)

        async def read_all() -> None:
            pods = Connections(self._session, None)
            try:
                async with asyncio.timeout(LOOK_SECONDS):
                    await asyncio.gather(*(read(pods, tpu) for tpu in found))
            finally:
                await pods.close()

        with suppress(TimeoutError):  # closing, too, can wait on a worker or on Google
            in_background(lambda: asyncio.run(read_all())).result(LOOK_SECONDS + 1)
        for tpu, workers in found.items():
            self.note(tpu, list(workers), logins.get(tpu, ""))
        self.save()
        return {tpu for tpu, workers in found.items() if len(workers) < len(tpu.workers)}

    def save(self) -> None:
        """Blocks. Where another process has looked later than we have, its word stands."""
        if not self.unsaved:
            return
        self.unsaved, merged = False, self._read()
        merged |= {key: each for key, each in dict(self._seen).items() if each.at >= merged.get(key, each).at}
        with suppress(OSError):
            write_record(self._path, FORMAT, {"tpus": merged})

    def _read(self) -> dict[str, Users]:
        try:
            stored = codec.read(_Stored, self._path, FORMAT).tpus
        except (OSError, TpuTuiError):
            return {}
        return {key: users for key, users in stored.items() if time.time() - users.at < _BELIEVED_SECONDS}

    def _means_me(self, name: str) -> bool:
        """A label may have had to shorten our name."""
        return self._session.is_me(name) or name == owner_label(self._session.owner)

    def _person(self, tpu: Tpu, login: str) -> str:
        """The launcher's account or ours, if Google would make this login of it. Else `user@host`."""
        for account in (*(owner.name for owner in self.labelled(tpu.labels)), self._session.owner):
            if login in (as_login(account), as_login(account.partition("@")[0])):
                return account
        return f"{login[:_LONGEST_NAME]}@{tpu.name}"


def _key(tpu: Tpu) -> str:
    return f"{tpu.ref}/{tpu.id}"
