"""`chat`, the one primitive: from messages to the policy's reply, with every token on record."""

import asyncio
import hashlib
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from copy import deepcopy
from math import inf
from numbers import Integral
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase
from transformers.utils import get_json_schema

from models.files.source import beyond_embedding
from rlhf.agents.episodes import Setup, Task
from rlhf.agents.history import Call, History
from rlhf.agents.tree import Branches, shared_length
from rlhf.chat.formats import Schemas
from rlhf.chat.messages import Message, Messages, normalised
from rlhf.chat.plain import plain_json
from rlhf.chat.renderer import Renderer
from rlhf.episode import Turn
from workers.completion import Completion

MAX_STOP_CHARACTERS = 10_000  # of all the stop strings of a call
# These say how a template is applied, and are not variables of it.
_OPTIONS = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - {"documents"}
EMPTY_REPLIES = 32  # that an agent gets once its episode is at a limit, so that it can end by itself


class EpisodeOver(BaseException):
    """No `Exception`, so that an agent's own retries do not catch it."""


class Chat:
    """One episode's. It may be called from several tasks and threads at once."""

    def __init__(
        self,
        renderer: Renderer,
        setup: Setup,
        task: Task,
        sample: Callable[[Turn, Schemas], Future],  # as `Caller.send` answers
        serve: Callable[["Chat"], str],
    ) -> None:
        self.renderer, self.setup, self.user = renderer, setup, setup.user
        self._task, self._sample, self._serve = task, sample, serve
        self.history, self.branches = History(renderer, task.prompt.messages or []), Branches()
        self._repeats: Counter[bytes] = Counter()  # of each context
        self._callers: set[object] = set()
        self._has_overlapped = self._is_closed = False
        self._under_way: dict[Future[None], int] = {}  # each call's end, with the most tokens that it may add
        self._begun = self._refused = 0  # calls
        self._left: int | None = None  # the tokens that the episode may still add, from its first call on
        self._lock = threading.Lock()
        self.truncated = False
        self.counts: Counter[str] = Counter()

    @property
    def waiting(self) -> bool:
        """Whether a call is under way."""
        return bool(self._under_way)

    @property
    def is_over(self) -> bool:
        """Whether it has had all its empty replies."""
        return self._refused > EMPTY_REPLIES

    @property
    def base_url(self) -> str:
        """An OpenAI-compatible endpoint on loopback, for this episode alone."""
        return self._serve(self)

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

    def close(self) -> None:
        """Refuse the calls of any task or thread that outlives the episode."""
        self._is_closed = True

    async def call(
        self, given: Any, tools: Any, max_tokens: Any = None, stop: Any = None, template_kwargs: Any = None
    ) -> Call | None:
        """Sample a reply and record it. An episode at a limit gets `None`."""
        messages, stops, max_tokens = normalised(given), _stops(stop), _token_limit(max_tokens)
        variables = {**(self._task.prompt.variables or {}), **_variables(tools, template_kwargs)}
        if schemas := variables.get("tools") or []:
            self.renderer.format.require_tools()
        context = self.history.render(messages, variables)
        while True:
            with self._lock:
                if self._is_closed:
                    raise EpisodeOver("the episode has ended")
                ids = self.history.encode(
                    context, self.setup.max_prompt_tokens + self.setup.max_response_tokens
                )
                if not (earlier := self._call_to_wait_for(ids, max_tokens)):
                    if not (room := self._admit(ids)):
                        return None
                    turn = self._turn(ids, messages, room, max_tokens, stops)
                    self._under_way[ended := Future[None]()] = self._unshared(ids) + turn.max_tokens
                    ended.set_running_or_notify_cancel()
                    sampling = self._sample(turn, schemas)  # within the lock, so that the first is sent first
                    break
            await asyncio.wrap_future(earlier)
        try:
            if (answer := await asyncio.wrap_future(sampling)) is None:
                raise EpisodeOver("the step has been given up")
            turn.completion = Completion(*answer)
            with self._lock:
                reply, malformed = self.history.read(context, turn, stops, turn.seed)
                self._record(call := Call(turn, context, reply, malformed))
                self.truncated |= call.truncated and turn.max_tokens == room
            return call
        finally:
            with self._lock:
                del self._under_way[ended]
            ended.set_result(None)

    def calls_in_order(self) -> list[Call]:
        """One task's calls keep their order. Those of several are sorted, so that no race shows."""
        if len(self._callers) <= 1 and not self._has_overlapped:
            return list(self.history.calls)

        def order(call: Call) -> tuple[int, int, list[int]]:
            return len(call.context.messages), len(call.turn.context), call.turn.tokens.tolist()

        return sorted(self.history.calls, key=order)

    def _unshared(self, context: np.ndarray) -> int:
        """The tokens that a context adds to the episode's tree."""
        return len(context) - self.branches.shared_start(context)[0]

    def _call_to_wait_for(self, context: np.ndarray, max_tokens: int | None) -> Future[None] | None:
        """The oldest call under way, if those might use tokens of the episode that this one needs."""
        if not self._under_way or self._left is None:
            return None
        wanted = min(max_tokens or inf, self.setup.settings.max_turn_tokens or inf)
        free = self._left - sum(self._under_way.values()) - self._unshared(context)
        return next(iter(self._under_way)) if free < wanted else None

    def _admit(self, context: np.ndarray) -> int:
        """Count the call, and return the tokens that the limits leave for its reply: 0 if it is refused."""
        setup, highest = self.setup, [int(context.max(initial=0))]
        if setup.vocab_size and (
            reason := beyond_embedding(highest, setup.vocab_size, self.renderer.tokenizer)
        ):
            raise ValueError(f"the model call {reason}")
        if self._left is None:
            if not 0 < len(context) <= setup.max_prompt_tokens:
                raise ValueError(
                    f"the first model call must have 1 to {setup.max_prompt_tokens} tokens. Shorten it, or "
                    "raise data.max_prompt_tokens"
                )
            self._left = len(context) + setup.max_response_tokens
        left = self._left - self._unshared(context)
        if left <= 0 or self._begun >= setup.settings.max_turns:
            self.truncated, self._refused = True, self._refused + 1
            if self.is_over:
                raise EpisodeOver("it went on after agent.max_turns or rollout.max_response_tokens")
            return 0
        self._begun += 1
        self._has_overlapped |= self.waiting
        if threading.current_thread() is threading.main_thread():  # the endpoint has a task for each request
            self._callers.add(asyncio.current_task())
        return min(left, setup.settings.max_turn_tokens or left)

    def _turn(
        self,
        context: np.ndarray,
        messages: Messages,
        room: int,
        max_tokens: int | None,
        stops: tuple[str, ...],
    ) -> Turn:
        assert self._left is not None
        # From the call itself, so that neither a tool's speed nor the order of concurrent calls matters.
        digest = hashlib.sha256(
            repr((self._task.seed, context.tolist(), stops, max_tokens)).encode()
        ).digest()
        self._repeats[digest] += 1
        seed = (int.from_bytes(digest[:8]) >> 2) + self._repeats[digest]
        spent = self.setup.max_response_tokens - self._left + self._unshared(context)
        tokens, all_stops = min(room, max_tokens or room), (*self.setup.stop, *stops)
        return Turn(
            context, Completion(), seed, tokens, all_stops, spent, self._known_tokens(context, messages)
        )

    def _known_tokens(self, context: np.ndarray, messages: Messages) -> int:
        """For how many tokens the last call has columns, if it is sure to come first in the tree."""
        if not self.history.calls:
            return 0
        last = self.history.calls[-1]
        shared = shared_length(context, last.turn.tokens)
        return (
            shared - 1
            if shared > len(last.turn.context) and len(messages) > len(last.context.messages)
            else 0
        )

    def _record(self, call: Call) -> None:
        assert self._left is not None
        self._left -= self._unshared(call.turn.context) + len(call.turn.sampled)
        self.branches.add(call.turn)
        self.history.calls.append(call)
        if call.malformed is None:
            self.counts["tool_calls"] += len(call.reply.get("tool_calls", ()))
        else:
            self.counts["malformed_calls"] += 1


