"""Tokenised prompts, and their order."""

import hashlib
import json
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache, partial
from itertools import islice
from math import ceil
from typing import Any, Literal, Self

import numpy as np

from models.errors import UserError, naming
from models.files.vocabulary import beyond_embedding
from models.images import Image, ImageSpans, spans_within
from rlhf.chat.images import TAG, ImageRules
from rlhf.chat.messages import Content, Messages
from rlhf.chat.renderer import Renderer
from rlhf.chat.template import Text, Variables
from rlhf.config.data import DataSettings
from rlhf.data.columns import Row, find, folded, is_blank, listed, require, spelling
from rlhf.data.images import RowImages
from rlhf.data.mixing import interleaved, source_names
from rlhf.data.rendering import prompt_content, template_variables, with_system_turn
from rlhf.data.rows import rows_with_origins
from rlhf.data.spool import Spool

type Split = Literal["train", "val"]
type NewPrompt = Callable[..., Prompt]  # `Prompt`, with a row's `source`, `where` and `entry` filled in

_ANSWER_COLUMNS = ("reward_model.ground_truth", "answer")
_TOKENISED_AT_ONCE = 250_000  # characters


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    text: str  # as the model reads it, with one marker for all the tokens of an image
    source: str | None = None  # the row's data_source
    answer: Any = None
    messages: Messages | None = None  # what `text` was rendered from, for a conversation
    columns: Row | None = None  # the row without its prompt
    where: str = ""  # file and row
    variables: Variables | None = None  # what the row gave the chat template, such as `tools`
    entry: int = 0  # which entry of `data.train` or `data.val` it is from
    images: ImageSpans = ()  # in `ids`
    message_images: tuple[Image, ...] = ()  # all of the row's, which stand in `messages` as tags


class Prompts:
    """A data set. The rows lie in an unnamed temporary file, so that memory does not grow with the text."""

    def __init__(self, prompts: Iterable[Prompt | None], shuffle: bool = True) -> None:
        """A `None` stands for a row that was dropped."""
        self.dropped = 0
        self.columns: dict[str, None] = {}  # of any row, in order
        self.sources: dict[str | None, int] = {}  # the index of each data_source's first row
        self.unanswered: dict[str | None, str] = {}  # where each source first lacks an answer
        self.has_messages = False
        self.with_images = 0  # how many rows have any
        self._shuffle = shuffle
        self._spool, lengths, digest = Spool(), array("q"), hashlib.sha256()
        for prompt in prompts:
            if prompt is None:
                self.dropped += 1
                continue
            self._spool.append(vars(prompt), prompt.message_images)  # pickle is slower with the object
            lengths.append(len(prompt.ids))
            digest.update(array("i", prompt.ids))
            digest.update(_canonical(self._fingerprinted(prompt)).encode())
            if prompt.message_images:
                digest.update(repr([prompt.images, prompt.message_images]).encode())
                self.with_images += 1
            self.columns |= dict.fromkeys(prompt.columns or ())
            self.sources.setdefault(prompt.source, len(lengths) - 1)
            self.has_messages |= prompt.messages is not None
            if prompt.answer in (None, ""):
                self.unanswered.setdefault(prompt.source, prompt.where)
        self._spool.flush()
        self.lengths = np.asarray(lengths)
        self.fingerprint = digest.hexdigest()
        self._mix: list[tuple[float, Sequence[int]]] = [(1, range(len(self)))]  # each weight and its rows

    @classmethod
    def of(cls, prompts: Iterable[Prompt | None], settings: DataSettings, split: Split, limit: str) -> Self:
        """The data set of `data.train` or `data.val`. `limit` says in words what a dropped row exceeds."""
        try:
            rows = cls(prompts, settings.shuffle)
        except OSError as error:
            raise UserError(
                f"data.{split}: no room for the rows in {tempfile.gettempdir()} (TMPDIR): {error}"
            ) from None
        if not rows:
            raise UserError(f"data.{split}: all {rows.dropped} rows are too long for {limit}")
        if split == "train" and settings.chat_template_kwargs and not rows.has_messages:
            raise UserError("data.chat_template_kwargs has no effect on text rows without data.as_chat=true")
        if split == "train" and settings.weights:
            rows.mix(settings.weights)
        return rows

    @staticmethod
    def _fingerprinted(prompt: Prompt) -> list[Any]:
        """What tells a row from another with the same ids and images. Checkpoints hold its digest."""
        return [prompt.answer, prompt.columns]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Prompt:
        return Prompt(**self._spool[range(len(self))[index]])

    def __iter__(self) -> Iterator[Prompt]:
        return map(self.__getitem__, range(len(self)))

    def mix(self, weights: list[float] | dict[str, float]) -> None:
        """Give each entry, or each `data_source`, a share of the stream, and epochs of its own."""
        by_key = weights if isinstance(weights, dict) else dict(enumerate(weights))
        rows: dict[Any, array] = {key: array("q") for key in by_key}
        for index, prompt in enumerate(self):
            key = prompt.source if isinstance(weights, dict) else prompt.entry
            if key not in rows:
                raise UserError(f"data.weights has no weight for the source {key!r} ({prompt.where})")
            rows[key].append(index)
        for key in (key for key in rows if not rows[key]):
            raise UserError(
                f"data.weights[{key!r}] has no usable row. The sources are {listed(map(str, self.sources))}"
            )
        self._mix = list(zip(by_key.values(), rows.values(), strict=True))

    @property
    def period(self) -> int:
        """Any stretch of the stream that is so long holds every row."""
        total = sum(weight for weight, _ in self._mix)
        return len(self._mix) + max(ceil(2 * (len(rows) + 1) * total / weight) for weight, rows in self._mix)

    def take(self, cursor: int, count: int, seed: int) -> list[Prompt]:
        """Positions `cursor` to `cursor + count` of the endless stream of epochs."""
        weights, rows = zip(*self._mix, strict=True)
        prompts = []
        for source, position in islice(interleaved(weights, cursor), count):
            own = rows[source]
            epoch, at = divmod(position, len(own))
            prompts.append(self[own[_order(len(own), seed + source, epoch)[at] if self._shuffle else at]])
        return prompts


