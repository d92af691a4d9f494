"""What a reward's arguments are made from, besides the episodes themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlhf.chat.decoding import continuation, decode
from rlhf.data.columns import find
from rlhf.episode import Episode


@dataclass(frozen=True)
class Context:
    tokenizer: Any
    step: int
    steps: int  # of the whole run
    include_prompt: bool = False  # the setting of that name
    has_environments: bool = False

    def column(self, episode: Episode, name: str, default: Any = None) -> Any:
        return find(episode.prompt.columns, name, default)

    def with_prompt(self, episode: Episode) -> str:
        """The prompt and the response, with special tokens."""
        return episode.prompt.text + added_text(self.tokenizer, episode, special=True)


def set_texts(tokenizer: Any, episodes: Sequence[Episode]) -> None:
    """Give each episode its `text`, unless that was written by hand."""
    texts = decode(tokenizer, [each.response_ids.tolist() for each in episodes], special=False)
    for episode, text in zip(episodes, texts, strict=True):
        episode.text = episode.text or text


def added_text(tokenizer: Any, episode: Episode, special: bool) -> str:
    """What the response adds to its prompt's text, with special tokens or without."""
    ids = episode.response_ids.tolist()
    if decode(tokenizer, [ids], special=False)[0] != episode.text:  # a written text may not survive its ids
        return episode.text
    return continuation(tokenizer, episode.prompt.ids, ids, special)
