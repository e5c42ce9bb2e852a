"""A proxy command: joins its standard streams to HOST PORT."""

import os
import select
import socket
import sys

with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as peer:
    targets = {0: peer.sendall, peer.fileno(): lambda data: os.write(1, data)}
    while data := os.read(source := select.select(list(targets), [], [])[0][0], 65536):
        targets[source](data)
