"""`chat`, the one primitive: from messages to the policy's reply, with every token on record."""

import asyncio
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from copy import deepcopy
from itertools import count
from typing import Annotated, Any

from pydantic import BaseModel, Field, PositiveInt
from transformers import PreTrainedTokenizerBase

from models.files.vocabulary import beyond_embedding
from rlhf.agents.budget import Budget
from rlhf.agents.episodes import Setup, Task
from rlhf.agents.history import Call, Context, History
from rlhf.chat.formats import Schemas
from rlhf.chat.images import ImageReader
from rlhf.chat.messages import Message
from rlhf.chat.plain import MAX_CHARACTERS, plain_json
from rlhf.chat.renderer import Renderer
from rlhf.chat.without_torch import json_schema
from rlhf.episode import Turn, seed_of
from workers.completion import Completion

type Sample = Callable[[Turn, Schemas], Future]  # as `Caller.send` answers

MAX_STOP_CHARACTERS = 10_000  # of all the stop strings of a call
EMPTY_REPLIES = 32  # that an agent gets once its episode is at a limit, so that it can end by itself
# These say how a template is applied, and are not variables of it.
_OPTIONS = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - {"documents"}


class EpisodeOver(BaseException):
    """No `Exception`, so that an agent's own retries do not catch it."""


