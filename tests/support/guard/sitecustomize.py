"""Refuses, and records, every connection or name look-up that is not for loopback.

This folder is on PYTHONPATH during tests, so child processes (jobs, gcloud) load it too.
"""

import ipaddress
import os
import sys
import time

_HOST_OF = {
    "socket.connect": lambda args: args[1][0] if isinstance(args[1], tuple) else None,
    "socket.sendto": lambda args: args[1][0] if isinstance(args[1], tuple) else None,
    "socket.getaddrinfo": lambda args: args[0],
    "socket.gethostbyname": lambda args: args[0],
}


def is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        return host in (None, "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _audit(event, args):
    if event in _HOST_OF and not is_loopback(host := _HOST_OF[event](args)):
        if log := os.environ.get("LOOPBACK_VIOLATIONS"):
            with open(log, "a") as file:
                file.write(f"{event} {host} from {sys.argv}\n")
        raise ConnectionRefusedError(f"tests may only reach loopback, not {host}")


sys.addaudithook(_audit)


def _step_clock(path, real=time.time):
    """This process's date moves by the seconds in that file. The machine's own clock is never set."""

    def stepped():
        try:
            with open(path) as file:
                return real() + float(file.read())
        except (OSError, ValueError):
            return real()

    time.time = stepped


if step_file := os.environ.get("CLOCK_STEP_FILE"):
    _step_clock(step_file)
