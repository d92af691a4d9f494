"""The samples that a run writes out, in a folder of bounded size."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlhf.console import printable
from rlhf.data.nested import each_text
from rlhf.data.prompts import Prompt
from rlhf.plugins.runner import Failure
from rlhf.rewards.contracts import Conversation
from rlhf.runs.files import by_step, json_line
from rlhf.secrets import redacted
from workers.batch import Batch

# the name in the file -> the batch's column
_PER_TOKEN = {"logprobs": "sampler_logprobs", "advantages": "advantages", "values": "values"}


def sample_rows(
    prompts: Sequence[Prompt],
    batch: Batch,
    tokenizer: Any,
    count: int,
    versions: Sequence[np.ndarray],
    failures: Sequence[Failure | None],
    conversations: Mapping[int, Conversation] = {},
) -> list[dict[str, Any]]:
    """The batch's first responses. `raw_reward` is their reward before normalisation and any KL penalty.

    `versions` has, for each response, those of its sampled tokens.
    """
    rows = []
    stop, prompt_ids = 0, batch.prompts()
    for index in range(min(count, len(batch))):
        start, stop = stop, stop + int(batch.response_lengths[index])
        prompt, ids = prompts[int(batch.group[index])], batch.response_ids[start:stop].tolist()
        reward = float(batch["raw_reward"][index])
        talk = conversations.get(index)
        rows.append(
            {
                "prompt": prompt.text,
                "response": tokenizer.decode(
                    talk.ids if talk else ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
                ),
                "row": printable(prompt.where),
                "prompt_ids": prompt_ids[int(batch.group[index])].tolist(),
                "response_ids": ids,
                "reward": None if math.isnan(reward) else reward,
                "truncated": bool(batch["truncated"][index]),
                **{name: batch[key][start:stop].tolist() for name, key in _PER_TOKEN.items() if key in batch},
                "versions": versions[index].tolist(),
            }
        )
        if failure := failures[index]:
            rows[-1] |= {"failure": "outage" if failure.outage else "code", "error": _writable(failure.text)}
        if talk:
            rows[-1]["response"] = redacted(rows[-1]["response"])  # it has the tools' results
            rows[-1]["messages"] = each_text(talk.messages, _writable)
            rows[-1]["prompt_messages"] = talk.prompt_messages
            whole = tokenizer.decode(rows[-1]["prompt_ids"] + ids, clean_up_tokenization_spaces=False)
            rows[-1] |= {"masked": True} if redacted(whole) != whole else {}  # so no reader shows the ids
            rows[-1] |= {"tool_rewards": talk.tool_rewards} if talk.tool_rewards else {}
            mask, in_tree = batch["sampled"][start:stop].numpy(), np.zeros(len(ids), int)
            in_tree[mask] = versions[index]
            rows[-1] |= {"mask": mask.astype(int).tolist(), "after": batch["after"][start:stop].tolist()}
            rows[-1]["versions"] = in_tree.tolist()
    return rows


def _writable(text: str) -> str:
    """Without secrets, and with half a character, which UTF-8 cannot hold, as its escape."""
    return redacted(text).encode(errors="backslashreplace").decode()


class SampleFolder:
    def __init__(self, folder: Path, cap_bytes: float) -> None:
        self._folder, self._cap_bytes = folder, cap_bytes
        self._files = deque((path, path.stat().st_size) for path in by_step(folder, ".jsonl").values())
        self._bytes = sum(size for _, size in self._files)

    def write(self, step: int, rows: list[dict[str, Any]]) -> None:
        if not rows:
            return
        self._folder.mkdir(exist_ok=True)
        path = self._folder / f"step_{step}.jsonl"
        size = path.write_bytes("".join(map(json_line, rows)).encode())
        self._files.append((path, size))
        self._bytes += size
        while self._bytes > self._cap_bytes and len(self._files) > 2:  # the first and the newest stay
            path, size = self._files[1]
            del self._files[1]
            path.unlink(missing_ok=True)
            self._bytes -= size
