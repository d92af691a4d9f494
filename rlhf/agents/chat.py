"""`chat`, the one primitive: from messages to the policy's reply, with every token on record."""

import asyncio
import hashlib
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from math import inf
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase
from transformers.utils import get_json_schema

from models.files.source import beyond_embedding
from rlhf.agents.channel import Ask
from rlhf.agents.episodes import Setup, Task
from rlhf.agents.history import History
from rlhf.agents.transcript import Call, Transcript, transcript_of
from rlhf.agents.tree import Branches, Turn, shared_length
from rlhf.chat.contexts import Contexts
from rlhf.chat.formats import Format, MalformedCall, Schemas
from rlhf.chat.messages import Message, Messages, normalised
from rlhf.chat.plain import plain_json
from workers.rollout.response import Response

MAX_STOP_CHARACTERS = 10_000  # of all the stop strings of a call
# These say how a template is applied, and are not variables of it.
_OPTIONS = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - {"documents"}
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
        trusted = [message["content"] for message in task.prompt.messages or ()]
        self._calls: list[Call] = []
        self._history, self.branches = History(model.contexts, trusted, model.format.stops), Branches()
        self._repeats: Counter[bytes] = Counter()  # of each context
        self._callers: set[object] = set()
        self._has_overlapped = self._is_closed = False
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
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Message:
        """The assistant's message. `tools` are schemas or functions. The text ends before a `stop` string."""
        return (await self.reply(messages, tools, max_tokens, stop, chat_template_kwargs)).message

    def close(self) -> None:
        """Refuse the calls of any task or thread that outlives the episode."""
        self._is_closed = True

    async def reply(
        self,
        given: Any,
        tools: Any,
        max_tokens: Any = None,
        stop: Any = None,
        chat_template_kwargs: Any = None,
    ) -> Reply:
        messages, stops, max_tokens = normalised(given), _stops(stop), _token_limit(max_tokens)
        variables = {**(self._task.prompt.variables or {}), **_variables(tools, chat_template_kwargs)}
        if schemas := variables.get("tools") or []:
            self._model.format.require_tools()
        setup, contexts = self._model.setup, self._model.contexts
        text = self._history.render(messages, variables)
        with self._lock:
            whole = [call for call in self._calls if call.turn.sampled[-1] in setup.stop_ids]
            self._history.keep_spelling(messages, variables, text, whole)
        while True:
            with self._lock:
                if self._is_closed:
                    raise EpisodeOver("the episode has ended")
                most = setup.max_prompt_tokens + setup.max_response_tokens
                context = contexts.encode(text, self._history.spellings, most)
                if not (earlier := self._call_to_wait_for(context, max_tokens)):
                    ask, room = self._admitted(context, max_tokens, stops)
                    if ask is None:
                        return Reply({"role": "assistant", "content": ""}, len(context))
                    ask = ask._replace(known_routes=self._known_routes(context, messages))
                    self._under_way[ended := Future[None]()] = self._unshared(context) + ask.max_tokens
                    ended.set_running_or_notify_cancel()
                    sampling = self._sample(ask, schemas)  # within the lock, so that the first is sent first
                    break
            await asyncio.wrap_future(earlier)
        try:
            if (answer := await asyncio.wrap_future(sampling)) is None:
                raise EpisodeOver("the step has been given up")
            turn = Turn(context, answer.ids.astype(np.int32), answer.logprobs, answer.routes)
            with self._lock:
                reply = self._read(text, turn, ask.seed, stops, schemas)._replace(truncated=answer.truncated)
                self._tokens += self._unshared(context) + len(turn.sampled)
                self.branches.add(turn)
                said = [*messages, *normalised([reply.message])]
                self._calls.append(Call(turn, said, variables, text, answer.versions))
                self.truncated |= answer.truncated and ask.max_tokens == room
            return reply
        finally:
            with self._lock:
                del self._under_way[ended]
            ended.set_result(None)

    def _unshared(self, context: np.ndarray) -> int:
        return len(context) - self.branches.shared_start(context)[0]

    def _known_routes(self, context: np.ndarray, messages: Messages) -> int:
        """For how many tokens the last call has the routes, if it is sure to come first in the tree."""
        if not self._calls:
            return 0
        last = self._calls[-1]
        shared = shared_length(context, last.turn.tokens)
        return shared - 1 if shared > len(last.turn.context) and len(messages) >= len(last.messages) else 0

    def _call_to_wait_for(self, context: np.ndarray, max_tokens: int | None) -> Future[None] | None:
        """The oldest call under way, if those might use tokens of the episode that this one needs."""
        if not self._under_way or self._limit is None:
            return None
        wanted = min(max_tokens or inf, self._model.setup.settings.max_turn_tokens or inf)
        free = self._limit - self._tokens - sum(self._under_way.values()) - self._unshared(context)
        return next(iter(self._under_way)) if free < wanted else None

    def _admitted(
        self, context: np.ndarray, max_tokens: int | None, stops: tuple[str, ...]
    ) -> tuple[Ask | None, int]:
        """The request, unless the episode is at a limit; and the tokens that the limits leave for it."""
        setup, tokenizer = self._model.setup, self._model.contexts.template.tokenizer
        ids = context.tolist()
        if setup.vocab_size and (reason := beyond_embedding(ids, setup.vocab_size, tokenizer)):
            raise ValueError(f"the model call {reason}")
        if self._limit is None:
            if not 0 < len(context) <= setup.max_prompt_tokens:
                raise ValueError(
                    f"the first model call must have 1 to {setup.max_prompt_tokens} tokens. Shorten it, or "
                    "raise data.max_prompt_tokens"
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
        digest = hashlib.sha256(repr((self._task.seed, ids, stops, max_tokens)).encode()).digest()
        self._repeats[digest] += 1
        seed = (int.from_bytes(digest[:8]) >> 2) + self._repeats[digest]
        tokens, spent = min(room, max_tokens or room), setup.max_response_tokens - left
        all_stops, is_first = (*setup.stop, *stops), self._begun == 1
        return Ask(self._task.number, context, seed, tokens, all_stops, spent, is_first), room

    def _read(
        self, context_text: str, turn: Turn, seed: int, stops: tuple[str, ...], tools: Schemas
    ) -> Reply:
        contexts = self._model.contexts
        tokens, start = turn.tokens, len(turn.context)
        has_ended = turn.sampled[-1] in self._model.setup.stop_ids
        said = turn.sampled[:-1] if has_ended else turn.sampled
        # A template may end a past turn with another token than the sampled one, as gpt-oss's does.
        for ids in (said, turn.sampled) if has_ended else (said,):
            spelt = context_text + contexts.continuation(turn.context, ids)
            self._history.spellings.add(spelt, tokens[: start + len(ids)])
        text = contexts.continuation(turn.context, said)
        if ends := [text.index(each) for each in stops if each in text]:
            text = text[: min(ends)]
            while not text.startswith(kept := contexts.continuation(turn.context, said)):
                said = said[:-1]
            self._history.spellings.add(context_text + kept, tokens[: start + len(said)])
        sizes = len(turn.context), len(turn.sampled)
        try:
            message = self._model.format.parse(context_text, text, tools)
        except MalformedCall as error:
            self.counts["malformed_calls"] += 1
            self._history.malformed.add(text)
            return Reply({"role": "assistant", "content": text}, *sizes, malformed=str(error))
        for index, call in enumerate(message.get("tool_calls", ())):
            # Templates may print the id, so it follows from the seed. Mistral's wants nine characters.
            call.setdefault("id", hashlib.sha256(f"{seed} {index}".encode()).hexdigest()[:9])
        self.counts["tool_calls"] += len(message.get("tool_calls", ()))
        return Reply(message, *sizes)

    @property
    def turns(self) -> list[Turn]:
        return [call.turn for call in self._calls]

    def calls_in_order(self) -> list[Call]:
        """One task's calls keep their order. Those of several are sorted, so that no race shows."""
        if len(self._callers) <= 1 and not self._has_overlapped:
            return list(self._calls)

        def order(call: Call) -> tuple[int, int, list[int]]:
            return len(call.messages), len(call.turn.context), call.turn.tokens.tolist()

        return sorted(self._calls, key=order)

    def transcript(self, calls: Sequence[Call]) -> Transcript:
        """What rewards read of these calls, which are `calls_in_order()`."""

        def ids_after(call: Call, place: int) -> list[int]:
            text = self._history.after_reply(call.messages[:-1], place, call.variables)
            return self._model.contexts.encode_within(text)

        return transcript_of(calls, ids_after, self._model.setup.stop_ids)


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
