"""Waiting on conditions, running the CLI, and finding outside programs."""

import asyncio
import functools
import os
import re
import shutil
import subprocess
import sys
import time

import pytest

from tests.support.forking import FORKS

TPU_TUI = [sys.executable, "-m", "tpu_tui"]
OLDEST_GCLOUD = 528  # the oldest that the tests have been run with
GCLOUD_WITH_BOOT_DISK = 539  # `tpu-vm create --boot-disk`
GCLOUD_WITH_COMPUTE_TPUS = 562  # `--target-size-policy-mode`, and FLEX_START before it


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
        _do_without(f"{program} is not installed")
    if program == "gcloud":
        _need_gcloud_version(path, OLDEST_GCLOUD)
    return path


def need_gcloud(version):
    """`need`, for a test of flags that came with this version."""
    path = need("gcloud")
    _need_gcloud_version(path, version)
    return path


def _need_gcloud_version(path, version):
    if (found := _gcloud_version(path)) < version:
        _do_without(f"needs gcloud {version} or later, and {path} is {found or 'broken'}")


@functools.cache
def _gcloud_version(path):
    printed = subprocess.run([path, "version"], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    found = re.search(r"Google Cloud SDK (\d+)", printed.stdout)
    return int(found[1]) if found else 0


def _do_without(reason):
    __tracebackhide__ = True
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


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
