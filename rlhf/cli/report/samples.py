"""The best, the worst and the failed logged samples of some steps, cut into tokens."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from rlhf.cli.report.curves import Rows, finite
from rlhf.console import shortened
from rlhf.runs.files import by_step, read_lines

MAX_STEPS, FAILING_STEPS = 20, 5
EACH_END = 3  # of a step's ranking, and of each kind of failure
MAX_TOKENS, MAX_CHARACTERS, MAX_MESSAGES = 4096, 4000, 128  # beyond these, the middle is left out
MAX_IMAGES = 12  # of one sample
_TAG = re.compile(r"<image:([0-9a-f]{8})[0-9a-f]{56}>")

type Token = tuple[str, float | str | None]  # its text, and its advantage if it is trained on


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


def extremes(run: Path, metrics: Rows, tokenizer: Tokenizer | None) -> Iterator[dict[str, Any]]:
    """For evenly spaced steps, the first and the last among them, and for those with the most failures."""
    files = by_step(run / "samples", ".jsonl")
    steps = list(files)
    spaced = {steps[round(at * (len(steps) - 1) / (MAX_STEPS - 1))] for at in range(MAX_STEPS) if steps}
    failed = {row["step"]: row["reward/failed"] for row in metrics if row.get("reward/failed")}
    failing = sorted(failed.keys() & files, key=lambda step: (-failed[step], step))[:FAILING_STEPS]
    for step in sorted({*spaced, *failing}):
        if not (rows := read_lines(files[step])):
            continue
        jpegs = {x["hash"]: x["jpeg"] for row in rows for x in row.get("thumbnails", ()) if "jpeg" in x}
        by_failure: dict[str | None, list[dict[str, Any]]] = defaultdict(list)
        for row in rows:
            failure = row.get("failure") or ("unscored" if finite(row["reward"]) is None else None)
            by_failure[failure].append(row)
        ranked = sorted(by_failure.pop(None, []), key=lambda row: -row["reward"])
        half = (len(ranked) + 1) // 2
        columns = {"best": ranked[:half], "worst": ranked[half:][::-1], **by_failure}
        picked = {kind: own[:EACH_END] for kind, own in columns.items() if own}
        used = {each["hash"] for own in picked.values() for row in own for each in _images(row)}
        yield {
            "step": step,
            "logged": len(rows),
            "failed": {kind: len(own) for kind, own in by_failure.items()},
            "cards": {kind: [_shown(row, tokenizer) for row in own] for kind, own in picked.items()},
            "jpegs": {each: jpegs[each] for each in jpegs if each in used},
        }


def _images(row: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {name: x[name] for name in ("hash", "width", "height")}
        for x in row.get("thumbnails", ())[:MAX_IMAGES]
    ]


def _shown(row: dict[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    prompt, is_agents = row["prompt"], "after" in row
    tokenizer = None if row.get("masked") else tokenizer  # its ids spell a secret
    tokens: list[Token] = [(shortened(row["response"], MAX_CHARACTERS), None)]
    if is_agents and not any(row["mask"]):  # an episode that called no model has one token, as a filler
        tokens = []
    elif tokenizer and ("advantages" in row or is_agents):
        tokens = _tokens(row, tokenizer)
    if tokenizer and is_agents and row["prompt_ids"]:  # whose first call may hold more than the row's prompt
        prompt = tokenizer.decode(row["prompt_ids"], skip_special_tokens=False)
    shown: dict[str, Any] = {"prompt": shortened(prompt, MAX_CHARACTERS), "tokens": tokens}
    shown["error"] = shortened(row.get("error") or "", MAX_CHARACTERS)
    if is_agents:
        start = row.get("prompt_messages", 0)
        shown |= {"opening": _lines(row["messages"][:start]), "turns": _lines(row["messages"][start:])}
    shown |= {"images": images} if (images := _images(row)) else {}
    return shown | {"reward": finite(row["reward"]), "truncated": row["truncated"]}


def _tokens(row: dict[str, Any], tokenizer: Tokenizer) -> list[Token]:
    ids, tokens = row["response_ids"], list[Token]()
    advantages, mask = row.get("advantages", [0] * len(ids)), row.get("mask", [1] * len(ids))
    spans = dict(row.get("response_image_spans", ()))
    inner = {at for start, stop in spans.items() for at in range(start + 1, stop)}
    for at, (text, advantage, trained) in enumerate(
        zip(pieces(tokenizer, ids), advantages, mask, strict=True)
    ):
        if "after" in row and row["after"][at] != len(row["prompt_ids"]) + at - 1:
            tokens.append((f"\n[a branch after token {row['after'][at] + 1}]\n", None))
        rounded = "not finite" if finite(advantage) is None else float(f"{advantage:.3g}")
        if at not in inner:
            text = f"[an image of {spans[at] - at:,} tokens]" if at in spans else text
            tokens.append((text, rounded if trained else None))
    if (surplus := len(tokens) - MAX_TOKENS) > 0:
        tokens[MAX_TOKENS // 2 : -MAX_TOKENS // 2] = [(f"\n[{surplus:,} tokens left out]\n", None)]
    return tokens


def _lines(messages: list[dict[str, Any]]) -> list[tuple[str | None, str]]:
    """Each message's role and text. A line without a role marks a cut."""
    lines: list[tuple[str | None, str]] = [(each.get("role", "?"), _text_of(each)) for each in messages]
    if (surplus := len(lines) - MAX_MESSAGES) > 0:
        lines[MAX_MESSAGES // 2 : -MAX_MESSAGES // 2] = [(None, f"[{surplus:,} messages left out]")]
    return lines


def _text_of(message: dict[str, Any]) -> str:
    calls = [each.get("function", each) for each in message.get("tool_calls") or ()]
    parts = filter(None, [message.get("reasoning_content"), message.get("content"), *calls])
    texts = (each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in parts)
    return shortened(_TAG.sub(r"[image \1]", "\n".join(texts)), MAX_CHARACTERS)


def pieces(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """The text that each token adds. A character of several tokens comes with the last of them."""
    stream = DecodeStream(skip_special_tokens=False)
    texts = [stream.step(tokenizer, token) or "" for token in ids]
    if texts:  # a response may be cut off within a character
        texts[-1] += tokenizer.decode(ids, skip_special_tokens=False)[sum(map(len, texts)) :]
    return texts
