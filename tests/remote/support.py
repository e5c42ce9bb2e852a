import asyncio
from contextlib import asynccontextmanager, suppress

import psutil

from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.deployer import Part
from tpu_tui.ops.workers.workbench import Workbench
from tpu_tui.settings import load_settings


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def listing(root):
    """Every file under `root`, with its text."""
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


def printed(log, worker=None):
    """What workers wrote, without our own notes."""
    lines = log.window.since(0)
    return [line.text for line in lines if not line.note and worker in (None, line.worker)]


def notes(log):
    return [line.text for line in log.window.since(0) if line.note]


def find(name="pod"):
    return Session(load_settings()).find_one(name)


def workbench(ask_passphrase=None, **settings):
    return Workbench(Session(load_settings(**settings)), ask_passphrase=ask_passphrase)


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False


def pids_in(path):
    return path.read_text().split() if path.exists() else []


def agents(home):
    """Our agents and supervisors on one worker."""
    found = []
    for pid in psutil.pids():  # process_iter may give an earlier owner of the id, which takes no signal
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.name() == "tpu-tui" and process.environ().get("HOME") == str(home):
                found.append(process)
    return found


async def status_when(bench, tpu, summary):
    async with asyncio.timeout(60):
        while (status := await bench.status(tpu)).summary != summary:
            await asyncio.sleep(0.05)
    return status


@asynccontextmanager
async def running(coroutine):
    task = asyncio.ensure_future(coroutine)
    try:
        yield task
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


async def redeploy(bench, *tpus, log=None, start_only=False):
    """Each one's last deploy, again. The result, or the results of several."""
    results = await bench.joint_deploy([Part(tpu, log) for tpu in tpus]).from_last_deploys(
        None, start_only=start_only
    )
    return results if len(tpus) > 1 else results[0]