_canonical = json.JSONEncoder(sort_keys=True, default=str, skipkeys=True).encode


@lru_cache(maxsize=64)
def _order(rows: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises never to change RandomState's output, unlike Generator's; a resume depends on it.
    return np.random.RandomState(np.random.PCG64([seed, epoch])).permutation(rows)


def parsed_rows[Parsed](
    parse: Callable[[Row, RowImages, NewPrompt], Parsed],
    settings: DataSettings,
    split: Split,
    columns: Sequence[str],
    rules: ImageRules,
    quiet: bool = False,
    by_source: bool = False,
) -> Iterator[Parsed]:
    """What `parse` makes of each row of `data.train` or `data.val`, which should have one of `columns`."""
    key, entries = f"data.{split}", getattr(settings, split)
    names = source_names(entries) if by_source or settings.weights else []
    if split == "train" and isinstance(settings.weights, list) and len(settings.weights) != len(names):
        raise UserError(f"data.weights needs {len(names)} entries, one for each of data.train")
    rows = rows_with_origins(entries, key, *columns, quiet=quiet)
    for where, row, folder, entry in islice(rows, getattr(settings, f"max_{split}_rows")):
        with naming(f"{key}: {where}"):
            given = find(row, "data_source", None)
            source = ("" if given is None else str(given).strip()) or (names[entry] if names else None)
            new_prompt = partial(Prompt, source=source, where=where, entry=entry)
            yield parse(row, RowImages(row, folder, settings, rules), new_prompt)


def load_prompts(
    settings: DataSettings,
    split: Split,
    tokenizer: Any,
    room: int,
    now: datetime | None = None,
    quiet: bool = False,
    optional: bool = False,
    vocab_size: int | None = None,
    by_source: bool = False,
    images: ImageRules = ImageRules(),  # noqa: B008 (it is frozen)
) -> Prompts:
    """The tokenised prompts of `data.train` or `data.val`.

    `room` is the number of tokens that the model's context leaves for a prompt, and `now` the time that
    the chat template is told. `quiet` prints nothing about the files. If prompts are `optional`, a row
    without one gives an empty conversation. `vocab_size` is the number of tokens that the model embeds.
    `by_source`, like `data.weights`, names a row without a `data_source` after its file.
    """
    key, limit = f"data.{split}", settings.max_prompt_tokens or room
    if limit > room:
        raise UserError(
            f"data.max_prompt_tokens is {limit}, but the model's context leaves {room} tokens for a prompt. "
            "Lower it, or rollout.max_response_tokens"
        )
    renderer = Renderer(tokenizer, settings.chat_template_kwargs, now, processor=images.processor)
    _require_hidden_answer(settings)

    def fitted(prompt: Prompt) -> Prompt | None:
        length = len(prompt.ids)
        if not length and not optional:
            raise UserError(f"{key}: {prompt.where}: the prompt has no tokens")
        if vocab_size and (reason := beyond_embedding(prompt.ids, vocab_size, tokenizer)):
            raise UserError(f"{key}: {prompt.where}: the prompt {reason}")
        if length <= limit or (split == "val" and settings.overlong == "drop" and length <= room):
            return prompt
        if settings.overlong == "truncate":
            with naming(f"{key}: {prompt.where}"):
                return _truncated(prompt, limit, tokenizer)
        if settings.overlong == "drop" and split == "train":
            return None
        raise UserError(
            f"{key}: {prompt.where}: the prompt has {length} tokens, data.max_prompt_tokens allows {limit} "
            f"and the model's context leaves {room}. Shorten it, or set data.overlong=truncate"
        )

    parse = partial(_prompt, settings, renderer, optional)
    rows = parsed_rows(parse, settings, split, settings.template_columns()[:1], images, quiet, by_source)
    cure = "Raise data.max_prompt_tokens, lower rollout.max_response_tokens, or set data.overlong=truncate"
    return Prompts.of(map(fitted, _tokenised(rows, renderer)), settings, split, f"{limit} tokens. {cure}")


def _require_hidden_answer(settings: DataSettings) -> None:
    answers = [folded(name) for name in ([settings.answer_key] if settings.answer_key else _ANSWER_COLUMNS)]
    for name in settings.template_columns():
        if name != settings.prompt_key and folded(name) in answers:
            raise UserError(
                "data.prompt_template would show the model the answer. "
                f"Write {{{{{name}}}}} for the text {{{name}}}"
            )


def _prompt(
    settings: DataSettings, renderer: Renderer, optional: bool, row: Row, images: RowImages, new: NewPrompt
) -> Prompt:
    """The row's prompt. Unless it has images, `_tokenised` is yet to give it its ids."""
    is_absent = optional and not settings.prompt_template and is_blank(find(row, settings.prompt_key, None))
    if is_absent:
        content: Content = with_system_turn([], row, settings)
    else:
        content, _ = images.placed(prompt_content(row, settings, images))
    row, shown = images.row, tuple(images.images.values())
    variables = template_variables(row, content, settings, renderer.template)
    text = "" if is_absent else renderer.prompt(content, variables).text
    messages = None if isinstance(content, str) else content
    # A column called anything but `prompt` stays, since a TRL function may ask for it by name.
    prompt_key = folded(settings.prompt_key)
    columns = {name: row[name] for name in row if not folded(name) == prompt_key == "prompt"}
    answer = _answer(row, settings.answer_key)
    prompt = new([], text, answer=answer, messages=messages, columns=columns, variables=variables or None)
    if not shown:
        return prompt
    if (name := spelling(settings.prompt_key, tuple(columns))) and isinstance(columns[name], list):
        columns[name] = messages  # its parts may hold the images' bytes
    # Here, where an error can name the row, and so that few rows' bytes are held at once.
    ((ids, _, spans),) = renderer.encode([Text(text)], images.images)
    return replace(prompt, ids=ids, text=TAG.sub("", text), images=spans, message_images=shown)


def _answer(row: Row, column: str | None) -> Any:
    if column:
        return require(row, column, "data.answer_key")
    for name in _ANSWER_COLUMNS:
        if (value := find(row, name, None)) is not None:
            return value
    return None


def _tokenised(prompts: Iterator[Prompt], renderer: Renderer) -> Iterator[Prompt]:
    while chunk := _next_chunk(prompts):
        texts = [each for each in chunk if not each.message_images]
        encoded = renderer.encode([Text(each.text, is_plain=not each.messages) for each in texts])
        for prompt, tokens in zip(texts, encoded, strict=True):
            prompt.ids.extend(tokens.ids)
        yield from chunk


def _next_chunk(prompts: Iterator[Prompt]) -> list[Prompt]:
    chunk, size = [], 0
    while size < _TOKENISED_AT_ONCE and (prompt := next(prompts, None)):
        chunk.append(prompt)
        size += _TOKENISED_AT_ONCE if prompt.message_images else len(prompt.text)
    return chunk


def _truncated(prompt: Prompt, limit: int, tokenizer: Any) -> Prompt:
    # The end holds the question and the assistant's cue; models also rely on their start token.
    start = prompt.ids[:1] if prompt.ids[0] == tokenizer.bos_token_id and limit > 1 else []
    cut = len(prompt.ids) + len(start) - limit
    for span in prompt.images:
        if span.start <= cut <= span.stop:  # the whole image goes, with the marker that closes it
            cut = span.stop + 1
    if not (end := prompt.ids[cut:]):
        raise UserError(f"the prompt ends with an image of more than the {limit} tokens that it may have")
    images = spans_within(prompt.images, cut, to=len(start))
    inner = {at for span in prompt.images for at in range(span.start + 1, span.stop)}
    text = tokenizer.decode([token for at, token in enumerate(end, cut) if at not in inner])
    return replace(prompt, ids=start + end, text=text, images=images)
