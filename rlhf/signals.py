"""Polite endings. The first signal asks the run to save and exit, and a second does not wait."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

# Slurm's warning is whichever of these `--signal` names.
POLITE = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_received: list[int] = []
_unclaimed: list[object] = [signal.SIG_DFL]  # handlers that may be replaced: the default, and our own
_background = threading.local()  # `given_up`, in a thread of `in_background`


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.status = 128 + number


class StopRequested(Interrupted):
    """Raised only where the weights are those of the last finished step, which can therefore be saved."""


def stop_if_asked() -> None:
    if given_up := getattr(_background, "given_up", None):
        if given_up.is_set():
            raise CancelledError
    elif _received:
        raise StopRequested(_received[0])


@contextmanager
def in_background(work: Callable[[], None]) -> Iterator[Future]:
    """Run this in a thread. Signals do not stop it, since the block may need its result to finish a step.

    Leaving the block stops it at its next `stop_if_asked`, and waits for that.
    """
    given_up = threading.Event()
    with ThreadPoolExecutor(1, initializer=setattr, initargs=(_background, "given_up", given_up)) as thread:
        try:
            yield thread.submit(work)
        finally:
            given_up.set()


@contextmanager
def repeating(work: Callable[[], None], seconds: float) -> Iterator[None]:
    """Run this in a thread every so many seconds. Leaving the block waits for a run that has begun."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            work()

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


@contextmanager
def on_signals(patient: bool) -> Iterator[None]:
    """With `patient`, the first signal waits for `stop_if_asked`. Otherwise it raises `Interrupted`."""
    raised: list[Interrupted] = []

    def handle(number: int, _: object) -> None:
        if _received and number == signal.SIGHUP:  # a closing terminal and its shell each send one
            return
        if _received or not patient:
            raised.append(Interrupted(number))
            raise raised[-1]
        _received.append(number)
        with suppress(OSError):  # not through the console, whose lock the interrupted code may hold
            os.write(
                1, b"\nStopping, with a checkpoint of the last finished step. Once more stops at once.\n"
            )

    def is_ours(number: int) -> bool:
        """`nohup` has SIGHUP ignored, and a script may use the user signals for something else."""
        return number in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(number) in _unclaimed

    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in POLITE if main and is_ours(number)}
    _unclaimed.append(handle)
    try:
        yield
    except KeyboardInterrupt:
        if raised:  # Ray 2.61's waits put a bare KeyboardInterrupt in its place
            raise raised[-1] from None
        raise
    finally:
        _unclaimed.remove(handle)
        if patient:
            _received.clear()
        for number, handler in before.items():
            signal.signal(number, handler)
