"""A simulator with a fleet, a sample project and a home folder, all of which vanish on exit."""

import random
import shlex
import shutil
import tempfile
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import asyncssh

from tpu_tui.sim.demo_fleet import POOL, populate
from tpu_tui.sim.environment import home_at
from tpu_tui.sim.processes import end_marked
from tpu_tui.sim.records import LOOPBACK
from tpu_tui.sim.simulator import DEFAULT_ZONE, Simulator

MARKER = "TPU_SIM_DEMO"
_REAL_SETTINGS = ("TPU_TUI_", "CLOUDSDK_", "GOOGLE_")


class Demo:
    sim: Simulator
    project_dir: Path
    env: dict[str, str]  # has no marker, so it is safe to export in a shell whose programs must live on

    def __init__(
        self, pace: float = 1.0, preempt_every: float | None = 90.0, seed: int | None = None, port: int = 0
    ) -> None:
        self._pace, self._port = pace, port
        self._preempt_every = preempt_every
        self._random = random.Random(seed)
        self._ending = threading.Event()

    def __enter__(self) -> Self:
        with ExitStack() as started:
            folder = tempfile.TemporaryDirectory(prefix="tpu-tui-demo-", ignore_cleanup_errors=True)
            root = Path(started.enter_context(folder)).resolve()
            self._home = root / "home"
            self._at_home = home_at(self._home)
            self.project_dir = self._home / "demo-train"
            sample = Path(__file__).with_name("sample")
            shutil.copytree(sample, self.project_dir, ignore=shutil.ignore_patterns("__pycache__"))
            self.sim = started.enter_context(
                Simulator(root / "sim", pace=self._pace, ssh=True, port=self._port)
            )
            # Jobs end before the server does, so none of them meets another program on its port.
            started.callback(end_marked, MARKER, {str(self._home)})
            populate(self.sim)
            self.env = self.sim.env | {
                "CLOUDSDK_COMPUTE_ZONE": DEFAULT_ZONE,
                "TPU_TUI_POOL": POOL,
                # Simulated changes take seconds, not minutes.
                "TPU_TUI_POLL_INTERVAL": "0.5",
                "TPU_TUI_BABYSIT_INTERVAL": "2",
            }
            if self._preempt_every:
                thread = threading.Thread(
                    target=self._keep_preempting, args=[self._preempt_every], daemon=True
                )
                thread.start()
                started.callback(thread.join)
                started.callback(self._ending.set)
            self._started = started.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._started.close()

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """A whole environment that sees none of the user's settings. What inherits it ends with the demo."""
        kept = {name: value for name, value in base.items() if not name.startswith(_REAL_SETTINGS)}
        own = {MARKER: str(self._home), "no_proxy": LOOPBACK}
        user_base = {name: base[name] for name in ["PYTHONUSERBASE"] if name in base}
        return kept | self._at_home | user_base | own | self.env

    def colleagues_shell(self) -> Path:
        """A file of the lines that make a shell a second person's."""
        env, path = self.env | self.sim.env_of(), self.sim.root / "colleague.sh"
        path.write_text("".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items()))
        return path

    def trust_new_key(self, user: str) -> None:
        """As if the user had once run `gcloud compute ssh`: a key on this machine, and in the project."""
        key, path = asyncssh.generate_private_key("ssh-ed25519"), Path(self.env["TPU_TUI_SSH_KEY"])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        key.write_private_key(path)
        key.write_public_key(f"{path}.pub")
        self.sim.project_metadata["ssh-keys"] = f"{user}:{key.export_public_key().decode().strip()}"

    def _keep_preempting(self, interval: float) -> None:
        while not self._ending.wait(interval * self._random.uniform(0.75, 1.25)):
            spot = [
                node["name"].split("/")
                for node in self.sim.nodes()
                if node.get("state") == "READY" and node.get("schedulingConfig", {}).get("spot")
            ]
            if len(spot) > 1:  # the last one is spared, so a demo left open does not die out
                *_, zone, _, name = self._random.choice(spot)
                with suppress(KeyError):  # the user has just deleted it
                    self.sim.preempt(name, zone)
