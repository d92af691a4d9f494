"""The embedding's options, against the transformers modules that have them."""

import pytest
import torch
from transformers import AutoConfig, AutoModel
from transformers.models.speecht5.modeling_speecht5 import SpeechT5ScaledPositionalEncoding

from tests.oracle import assert_close
from tests.ranks import on_ranks
from tests.tiny import VOCAB

pytestmark = pytest.mark.slow

SIZE, CONTEXT = 16, 32
IDS, TYPES = torch.arange(12) * 7 % VOCAB, torch.arange(12) % 3 // 2
POSITIONS, WEIGHTS = torch.arange(12), torch.linspace(-1, 1, 12 * SIZE).view(12, SIZE)


def built(model_type, **settings):
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": SIZE,
        "max_position_embeddings": CONTEXT,
        "pad_token_id": None,
    }
    config = AutoConfig.for_model(model_type, num_hidden_layers=1, num_attention_heads=2, **sizes, **settings)
    return AutoModel.from_config(config).eval()


def bert():
    module = built("bert").embeddings
    module.LayerNorm = torch.nn.Identity()
    tables = {"tokens": module.word_embeddings, "positions": module.position_embeddings}
    return tables | {"types": module.token_type_embeddings}, module(IDS[None], TYPES[None]), {}


def distilbert():
    module = built("distilbert", sinusoidal_pos_embds=True).embeddings
    module.LayerNorm = torch.nn.Identity()
    return {"tokens": module.word_embeddings}, module(IDS[None]), {"sinusoidal": 1.0}


def granite():
    model = built("granite", embedding_multiplier=12.0, intermediate_size=8)
    return (
        {"tokens": model.embed_tokens},
        model(IDS[None], output_hidden_states=True).hidden_states[0],
        {"tokens": 12.0},
    )


def speecht5():
    tokens, module = torch.nn.Embedding(VOCAB, SIZE), SpeechT5ScaledPositionalEncoding(0.0, SIZE, CONTEXT)
    module.alpha.data.fill_(0.3)
    return {"tokens": tokens}, module(tokens(IDS[None])), {"sinusoidal": 0.3}


def embed(cases, sequence):
    """For each case: this rank's output before and after token types are added, and its gradients."""
    from models.parallel.embedding import Embedding
    from models.parallel.shards import all_pieces, pieces_of
    from models.parallel.stage import parallel_config

    parallel = parallel_config(AutoConfig.for_model("llama"), torch.float32, sequence)
    own = torch.arange(12).chunk(2)[torch.distributed.get_rank()] if sequence else torch.arange(12)

    def load(embedding, tables):
        for piece, view in all_pieces([embedding]):
            view.copy_(tables[piece.name][piece.index])

    results = {}
    for name, (tables, multipliers) in cases.items():
        embedding = Embedding(parallel, "tokens", VOCAB, SIZE, multipliers.get("tokens", 1.0))
        if "positions" in tables:
            embedding.add_learned_positions("positions", CONTEXT)
        if "sinusoidal" in multipliers:
            embedding.add_sinusoidal_positions(multipliers["sinusoidal"])
        load(embedding, tables)
        if "types" in tables:
            before = embedding(IDS, POSITIONS)
            embedding.add_token_types("types", 2)
            assert torch.equal(embedding(IDS, POSITIONS, TYPES), before)
            load(embedding, tables)
        output = embedding(IDS, POSITIONS, TYPES)[:, 0]
        (output * WEIGHTS[own]).sum().backward()
        results[name] = own, output.detach(), [(pieces_of(x)[0], x.grad) for x in embedding.parameters()]
    return results


@pytest.mark.parametrize("sequence", [True, False], ids=["scattered", "whole"])
def test_the_options_equal_transformers(sequence):
    theirs = {case.__name__: case() for case in (bert, distilbert, granite, speecht5)}
    cases = {
        name: ({key: table.weight.detach() for key, table in tables.items()}, multipliers)
        for name, (tables, _, multipliers) in theirs.items()
    }
    ranks = on_ranks(2, {"tp": 2}, embed, cases, sequence)
    for name, (tables, expected, _) in theirs.items():
        (expected[0] * WEIGHTS).sum().backward()
        for own, output, gradients in (rank[name] for rank in ranks):
            assert_close(output, expected[0, own], 1e-5)
            assert {piece.name for piece, _ in gradients} == tables.keys()
            for piece, gradient in gradients:
                assert_close(gradient, tables[piece.name].weight.grad[piece.index], 1e-5)
