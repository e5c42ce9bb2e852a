"""A Cloud TPU API and SSH workers on loopback, behind the demo and the tests."""

import warnings

from tpu_tui.sim.records import Event, Request
from tpu_tui.sim.simulator import Simulator

__all__ = ["Event", "Request", "Simulator"]

# Importing asyncssh makes cryptography warn about algorithms that we never use.
warnings.filterwarnings("ignore", message=".*deprecated", module=r"asyncssh\.")
