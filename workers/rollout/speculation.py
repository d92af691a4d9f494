"""`rollout.speculate`: vLLM's speculative decoding, from n-grams or from a frozen head."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from models.errors import UserError
from models.files.untrained import prediction_head
from models.files.weights import has_weights
from workers.settings import RolloutSettings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# By model_type: the ported families whose multi-token prediction head vLLM 0.26 has.
WITH_PREDICTION_HEAD = (
    *("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"),
    *("nemotron_h", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
)
_NGRAMS = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 5}


def speculative_config(
    settings: RolloutSettings, policy: "PreTrainedConfig", files: Path | None
) -> dict[str, Any] | None:
    """vLLM's argument of that name. `files` is the policy's folder."""
    if settings.speculate is None:
        return None
    tokens = {"num_speculative_tokens": settings.draft_tokens}
    if settings.speculate == "ngram":
        return _NGRAMS | tokens
    if settings.speculate == "mtp":
        assert files
        _require_prediction_head(policy, files)
        return tokens | {"method": "mtp"}
    hidden_size, folder = policy.hidden_size, Path(settings.speculate).expanduser().absolute()
    try:
        text = (folder / "config.json").read_text("utf-8-sig")
        config = dict(json.loads(text))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"rollout.speculate is neither ngram, mtp nor a draft head's folder: {error}"
        ) from None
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


def _require_prediction_head(policy: "PreTrainedConfig", folder: Path) -> None:
    if policy.model_type not in WITH_PREDICTION_HEAD:
        raise UserError(
            f"rollout.speculate=mtp is not supported for model_type {policy.model_type!r}, "
            f"only for {', '.join(WITH_PREDICTION_HEAD)}"
        )
    if has_weights(folder) and not prediction_head(policy, folder):
        raise UserError(f"rollout.speculate=mtp: the weights in {folder} have no multi-token prediction head")
