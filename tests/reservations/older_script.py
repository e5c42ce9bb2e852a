"""The older protocol, with none of our code and none of our care: reserve PID, release INDEX, cleanup."""

import os
import sys
from pathlib import Path


def folder():
    path = Path.home() / ".tpus"
    path.mkdir(exist_ok=True)
    return path


def reserve(pid, slots=3):
    for index in range(slots):
        try:
            with open(folder() / str(index), "x") as file:
                file.write(f"{pid}\n")
        except FileExistsError:
            continue
        return index
    return None


def release(index):
    (folder() / str(index)).unlink()


def cleanup():
    for path in folder().iterdir():
        int(path.name)
        try:
            os.kill(int(path.read_text()), 0)
        except ProcessLookupError:
            path.unlink()


if __name__ == "__main__":
    print({"reserve": reserve, "release": release, "cleanup": cleanup}[sys.argv[1]](*map(int, sys.argv[2:])))
