"""Sending files to a worker, apart from any deploy."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from tpu_tui.errors import BadInput
from tpu_tui.remote.receipts import own_folders
from tpu_tui.remote.ssh.pod import Link
from tpu_tui.remote.status import ConnectionLost
from tpu_tui.remote.transfer.paths import OnProgress, Transfer, left_behind
from tpu_tui.remote.worker.files import digest_of, read_pieces
from tpu_tui.remote.worker.listing import Entry, Walk, matches
from tpu_tui.remote.worker.wire import PIECE
from tpu_tui.text import one_line

Offer = tuple[Entry, str]  # a file and its digest


@dataclass
class FilesToPush:
    files: list[Offer] = field(default_factory=list)
    others: list[Entry] = field(default_factory=list)  # folders and links
    notes: list[str] = field(default_factory=list)


def local_matches(paths: Sequence[str]) -> list[tuple[str, str]]:
    """Each name on the workers, with its path here. Raises BadInput for a path that fits nothing."""
    found: list[tuple[str, str]] = []
    for typed in paths:
        path = os.path.abspath(os.path.expanduser(typed))
        if not typed.strip() or "\0" in typed or path == "/":
            raise BadInput(f"{typed!r} cannot be pushed.", "Name a file or a folder.")
        try:
            fitting = matches(path, os.path.basename(path))
        except OSError as error:
            raise _unsendable(typed, str(error.strerror)) from error
        if not fitting:
            raise BadInput(f"There is no {one_line(typed)} here.", "Name a file or a folder on this machine.")
        found += fitting.items()
    return found


def gather(paths: Sequence[str]) -> FilesToPush:
    """It reads every file, and raises BadInput if any could not be sent."""
    parcel, walk = FilesToPush(), Walk(own_folders())
    for name, path in local_matches(paths):
        for entry in walk.entries(name, path):
            if entry.kind == "problem":
                raise _unsendable(entry.name, entry.source)
            if entry.kind == "skipped":
                parcel.notes.append(f"Left out {entry.name}: {entry.source}.")
            elif entry.kind == "file":
                parcel.files.append(_offer(entry))
            else:
                parcel.others.append(entry)
    return parcel


def _offer(entry: Entry) -> Offer:
    sizes: list[int] = []
    try:
        digest = digest_of(read_pieces(entry.source), lambda piece: sizes.append(len(piece)))
    except OSError as error:
        raise _unsendable(entry.name, str(error.strerror)) from error
    return entry._replace(size=sum(sizes)), digest


def _unsendable(name: str, reason: str) -> BadInput:
    return BadInput(one_line(f"Cannot push {name}: {reason}."), "Nothing was sent. Put that right first.")


class _Contents:
    """Files end to end. One that has shrunk or gone is padded, and the worker then refuses it."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries
        self.size = sum(entry.size for entry in entries)

    def pieces(self) -> Iterator[bytes]:
        for entry in self._entries:
            left = entry.size
            with suppress(OSError), open(entry.source, "rb", buffering=0) as file:
                while piece := file.read(min(left, PIECE)):
                    left -= len(piece)
                    yield piece
            for start in range(0, left, PIECE):
                yield bytes(min(left - start, PIECE))


class Push:
    """One parcel, for any number of workers."""

    def __init__(self, parcel: FilesToPush, places: Sequence[str], on_progress: OnProgress) -> None:
        self.progress = Transfer()
        self._parcel, self._places, self._on_progress = parcel, places, on_progress
        for note in parcel.notes:
            self.progress.note(note)

    async def send_to(self, link: Link, patience: float) -> list[Entry]:
        """Returns the files that this worker lacked."""
        await link.connect(patience)
        try:
            return await self._send(link)
        except ConnectionLost:  # the files that arrived are not sent again
            return await self._send(link)

    async def _send(self, link: Link) -> list[Entry]:
        needed = await link.call("needed_files", places=self._places, offered=self._parcel.files)
        incoming = [self._parcel.files[position] for position in needed]
        entries = [entry for entry, _ in incoming]
        contents, counted = _Contents(entries), 0

        def on_sent(sent: int) -> None:
            nonlocal counted
            self.progress.done += sent - counted
            counted = sent
            self._on_progress(self.progress)

        self.progress.total += contents.size
        try:
            problems = await link.call(
                "take_files",
                payload=contents,
                on_sent=on_sent,
                places=self._places,
                incoming=incoming,
                others=self._parcel.others,
            )
        finally:
            self.progress.total -= contents.size - counted
        if problems:
            raise left_behind(problems)
        return entries
