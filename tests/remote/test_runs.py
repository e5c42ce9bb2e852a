"""Commands, detached runs and their logs, on eight real OpenSSH workers."""

import asyncio
import subprocess
from contextlib import suppress

import psutil
import pytest

from tests.remote.support import (
    agents,
    alive,
    notes,
    pids_in,
    printed,
    running,
    status_when,
    workbench,
    write,
)
from tests.support.helpers import eventually, until
from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.logs.buffer import LogBuffer

TREE = """
    echo $$ >>~/pids
    sleep 600 & echo $! >>~/pids
    (setsid sleep 600 & echo $! >>~/pids)
    (trap '' TERM; exec sleep 600) & echo $! >>~/pids
    env -i sh -c "sleep 600 & echo \\$! >>$HOME/pids"
    wait
"""


async def test_a_command_reports_each_workers_output_and_code(openssh, pod, bench, log):
    write(openssh.home(1), {".sshrc": "echo welcome; head -c 3000000 /dev/zero >&2; export TPU_NAME=local"})
    command = (
        'printf "$TPU_WORKER_ID/$TPU_WORKER_COUNT $TPU_NAME $TPU_ZONE $TPU_PROJECT"; exit $TPU_WORKER_ID'
    )
    assert await bench.run(pod, command, "0-1,6", log=log) == {0: 0, 1: 1, 6: 6}
    assert printed(log, 6) == ["6/8 pod us-central2-b demo-project"]
    assert printed(log, 1) == ["1/8 local us-central2-b demo-project"]
    assert await bench.run(pod, "kill -9 $$", "3", log=log) == {3: 137}


async def test_hostile_and_heavy_output_is_harmless(pod, bench, log):
    command = r"""
        printf 'bad \377\n\033]0;title\007\033c[/x] \033[31mred\n'
        head -c 100000000 /dev/zero | tr '\0' x; echo
        seq 20000 >&2
    """
    assert await bench.run(pod, command, "0", log=log) == {0: 0}
    bad, escapes, long, *counted = printed(log)
    assert (bad, escapes) == ("bad \ufffd", "[/x] \x1b[31mred")
    assert long == "x" * 16_384 + " … [line cut]"
    assert counted == [str(number) for number in range(1, 20_001)]


async def test_a_lost_connection_is_not_success_and_the_command_is_not_repeated(openssh, pod, bench, log):
    async with running(bench.run(pod, "echo x >>~/ran; echo go; sleep 600", log=log)) as task:
        await eventually(lambda: len(printed(log)) == 8)
        openssh.drop_connections()
        assert await task == dict.fromkeys(range(8))
    assert await bench.run(pod, "test $(wc -l <~/ran) = 1", log=log) == dict.fromkeys(range(8), 0)


async def test_a_peer_that_goes_silent_is_noticed(openssh, pod, bench, log, monkeypatch):
    monkeypatch.setattr("tpu_tui.remote.ssh.handshake.KEEPALIVE_SECONDS", 0.5)
    assert await bench.run(pod, "true", "0", log=log) == {0: 0}
    for process in openssh.connections():
        process.suspend()
    assert await bench.run(pod, "true", "0", log=log) == {0: None}


async def test_cancelling_ends_a_command_but_its_own_end_spares_the_background(openssh, pod, bench, log):
    home = openssh.home(0)
    async with running(bench.run(pod, "sleep 600 & echo $$ $! >pids; wait", "0", log=log)):
        pids = await eventually(lambda: pids_in(home / "pids"))
    await eventually(lambda: not any(map(alive, pids)))

    chatty = "nohup sh -c 'while echo tick; do echo x >>ticks; sleep 0.01; done' &"
    assert await bench.run(pod, chatty, "0", log=log) == {0: 0}
    await bench.close()
    ticks = len(pids_in(home / "ticks"))
    await eventually(lambda: len(pids_in(home / "ticks")) > ticks + 20)


async def test_many_calls_share_one_connection_within_sshds_session_limit(openssh, pod, bench, log):
    results = await asyncio.gather(*(bench.run(pod, "echo $SSH_CONNECTION", "0", log=log) for _ in range(30)))
    assert results == [{0: 0}] * 30
    assert len(set(printed(log))) == 1


async def test_a_run_outlives_us_and_its_first_failure_is_pinned(openssh, pod, project, log):
    run = """
        until [ -e ~/go ]; do sleep 0.05; done
        case $TPU_WORKER_ID in 5) echo 'out of HBM'; exit 3;; 2) echo 'peer is gone'; exit 1;; esac
    """
    async with workbench() as first:
        assert (await first.deploy(pod, Recipe(source=project, run=run))).ok
    async with workbench() as bench:
        assert not (await status_when(bench, pod, "running 8/8")).ended
        (openssh.home(5) / "go").touch()
        assert not (await status_when(bench, pod, "running 7/8, failed 1")).ended
        for home in openssh.homes:
            (home / "go").touch()
        status = await status_when(bench, pod, "failed 2/8, finished 6")
        assert status.ended
        assert [worker.code for worker in status.workers] == [0, 0, 1, 0, 0, 3, 0, 0]
        await bench.logs(pod, log)
        failure = log.first_failure
        assert (failure.worker, failure.reason, failure.text) == (5, "exited with code 3", "out of HBM")

        openssh.stop()
        status = await bench.status(pod)
        assert (status.summary, status.ended) == ("unknown 8/8", False)
        with pytest.raises(TpuTuiError, match="may still be going"):
            await bench.kill(pod)


