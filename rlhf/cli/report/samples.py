"""The best and the worst logged samples of some steps, cut into tokens."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import isfinite
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from models.errors import UserError
from rlhf.runs.files import by_step

MAX_STEPS, MAX_MESSAGES = 20, 64
EACH_END = 3  # of a step's ranking
MAX_TOKENS, MAX_CHARACTERS = 4096, 4000  # beyond these, the middle of a response or a prompt is left out


def find_tokenizer(run: Path, model: str) -> Tokenizer | None:
    """The run's own copy, else that of `model.path` if it is on this machine. Nothing is downloaded."""
    files = [run / "model" / "tokenizer.json", *run.glob("checkpoints/step_*/description/tokenizer.json")]
    files.append(Path(model).expanduser() / "tokenizer.json")
    with suppress(ValueError):  # no hub id
        files.append(Path(str(try_to_load_from_cache(model, "tokenizer.json"))))
    for file in files:
        with suppress(Exception):  # the library's only kind; a live run may just have removed the file
            return Tokenizer.from_buffer(file.read_bytes())
    return None


def extremes(run: Path, tokenizer: Tokenizer | None) -> Iterator[dict[str, Any]]:
    """For evenly spaced steps, the first and the last among them."""
    files = list(by_step(run / "samples", ".jsonl").items())
    places = {round(index * (len(files) - 1) / (MAX_STEPS - 1)) for index in range(MAX_STEPS)}
    for step, file in (each for place, each in enumerate(files) if place in places):
        if not (rows := _read(file)):
            continue
        ranked = sorted((row for row in rows if row["reward"] is not None), key=lambda row: -row["reward"])
        count = min(EACH_END, (len(ranked) + 1) // 2)
        yield {
            "step": step,
            "logged": len(rows),
            "unscored": len(rows) - len(ranked),
            "best": [_shown(row, tokenizer) for row in ranked[:count]],
            "worst": [_shown(row, tokenizer) for row in ranked[count:][::-1][:count]],
        }


def _read(file: Path) -> list[dict[str, Any]]:
    """A live run may be writing the last line, or have removed the file."""
    try:
        return [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]]
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise UserError(f"{file} has a line that is not JSON ({error}); mend or delete the file") from None


def _shown(row: dict[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    prompt, is_agents = row["prompt"], "after" in row
    tokens: list[tuple[str, float | None]] = [(_shortened(row["response"]), None)]
    if tokenizer and ("advantages" in row or is_agents):
        tokens = _tokens(row, tokenizer)
    if tokenizer and is_agents:  # whose first call may hold more than the row's prompt
        prompt = tokenizer.decode(row["prompt_ids"], skip_special_tokens=False)
    shown = {"prompt": _shortened(prompt), "tokens": tokens}
    shown |= {"messages": list(map(_line_of, row["messages"][:MAX_MESSAGES]))} if is_agents else {}
    return shown | {"reward": row["reward"], "truncated": row["truncated"]}


def _tokens(row: dict[str, Any], tokenizer: Tokenizer) -> list[tuple[str, float | None]]:
    """Each token's text with its advantage, or with None where it is not trained on."""
    ids, tokens = row["response_ids"], list[tuple[str, float | None]]()
    advantages, mask = row.get("advantages", [0] * len(ids)), row.get("mask", [1] * len(ids))
    for at, (text, advantage, trained) in enumerate(
        zip(pieces(tokenizer, ids), advantages, mask, strict=True)
    ):
        if "after" in row and row["after"][at] != len(row["prompt_ids"]) + at - 1:
            tokens.append((f"\n[a branch after token {row['after'][at] + 1}]\n", None))
        tokens.append((text, float(f"{advantage:.3g}") if trained and isfinite(advantage) else None))
    if (surplus := len(tokens) - MAX_TOKENS) > 0:
        tokens[MAX_TOKENS // 2 : -MAX_TOKENS // 2] = [(f"\n[{surplus:,} tokens left out]\n", None)]
    return tokens


def _line_of(message: dict[str, Any]) -> tuple[str, str]:
    calls = [json.dumps(each["function"], ensure_ascii=False) for each in message.get("tool_calls", ())]
    parts = filter(None, [message.get("reasoning_content"), message["content"], *calls])
    return message["role"], _shortened("\n".join(parts))


def pieces(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """The text that each token adds. A character of several tokens comes with the last of them."""
    stream = DecodeStream(skip_special_tokens=False)
    texts = [stream.step(tokenizer, token) or "" for token in ids]
    if texts:  # a response may be cut off within a character
        texts[-1] += tokenizer.decode(ids, skip_special_tokens=False)[sum(map(len, texts)) :]
    return texts


def _shortened(text: str) -> str:
    half, surplus = MAX_CHARACTERS // 2, len(text) - MAX_CHARACTERS
    return text if surplus <= 0 else f"{text[:half]}\n[{surplus:,} characters left out]\n{text[-half:]}"
