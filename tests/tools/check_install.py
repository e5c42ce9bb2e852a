"""Installs tpu-tui as a stranger would, and runs its demo outside the checkout: make wheel

Once as a wheel, with the oldest dependencies that pyproject.toml allows, and once from a git URL.
"""

import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.support.isolation import isolation
from tests.support.tmux import terminal

ROOT = Path(__file__).parents[2]
TEST_TOOLS = ("hypothesis", "pytest", "pytest-asyncio", "pytest-timeout")
# The demo neither logs in nor reads an env file, and those libraries change the most.
FLOOR_TESTS = ("core/test_login.py", "core/test_network.py", "core/test_input.py")


def run(*argv):
    done = subprocess.run(list(map(str, argv)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout


def try_demo(program):
    """The stylesheet draws the borders, and a deploy needs the sample project and the workers' scripts."""
    with isolation() as scratch, terminal(["env", "-C", str(scratch), str(program), "demo"]) as window:
        window.sees("DEMO", "╭─ TPUs", "llama-pretrain")
        window.press("p")
        window.sees("only differences")
        window.press("y")
        window.no_longer_sees("only differences")
        window.sees("running 4/4", "[3] step", "1 Logs")
        window.press("2")
        window.sees("HBM % BY CHIP", "▆")
        window.press("Escape")
        window.sees("r recreate")
        window.press("/", "vit-sweep", "Enter", "r")
        window.sees("The same with gcloud")
        window.press("y")
        window.sees("Recreate vit-sweep: done")
        window.quit()


def repository(folder):
    """Made from the source archive, so that it holds uncommitted work too."""
    [archive] = folder.glob("*.tar.gz")
    run("tar", "-xzf", archive, "-C", folder)
    tree = folder / archive.name.removesuffix(".tar.gz")
    git = ["git", "-C", tree, "-c", "user.name=tpu-tui", "-c", "user.email=tpu-tui@localhost"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Check"]):
        run(*git, *step)
    return tree


def main(folder):
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    [wheel] = folder.glob("*.whl")
    for name, wanted in (
        ("the wheel, with the oldest dependencies", [wheel, *(r.replace(">=", "==") for r in requirements)]),
        ("a git URL", [f"git+{repository(folder).as_uri()}"]),
    ):
        venv = Path(tempfile.mkdtemp(dir=folder))
        run(sys.executable, "-m", "venv", "--without-pip", venv)
        # Most of what is installed is never imported, so compiling it all would be wasted.
        run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-compile", *wanted)
        try_demo(venv / "bin/tpu-tui")
        if wheel in wanted:
            run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", *TEST_TOOLS)
            run(venv / "bin/python", "-m", "pytest", *(ROOT / "tests" / name for name in FLOOR_TESTS))
        print(f"Installed from {name}: the demo deploys and recreates.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
