"""Time limits on an event loop that users' code may block."""

import asyncio
import subprocess
import sys
import time

import pytest

from rlhf.agents.timeouts import Timeout

pytestmark = pytest.mark.slow

# The allowed work goes on until its time has been started anew five times. That time is a minute, so that
# a busy machine does not use it up.
PROGRAM = """
import asyncio, faulthandler, re, time
from rlhf.agents import timeouts

starts, start_timer = [], faulthandler.dump_traceback_later

def note_and_start(seconds, **options):
    name = (task := asyncio.current_task(loop)) and task.get_coro().__name__
    while name == "stuck" and not has_begun:
        time.sleep(0.01)
    start_timer(seconds if name == "stuck" else 60, **options)
    starts.append(name)

async def busy():
    while starts.count("busy") < 5:
        time.sleep(0.05)
        await asyncio.sleep(0)

async def waits_for_the_model():
    while starts.count("waits_for_the_model") < 5:
        time.sleep(0.05)

async def stuck():
    global has_begun
    has_begun = True
    while "stuck" not in starts:
        time.sleep(0.01)
    {}

faulthandler.dump_traceback_later, has_begun = note_and_start, False
timeouts.GRACE_S, timeouts._TICK_S, loop = 0, 0.02, asyncio.new_event_loop()
asyncio.set_event_loop(loop)
timeouts.exit_when_blocked(0.3, lambda task: task.get_coro().__name__ == "waits_for_the_model")
for work in {}, stuck:
    loop.run_until_complete(work())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("blocking", "allowed"),
    [("time.sleep(60)", "busy"), ("re.match('(a+)+b', 'a' * 60)", "waits_for_the_model")],
)
def test_a_process_ends_when_one_task_holds_its_loop_and_names_that_code(blocking, allowed):
    command = [sys.executable, "-c", PROGRAM.format(blocking, allowed)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=50, check=False)
    assert ended.returncode == 1 and " in stuck" in ended.stderr


def test_time_in_which_other_episodes_block_the_loop_does_not_count():
    async def busy():
        time.sleep(0.1)
        await asyncio.sleep(0.05)
        return 1

    async def together():
        return await asyncio.gather(*(Timeout(0.3).call(busy) for _ in range(6)))

    assert asyncio.run(together()) == [1] * 6


def test_a_plain_function_that_raises_stop_iteration_fails_at_once():
    with pytest.raises(RuntimeError):
        asyncio.run(Timeout(5).call(next, iter(())))
