"""Waiting on conditions, running the CLI, and finding outside programs."""

import asyncio
import os
import shutil
import subprocess
import sys
import time

import pytest

from tests.support.forking import FORKS

TPU_TUI = [sys.executable, "-m", "tpu_tui"]


def until(condition, timeout=60):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


async def eventually(condition, timeout=60):
    """`until`, for tests that share their event loop with the code under test."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.02)
    return value


def need(program):
    """The program's path. Without it the test skips or, in CI, fails."""
    path = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return path


def run_cli(*args, code=0, fresh=False, **options):
    """Run tpu-tui as a process with no terminal, and check its exit code.

    It is forked with its imports done. Pass `fresh` to start a new Python, in a test of how it starts.
    """
    args = list(map(str, args))
    env = dict(options.get("env", os.environ))
    if not fresh and options.keys() <= {"env", "cwd"} and FORKS.suits(env):
        result = FORKS.run(args, env, options.get("cwd", "."))
    else:
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        result = subprocess.run([*TPU_TUI, *args], capture_output=True, text=True, **options)
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == code, f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result
