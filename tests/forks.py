"""`python forks.py SOCKET SCRIPT ARGUMENT...` is `python SCRIPT ARGUMENT...` with the libraries imported.

A worker takes a quarter of a minute to import them, and the tests start some eighty. So one server imports
them, and forks. The caller stays as its child's stand-in: signals, streams, status and death pass through.
"""

import json
import os
import signal
import socket
import sys
import threading

PRELOADED = (
    "rlhf.ppo",
    "rlhf.supervised.methods",
    "workers.training.rank",
    "workers.rollout.engine",
    "models.llama.model",
)
PRELOADED += (
    "vllm.model_executor.models.llama",
    "workers.cpu.engine_worker",
    "vllm.v1.worker.cpu_model_runner",
)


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


def serve(path):
    """Until standard input closes. Only the children return."""
    import gc
    import importlib
    import select

    listener = socket.create_server(path, family=socket.AF_UNIX)
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    importlib.import_module("tests.collectives").record_where_asked()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        caller, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return caller
        caller.close()
    os._exit(0)


def become(caller):
    import runpy
    import traceback

    for stream, given in enumerate(socket.recv_fds(caller, 1, 3)[1]):
        os.dup2(given, stream)
        os.close(given)
    sys.argv, environment, folder = json.loads(caller.makefile().readline())
    os.environ.update(environment)
    os.chdir(folder)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # also where the tests run under nohup
    sys.path[:1] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    caller.sendall(b"%d\n" % os.getpid())
    descriptor = caller.detach()  # stays open to the very end, which is what the stand-in waits for

    def follow_the_stand_in():
        try:
            os.read(descriptor, 1)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=follow_the_stand_in, daemon=True).start()
    status = 0
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as error:
        status = error.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    os.write(descriptor, b"%d" % status)


if __name__ == "__main__":
    if sys.argv[2:]:
        stand_in(sys.argv[1], sys.argv[2:])
    become(serve(sys.argv[1]))
