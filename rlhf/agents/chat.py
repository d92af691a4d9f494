"""`chat`, the one primitive: from messages to the policy's reply, with every token on record."""

import asyncio
import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

import numpy as np
from transformers.utils import get_json_schema

from models.files.source import beyond_embedding
from rlhf.agents.channel import Ask
from rlhf.agents.contexts import Contexts, Spelling
from rlhf.agents.episodes import Setup, Task
from rlhf.agents.formats import Format, MalformedCall, Schemas
from rlhf.agents.messages import normalised
from rlhf.agents.tree import Turn, shared_start
from rlhf.data.messages import Message, Messages
from workers.batch import common_length
from workers.rollout.response import Response

EMPTY_REPLIES = 32  # that an agent gets once its episode is at a limit, so that it can end by itself


class EpisodeOver(BaseException):
    """No `Exception`, so that an agent's own retries do not catch it."""


@dataclass(frozen=True)
class Model:
    """The policy, as an agent's process knows it."""

    setup: Setup
    contexts: Contexts
    format: Format


class Reply(NamedTuple):
    message: Message
    prompt_tokens: int = 0
    tokens: int = 0
    truncated: bool = True
    malformed: str | None = None  # why a tool call in it cannot be read


class Call(NamedTuple):
    turn: Turn
    messages: Messages  # with the reply
    versions: np.ndarray  # of the weights, for each sampled token


