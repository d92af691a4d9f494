"""`python stand_in.py SOCKET ARGUMENT...` has the fork server run `python ARGUMENT...`.

This process stays as the fork's stand-in: signals, streams, status and death pass through it.
"""

import json
import os
import signal
import socket
import sys


def stand_in(path, argv):
    server = socket.socket(socket.AF_UNIX)
    server.connect(path)
    socket.send_fds(server, [b"\n"], [0, 1, 2])
    server.sendall(json.dumps([argv, dict(os.environ), os.getcwd()]).encode() + b"\n")  # noqa: PTH109
    answers = server.makefile()
    child = int(answers.readline())
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, lambda number, _: os.kill(child, number))
    sys.exit(int(answers.read() or 137))


if __name__ == "__main__":
    stand_in(sys.argv[1], sys.argv[2:])
