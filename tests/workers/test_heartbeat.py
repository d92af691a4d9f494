"""What the heartbeat takes for work on a GPU, where time on the CPU does not count."""

import queue
import threading
import weakref

import torch

from tests.cluster import wait_until
from workers.cluster.heartbeat import _Activity


def test_a_new_call_at_the_same_line_is_progress_and_a_look_keeps_no_tensor_alive():
    arrived, go_on = queue.SimpleQueue(), queue.SimpleQueue()

    def wait_for_the_device():
        tensor = torch.zeros(1)
        arrived.put(weakref.ref(tensor))
        go_on.get()

    thread = threading.Thread(target=lambda: [wait_for_the_device() for _ in range(2)], daemon=True)
    thread.start()
    activity = _Activity(thread, on_gpu=True)
    first = arrived.get(timeout=60)
    wait_until(lambda: not activity._has_moved_on())
    go_on.put(None)
    arrived.get(timeout=60)
    assert first() is None
    assert activity._has_moved_on()
    go_on.put(None)