class Chat:
    """One episode's model. It may be called from several tasks and threads at once.

    A call's messages become ids through the `history`, the `budget` says how many tokens may follow them,
    and `sample` has the engines complete that `Turn`. The reply then joins the history.
    """

    def __init__(self, renderer: Renderer, setup: Setup, task: Task, sample: Sample) -> None:
        self.renderer, self.setup, self.user = renderer, setup, setup.user
        self._task, self._sample = task, sample
        reader = ImageReader(setup.images, known=task.prompt.message_images)
        self.history, self.budget = History(renderer, task.prompt.messages or [], reader), Budget(setup)
        self._lock = threading.Lock()
        self._callers: set[object] = set()
        self._numbers = count()
        self._has_overlapped = self._is_closed = False
        self._empty_replies = 0
        self.truncated = False
        self.counts: Counter[str] = Counter()

    async def __call__(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Message:
        """The assistant's message. `tools` are schemas or functions. The text ends before a `stop` string."""
        call = await self.call(messages, tools, max_tokens, stop, chat_template_kwargs)
        return deepcopy(call.reply) if call else {"role": "assistant", "content": ""}

    @property
    def waiting(self) -> bool:
        """Whether a call is under way."""
        return bool(self.budget.under_way)

    @property
    def is_over(self) -> bool:
        """Whether it has had all its empty replies."""
        return self._empty_replies > EMPTY_REPLIES

    def close(self) -> None:
        """Refuse the calls of any task or thread that outlives the episode."""
        self._is_closed = True

    async def call(
        self, messages: Any, tools: Any, max_tokens: Any = None, stop: Any = None, template_kwargs: Any = None
    ) -> Call | None:
        """Sample a reply and record it. An episode at a limit gets `None`."""
        number = next(self._numbers)  # before any wait, which could change the calls' order
        stops, max_tokens = _limits(stop, max_tokens)
        context = self._render(messages, tools, template_kwargs)
        while True:
            with self._lock:
                turn = self._encode(context)
                if not (earlier := self.budget.call_to_wait_for(turn, max_tokens)):
                    turn.seed = self._seed(turn, stops, max_tokens)
                    if not (room := self.budget.room(turn)):
                        self._refuse()
                        return None
                    self._begin(context, turn, min(room, max_tokens or room), stops)
                    sampling = self._sample(turn, context.tools)  # within the lock, so that the order holds
                    break
            await asyncio.wrap_future(earlier)
        try:
            if (answer := await asyncio.wrap_future(sampling)) is None:
                raise EpisodeOver("the step has been given up")
        except BaseException:
            with self._lock:
                self.budget.end(turn)  # its seed is free: if it is made again, the controller has its reply
            raise
        with self._lock:
            turn.completion, turn.number = Completion(*answer), number
            self.budget.end(turn)
            self.truncated |= turn.completion.truncated and turn.max_tokens == room
            call = self.history.record(context, turn, stops)
            self.counts["tool_calls"] += len(call.reply.get("tool_calls", ()))
            self.counts["malformed_calls"] += call.malformed is not None
        return call

    def count_tokens(self, messages: Any, tools: Any, template_kwargs: Any = None) -> int:
        """The length of the context that such a call would have."""
        context = self._render(messages, tools, template_kwargs)
        with self._lock:
            return len(self.history.encode(context, MAX_CHARACTERS).context)

    def calls_in_order(self) -> list[Call]:
        """One task's calls keep their order. Those of several are sorted, so that no race shows."""
        if len(self._callers) <= 1 and not self._has_overlapped:
            return list(self.history.calls)

        def order(call: Call) -> tuple[int, int, list[int]]:
            return len(call.messages), len(call.turn.context), call.turn.identities.tolist()

        return sorted(self.history.calls, key=order)

    def _render(self, messages: Any, tools: Any, template_kwargs: Any) -> Context:
        variables = {**(self._task.prompt.variables or {}), **_variables(tools, template_kwargs)}
        if variables.get("tools"):
            self.renderer.format.require_tools()
        return self.history.render(self.history.normalised(messages), variables)

    def _encode(self, context: Context) -> Turn:
        if self._is_closed:
            raise EpisodeOver("the episode has ended")
        most = self.setup.max_prompt_tokens + self.setup.max_response_tokens
        turn = self.history.encode(context, most)
        highest, embedded = [int(turn.context.max(initial=0))], self.setup.vocab_size
        if embedded and (reason := beyond_embedding(highest, embedded, self.renderer.tokenizer)):
            raise ValueError(f"the model call {reason}")
        return turn

    def _seed(self, turn: Turn, stops: tuple[str, ...], max_tokens: int | None) -> int:
        """It follows from the call itself, so neither a tool's speed nor the order of calls changes it."""
        first = seed_of(self._task.seed, turn.context_identities.tolist(), stops, max_tokens) + 1
        taken = {each.seed for each in self.budget.under_way} | {x.turn.seed for x in self.history.calls}
        return next(seed for seed in count(first) if seed not in taken)

    def _refuse(self) -> None:
        self.truncated, self._empty_replies = True, self._empty_replies + 1
        if self.is_over:
            raise EpisodeOver("it went on after agent.max_turns or rollout.max_response_tokens")

    def _begin(self, context: Context, turn: Turn, tokens: int, stops: tuple[str, ...]) -> None:
        self._has_overlapped |= self.waiting
        if threading.current_thread() is threading.main_thread():  # the endpoint has a task for each request
            self._callers.add(asyncio.current_task())
        turn.max_tokens, turn.stop = tokens, (*self.setup.stop, *stops)
        turn.spent, turn.known_tokens = self.budget.spent(turn), self.history.known_tokens(context, turn)
        self.budget.begin(turn)


class _Limits(BaseModel):
    stop: tuple[Annotated[str, Field(min_length=1)], ...] | None
    max_tokens: PositiveInt | None


def _limits(stop: Any, max_tokens: Any) -> tuple[tuple[str, ...], int | None]:
    """A call's stop strings and its most tokens, in plain types that can be sent on."""
    stop = plain_json([stop] if isinstance(stop, str) else stop, "stop")
    limits = _Limits(stop=stop, max_tokens=max_tokens)
    if sum(map(len, limits.stop or ())) > MAX_STOP_CHARACTERS:
        raise ValueError(f"stop has more than {MAX_STOP_CHARACTERS:,} characters")
    return limits.stop or (), limits.max_tokens


def _variables(tools: Any, chat_template_kwargs: Any) -> dict[str, Any]:
    """What a call gives the chat template besides its messages."""
    variables = plain_json(dict(chat_template_kwargs or {}), "chat_template_kwargs")
    if options := variables.keys() & _OPTIONS:
        raise ValueError(f"chat_template_kwargs cannot set {min(options)}")
    if tools is None:
        return variables
    if not isinstance(tools, list | tuple):
        raise ValueError(f"tools must be a list, not {tools!r:.80}")
    schemas = plain_json([json_schema(each) if callable(each) else each for each in tools], "tools")
    if not all(isinstance(each, dict) for each in schemas):
        raise ValueError(f"tools must be JSON schemas or functions, not {tools!r:.80}")
    return variables | {"tools": schemas or None}
