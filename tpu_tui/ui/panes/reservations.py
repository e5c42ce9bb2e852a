"""The pane for reservations and locks."""

from tpu_tui.model import Tpu
from tpu_tui.reservations.reservation import Reservation
from tpu_tui.ui.flows.action import Action
from tpu_tui.ui.flows.host import ActionScreen
from tpu_tui.ui.flows.lazy import lock_flows
from tpu_tui.ui.panes.pane import Pane
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.state.workers import Feed
from tpu_tui.ui.widgets.panes import reservations_table
from tpu_tui.ui.widgets.table import Table


def _no_reservation(host: ActionScreen) -> str:
    return "" if host.reservations.current else "no reservation is selected"


class ReservationsPane(Pane):
    id = "reservations"
    title = "Reservations"
    widget: Table[Reservation]
    # fmt: off
    actions = (
        Action(title, ("e",), "extend", "Extend", lambda host: lock_flows(host).extend(),
               why_not=_no_reservation, footer=1),
        Action(title, ("x", "L"), "release", "Release", lambda host: lock_flows(host).release(),
               why_not=_no_reservation, footer=2),
        Action(title, ("C",), "clean up", "Clean up the dead and expired",
               lambda host: lock_flows(host).clean_up(), footer=3),
    )
    # fmt: on

    def __init__(self) -> None:
        self.widget = reservations_table()

    def update(self, state: FleetState, tpu: Tpu | None, feed: Feed | None) -> list[str]:
        self.widget.show(state.reservations)
        return []

    def move(self, lines: int) -> None:
        self.widget.move(lines)

    def count(self, state: FleetState) -> int:
        return len(state.reservations)
