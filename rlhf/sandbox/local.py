"""A sandbox on this machine. Between commands it is only a folder, and each command gets a supervisor."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from pathlib import Path

from rlhf.plugins.outages import Outage
from rlhf.sandbox import folder as folders
from rlhf.sandbox.command import WALL_CLOCK_FACTOR, Command, Result

type ServeOn = Callable[[socket.socket], AbstractAsyncContextManager]

_SET_UP_S, _ENDING_S = 300, 10
_SERVE = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from rlhf.sandbox.supervisor import serve; serve(sys.argv[2], int(sys.argv[3]))"
)
_servers: dict[str, tuple[subprocess.Popen, socket.socket]] = {}  # by back end
_lock = threading.Lock()
os.register_at_fork(after_in_child=_servers.clear)


class LocalSandbox:
    def __init__(self, backend: str, serve_on: ServeOn | None) -> None:
        self._backend, self._serve_on = backend, serve_on
        try:
            self.folder = folders.make()
        except OSError as error:
            raise Outage(f"there is no room for a sandbox: {error}") from None

    def read(self, name: str) -> bytes:
        return folders.read(self.folder, name)

    def write(self, name: str, content: bytes) -> None:
        folders.write(self.folder, name, content)

    def close(self) -> None:
        folders.remove(self.folder)

    def __str__(self) -> str:
        return self._backend

    async def run(self, command: Command) -> Result:
        """Raises `Outage` if the sandbox cannot be set up. The command has ended whenever this does."""
        longest_s = None if command.has_endpoint else WALL_CLOCK_FACTOR * command.timeout_s + _SET_UP_S
        try:
            with _supervisor(self._backend) as connection:
                async with asyncio.timeout(longest_s):
                    answer = await self._ask(connection, command)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            answer = f"its supervisor has given no answer: {error!r}"
        if isinstance(answer, str):
            raise Outage(f"{self}: {answer}")
        return answer

    async def _ask(self, connection: socket.socket, command: Command) -> Result | str:
        """The supervisor's answer. Before that it may send a socket, on which the endpoint is to listen."""
        pickled = bytearray()
        async with AsyncExitStack() as stack:
            stack.push_async_callback(_end, connection)
            await asyncio.get_running_loop().sock_sendall(connection, pickle.dumps((command, self.folder)))
            while (message := await _receive(connection))[0]:
                if message[1] and self._serve_on:
                    await stack.enter_async_context(self._serve_on(socket.socket(fileno=message[1][0])))
                else:
                    pickled += message[0]
        return pickle.loads(pickled)


def _supervisor(backend: str) -> socket.socket:
    """A connection to a new supervisor. Their server is started on first use, and again if it has ended."""
    ours, theirs = socket.socketpair()
    with _lock, theirs:
        if backend not in _servers or _servers[backend][0].poll() is not None:
            requests, its_input = socket.socketpair(type=socket.SOCK_SEQPACKET)
            argv = [
                sys.executable,
                "-P",
                "-c",
                _SERVE,
                str(Path(__file__).parents[2]),
                backend,
                str(os.getpid()),
            ]
            env = {"HOME": "/"} | dict(os.environ)  # sandlock 0.9 does not import for a user without a home
            with its_input:  # in a session of its own, it outlives a signal to our group and cleans up
                server = subprocess.Popen(
                    argv, stdin=its_input.fileno(), stdout=subprocess.DEVNULL, env=env, start_new_session=True
                )
            _servers[backend] = server, requests
        with suppress(ConnectionError):  # then `ours` is found closed
            socket.send_fds(_servers[backend][1], [b"."], [theirs.fileno()])
    ours.setblocking(False)
    return ours


async def _receive(connection: socket.socket) -> tuple[bytes, list[int]]:
    """The next bytes, and any descriptor that came with them."""
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(connection)
    return socket.recv_fds(connection, 1 << 18, 1)[:2]


async def _end(connection: socket.socket) -> None:
    """Have the supervisor end the command if that still runs, and wait until it has."""
    with suppress(OSError):  # a TimeoutError too
        connection.shutdown(socket.SHUT_WR)
        async with asyncio.timeout(_ENDING_S):
            while await asyncio.get_running_loop().sock_recv(connection, 1 << 18):
                pass
