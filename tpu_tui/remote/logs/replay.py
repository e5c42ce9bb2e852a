"""Reading copies into a log, as a follower reads workers."""

from collections.abc import Iterable, Iterator, Sequence

from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.copies import RunCopy
from tpu_tui.remote.logs.merge import Merger
from tpu_tui.remote.logs.pieces import WHOLE, Extent, Piece, Position
from tpu_tui.storage import unreadable_file


def replay(
    copies: Sequence[RunCopy], log: LogBuffer, workers: Iterable[int], extent: Extent = WHOLE
) -> Iterator[None]:
    """Feed `log` these runs, oldest first, from where it left off. It yields after each small step."""
    merger = Merger(log, copies[-1].run.ref.name, workers)
    try:
        unread = {
            worker: _pieces(copies, worker, merger.position(worker), extent) for worker in merger.awaited
        }
        while awaited := merger.awaited:
            for worker in awaited:
                if piece := next(unread[worker], None):
                    merger.add(worker, merger.position(worker), piece, more=True)
                else:
                    merger.excuse(worker)
            while merger.deliver():
                yield
    except OSError as error:
        if error.filename is None:  # not from a copy, but from printing
            raise
        raise unreadable_file(error) from error


def _pieces(copies: Sequence[RunCopy], worker: int, position: Position, extent: Extent) -> Iterator[Piece]:
    # Listed first: a worker's next run is begun only once its last one is home.
    held = [copy for copy in copies if copy.has(worker)]
    names = [copy.name for copy in held]
    for copy in held[names.index(position.run) if position.run in names else 0 :]:
        offset = position.offset if copy.name == position.run else copy.start_of(worker, extent)
        goal = None
        while goal is None or offset < goal:
            piece = copy.read(worker, offset)
            goal = piece.size if goal is None else goal
            offset = piece.end
            yield piece
            if piece.last:
                break
