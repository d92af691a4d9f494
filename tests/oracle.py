"""What transformers computes, one whole sequence at a time: the independent side of the equality tests."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification
from transformers.core_model_loading import revert_weight_conversion

from models.families import experts_of
from models.files.language_model import is_multimodal, language_config
from models.files.source import read_config
from tests.tiny import VOCAB, as_kimi_publishes
from workers.batch import Batch
from workers.spec import Role


def role_of(folder, head="language", optimizer=None):
    return Role("model.path", str(folder), folder, read_config(folder, {}, "model.path"), head, optimizer)


def load(folder, head="language"):
    kind = AutoModelForCausalLM if head == "language" else AutoModelForSequenceClassification
    kind = AutoModelForImageTextToText if is_multimodal(Path(folder)) else kind
    return kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    ).eval()


def random_batch(group=(0, 1, 0, 2, 0, 3, 3), seed=0, vocab=VOCAB):
    """Groups of several sizes, interleaved, with a random weight for every output."""
    generator = torch.Generator().manual_seed(seed)

    def ids(longest):
        length = int(torch.randint(1, longest, (), generator=generator))
        return torch.randint(vocab, (length,), generator=generator).tolist()

    batch = Batch.of([ids(14) for _ in range(max(group) + 1)], [ids(9) for _ in group], group)
    tokens = torch.randn(len(batch.response_ids), 2, generator=generator) / len(batch.response_ids)
    responses = torch.randn(len(batch), generator=generator) / len(batch)
    return batch.with_per_token(first=tokens[:, 0], second=tokens[:, 1]).with_per_response(third=responses)


def weighted_sum(outputs, batch):
    """A loss that sends a different gradient into every output."""
    weights = {"logprobs": "first", "entropy": "second", "values": "first", "scores": "third"}
    loss = sum((output * batch[weights[name]]).sum() for name, output in outputs.items())
    return loss, {"loss": loss}


def outputs(model, batch, temperature=1.0):
    columns = {}
    prompts = batch.prompts()
    for prompt, response in zip(batch.group.tolist(), batch.split(batch.response_ids), strict=True):
        ids, before = torch.cat([prompts[prompt], response]).long()[None], len(prompts[prompt]) - 1
        if hasattr(model, "score"):
            values = model.score(model.base_model(ids).last_hidden_state)[0, before:, 0]
            row = {"values": values[:-1], "scores": values[-1:]}
        else:
            prefix = {"token_type_ids": (torch.arange(ids.shape[1]) <= before).long()[None]}  # HRM's
            logits = model(ids, **prefix if getattr(model.config, "prefix_lm", False) else {}).logits
            logits = logits[0, -len(response) - 1 : -1]  # a soft prompt's come first
            distribution = torch.distributions.Categorical(logits=logits / temperature)
            row = {"logprobs": distribution.log_prob(response), "entropy": distribution.entropy()}
        for name, column in row.items():
            columns.setdefault(name, []).append(column)
    return {name: torch.cat(parts) for name, parts in columns.items()}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    found = {name.replace(".language_model.", "."): each.grad for name, each in model.named_parameters()}
    if model.config.model_type == "gpt_neox" and not hasattr(model, "peft_config"):  # renamed on loading
        found = {name.replace("lm_head", "embed_out"): each for name, each in found.items()}
    if hasattr(model, "peft_config"):
        return found
    if experts := experts_of(language_config(model.config)):
        found |= {name: 0 * bias for name, bias in model.named_buffers() if "correction_bias" in name}
    if model.config.model_type in ("kimi_linear", "nemotron_h"):
        return as_kimi_publishes(revert_weight_conversion(model, found))
    return as_stored(found, experts.block == "block_sparse_moe") if experts else found


def as_stored(tensors, mixtral=False):
    """transformers 5 fuses a layer's experts in memory. Files have a tensor for each."""
    stored = {}
    for name, tensor in tensors.items():
        block, _, fused = name.partition(".experts.")
        for expert, weight in enumerate(tensor if fused else []):
            parts = fused.removesuffix("_proj").split("_")
            for part, rows in zip(parts, weight.chunk(len(parts)), strict=True):
                own = {"gate": "w1", "up": "w3", "down": "w2"}[part] if mixtral else f"{part}_proj"
                stored[f"{block}.experts.{expert}.{own}.weight"] = rows
        stored |= {} if fused else {name: tensor}
    return {name.replace(".mlp.", ".block_sparse_moe.") if mixtral else name: x for name, x in stored.items()}


def assert_close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