async def test_kill_ends_the_whole_tree_and_nothing_else(openssh, pod, bench, project):
    with subprocess.Popen(["sleep", "600"]) as bystander:
        assert (await bench.deploy(pod, Recipe(source=project, run=TREE))).ok
        await eventually(lambda: all(len(pids_in(home / "pids")) == 5 for home in openssh.homes))
        pids = [pid for home in openssh.homes for pid in pids_in(home / "pids")]
        assert all(map(alive, pids))
        assert await bench.kill(pod) == list(range(8))
        assert not any(map(alive, pids))
        assert bystander.poll() is None
        bystander.kill()
    assert (await status_when(bench, pod, "killed 8/8")).ended
    assert await bench.kill(pod) == []


async def test_what_a_crashed_run_left_behind_can_still_be_killed(openssh, pod, bench, project):
    assert (
        await bench.deploy(pod, Recipe(source=project, run="setsid sleep 600 & echo $! >~/pid; exit 1"))
    ).ok
    await status_when(bench, pod, "failed 8/8")
    assert await bench.kill(pod) == list(range(8))
    assert not any(alive(*pids_in(home / "pid")) for home in openssh.homes)
    assert (await bench.status(pod)).summary == "failed 8/8"


async def test_a_signal_to_everything_is_no_failure_and_no_loss_until_a_reboot(openssh, pod, project):
    async with workbench() as bench:
        assert (await bench.deploy(pod, Recipe(source=project, run="echo $$ >~/pid; exec sleep 600"))).ok
    await eventually(lambda: all(pids_in(home / "pid") and len(agents(home)) == 1 for home in openssh.homes))
    for supervisor in [agents(home)[0] for home in openssh.homes]:
        for process in (*supervisor.children(recursive=True), supervisor):
            with suppress(psutil.NoSuchProcess):
                process.terminate()
    async with workbench() as bench:
        await status_when(bench, pod, "ended 8/8")
        write(openssh.home(3), {".sshrc": "export TPU_TUI_BOOT_ID=another"})
    async with workbench() as bench:
        assert not (await status_when(bench, pod, "lost 1/8, ended 7")).ended
        await bench.kill(pod)
        assert (await bench.status(pod)).ended


async def test_following_loses_and_repeats_nothing_across_drops_and_restarts(
    openssh, pod, bench, project, log
):
    run = """
        for round in 0 1 2 3; do
            until [ -e ~/../go$round ]; do sleep 0.05; done
            seq $((round * 1000)) $((round * 1000 + 999)) | while read n; do printf 'line '; echo $n; done
        done
    """
    assert (await bench.deploy(pod, Recipe(source=project, run=run))).ok
    async with running(bench.follow(pod, log)):
        for round in range(3):
            (openssh.root / f"homes/go{round}").touch()
            await eventually(lambda round=round: len(printed(log)) > round * 8000)
            openssh.drop_connections()
    (openssh.root / "homes/go3").touch()
    fresh = LogBuffer(keep_file=False)
    async with workbench() as restarted:
        following = [restarted.follow(pod, buffer, forever=False) for buffer in (log, log, fresh)]
        assert {status.summary for status in await asyncio.gather(*following)} == {"finished 8/8"}
    for buffer in (log, fresh):
        assert all(printed(buffer, worker) == [f"line {n}" for n in range(4000)] for worker in range(8))


async def test_following_goes_on_to_each_new_run(pod, bench, project, log):
    async with running(bench.follow(pod, log, workers="3")):
        assert (await bench.deploy(pod, Recipe(source=project, run="printf first; exec sleep 600"))).ok
        await eventually(lambda: [line.text for line in log.unfinished()] == ["first"])
        assert (await bench.deploy(pod, Recipe(source=project, run="echo second"))).ok
        await eventually(lambda: "finished" in notes(log))
    assert printed(log) == ["first", "second"]
    assert "stopped by a deploy" in notes(log)
    assert sum(note.startswith("Run ") for note in notes(log)) == 2


async def test_following_stops_when_cancelled_just_as_the_link_drops(openssh, pod, bench, log):
    for turns in range(8):  # of the event loop, between the drop and the cancellation
        write(openssh.home(0), {".sshrc": f"touch ~/entered{turns}; exec sleep 600"})
        following = asyncio.ensure_future(bench.follow(pod, log, workers="0"))
        await eventually((openssh.home(0) / f"entered{turns}").exists)
        connections = openssh.connections()
        openssh.drop_connections()
        until(lambda: not any(alive(process.pid) for process in connections))  # noqa: B023
        for _ in range(turns):
            await asyncio.sleep(0)
        following.cancel()
        assert (await asyncio.wait([following], timeout=30))[0]
