"""`rollout.speculate`: vLLM's speculative decoding, from n-grams or from a frozen draft head."""

import json
from pathlib import Path
from typing import Any

from models.errors import UserError
from workers.settings import RolloutSettings

_NGRAMS = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 5}


def speculative_config(settings: RolloutSettings, hidden_size: int) -> dict[str, Any] | None:
    """vLLM's argument of that name. `hidden_size` is the policy's."""
    if settings.speculate is None:
        return None
    tokens = {"num_speculative_tokens": settings.draft_tokens}
    if settings.speculate == "ngram":
        return _NGRAMS | tokens
    folder = Path(settings.speculate).expanduser().absolute()
    try:
        text = (folder / "config.json").read_text("utf-8-sig")
        config = dict(json.loads(text))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"rollout.speculate is neither ngram nor a draft head's folder: {error}") from None
    if (width := config.get("target_hidden_size") or config.get("hidden_size", hidden_size)) != hidden_size:
        raise UserError(f"rollout.speculate: the head is {width} wide, and the model {hidden_size}")
    if not any(file.suffix in (".safetensors", ".bin", ".pt") for file in folder.iterdir()):
        raise UserError(f"rollout.speculate: {folder} holds no weights")
    if "medusa" in text.lower():
        heads = config.get("num_heads") or config.get("medusa_num_heads") or settings.draft_tokens
        if heads < settings.draft_tokens:
            raise UserError(f"rollout.speculate has {heads} Medusa heads; lower rollout.draft_tokens to that")
        return tokens | {"method": "medusa", "model": str(folder)}
    if "eagle" not in text.lower() and config.get("num_hidden_layers") != 1:
        raise UserError(f"rollout.speculate: {folder} holds neither a Medusa nor an EAGLE head")
    method = "eagle3" if "draft_vocab_size" in config else "eagle"
    return tokens | {"method": method, "model": str(folder)}
