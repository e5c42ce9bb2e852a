"""A Cloud TPU API, Compute Engine and SSH workers on loopback, behind the demo and the tests."""

from tpu_tui.sim.records import Event, Request
from tpu_tui.sim.simulator import Simulator

__all__ = ["Event", "Request", "Simulator"]
