"""A worker's disk as a small file system of its own, so that it can really be full. Linux only."""

import errno
import subprocess
from pathlib import Path

_BALLAST = "ballast"


def mount(folder: Path, megabytes: int) -> None:
    """Only in a namespace of our own, with which the mount ends even after `kill -9`."""
    command = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m,mode=700", "tpu-tui-sim", str(folder)]
    if _in_shared_namespace() or subprocess.run(command, capture_output=True).returncode:
        raise RuntimeError("disk_mb needs mounts of its own: start the program under `unshare -rm`")


def unmount(folder: Path) -> None:
    if folder.is_mount():
        subprocess.run(["umount", "--lazy", str(folder)], capture_output=True)


def fill_disk(folder: Path) -> None:
    if not folder.is_mount():  # else it would be this computer's disk
        raise RuntimeError("this simulator was started without disk_mb")
    with open(folder / _BALLAST, "ab", buffering=0) as ballast:
        try:
            while True:
                ballast.write(bytes(2**20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise


def free_disk(folder: Path) -> None:
    (folder / _BALLAST).unlink(missing_ok=True)


def _in_shared_namespace() -> bool:
    """`unshare -r` maps one user, where a computer or a container maps thousands."""
    try:
        return Path("/proc/self/uid_map").read_text().split()[2:] != ["1"]
    except OSError:
        return True
