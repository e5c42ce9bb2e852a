"""A deploy waits for the startup script, which simulated workers run."""

import subprocess
import sys

import pytest

from tests.remote.support import find, pids_in, running, workbench
from tests.support.helpers import eventually, until
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.worker.startup import judge

UNTIL_TOLD = "echo installing; while [ ! -e told ]; do sleep 0.02; done; touch installed"
FOUND = "Found startup-script in metadata.\n"
BUSY, IDLE = {"ActiveState": "activating", "Job": "7"}, {"ActiveState": "inactive", "Job": ""}


@pytest.fixture
def boot(ssh_sim):
    if sys.platform != "linux" or subprocess.run(["unshare", "-Urmn", "true"]).returncode:
        pytest.skip("the simulator runs no startup script where it cannot confine it")

    def with_script(script, type="v4-8"):
        ssh_sim.add_node("pod", type=type, metadata={"startup-script": script})
        return find()

    return with_script


async def test_setup_begins_once_the_script_has_ended(ssh_sim, boot, project):
    pod, summaries = boot(UNTIL_TOLD), []
    recipe = Recipe(source=project, setup="test -e ~/installed")
    async with workbench() as bench:
        deploy = bench.deploy(pod, recipe, on_progress=lambda result: summaries.append(result.summary))
        async with running(deploy) as task:
            await eventually(lambda: "waiting for the startup script" in summaries)
            (ssh_sim.worker_home("pod", 0) / "told").touch()
            assert (await task).ok


async def test_a_failed_script_is_reported_in_either_wording_and_stops_one_deploy(boot, project):
    pod, recipe = boot("#!/bin/sh\nseq 50; echo no such disk >&2; exit 3", "v4-16"), Recipe(source=project)
    async with workbench() as bench:
        result = await bench.deploy(pod, recipe)
        assert not result.transient
        assert "workers 0-1: The startup script failed (exit status 3)" in result.error.message
        assert result.error.message.endswith("\n    49\n    50\n    no such disk")
        assert (await bench.deploy(pod, recipe)).ok


async def test_a_script_that_never_ends_is_waited_for_only_so_long(boot):
    pod = boot(UNTIL_TOLD)
    async with workbench(wait_timeout=0.1) as bench:
        assert "still running after" in (await bench.deploy(pod, Recipe(run="true"))).error.message
        assert (await bench.deploy(pod, Recipe(run="true"))).started


def test_a_simulated_script_runs_at_each_boot_and_writes_only_at_home(ssh_sim, boot, tmp_path):
    (outside := tmp_path / "outside").write_text("mine")
    boot(f"echo theirs >{outside}; echo theirs >../beside; echo x >/dev/null && echo x >>boots")
    home = ssh_sim.worker_home("pod", 0)
    until(lambda: pids_in(home / "boots") == ["x"])
    ssh_sim.reboot("pod")
    until(lambda: find().ready and pids_in(home / "boots") == ["x", "x"])
    assert (outside.read_text(), (home.parent / "beside").exists()) == ("mine", False)


@pytest.mark.parametrize("key", ["startup-script", "startup-script-url"])
def test_the_current_guest_agents_lines_are_the_scripts_too(key):
    printed = ["mount: no such disk", "", "startup-script: No startup scripts to run"]
    journal = FOUND + "".join(
        f'Metadata key("{key}"), command("/bin/bash"): {line}'.rstrip() + "\n" for line in printed
    )
    assert judge(journal, BUSY) == {"state": "running", "lines": printed}
    failed = judge(f'{journal}Script "{key}" failed with error: exit status 32\n', IDLE)
    assert failed == {"state": "failed", "why": "exit status 32", "lines": printed}


@pytest.mark.parametrize(
    ("journal", "unit", "state"),
    [
        ("", {}, "over"),
        ("", IDLE, "over"),
        ("", IDLE | {"Job": "7"}, "running"),
        ("No startup scripts to run.\n", BUSY, "over"),
        (FOUND, {}, "running"),
        (FOUND, IDLE, "over"),
        (FOUND + "startup-script: startup-script exit status 1\n", BUSY, "running"),
        (FOUND + "startup-script: Finished running startup scripts.\n", BUSY, "running"),
        (FOUND + "startup-script exit status 0\n", BUSY, "over"),
        (FOUND + "startup-script exit status 100\nFinished running startup scripts.\n", IDLE, "failed"),
        (FOUND + 'Script "startup-script" failed with error: exit status 1\n', BUSY, "failed"),
    ],
)
def test_the_runners_lines_decide_and_the_scripts_do_not(journal, unit, state):
    assert judge(journal, unit)["state"] == state