def _stops(stop: Any) -> tuple[str, ...]:
    stops = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(each, str) and each for each in stops):
        raise ValueError(f"stop must be a text or a list of texts, none of them empty, not {stop!r:.80}")
    if sum(map(len, stops)) > MAX_STOP_CHARACTERS:
        raise ValueError(f"stop has more than {MAX_STOP_CHARACTERS:,} characters")
    return tuple(each.encode().decode() for each in stops)  # a subclass of `str` could not be sent on


def _token_limit(max_tokens: Any) -> int | None:
    if max_tokens is None:
        return None
    if not isinstance(max_tokens, Integral) or int(max_tokens) < 1:
        raise ValueError(f"max_tokens must be at least 1, not {max_tokens!r:.80}")
    return int(max_tokens)


def _variables(tools: Any, chat_template_kwargs: Any) -> dict[str, Any]:
    """What a call gives the chat template besides its messages."""
    variables = plain_json(dict(chat_template_kwargs or {}), "chat_template_kwargs")
    if options := variables.keys() & _OPTIONS:
        raise ValueError(f"chat_template_kwargs cannot set {min(options)}")
    if tools is None:
        return variables
    if not isinstance(tools, list | tuple):
        raise ValueError(f"tools must be a list, not {tools!r:.80}")
    schemas = plain_json([get_json_schema(each) if callable(each) else each for each in tools], "tools")
    if not all(isinstance(each, dict) for each in schemas):
        raise ValueError(f"tools must be JSON schemas or functions, not {tools!r:.80}")
    return variables | {"tools": schemas or None}
