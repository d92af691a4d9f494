"""A plugin's questions to the controller, over the pool's own connection."""

import asyncio
import queue

import pytest

from rlhf.plugins.pool import Pool
from rlhf.plugins.runner import Plugin, Source, controller


def load():
    async def ask_twice(number):
        awaited = await asyncio.wrap_future(controller.ask(number))
        return awaited, controller.ask(-number).result()  # which blocks the event loop

    return Plugin(ask_twice, True, None)


@pytest.mark.slow
def test_each_question_gets_its_own_reply_in_any_order():
    inbox = queue.SimpleQueue()
    pool = Pool([Source(load, 60, "a minute")], 1, 8, None, inbox.put)
    try:
        outcomes = [pool.submit(0, number) for number in (1, 2, 3)]
        for request in reversed([inbox.get(timeout=60) for _ in outcomes]):
            request.reply(10 * request.question)
        for _ in outcomes:
            request = inbox.get(timeout=60)
            request.reply(100 * request.question)
        assert [each.result(60) for each in outcomes] == [(10, -100), (20, -200), (30, -300)]
    finally:
        pool.close()
    request.reply("to a process that is gone")
