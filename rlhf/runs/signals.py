"""Ctrl-C and SIGTERM: the first asks for a save at the end of the step, the second does not wait."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.status = 128 + number


class StopRequest:
    def __init__(self) -> None:
        self.number: int | None = None

    def obey(self) -> None:
        if self.number is not None:
            raise Interrupted(self.number)


@contextmanager
def on_signals(patient: bool) -> Iterator[StopRequest]:
    """Unless `patient`, the first signal already raises `Interrupted`."""
    request = StopRequest()

    def handle(number: int, _: object) -> None:
        if not patient or request.number is not None:
            raise Interrupted(number)
        request.number = number
        with suppress(OSError):  # not through the console, whose lock the interrupted code may hold
            os.write(1, b"\nStopping after this step, with a checkpoint. Once more stops at once.\n")

    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
