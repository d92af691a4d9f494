"""Real weights for whole runs, which write only what a test has chosen."""

import torch
from safetensors.torch import load_file, save_file

from tests.rlhf.agents.scripts import byte_tokenizer
from tests.tiny import write_tiny_model


def write_model_of(pieces, folder, end_logit=2.8, positions=2048):
    """A model whose tokens are these texts. It writes one, and then another or the end of its turn."""
    tokenizer = byte_tokenizer()
    first, end = len(tokenizer), tokenizer.eos_token_id
    tokenizer.add_tokens(pieces)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": positions, "num_hidden_layers": 1}
    write_tiny_model(folder, eos_token_id=end, tie_word_embeddings=False, std=0.01, **sizes)
    tokenizer.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding[:first, 0], embedding[first:, 1] = 1, 1
    head[first:, :2], head[end, 1] = 2, end_logit
    weights["model.norm.weight"] = torch.ones_like(weights["model.norm.weight"])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return tokenizer
