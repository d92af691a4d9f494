"""What a reward's arguments are made from, besides the episodes themselves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from models.images import Image
from rlhf.chat.decoding import continuation, decode
from rlhf.chat.images import images_in, with_images_as, with_parts
from rlhf.chat.messages import Messages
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

    def images(self, episode: Episode) -> list[Image]:
        """Those of its messages, each once and in their order."""
        if episode.messages is not None:
            return list(episode.message_images)
        images = {each.hash: each for each in episode.prompt.message_images}
        return list(images_in(episode.prompt.messages or [], images))

    def with_parts(self, messages: Messages, episode: Episode) -> Messages:
        """The messages with lists of parts as their contents, if one has an image."""
        images = {each.hash: each for each in self.images(episode)}
        return with_parts(messages, images) if images_in(messages, images) else messages

    def with_pictures(
        self, arguments: Any, episodes: Sequence[Episode], picture: Callable[[bytes], Any]
    ) -> Any:
        """The arguments with `picture` of its bytes in the place of each image's record."""
        if not any(each.message_images or each.prompt.message_images for each in episodes):
            return arguments
        return with_images_as(arguments, lambda image: picture(image.read()))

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
