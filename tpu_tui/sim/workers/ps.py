"""A worker's `ps`. All its logins are one user of this computer, so this names each process's login instead.

It knows lists such as `-o pid=,uid=,args=`. A login has no number, so its name stands in `uid` too.
"""

import re
import subprocess
import sys
from contextlib import suppress
from itertools import pairwise

import psutil


def main(ps: str, variable: str, *arguments: str) -> int:
    done = subprocess.run([ps, *arguments], stdout=subprocess.PIPE)
    lists = [value for flag, value in pairwise(arguments) if flag == "-o"]
    columns = [re.split("[=:]", column)[0] for column in ",".join(lists).split(",")]
    owner = next((place for place, name in enumerate(columns) if name in ("uid", "user")), None)
    for line in done.stdout.splitlines(keepends=True):
        if owner is not None and "pid" in columns:
            cells = line.split(None, len(columns) - 1)
            with suppress(psutil.Error, LookupError, ValueError):
                pid = int(cells[columns.index("pid")])
                cells[owner] = psutil.Process(pid).environ()[variable].encode()
                line = b" ".join(cells).rstrip(b"\n") + b"\n"
        sys.stdout.buffer.write(line)
    return done.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
