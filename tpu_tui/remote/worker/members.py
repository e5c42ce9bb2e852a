"""Which processes are a run's: those that carry its id, their descendants, and what it handed its work to."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any, Collection, Iterator

from . import processes

MARKER = "TPU_TUI_START"  # its value is the run's folder
_NO_LOGIN = "4294967295"
_HANDOVER_SECONDS = 2


class Members:
    """`facts` keeps what has been learnt, so that another process can go on from it."""

    def __init__(self, folder: str, began: dict[str, Any], facts: dict[str, Any]) -> None:
        self._folder, self._real_folder = folder, os.path.realpath(folder)
        self._since, self._before = began.get("ticks", 0), dict(began.get("held_before", ()))
        self._facts = facts
        self._table: dict[int, tuple[int, str]] = {}
        self._refused: set[tuple[int, str]] = set()
        self._last_alive = processes.ticks()

    def scan(self, leader: int | None = None, spared: Collection[int] = ()) -> set[int]:
        """With the session and descendants of `leader`, but for the sessions in `spared`."""
        everyone = self._table = processes.table()
        known = dict(self._facts.get("known", ()))
        found = {
            pid
            for pid, (_, at) in everyone.items()
            if known.get(pid) == at
            or (not self._is_old(pid) and (self._carries_id(pid) or processes.session(pid) == (leader or -1)))
        }
        found = processes.with_descendants(found, everyone) - {os.getpid()}
        found = {pid for pid in found if processes.session(pid) not in spared}
        if found or known:
            self._last_alive = processes.ticks()
        self._facts["known"] = [[pid, everyone[pid][1]] for pid in sorted(found)]
        return found

    def lineage(self, pid: int) -> Iterator[int]:
        """The process and its ancestors, as of the last scan."""
        for _ in range(100):  # a table is not read in one instant, so it could hold a circle
            if pid not in self._table:
                return
            yield pid
            pid = self._table[pid][0]

    def outputs(self, pids: Collection[int]) -> set[str]:
        """The files, other than the run's log, that these print to."""
        found = set()
        for link in (f"{processes.PROC}/{pid}/fd/{number}" for pid in pids for number in (1, 2)):
            with suppress(OSError):
                found.add(os.readlink(link))
        return {path for path in found if not path.startswith(self._real_folder) and os.path.isfile(path)}

    def adopt(self, holder: int, handed_over: bool) -> bool:
        """Take a process that has opened the chips for the run's, unless it is shown to be someone's own.

        Unless the run is known to have `handed_over`, a container could be anyone's, so it is only watched.
        """
        if holder not in self._table or (known := (holder, self._table[holder][1])) in self._refused:
            return False
        handed_over = handed_over and any(map(self._began_during_the_run, self.lineage(holder)))
        owners = {each["pid"]: each["user"] for each in processes.described({holder: "", os.getpid(): ""})}
        same_user = owners[holder] == owners[os.getpid()]
        logins = {_login(holder), _login(os.getpid()), _NO_LOGIN}
        if (
            any(self._before.get(pid) == self._table[pid][1] for pid in self.lineage(holder))
            or logins != {_login(os.getpid()), _NO_LOGIN}
            or not (same_user or owners[holder] == "root" or _in_a_container(holder))
            or MARKER in processes.environment(holder)
            or (not handed_over and (self._before or self._started_by_hand(holder)))
        ):
            self._refused.add(known)
            return False
        self._facts["known"] = [*self._facts["known"], list(known)]
        if not (same_user or handed_over):
            self._facts["only_watched"] = [*self._facts.get("only_watched", ()), holder]
        return True

    def stoppable(self, members: set[int]) -> set[int]:
        watched = members.intersection(self._facts.get("only_watched", ()))
        return members - processes.with_descendants(watched, self._table)

    def _is_old(self, pid: int) -> bool:
        started = self._table[pid][1]
        return started.isdigit() and int(started) < self._since

    def _began_during_the_run(self, pid: int) -> bool:
        """A container is started before the command that asks for it returns, so a later one is another's."""
        started, slack = self._table[pid][1], _HANDOVER_SECONDS * os.sysconf("SC_CLK_TCK")
        return not started.isdigit() or self._since <= int(started) <= self._last_alive + slack

    def _carries_id(self, pid: int) -> bool:
        """tmux gives a pane its server's variables, but the caller's PATH. `env -i` still leaves the log."""
        env = processes.environment(pid)
        if env.get(MARKER) == self._folder or f"{self._folder}/bin:" in env.get("PATH", ""):
            return True
        with suppress(OSError):
            output = os.readlink(f"{processes.PROC}/{pid}/fd/1")
            return output in (f"{self._real_folder}/log", f"{self._real_folder}/output")
        return False

    def _started_by_hand(self, holder: int) -> bool:
        """Whether it comes from a login of this user's that is newer than the run, and so from no daemon."""

        def login_of(pid: int) -> tuple[str | None, ...]:
            return tuple(map(processes.environment(pid).get, ("HOME", "SSH_CONNECTION")))

        login = login_of(holder)
        if login[0] != os.environ.get("HOME"):
            return False
        return not any(self._is_old(pid) and login_of(pid) == login for pid in self.lineage(holder))


def _login(pid: int) -> str:
    """Who logged in to start it, which sudo does not change. A system daemon has nobody."""
    return processes.fact(pid, "loginuid").decode() or _NO_LOGIN


def _in_a_container(pid: int) -> bool:
    def depth(each: int) -> int:
        return len(processes.fact(each, "status").partition(b"NSpid:")[2].partition(b"\n")[0].split())

    return depth(pid) > depth(os.getpid())
