"""Log-probs of tokens besides the sampled one.

Two kinds of per-token column, each (tokens, k), ask a language model for them. An id of -1 is no token.

NAME_top_ids   gives the output `logprobs_at_NAME_top_ids`, which has a gradient like `logprobs`
kept_ids       has the tokens that top-k and top-p had left the sampler. `logprobs` is then normalised over
               those, and `kept_mass` is the probability that the model gives them together
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from models.errors import UserError
from models.parallel.packing import Pack
from workers.batch import Batch, Columns


def top_id_columns(batch: Batch) -> Columns:
    columns = {name: ids for name, ids in batch.per_token.items() if name.endswith("top_ids")}
    for name, ids in columns.items():
        if ids.dim() != 2 or ids.is_floating_point():
            raise UserError(f"the column {name} must hold integers of the shape (tokens, k)")
    return columns


def with_candidates(pack: Pack, batch: Batch, top_k: int) -> Pack:
    """The pack, asking for the log-probs of its batch's columns of ids, and for the model's top k."""
    if not (columns := _asked(batch)):
        return replace(pack, top_k=top_k)
    candidates = torch.cat(list(columns.values()), 1)[pack.slots[: len(pack.targets)]]
    return replace(pack, candidates=candidates.long(), top_k=top_k)


def named(outputs: Mapping[str, Tensor], batch: Batch) -> Columns:
    """A model's outputs, with those for the pack's candidates under their own names."""
    outputs = dict(outputs)
    if (found := outputs.pop("candidate_logprobs", None)) is None:
        return outputs
    columns = _asked(batch)
    parts = dict(zip(columns, found.split([ids.shape[1] for ids in columns.values()], 1), strict=True))
    if (kept := parts.pop("kept_ids", None)) is not None:
        # The sampled token counts once, also where a tie has kept it beside the k that are listed.
        others = kept.where(batch["kept_ids"] != batch.response_ids[:, None], -torch.inf)
        log_mass = torch.cat([outputs["logprobs"][:, None], others], 1).logsumexp(1)
        outputs |= {"logprobs": outputs["logprobs"] - log_mass, "kept_mass": log_mass.exp()}
    return outputs | {f"logprobs_at_{name}": logprobs for name, logprobs in parts.items()}


def _asked(batch: Batch) -> Columns:
    return top_id_columns(batch) | ({"kept_ids": batch["kept_ids"]} if "kept_ids" in batch else {})
