"""`rlhf score`: grade saved or handwritten responses on this terminal, where `breakpoint()` works."""

from collections import defaultdict
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from models.errors import RunError, UserError, naming
from models.families import is_quantised
from models.files.source import load_tokenizer, locate, read_config
from rlhf import console
from rlhf.chat.images import TAG, ImageRules, images_in
from rlhf.cli.stored import run_holding
from rlhf.config.agent import AgentSettings
from rlhf.config.schemas import ScoreConfig
from rlhf.data.columns import Row, find, require
from rlhf.data.images import rules_of
from rlhf.data.prompts import Prompt, Prompts, load_prompts
from rlhf.data.rows import read_rows
from rlhf.episode import Episode
from rlhf.rewards.model import Classify
from rlhf.rewards.scoring import Rewards, groups_of
from rlhf.rewards.summary import failures_of, reward_metrics, show_scores
from rlhf.roles.vision import open_vision
from rlhf.runs.checkpoints import newest_of
from rlhf.sandbox.plugins import sandbox_defaults
from workers.batch import Batch
from workers.spec import Role

_ANY_LENGTH = 2**31


def score(file: str, config: ScoreConfig) -> None:
    rows = list(read_rows(file, "FILE", "response", quiet=True))
    if checkpoint := newest_of(run_holding(file)):
        checkpoint.pin_models()
    tokenizer, images = _tokenizer_and_image_rules(config)
    texts = [_response(where, row) for where, row in rows]
    now = checkpoint.started if checkpoint else datetime.now()
    read = partial(load_prompts, tokenizer=tokenizer, room=_ANY_LENGTH, now=now, quiet=True, images=images)
    if config.data.train or config.data.val:
        read = partial(read, config.data, by_source=bool(config.reward.sources))
        data = [read(split) for split in ("train", "val") if getattr(config.data, split)]
        prompts = _looked_up(rows, data)
    else:
        every_row = {"train": file, "weights": None, "max_train_rows": None}
        if config.data.overlong == "drop":
            every_row["max_prompt_tokens"] = None
        data = [read(config.data.model_copy(update=every_row), "train")]
        prompts = list(data[0])

    episodes = [
        _episode(prompt, row, text, tokenizer)
        for prompt, (_, row), text in zip(prompts, rows, texts, strict=True)
    ]
    # Responses to one prompt reach a batched function together, as they do in training.
    groups = groups_of(
        episodes, [repr((each.text, each.answer, _others(each), each.message_images)) for each in prompts]
    )
    rewards = Rewards(config.model_copy(update={"agent": AgentSettings()}), data, tokenizer)  # none plays
    with sandbox_defaults(config.sandbox), rewards.running(debug=True):
        rewards.score(groups, _classifier(config.reward.model))
    show_scores([where for where, _ in rows], episodes)
    console.say("  ".join(f"{name} {value:.4g}" for name, value in reward_metrics(episodes).items()), "bold")
    if len(failures_of(episodes)) == len(episodes):
        raise RunError("no response could be scored")


def _tokenizer_and_image_rules(config: ScoreConfig) -> tuple[Any, ImageRules]:
    """With a model, a prompt's text is as in training. Without one, any image is taken."""
    if config.model.path:
        folder = locate(config.model.path, "model.path", weights=False)
        return load_tokenizer(folder, "model.path"), rules_of(config.data, open_vision(folder, config.model))
    if config.reward.length_penalty:
        raise UserError("reward.length_penalty counts tokens, so it needs model.path for the tokenizer")
    console.say("Without model.path a token is a byte, and a conversation is its messages on lines.", "dim")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for message in messages %}{{ message['content'] + '\n' }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
    return tokenizer, replace(rules_of(config.data, None), needs_processor=False)


def _response(where: str, row: Row) -> str:
    with naming(f"FILE: {where}"):
        response = require(row, "response", "the text to grade")
    if not isinstance(response, str):
        raise UserError(f"FILE: {where}: the response must be text, not {response!r:.60}")
    return response


def _episode(prompt: Prompt, row: Row, text: str, tokenizer: Any) -> Episode:
    ids, truncated = np.array(_ids(row, text, tokenizer), np.int32), str(find(row, "truncated", "")).lower()
    episode = Episode(prompt, has_ended=True, ids=ids, truncated=truncated == "true", text=text)
    if isinstance(row.get("messages"), list) and isinstance(row.get("prompt_messages"), int):  # an agent's
        episode.messages, episode.prompt_messages = row["messages"], row["prompt_messages"]
        episode.transcript, episode.tool_rewards = ids.tolist(), row.get("tool_rewards") or []
        episode.message_images = images_in(
            episode.messages, {each.hash: each for each in prompt.message_images}
        )
        if len(row.get("thumbnails") or ()) > len(episode.message_images):
            console.warn(
                f"{prompt.where}: the images from this episode's tools were not saved, so no reward sees them"
            )
    return episode


def _ids(row: Row, text: str, tokenizer: Any) -> list[int]:
    """The saved ids, unless someone has edited the text beside them."""
    saved = row.get("response_ids")
    if isinstance(saved, list) and all(isinstance(each, int) and 0 <= each < 2**31 for each in saved):
        decoded = tokenizer.decode(saved, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        if decoded == text:
            return saved
    return tokenizer.encode(text, add_special_tokens=False)


def _others(prompt: Prompt) -> Row:
    return {name: value for name, value in (prompt.columns or {}).items() if name.lower() != "response"}


def _looked_up(rows: list[tuple[str, Row]], data: list[Prompts]) -> list[Prompt]:
    """The data's row for each response, which has its answer and its other columns."""
    wanted = {str(find(row, "prompt", "")) for _, row in rows}
    found = defaultdict(list)
    for prompt in (each for prompts in data for each in prompts):
        asked = [
            TAG.sub("", message["content"]) for message in prompt.messages or () if message["role"] == "user"
        ]
        for text in {prompt.text, *asked[-1:]} & wanted:
            found[text].append(prompt)
    prompts = []
    for where, row in rows:
        matches = found[str(find(row, "prompt", ""))]
        matches = [each for each in matches if each.where == row.get("row")] or matches
        if not matches:
            raise UserError(
                f"FILE: {where}: its prompt is not in data.train or data.val. If the file has the answers "
                "itself, set those keys to null"
            )
        if any(
            (x.answer, x.message_images) != (matches[0].answer, matches[0].message_images) for x in matches
        ):
            raise UserError(
                f"FILE: {where}: the data has this prompt with several answers or images: {matches[0].where}"
            )
        prompts.append(matches[0])
    return prompts


def _classifier(path: str | None) -> Classify | None:
    if path is None:
        return None
    folder = locate(path, "reward.model")
    role = Role(
        "reward.model", path, folder, read_config(folder, {}, "reward.model", whole=True), "classifier"
    )
    if is_quantised(role.config):
        raise UserError(
            "reward.model: only the workers load GPTQ weights; use rlhf eval, or unquantised ones"
        )
    from workers.training.classifier import Classifier  # it brings Megatron, which is slow to import

    model = Classifier(
        role, torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.float32, 2048
    )

    def classify(batch: Batch) -> Tensor:
        if batch.images:
            raise UserError("reward.model: only the workers show it images; use rlhf eval")
        return (model.forward(batch) or batch)["logits"]

    return classify
