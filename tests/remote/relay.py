"""A proxy command: joins its standard streams to HOST PORT, and treats them as gcloud's tunnel does."""

import os
import select
import socket
import sys

os.set_blocking(0, False)
assert os.get_blocking(1), "gcloud drops the tunnel when a write to its stdout would block"
with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as peer:
    targets = {0: peer.sendall, peer.fileno(): lambda data: os.write(1, data)}
    while data := os.read(source := select.select(list(targets), [], [])[0][0], 65536):
        targets[source](data)
