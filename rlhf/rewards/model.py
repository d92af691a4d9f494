"""The controller's half of a reward model: text to its ids, and its logits to a reward."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from models.errors import UserError
from models.families import unsupported
from models.files.source import beyond_embedding, load_tokenizer, locate, read_config
from rlhf.chat.control_tokens import breaker, control_tokens, drop_breaks
from rlhf.chat.messages import Message
from rlhf.chat.template import ChatTemplate
from rlhf.data.nested import each_text
from rlhf.data.prompts import encode
from rlhf.plugins.runner import Failure
from rlhf.rewards.contracts import Grade, Sample
from workers.batch import Batch

type Classify = Callable[[Batch], Tensor]  # to logits (responses, labels)


class RewardModel:
    def __init__(self, path: str, label: str | None) -> None:
        folder = locate(path, "reward.model", weights=False)
        config = read_config(folder, {}, "reward.model", whole=True)
        self._tokenizer = load_tokenizer(folder, "reward.model")
        self._template = ChatTemplate(self._tokenizer, {})
        self._as_input = breaker(control_tokens(self._template))
        self._as_reply = breaker(_turn_markers(self._template))
        if self._tokenizer.is_fast:
            drop_breaks(self._tokenizer.backend_tokenizer)
        self._pad = None if unsupported(config) else config.pad_token_id
        kinds = config.architectures or []
        if kinds and not any(kind.endswith("ForSequenceClassification") for kind in kinds):
            raise UserError(f"reward.model: {path} is a {kinds[0]}, not a model for sequence classification")
        self._vocab_size = getattr(config.get_text_config(), "vocab_size", len(self._tokenizer))
        self._label = _label_index(config, label)
        declared = self._tokenizer.model_max_length
        self._limit = min(declared, getattr(config, "max_position_embeddings", None) or declared)

    def grade(
        self, samples: Sequence[Sample], group: Sequence[int], classify: Classify
    ) -> list[Grade | Failure]:
        """Each sample's reward, or a `Failure` if its text cannot be rendered or is too long."""
        results: dict[int, Grade | Failure] = {}
        texts, plain = {}, []
        for row, sample in enumerate(samples):
            if sample.conversation and sample.conversation.is_final:
                results[row] = None, {}
                continue
            templated = bool(
                (sample.conversation or sample.prompt.messages) and self._tokenizer.chat_template
            )
            try:
                texts[row] = self._text(sample, templated).encode(errors="replace").decode()  # surrogates
                plain.append(not templated)
            except UserError as error:
                results[row] = Failure(str(error))
        groups: dict[int, dict[int, list[int]]] = defaultdict(dict)
        for row, ids in zip(texts, encode(list(texts.values()), plain, self._tokenizer), strict=True):
            if reason := beyond_embedding(ids, self._vocab_size, self._tokenizer):
                results[row] = Failure(f"the input {reason}")
            elif 0 < len(ids) <= self._limit:
                groups[group[row]][row] = without_padding(ids, self._pad)
            else:
                results[row] = Failure(
                    f"the input has {len(ids)} tokens, and the model takes 1 to {self._limit}"
                )
        if groups:
            logits = classify(
                Batch.sharing_prefixes([list(each.values()) for each in groups.values()])
            ).float()
            scores = logits[:, 0] if logits.shape[1] == 1 else logits.softmax(-1)[:, self._label]
            rows = [row for each in groups.values() for row in each]
            results |= {row: (score, {}) for row, score in zip(rows, scores.tolist(), strict=True)}
        return [results[row] for row in range(len(samples))]

    def _text(self, sample: Sample, templated: bool) -> str:
        """Only the data can begin or end a turn. What the policy, a tool or an agent wrote is plain text."""
        if sample.conversation:
            of_data = sample.prompt.messages or []
            messages = [x if x in of_data else self._guarded(x) for x in sample.conversation.messages]
        elif not sample.prompt.messages:
            return sample.prompt.text + self._as_reply(sample.continuation(False))
        elif (last := sample.prompt.messages[-1])["role"] == "assistant":  # the prompt began the reply
            messages = [
                *sample.prompt.messages[:-1],
                last | {"content": last["content"] + self._as_reply(sample.continuation(False))},
            ]
        else:
            messages = [
                *sample.prompt.messages,
                {"role": "assistant", "content": self._as_reply(sample.text)},
            ]
        if templated:
            return self._template.render(messages, sample.prompt.variables or {})
        return "\n\n".join(message["content"] for message in messages)

    def _guarded(self, message: Message) -> Message:
        is_own = message["role"] in ("assistant", "system")  # which may use tags such as `</think>`
        return each_text(message, self._as_reply if is_own else self._as_input)


def _turn_markers(template: ChatTemplate) -> list[str]:
    """The special tokens, and any other control tokens that stand between plain turns, as DeepSeek's do."""
    dialogue = ""
    with suppress(UserError):  # it has no template, or one that wants other turns
        dialogue = template.render([{"role": x, "content": "?"} for x in ("user", "assistant", "user")], {})
    special = {each.content for each in template.tokenizer.added_tokens_decoder.values() if each.special}
    return [token for token in control_tokens(template) if token in special or token in dialogue]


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
