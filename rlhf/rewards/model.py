"""The controller's half of a reward model: text to its ids, and its logits to a reward."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from models.errors import UserError
from models.families import unsupported
from models.files.source import load_tokenizer, locate, read_config
from models.files.vocabulary import beyond_embedding
from models.images import Image
from models.vision.reward import reward_processor
from rlhf.chat.images import without_tags
from rlhf.chat.messages import Message, joined, text_of
from rlhf.chat.plain import each_text
from rlhf.chat.renderer import Renderer
from rlhf.chat.template import Text
from rlhf.episode import Episode, Group, episodes_of
from rlhf.grade import Grade
from rlhf.plugins.runner import Failure
from rlhf.rewards.context import added_text
from workers.batch import Batch

if TYPE_CHECKING:  # `rlhf score` needs no Ray
    from workers.launch import Deployment

type Classify = Callable[[Batch], Tensor]  # to logits (responses, labels)


class RewardModel:
    def __init__(self, path: str, label: str | None) -> None:
        folder = locate(path, "reward.model", weights=False)
        config = read_config(folder, {}, "reward.model", whole=True)
        self._tokenizer = load_tokenizer(folder, "reward.model")
        self._renderer = Renderer(self._tokenizer, processor=(processor := reward_processor(folder, config)))
        text = config.get_text_config() if processor else config
        self._pad = None if unsupported(text) else text.pad_token_id
        kinds = config.architectures or []
        if kinds and not any(kind.endswith("ForSequenceClassification") for kind in kinds):
            raise UserError(f"reward.model: {path} is a {kinds[0]}, not a model for sequence classification")
        self._vocab_size = getattr(config.get_text_config(), "vocab_size", len(self._tokenizer))
        self._label = _label_index(config, label)
        declared = self._tokenizer.model_max_length
        self._limit = min(declared, getattr(text, "max_position_embeddings", None) or declared)

    def grade(
        self, groups: Sequence[Group], policy_tokenizer: Any, classify: Classify
    ) -> dict[Episode, Grade | Failure]:
        """Each episode's grade, or a `Failure` if its text cannot be rendered or is too long."""
        results: dict[Episode, Grade | Failure] = {}
        texts, inputs, spans = {}, {}, {}
        images: dict[str, Image] = {}
        for episode in (each for each in episodes_of(groups) if not each.is_final):
            try:
                texts[episode] = self._text(episode, policy_tokenizer)
                images |= {x.hash: x for x in (*episode.prompt.message_images, *episode.message_images)}
            except UserError as error:
                results[episode] = Failure(str(error))
        encoded = self._renderer.encode(list(texts.values()), images)
        for episode, (ids, _, own) in zip(texts, encoded, strict=True):
            if reason := beyond_embedding(ids, self._vocab_size, self._tokenizer):
                results[episode] = Failure(f"the input {reason}")
            elif 0 < len(ids) <= self._limit:
                inputs[episode], spans[episode] = without_padding(ids, self._pad), own
            else:
                results[episode] = Failure(
                    f"the input has {len(ids)} tokens, and the model takes 1 to {self._limit}"
                )
        if inputs:
            read = [kept for group in groups if (kept := [x for x in group.episodes if x in inputs])]
            sequences = [[inputs[x] for x in kept] for kept in read]
            places = [[spans[x] for x in kept] for kept in read]
            logits = classify(Batch.sharing_prefixes(sequences, images=places)).float()
            scores = logits[:, 0] if logits.shape[1] == 1 else logits.softmax(-1)[:, self._label]
            results.update(zip(inputs, map(Grade, scores.tolist()), strict=True))
        return results

    def _text(self, episode: Episode, policy_tokenizer: Any) -> Text:
        """Only the data can begin or end a turn. What the policy, a tool or an agent wrote is plain text."""
        renderer, of_data = self._renderer, episode.prompt.messages or []
        if episode.messages is not None:
            messages = [x if x in of_data else self._guarded(x) for x in episode.messages]
        else:
            is_begun = not of_data or of_data[-1]["role"] == "assistant"
            text = added_text(policy_tokenizer, episode, special=False) if is_begun else episode.text
            reply = renderer.guard.reply(text_of(text))
            if not of_data:
                return renderer.scored(episode.prompt.text, reply)
            messages = joined(of_data, reply)
        if (episode.message_images or episode.prompt.message_images) and not renderer.processor:
            renderer.template.warn_once("reward.model reads only text, and so does not see the images")
            messages = without_tags(messages)
        if not self._tokenizer.chat_template:
            return renderer.scored("\n\n".join(message["content"] for message in messages), "")
        return renderer.scored(messages, [], episode.prompt.variables or {})

    def _guarded(self, message: Message) -> Message:
        guard = self._renderer.guard
        return each_text(message, guard.reply if message["role"] in ("assistant", "system") else guard.text)


def logits_of(workers: "Deployment", sequences: Batch) -> Tensor:
    """The `Classify` of the reward model that the trainers hold."""
    outputs = workers.trainers.forward("reward", sequences).result()
    return outputs["logits"] if "logits" in outputs else outputs["scores"][:, None]


def without_padding(ids: list[int], pad: int | None) -> list[int]:
    """transformers scores a sequence at its last token that is not the pad id, and our head at its last."""
    return ids[: next((stop for stop in range(len(ids), 0, -1) if ids[stop - 1] != pad), 1)]


def _label_index(config: Any, label: str | None) -> int:
    labels = [str(config.id2label[index]) for index in range(config.num_labels)]
    if label is None:
        return len(labels) - 1
    if len(labels) == 1:
        raise UserError("reward.model_label has no effect: the model has one output, which is the reward")
    for names in labels, [name.lower() for name in labels], list(map(str, range(len(labels)))):
        if label in names:
            return names.index(label)
    raise UserError(f"reward.model_label: the model has no label {label!r}. It has: {', '.join(labels)}")
