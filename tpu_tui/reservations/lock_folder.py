"""The lock folder: named locks, and copies of pool reservations for other users to see.

Each reservation is a file of its own with a name that cannot be guessed, so nobody needs to write to
another user's file. Where the sticky bit forbids removing one, a `.void` file beside it cancels it.
"""

import json
import os
import re
import secrets
import stat
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, unquote

from tpu_tui.reservations.files import mutex, names_in, read_entry
from tpu_tui.reservations.processes import user_name
from tpu_tui.reservations.reservation import FORMAT, Reservation, decode, encode
from tpu_tui.storage import file_key, private_dir, write_atomic
from tpu_tui.text import one_line

# The name alone says what is locked, so a damaged file or a newer format still protects its TPU.
_CLAIM = re.compile(r"(?P<name>[^@]+)@(?P<zone>[^@]*)@(?P<scope>[^@]+)@(?P<id>[0-9a-f]{16})\.json")
_VOID = re.compile(r"(?P<id>[0-9a-f]{16})\.[0-9a-f]{16}\.void")
_READABLE = 0o644


class LockFolder:
    """Methods that change anything expect the caller to hold `mutex()`."""

    def __init__(self, path: Path, endpoint: str, project: str) -> None:
        self.path = path
        self._endpoint, self._project = endpoint, project
        self._scope = file_key(endpoint, project)

    def mutex(self) -> AbstractContextManager[None]:
        """On the folder itself, which every user can open and nobody can plant."""
        return mutex(private_dir(self.path), os.O_RDONLY | os.O_DIRECTORY)

    def all(self, *, every_project: bool = False) -> list[Reservation]:
        names = names_in(self.path)
        void = {match["id"] for match in map(_VOID.fullmatch, names) if match}
        claims = (
            self._read(match)
            for match in map(_CLAIM.fullmatch, names)
            if match and match["id"] not in void and (every_project or match["scope"] == self._scope)
        )
        return [claim for claim in claims if claim]

    def write(self, claim: Reservation) -> None:
        name = "@".join((quote(claim.name, safe=""), quote(claim.zone, safe=""), self._scope, claim.id))
        write_atomic(self.path / f"{name}.json", encode(claim), _READABLE)

    def remove(self, claim: Reservation) -> None:
        for path in self.path.glob(f"*@{claim.id}.json"):
            try:
                path.unlink(missing_ok=True)
            except (PermissionError, IsADirectoryError):
                record = json.dumps({"format": FORMAT, "voided_by": user_name()}).encode() + b"\n"
                write_atomic(self.path / f"{claim.id}.{secrets.token_hex(8)}.void", record, _READABLE)

    def remove_void(self) -> None:
        """Remove cancelled files, and then what cancelled them, as far as this user may."""
        for match in filter(None, map(_VOID.fullmatch, names_in(self.path))):
            with suppress(OSError):
                for path in self.path.glob(f"*@{match['id']}.json"):
                    path.unlink()
                (self.path / match[0]).unlink()

    def _read(self, match: re.Match[str]) -> Reservation | None:
        entry = read_entry(self.path / match[0])
        if entry is None or not stat.S_ISREG(entry.status.st_mode):
            return None
        claim = decode(entry.data or b"") or Reservation(
            name="",
            project=self._project if match["scope"] == self._scope else "",
            endpoint=self._endpoint,
            user=user_name(entry.status.st_uid),
            since=entry.status.st_mtime,
            note="unreadable lock file",
        )
        name, zone = (one_line(unquote(match[part])) for part in ("name", "zone"))
        return replace(claim, name=name, zone=zone, id=match["id"])
