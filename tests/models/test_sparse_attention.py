"""Attention to selected keys: over random trees against a dense mask, and in a model against transformers."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from models.parallel import sparse_attention
from models.parallel.segments import Segments
from models.parallel.sparse_attention import attend_to_selected, select
from tests import dense, oracle, updates
from tests.models.test_attention import trees_and_their_paths
from tests.ranks import on_ranks
from tests.tiny import MOE
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec

SELECTED = 6


def indexer_inputs(rows, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(rows, *rest, generator=generator).to(device) for rest in ((32, 4), (32,), (4,))]


def sparse(inputs, segments, scale, window):
    """Three ranks select, each for its own rows."""
    query, weights, key = indexer_inputs(segments.rows, inputs[0].device)
    shares = [rows for rows in torch.arange(segments.rows).tensor_split(3) if len(rows)]
    selected = [select(query[rows], weights[rows], key, int(rows[0]), segments, SELECTED) for rows in shares]
    return attend_to_selected(inputs, segments, scale, torch.cat(selected))


def token_by_token(inputs, segments, scale, window):
    query, key, value = (each.double() for each in inputs)
    index_query, weights, index_key = (each.double() for each in indexer_inputs(segments.rows))
    outputs = []
    for row, path in enumerate(dense.paths(segments)):
        ranks = {other: float(weights[row] @ (index_query[row] @ index_key[other]).relu()) for other in path}
        seen = sorted(path, key=ranks.get)[-SELECTED:]
        shares = (torch.einsum("hd,khd->hk", query[row], key[seen]) * scale).softmax(1)
        outputs.append(torch.einsum("hk,khd->hd", shares, value[seen]))
    return torch.stack(outputs)


@pytest.mark.parametrize(("block", "scores"), [(4, 7000), (7, 1), (1024, 2**26)])
def test_trees_give_the_outputs_and_gradients_of_each_tokens_own_selection(block, scores, monkeypatch):
    monkeypatch.setattr(sparse_attention, "BLOCK", block)
    monkeypatch.setattr(sparse_attention, "SCORES", scores)
    for segments in Segments([3, 17, 1], [-1] * 3), *map(partial(dense.random_forest, count=8), range(3)):
        ours, expected = (
            dense.output_and_gradients(attend, segments, (2, 2), (12, 5), None, torch.float32, scale=0.7)
            for attend in (sparse, token_by_token)
        )
        torch.testing.assert_close(ours, expected, atol=2e-5, rtol=0)


class Largest(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.numbers = max([self.numbers, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


def test_no_tensor_grows_faster_than_the_tokens(monkeypatch):
    monkeypatch.setattr(sparse_attention, "BLOCK", 32)
    monkeypatch.setattr(sparse_attention, "SCORES", 2**16)

    def largest(length):
        segments = Segments([length] * 3, [-1, length - 1, length - 1])
        with Largest() as seen:
            dense.output_and_gradients(sparse, segments, (2, 2), (4, 4), None, torch.float32)
        return seen.numbers

    assert largest(512) <= 4 * largest(128) < 3 * 512 * 512


def on_trees(roles, layout, trees):
    from workers.training.rank import TrainerRank

    sparse_attention.BLOCK, records = 4, {}
    for name, role in roles.items():
        worker = TrainerRank(WorkerSpec({"actor": role}, ParallelSettings(**layout)))
        outputs, gradients = worker.forward("actor", trees, 1.0), updates.keep_gradients(worker, "actor")
        norm = updates.train(worker, "actor", trees, oracle.weighted_sum, 0, 1.0).grad_norm
        records[name] = {"outputs": outputs, "blocks": gradients[0], "norm": norm}
    return records


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (4, {"cp": 2, "pp": 2, "recompute": True}),
        pytest.param(4, {"tp": 2, "cp": 2}, marks=pytest.mark.sweep),
        pytest.param(4, {"tp": 2, "pp": 2, "sequence": False}, marks=pytest.mark.sweep),
    ],
)
def test_trees_equal_transformers_where_layers_share_selections_or_keys(size, layout, tiny):
    trees, apart = trees_and_their_paths()
    roles = {
        x: oracle.role_of(tiny(**MOE[x]), optimizer=updates.ADAM) for x in ("glm_moe_dsa", "gemma4_text")
    }
    ranks = on_ranks(size, layout, on_trees, roles, layout, trees)
    for name, role in roles.items():
        model, records = oracle.load(role.folder), [rank[name] for rank in ranks]
        expected = oracle.outputs(model, apart)
        (found,) = (record["outputs"] for record in records if record["outputs"] is not None)
        oracle.assert_close({column: found[column] for column in expected}, expected)
        gradients = oracle.gradients(model, oracle.weighted_sum(expected, apart)[0])
        updates.check_gradients({x: each for x, each in gradients.items() if each is not None}, records)


def across_stages(config, selection):
    from models.families import blueprint_of
    from models.llama.shared import SELECTION, Handover
    from models.parallel.packing import pack
    from models.parallel.stage import parallel_config

    handover = Handover(config, blueprint_of(config), parallel_config(config, torch.bfloat16, False), 2)
    packed = pack([torch.arange(4)], [torch.arange(len(selection) - 4)], [0])
    hidden = torch.ones(len(selection), 1, config.hidden_size, dtype=torch.bfloat16)
    _, arrived = handover.split(handover.join(hidden, {(SELECTION, 1): selection}, packed), packed)
    return arrived[SELECTION, 1]


@pytest.mark.slow
def test_a_selection_crosses_stages_unchanged_in_bfloat16(tiny):
    """Some of these depths have the bits of a NaN."""
    config, selection = oracle.role_of(tiny(**MOE["glm_moe_dsa"])).config, torch.arange(32620, 32665)
    (arrived,) = on_ranks(1, {}, across_stages, config, selection.int().view(9, 5))
    assert arrived.flatten().tolist() == selection.tolist()


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_the_tiny_models_select_among_more_keys_than_they_see(family, tiny):
    """Or the comparisons with transformers would pass with dense attention."""
    model = oracle.load(tiny(**MOE[family]))
    sparse_ones = oracle.outputs(model, updates.BATCH)["logprobs"]
    for module in model.modules():
        if hasattr(module, "index_topk"):
            module.index_topk = 100
    assert (oracle.outputs(model, updates.BATCH)["logprobs"] - sparse_ones).abs().max() > 0.1
