"""What the demo opens on: a night's history, a lock, an idle pod, a sweep, two runs and a colleague."""

import asyncio
import os
import shlex
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from subprocess import DEVNULL, PIPE, STDOUT

from tpu_tui.cli import demo_sweep
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.monitoring.idleness import IdleMemory
from tpu_tui.ops.records import history
from tpu_tui.ops.session import Session
from tpu_tui.remote.deploys.recipes import choose_recipe
from tpu_tui.remote.telemetry.readings import Activity
from tpu_tui.remote.telemetry.sampling import Sample
from tpu_tui.settings import load_settings
from tpu_tui.sim.demo import TEAM_BUCKET, Demo

TRAINING = Ref("us-west4-a", "diffusion-xl")
FAILED = Ref("europe-west4-a", "gemma-finetune")
IDLE = Ref("us-central2-b", "llama-pretrain")
_SWEEP = Ref("europe-west4-a", "vit-sweep")
_EVALS = Ref("us-west4-a", "eval-harness")
_USER = "demo"
_SETTINGS = {
    "TPU_TUI_SSH_USER": _USER,
    "TPU_TUI_SETTLE_TIME": "5",
    "TPU_TUI_TEAM_BUCKET": f"gs://{TEAM_BUCKET}",
}
# What a second person types, on a machine of their own.
_COLLEAGUES_COMMANDS = (
    "launch t5-distill --zone us-west4-a --accelerator-type v5litepod-4 --env LR=1e-3 --detach --yes "
    "--run 'python3 -u train.py --steps 20000 --head-start 4000'",
    "lock moe-ablation --for 30h --note 'paper deadline'",
)
_RUNS = {
    TRAINING: "python3 -u train.py --steps 20000 --head-start 900",
    FAILED: "python3 -u train.py --head-start 420 --crash-at 420",
}
_NOTE = "keep it until the crash is understood"
_IDLE_HOURS = 2.7
# Hours ago, and what happened then.
_NIGHT = (
    (17.3, "deployed", IDLE, "Deployed train: python3 -u train.py"),
    (8.6, "preempted", TRAINING, "diffusion-xl is PREEMPTED; bringing it back."),
    (8.4, "recovered", TRAINING, "diffusion-xl is back, and its run has been restarted."),
    (6.1, "preempted", _SWEEP, "vit-sweep is PREEMPTED."),
    (5.2, "created", FAILED, "Created gemma-finetune, a spot v6e-8."),
    (1.2, "created", _EVALS, "Created eval-harness, a spot v5litepod-4."),
    (0.4, "run_finished", _EVALS, "The run on eval-harness has finished."),
)


@contextmanager
def story(demo: Demo) -> Iterator[Future[None]]:
    """Enter it in the demo's environment and folder, before the app opens.

    The deploys go on behind the app's first frames. The future is done once their runs have started.
    """
    os.environ.update(_SETTINGS)
    demo.trust_new_key(_USER)
    session = Session(load_settings())
    _set_the_scene(session, demo)
    loop = asyncio.new_event_loop()
    deploys, told = loop.create_task(_start_runs(session, demo)), Future[None]()

    def tell() -> None:
        try:
            told.set_result(loop.run_until_complete(deploys))
        except (Exception, asyncio.CancelledError) as error:  # the demo is still worth having without them
            told.set_exception(error)
        loop.run_until_complete(loop.shutdown_default_executor())
        loop.close()

    thread = threading.Thread(target=tell, daemon=True)
    thread.start()
    try:
        yield told
    finally:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(deploys.cancel)
        thread.join()  # or it could write in the demo's folder after that has been removed


def _set_the_scene(session: Session, demo: Demo) -> None:
    settings, now = session.settings, time.time()
    for hours, event, ref, message in _NIGHT:
        history.record(settings, event, ref, message, when=now - hours * 3600)
    for name in demo_sweep.TPUS:
        demo.sim.add_node(name, demo_sweep.ZONE, demo_sweep.TYPE, schedulingConfig={"spot": True})
    node = demo.sim.node(IDLE.name)
    assert node is not None
    memory = IdleMemory(settings)
    idle_pod = Tpu(settings.project, *IDLE, id=node["id"])
    memory.idle_since(idle_pod, Sample(Activity(sampled=now - _IDLE_HOURS * 3600), idle=True))
    memory.save()


async def _start_runs(session: Session, demo: Demo) -> None:
    from tpu_tui.ops.workers.workbench import Workbench

    recipe = choose_recipe()
    async with Workbench(session) as workbench:

        async def start(ref: Ref, run: str) -> None:
            found = await asyncio.to_thread(session.read, "node", ref)
            assert found is not None
            result = await workbench.deploy(found.tpu, replace(recipe, run=run))
            if result.error:
                raise result.error

        sweep = asyncio.to_thread(demo_sweep.launch_sweep, session, recipe)
        lock = asyncio.to_thread(session.reservations.lock, FAILED, duration=12 * 3600, note=_NOTE)
        await asyncio.gather(sweep, lock, *(start(ref, run) for ref, run in _RUNS.items()))
    await _act_as_colleague(demo)


async def _act_as_colleague(demo: Demo) -> None:
    for command in _COLLEAGUES_COMMANDS:
        argv = (sys.executable, "-m", "tpu_tui", *shlex.split(command))
        env = os.environ | demo.sim.env_of()
        process = await asyncio.create_subprocess_exec(
            *argv, env=env, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT
        )
        said, _ = await process.communicate()
        if process.returncode:
            raise TpuTuiError(said.decode(errors="replace"))
