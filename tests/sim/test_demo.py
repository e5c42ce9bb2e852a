import os
import shutil
import subprocess
import sys
import tempfile
import tomllib

import asyncssh
import psutil
import pytest

from tests.sim.liveness import is_alive
from tests.support.helpers import eventually, until
from tpu_tui.sim.demo import Demo

pytestmark = pytest.mark.slow


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


async def test_the_sample_trains_and_the_demo_leaves_no_process_or_file(temporary):
    before = set(psutil.Process().children(recursive=True))
    with Demo(pace=0, preempt_every=None) as demo:
        recipe = tomllib.loads((demo.project_dir / "tpu-tui.toml").read_text())["recipes"]["train"]
        home = demo.sim.worker_home("llama-pretrain", 3)
        shutil.copytree(demo.project_dir, home / recipe["dest"])
        port = demo.sim.node("llama-pretrain")["networkEndpoints"][3]["port"]
        options = {"client_keys": [demo.env["TPU_TUI_SSH_KEY"]], "known_hosts": None, "config": None}
        async with asyncssh.connect("127.0.0.1", port, username="me", **options) as ssh:
            here = f"cd {recipe['dest']} && export TPU_WORKER_ID=3 TPU_WORKER_COUNT=4"
            short = await ssh.run(
                f"{here} && {recipe['setup']} && {recipe['run']} --steps=2 --step-seconds=0"
            )
            assert short.exit_status == 0 and "worker 3 of 4: 4 local chips" in short.stdout
            await ssh.run(f"{here}; {recipe['run']} >log 2>&1 </dev/null &")
            log = home / recipe["dest"] / "log"
            await eventually(lambda: log.exists() and "step-000002" in log.read_text())
            assert "already in use" in (await ssh.run(f"{here} && {recipe['run']}")).stderr
        trainer = psutil.Process(int((home / "tmp/libtpu_lockfile").read_text()))
        command = [sys.executable, "-c", "import time; time.sleep(600)"]
        job = subprocess.Popen(command, env=demo.environment(os.environ), start_new_session=True)
        assert any(temporary.iterdir())
    assert job.wait(30) == -9
    until(
        lambda: not any(is_alive(each.pid) for each in {trainer, *psutil.Process().children(True)} - before)
    )
    assert not any(temporary.iterdir())


def test_the_environment_hides_the_users_own_settings(temporary):
    base = {"HOME": "/me", "XDG_STATE_HOME": "/me/state", "PYTHONUSERBASE": "/me/py", "TERM": "xterm"}
    base |= {"TPU_TUI_PROJECT": "real", "CLOUDSDK_CONFIG": "/me/g", "GOOGLE_APPLICATION_CREDENTIALS": "/me/k"}
    with Demo(preempt_every=None) as demo:
        env = demo.environment(base)
    assert {name for name in base if env.get(name) == base[name]} == {"PYTHONUSERBASE", "TERM"}
    assert env["XDG_STATE_HOME"].startswith(str(temporary.resolve()))
    assert env["CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU"] == demo.sim.url


def test_preemptions_strike_spot_tpus_only_and_spare_the_last(temporary):
    def ready(spot):
        nodes = [node for node in demo.sim.nodes() if node["state"] == "READY"]
        return sum(node["schedulingConfig"].get("spot", False) == spot for node in nodes)

    with Demo(pace=0, preempt_every=0.001, seed=1) as demo:
        until(lambda: ready(spot=True) <= 1)
        demo.sim.add_node("fresh", schedulingConfig={"spot": True})
        until(lambda: ready(spot=True) <= 1)
    assert (ready(spot=True), ready(spot=False)) == (1, 3)
