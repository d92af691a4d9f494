"""The losses of SFT, reward modelling and DPO. Each gives what the workers need for one update's batch."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor
from torch.nn.functional import logsigmoid

from workers.batch import Batch, Columns, Loss


def sft_loss(batch: Batch) -> tuple[Batch, Loss]:
    """Cross-entropy, averaged over the tokens of `mask`."""
    tokens = max(int(batch["mask"].count_nonzero()), 1)
    return batch.bare("mask"), partial(_sft, tokens=tokens)


def reward_model_loss(batch: Batch) -> tuple[Batch, Loss]:
    """Bradley-Terry, averaged over pairs of a chosen response and then a rejected one."""
    return batch.bare(), partial(_reward_model, pairs=len(batch) // 2)


def dpo_loss(batch: Batch, beta: float) -> tuple[Batch, Loss]:
    """DPO on such pairs, against `ref_logprobs`, over the tokens of `mask` if there is one."""
    return batch.bare("ref_logprobs", "mask"), partial(_dpo, beta=beta, pairs=len(batch) // 2)


def _sft(outputs: Mapping[str, Tensor], batch: Batch, tokens: int) -> tuple[Tensor, Columns]:
    loss = -outputs["logprobs"].where(batch["mask"], 0).sum() / tokens
    return loss, {"sft/loss": loss.detach()}


def _reward_model(outputs: Mapping[str, Tensor], batch: Batch, pairs: int) -> tuple[Tensor, Columns]:
    return _bradley_terry("rm", outputs["scores"], pairs)


def _dpo(outputs: Mapping[str, Tensor], batch: Batch, beta: float, pairs: int) -> tuple[Tensor, Columns]:
    # Subtracting before summing keeps the digits that two long sums would lose.
    log_ratio = outputs["logprobs"] - batch["ref_logprobs"]
    if "mask" in batch:
        log_ratio = log_ratio.where(batch["mask"], 0)
    return _bradley_terry("dpo", beta * batch.sum_responses(log_ratio), pairs)


def _bradley_terry(stage: str, rewards: Tensor, pairs: int) -> tuple[Tensor, Columns]:
    chosen, rejected = rewards[::2], rewards[1::2]
    losses = -logsigmoid(chosen - rejected)
    measures = {"loss": losses, "accuracy": chosen > rejected, "margin": chosen - rejected, "chosen": chosen}
    metrics = {f"{stage}/{name}": measure.detach().sum() / pairs for name, measure in measures.items()}
    return losses.sum() / pairs, metrics