class Chat:
    """One episode's. It may be called from several tasks and threads at once."""

    def __init__(
        self,
        model: Model,
        task: Task,
        sample: Callable[[Ask, Schemas], Future[Response | None]],
        serve: Callable[["Chat"], str],
    ) -> None:
        self._model, self._task, self._sample, self._serve = model, task, sample, serve
        self._trusted = [message["content"] for message in task.prompt.messages or ()]
        self._calls: list[Call] = []
        self._spellings: list[Spelling] = []
        self._repeats: Counter[bytes] = Counter()  # of each context
        self._callers: set[object] = set()
        self._has_overlapped = False
        self._under_way: dict[Future[None], int] = {}  # each call's end, with the most tokens that it may add
        self._begun = self._refused = self._tokens = 0
        self._limit: int | None = None  # on `_tokens`, known from the first call on
        self._lock = threading.Lock()
        self.truncated, self.user = False, model.setup.user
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
    ) -> Message:
        """The assistant's message. `tools` are schemas or functions. The text ends before a `stop` string."""
        return (await self.reply(messages, tools, max_tokens, stop)).message

    async def reply(
        self, given: Any, tools: Sequence[Any] | None, max_tokens: int | None = None, stop: Any = None
    ) -> Reply:
        messages, stops = normalised(given), (stop,) if isinstance(stop, str) else tuple(stop or ())
        if not all(isinstance(each, str) and each for each in stops):
            raise ValueError(f"stop must be a text or a list of texts, none of them empty, not {stop!r:.80}")
        if max_tokens is not None and (not isinstance(max_tokens, int) or max_tokens < 1):
            raise ValueError(f"max_tokens must be at least 1, not {max_tokens!r:.80}")
        variables = dict(self._task.prompt.variables or {})
        if tools is not None:
            variables["tools"] = [get_json_schema(each) if callable(each) else each for each in tools] or None
        if schemas := variables.get("tools") or []:
            self._model.format.require_tools()
        text = self._model.contexts.render(messages, variables, self._trusted)
        while True:
            with self._lock:
                context = self._model.contexts.encode(text, self._spellings)
                if not (earlier := self._call_to_wait_for(context, max_tokens)):
                    ask, room = self._admitted(context, max_tokens, stops)
                    if ask is None:
                        return Reply({"role": "assistant", "content": ""}, len(context))
                    ask = ask._replace(known_routes=self._known_routes(context, messages))
                    self._under_way[ended := Future[None]()] = self._unshared(context) + ask.max_tokens
                    ended.set_running_or_notify_cancel()
                    break
            await asyncio.wrap_future(earlier)
        try:
            if (answer := await asyncio.wrap_future(self._sample(ask, schemas))) is None:
                raise EpisodeOver("the step has been given up")
            turn = Turn(context, answer.ids.tolist(), answer.logprobs, answer.routes)
            with self._lock:
                reply = self._read(text, turn, ask.seed, stops, schemas)._replace(truncated=answer.truncated)
                self._tokens += self._unshared(context) + len(turn.sampled)
                self._calls.append(Call(turn, [*messages, *normalised([reply.message])], answer.versions))
                self.truncated |= answer.truncated and ask.max_tokens == room
            return reply
        finally:
            with self._lock:
                del self._under_way[ended]
            ended.set_result(None)

    def _unshared(self, context: list[int]) -> int:
        return len(context) - shared_start(context, self.turns)[0]

    def _known_routes(self, context: list[int], messages: list[Message]) -> int:
        """For how many tokens the last call has the routes, if it is sure to come first in the tree."""
        if not self._calls:
            return 0
        turn, said, _ = self._calls[-1]
        shared = common_length([context, turn.context + turn.sampled])
        return shared - 1 if shared > len(turn.context) and len(messages) >= len(said) else 0

    def _call_to_wait_for(self, context: list[int], max_tokens: int | None) -> Future[None] | None:
        """The oldest call under way, if those might use tokens of the episode that this one needs."""
        if not self._under_way or self._limit is None:
            return None
        wanted = min(max_tokens or inf, self._model.setup.settings.max_turn_tokens or inf)
        free = self._limit - self._tokens - sum(self._under_way.values()) - self._unshared(context)
        return next(iter(self._under_way)) if free < wanted else None

    def _admitted(
        self, context: list[int], max_tokens: int | None, stops: tuple[str, ...]
    ) -> tuple[Ask | None, int]:
        """The request, unless the episode is at a limit; and the tokens that the limits leave for it."""
        setup, tokenizer = self._model.setup, self._model.contexts.template.tokenizer
        if setup.vocab_size and (reason := beyond_embedding(context, setup.vocab_size, tokenizer)):
            raise ValueError(f"the model call {reason}")
        if self._limit is None:
            if not 0 < len(context) <= setup.max_prompt_tokens:
                raise ValueError(
                    f"the first model call has {len(context)} tokens, and 1 to {setup.max_prompt_tokens} "
                    "fit. Shorten it, or raise data.max_prompt_tokens"
                )
            self._limit = len(context) + setup.max_response_tokens
        left = self._limit - self._tokens - self._unshared(context)
        room = min(left, setup.settings.max_turn_tokens or left)
        if room <= 0 or self._begun >= setup.settings.max_turns:
            self.truncated, self._refused = True, self._refused + 1
            if self.is_over:
                raise EpisodeOver("it went on after agent.max_turns or rollout.max_response_tokens")
            return None, 0
        self._begun += 1
        self._has_overlapped |= self.waiting
        if threading.current_thread() is threading.main_thread():  # the endpoint has a task for each request
            self._callers.add(asyncio.current_task())
        # From the call itself, so that neither a tool's speed nor the order of concurrent calls matters.
        digest = hashlib.sha256(repr((self._task.seed, context, stops, max_tokens)).encode()).digest()
        self._repeats[digest] += 1
        seed = (int.from_bytes(digest[:8]) >> 2) + self._repeats[digest]
        tokens, spent = min(room, max_tokens or room), setup.max_response_tokens - left
        return Ask(self._task.number, context, seed, tokens, (*setup.stop, *stops), spent), room

    def _read(
        self, context_text: str, turn: Turn, seed: int, stops: tuple[str, ...], tools: Schemas
    ) -> Reply:
        contexts = self._model.contexts
        has_ended = turn.sampled[-1] in self._model.setup.stop_ids
        said = turn.sampled[:-1] if has_ended else turn.sampled
        # A template may end a past turn with another token than the sampled one, as gpt-oss's does.
        for ids in (said, turn.sampled) if has_ended else (said,):
            spelt = context_text + contexts.continuation(turn.context, ids)
            self._spellings.append(Spelling(spelt, turn.context + ids))
        text = contexts.continuation(turn.context, said)
        if ends := [text.index(each) for each in stops if each in text]:
            text = text[: min(ends)]
            while not text.startswith(kept := contexts.continuation(turn.context, said)):
                said = said[:-1]
            self._spellings.append(Spelling(context_text + kept, turn.context + said))
        sizes = len(turn.context), len(turn.sampled)
        try:
            message = self._model.format.parse(context_text, text, tools)
        except MalformedCall as error:
            self.counts["malformed_calls"] += 1
            return Reply({"role": "assistant", "content": text}, *sizes, malformed=str(error))
        for index, call in enumerate(message.get("tool_calls", ())):
            # Templates may print the id, so it follows from the seed. Mistral's wants nine characters.
            call["id"] = hashlib.sha256(f"{seed} {index}".encode()).hexdigest()[:9]
        self.counts["tool_calls"] += len(message.get("tool_calls", ()))
        return Reply(message, *sizes)

    @property
    def turns(self) -> list[Turn]:
        return [call.turn for call in self._calls]

    def calls_in_order(self) -> list[Call]:
        """One task's calls keep their order. Those of several are sorted, so that no race shows."""
        if len(self._callers) <= 1 and not self._has_overlapped:
            return list(self._calls)
        return sorted(
            self._calls, key=lambda call: (len(call.messages), len(call.turn.context), call.turn[:2])
        )
