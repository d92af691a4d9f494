"""Whether samples have a model's distribution, and a model with draft heads that often guess right."""

import json
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from tests import oracle
from tests.tiny import VOCAB, tiny_tokenizer, write_tiny_model
from tests.updates import generate
from workers.settings import RolloutSettings
from workers.spec import Sampling

TEMPERATURE, PROMPT = 0.7, [9, 8, 9, 8, 7, 7, 7]
SAMPLING = Sampling(samples=128, max_tokens=16, stop_ids=(), temperature=TEMPERATURE)
WIDTH = 48


@torch.no_grad()
def _distributions(folder, batch):
    """Of one prompt's equally long samples: the ids from its last on, and transformers' log-probs."""
    (prompt,) = batch.prompts()
    ids = torch.cat([prompt.expand(len(batch), -1), batch.response_ids.view(len(batch), -1)], 1).long()
    logits = oracle.load(folder)(ids).logits[:, len(prompt) - 1 : -1]
    return ids[:, len(prompt) - 1 :], (logits / TEMPERATURE).log_softmax(2)


def surprise(folder, batch):
    """By how many standard deviations the samples, all equally long, miss what transformers expects of them.

    It is the larger for two sums: of the tokens' log-probs, and of how often a token repeats the one before.
    """
    ids, logprobs = _distributions(folder, batch)
    repeats = torch.nn.functional.one_hot(ids[:, :-1], VOCAB).float()
    scores = []
    for measure in logprobs, repeats:
        centred = measure - (logprobs.exp() * measure).sum(2, keepdim=True)
        found = centred.gather(2, ids[:, 1:, None]).sum()
        scores.append(abs(found / (logprobs.exp() * centred.square()).sum().sqrt()).item())
    return max(scores)


def write_sticky_model(folder, seed, **family):
    """Its layers add little to the embedding, which is its head too. So a token mostly repeats."""
    write_tiny_model(folder, seed=seed, tie_word_embeddings=not family, **family)
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        weight.mul_(0.55 if "embed" in name else 0.03 if "o_proj" in name or "down_proj" in name else 1)
    if family:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def add_prediction_head(folder):
    """One more layer, as DeepSeek and GLM store it. It proposes that a token repeats."""
    weights, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    depth = config["num_hidden_layers"]
    head = {
        name.split(".", 3)[3]: each * (1e-3 if "o_proj" in name or "down_proj" in name else 1)
        for name, each in weights.items()
        if f"layers.{depth - 1}." in name or ".indexer." in name  # which GLM's last layer may only borrow
    }
    head |= {f"{name}.weight": torch.ones(WIDTH) for name in ("enorm", "hnorm", "shared_head.norm")}
    head["eh_proj.weight"] = torch.eye(WIDTH, 2 * WIDTH)
    weights |= {f"model.layers.{depth}.{name}": each for name, each in head.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    return folder


def write_draft_heads(folder, model):
    """The folders of a Medusa and an EAGLE head. Both propose that the last token repeats."""
    weights, config = load_file(model / "model.safetensors"), json.loads((model / "config.json").read_text())
    medusa = {f"blocks.{head}.layers.0.weight": torch.zeros(WIDTH, WIDTH) for head in range(3)}
    medusa |= {f"lm_heads.{head}.weight": weights["model.embed_tokens.weight"].clone() for head in range(3)}
    eagle = {name.removeprefix("model."): 0 * each for name, each in weights.items() if "layers.0." in name}
    del eagle["layers.0.input_layernorm.weight"]
    eagle["fc.weight"] = torch.eye(WIDTH, 2 * WIDTH)
    sizes = {"hidden_size": WIDTH, "vocab_size": config["vocab_size"], "num_hidden_layers": 1}
    heads = {
        "medusa": (
            medusa,
            sizes | {"model_type": "medusa", "architectures": ["MedusaModel"], "num_heads": 3},
        ),
        "eagle": (eagle, config | sizes | {"tie_word_embeddings": False}),
    }
    for name, (tensors, description) in heads.items():
        (folder / name).mkdir()
        save_file(tensors, folder / name / "model.safetensors")
        (folder / name / "config.json").write_text(json.dumps(description))
    return {name: str(folder / name) for name in heads}


def through_one_buffer(folder):
    """A bucket for each tensor, which is valid until the next, as the trainer's are."""
    buffer = torch.empty(2**14, device="cuda" if torch.cuda.is_available() else "cpu")
    for name, tensor in load_file(folder / "model.safetensors").items():
        yield {name: buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)}


def after_each_sync(config, folders, dtype, settings, base=None):
    """For each folder's weights: samples, the decode steps of a greedy response, and stopped samples."""
    from workers.rollout.engine import Engine

    engine = Engine(config, RolloutSettings(**settings), dtype, 64, tokenizer=tiny_tokenizer, folder=base)
    results = []
    for version, folder in enumerate(folders):
        engine.sleep()
        engine.load(through_one_buffer(folder))
        engine.wake(version)
        batch = generate(engine, [PROMPT], [1000 * version], SAMPLING)
        before = engine._core.steps
        generate(engine, [PROMPT], [0], Sampling(1, 40, (), temperature=0))
        steps = engine._core.steps - before
        stopped = generate(engine, [PROMPT], [0], replace(SAMPLING, samples=16, stop=("w7 w7 w7",)))
        results.append((batch, steps, stopped))
    return results


def gaps(folder, batch):
    """The sampler's log-probs less transformers'."""
    ids, logprobs = _distributions(folder, batch)
    return batch["sampler_logprobs"] - logprobs.gather(2, ids[:, 1:, None]).flatten()
