"""A worker's runner of startup scripts: `python startup_runner.py SCRIPT JOURNAL WORDING`.

Startup scripts are written for root on a machine of their own, and nobody expects a create to run one here.
So it runs only where Linux can keep it from the network, from other processes and from every folder but home.
"""

import ctypes
import os
import struct
import subprocess
import sys
from typing import IO

_NEW_NAMESPACES = 0x10000000 | 0x20000 | 0x40000000 | 0x20000000 | 0x8000000  # user, mount, net, pid, ipc
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE = 442, -100, 0x8000
_READ_ONLY, _NO_DEVICES = 1, 4
_HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_SOCKET_FOLDERS = ("/run", "/tmp")  # a socket can be used even on a read-only disk
_PREFIX_2026 = 'Metadata key("startup-script"), command("/bin/bash")'
_NOT_ROOT = 1000  # who keeps no right to undo any of this


def main(script: str, journal_path: str, wording: str) -> None:
    with open(journal_path, "a", buffering=1) as journal:
        try:
            _confine(os.getcwd())
        except (OSError, AttributeError) as error:
            journal.write(
                f"startup-script: the simulator cannot confine it here, so did not run it: {error}\n"
            )
            code = 0
        else:
            code = _run(script, journal, _PREFIX_2026 if wording == "2026" else "startup-script")
        if code and wording == "2026":
            journal.write(f'Script "startup-script" failed with error: exit status {code}\n')
        else:
            journal.write(f"startup-script exit status {code}\n")
        journal.write("Finished running startup scripts.\n")


def _run(script: str, journal: IO[str], prefix: str) -> int:
    # Not the first process of its namespace, which would be deaf to signals.
    argv = [os.environ["SHELL"], "-c", '"$0"; exit', script]
    with subprocess.Popen(
        argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        for line in process.stdout or ():
            journal.write(f"{prefix}: {line.rstrip()}\n")
    return process.returncode


def _confine(home: str) -> None:
    libc = ctypes.CDLL(None, use_errno=True)

    def check(result: int) -> None:
        if result:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def mount(source: str, target: str, flags: int, kind: bytes | None = None) -> None:
        check(libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None))

    def restrict(path: str, add: int, lift: int) -> None:
        attributes = struct.pack("4Q", add, lift, 0, 0)
        size = ctypes.c_size_t(len(attributes))
        check(libc.syscall(_MOUNT_SETATTR, _AT_FDCWD, os.fsencode(path), _AT_RECURSIVE, attributes, size))

    ids = {
        "setgroups": "deny",
        "uid_map": f"{_NOT_ROOT} {os.getuid()} 1",
        "gid_map": f"{_NOT_ROOT} {os.getgid()} 1",
    }
    check(libc.unshare(_NEW_NAMESPACES))
    for name, text in ids.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    mount("none", "/", _MS_REC | _MS_PRIVATE)
    real_home = os.open(home, os.O_PATH)
    for folder in filter(os.path.isdir, _SOCKET_FOLDERS):
        mount("none", folder, 0, b"tmpfs")
    os.makedirs(home, exist_ok=True)
    mount(f"/proc/self/fd/{real_home}", home, _MS_BIND)
    for device in _HARMLESS_DEVICES:
        mount(device, device, _MS_BIND)
    restrict("/", _READ_ONLY | _NO_DEVICES, 0)
    restrict(home, 0, _READ_ONLY)
    for device in _HARMLESS_DEVICES:
        restrict(device, 0, _NO_DEVICES)
    os.chdir(home)


if __name__ == "__main__":
    main(*sys.argv[1:])
