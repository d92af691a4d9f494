"""`agent.python`: a process that plays episodes leaves the user's code to a child under that interpreter."""

import asyncio
import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import count
from math import inf
from typing import Any

from models.errors import UserError
from rlhf.agents.chat import Chat
from rlhf.agents.endpoint.server import ServedChat
from rlhf.agents.function import Activity
from rlhf.agents.guest import GuestChat, load_guest
from rlhf.config.agent import AgentSettings
from rlhf.grade import Grade
from rlhf.plugins.outages import Outage
from rlhf.plugins.placement import Placement
from rlhf.plugins.process import PluginProcess
from rlhf.plugins.runner import Answer, Call, Failure, Question, Source, retire


class OtherPython:
    """Stands in for an `AgentFunction`. This process shares its child's fate, so that the pool sees to
    a crash or a hang as it does without `agent.python`."""

    def __init__(self, settings: AgentSettings, activity_of: Callable[[Chat], Activity]) -> None:
        self._activity_of, self._numbers = activity_of, count()
        self._answers: dict[int, Future] = {}
        self._chats: dict[str, Chat] = {}  # of the episodes under way, by their `base_url`
        self._running: str | None = None
        source = Source(partial(load_guest, str(settings.fn), settings.timeout_s), inf, "no limit")
        self._guest = PluginProcess([source], Placement("agent", settings.python), output=2)
        while isinstance(message := self._receive(), Question):
            self._guest.send(message._replace(content={}))
        if isinstance(message, Failure):
            raise UserError(f"agent.python={settings.python}: {message.text}")
        threading.Thread(target=self._listen, daemon=True).start()

    async def play(self, row: dict[str, Any], chat: ServedChat) -> Grade | None:
        self._chats[url := chat.base_url] = chat
        try:
            outcome = await asyncio.wrap_future(self._call((row, GuestChat(url, chat.user))))
        finally:
            del self._chats[url]
        if isinstance(outcome, Failure):
            raise (Outage if outcome.outage else TimeoutError if outcome.timed_out else UserError)(
                outcome.text
            )
        return outcome

    def running_chat(self) -> Chat | None:
        return self._chats.get(self._running or "")

    def next_turn(self) -> Future:
        return self._call(None)

    def waits_for_model(self, task: asyncio.Task) -> bool:
        """None of the user's code is on this process's event loop."""
        return False

    def _call(self, argument: Any) -> Future:
        call = Call(next(self._numbers), 0, pickle.dumps(argument))
        future = self._answers[call.number] = Future()
        future.set_running_or_notify_cancel()
        self._guest.send([call])
        return future

    def _receive(self) -> Any:
        self._guest.connection.poll(None)  # the pool that started this process keeps the time limits
        return self._guest.receive()

    def _listen(self) -> None:
        while not isinstance(message := self._receive(), Failure):
            if isinstance(message, Answer):
                if message.retired:
                    retire()
                self._answers.pop(message.number).set_result(message.outcome)
            else:
                self._running = message.content
                activities = {url: self._activity_of(chat) for url, chat in self._chats.copy().items()}
                self._guest.send(message._replace(content=activities))
        os._exit(self._guest.status)
