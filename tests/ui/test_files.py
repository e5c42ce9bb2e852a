"""Pushing, pulling and forwarding by keyboard."""

import re
import socket

import pytest

from tests.remote.support import listing, write
from tests.support.pilot import running_app


async def test_a_push_and_a_pull_obey_the_marks(ssh_sim, tmp_path):
    names = ("one", "other", "two")
    for name in names:
        ssh_sim.add_node(name)
    write(tmp_path, {"my data/a": "a"})
    async with running_app() as user:
        await user.mark("one", "two")
        await user.press("U")
        await user.sees("Push to one, two")
        await user.press(*"absent", "enter")
        await user.sees("There is no absent here")
        await user.press("ctrl+u", *"'my data'", "enter")
        await user.toasted("Pushed 1 file (1 B) to one.")
        await user.toasted("to two.")
        assert [(ssh_sim.worker_home(name, 0) / "my data/a").exists() for name in names] == [
            True,
            False,
            True,
        ]

        await user.press("D")
        await user.sees("Pull from one, two")
        await user.press(*"my*", "tab", *"back", "enter")
        await user.toasted("Pulled 1 file (1 B) from one")
        await user.toasted("from two")
    assert listing(tmp_path / "back") == {"one/my data/a": "a", "two/my data/a": "a"}


async def test_a_pull_shows_its_progress_and_can_be_stopped(ssh_sim, tmp_path):
    ssh_sim.add_node("pod")
    with (ssh_sim.worker_home("pod", 0) / "big").open("wb") as file:
        file.truncate(2_000_000_000)
    async with running_app() as user:
        await user.go_to("pod")
        await user.press("D")
        await user.sees("Pull from pod")
        await user.press(*"big", "tab", *"to", "enter")
        await user.until(lambda: re.search(r"pull \d+%, [\d.]+ MB", user.row("pod")))
        await user.press("q")
        await user.sees("Quit?", "pod: pull")
        await user.press("escape", "D")
        await user.sees("Stop copying?", "of 2.0 GB", "Go back")
        await user.press("y")
        await user.toasted("Stopped the pull on pod.")
    assert listing(tmp_path / "to") == {}


async def test_a_forward_is_listed_with_its_url_and_can_be_stopped(ssh_sim):
    ssh_sim.add_node("pod")
    async with running_app() as user:
        await user.go_to("pod")
        await user.press("B")
        await user.sees("Forward a port of pod", "6006")
        await user.press("end", *":0", "enter")
        await user.toasted("leads to port 6006 of pod, worker 0.")
        [url] = user.main.worker_feeds.transfers.forwards
        address = ("127.0.0.1", int(url.rpartition(":")[2]))
        socket.create_connection(address).close()
        await user.press("B")
        await user.sees(url, "New forward")
        await user.press("enter")
        await user.sees("Stop it")
        await user.press("j", "enter")
        await user.toasted(f"Stopped forwarding {url}")
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
