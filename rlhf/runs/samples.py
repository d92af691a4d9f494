"""The samples that a run writes out."""

import math
from typing import Any

from rlhf.chat.decoding import decode
from rlhf.chat.plain import each_text
from rlhf.console import printable
from rlhf.runs.thumbnails import Thumbnails
from rlhf.secrets import redacted
from workers.batch import Batch

# the name in the file -> the batch's column
_PER_TOKEN = {"logprobs": "sampler_logprobs", "advantages": "advantages", "values": "values"}
_PER_TOKEN |= {"versions": "versions", "after": "after"}


def sample_rows(batch: Batch, tokenizer: Any, count: int) -> list[dict[str, Any]]:
    """The batch's first episodes. `raw_reward` is their reward before normalisation and any KL penalty."""
    rows, stop, prompts = [], 0, batch.prompts()
    thumbnails = Thumbnails()
    for index, episode in enumerate(batch.episodes[:count]):
        start, stop = stop, stop + int(batch.response_lengths[index])
        if episode is None or ("replayed" in batch and batch["replayed"][index]):  # not sampled in this step
            continue
        prompt_ids, ids = prompts[int(batch.group[index])].tolist(), batch.response_ids[start:stop].tolist()
        reward, is_agents = float(batch["raw_reward"][index]), episode.messages is not None
        row = {
            "prompt": episode.prompt.text,
            "response": decode(tokenizer, [list(episode.transcript) if is_agents else ids], special=False)[0],
            "row": printable(episode.prompt.where),
            "prompt_ids": prompt_ids,
            "response_ids": ids,
            "reward": None if math.isnan(reward) else reward,
            "truncated": bool(batch["truncated"][index]),
            **{name: batch[key][start:stop].tolist() for name, key in _PER_TOKEN.items() if key in batch},
        }
        if "token_rewards" in batch and (earned := batch["token_rewards"][start:stop]).any():
            row["token_rewards"] = earned.tolist()
        if images := dict.fromkeys([*(x.image for x in episode.images), *episode.message_images]):
            row["thumbnails"] = thumbnails.entries(images)
            row["response_image_spans"] = (
                [[x.start, x.stop] for x in batch.response_images[index]] if batch.response_images else []
            )
        if failure := episode.score and episode.score.failure:
            row |= {"failure": "outage" if failure.outage else "code", "error": _writable(failure.text)}
        if is_agents:
            row["response"] = redacted(row["response"])  # it has the tools' results
            row["messages"] = each_text(episode.messages, _writable)
            row["prompt_messages"] = episode.prompt_messages
            row["mask"] = batch["sampled"][start:stop].int().tolist()
            (whole,) = decode(tokenizer, [prompt_ids + ids], special=True)
            row |= {"masked": True} if redacted(whole) != whole else {}  # so no reader shows the ids
            row |= {"tool_rewards": episode.tool_rewards} if episode.tool_rewards else {}
        rows.append(row)
    return rows


def _writable(text: str) -> str:
    """Without secrets, and with half a character, which UTF-8 cannot hold, as its escape."""
    return redacted(text).encode(errors="backslashreplace").decode()
