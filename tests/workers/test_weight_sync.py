"""Each rank of an engine is sent only the part of the experts that it keeps, on any device."""

import shutil
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from models.files import adapters
from models.files.language_model import language_weights
from models.files.weights import is_expert
from models.parallel.regions import Part
from tests import oracle, updates
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, MOE
from workers.rollout.base_model import BaseModel
from workers.rollout.reads import Reads
from workers.settings import ParallelSettings, RolloutSettings
from workers.spec import WorkerSpec

QWEN, WIDTH, EXPERTS = MOE["qwen3_moe"], 22, 7  # of 48 inputs


def halves(rank):
    """Tensor parallelism over two ranks cuts an expert's width."""
    start, stop = rank * WIDTH // 2, (rank + 1) * WIDTH // 2
    cuts = {"gate": (start, stop, 0, 48), "up": (start, stop, 0, 48), "down": (0, 48, start, stop)}
    return {
        f"model.layers.mlp.experts.{expert}.{name}_proj.weight": region
        for expert in range(EXPERTS)
        for name, region in cuts.items()
    }


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    ("read", "region"),
    [
        (lambda x: x.narrow(0, 2, 3).clone(), (2, 5, 0, 8)),
        (lambda x: torch.empty(2, 6).copy_(x.T[4:6]), (0, 6, 4, 6)),
        (lambda x: x[1:3, 2:5].reshape(-1), (1, 3, 2, 5)),
        (lambda x: x.view(3, 2, 8)[:, 1].to(torch.float64), (1, 6, 0, 8)),
        (lambda x: x.view(-1)[6:10].sum(), (0, 2, 0, 8)),
        (lambda x: torch.cat([x[0, :2], x[4, 3:4]]), (0, 5, 0, 4)),
        (lambda x: x.chunk(2)[1].contiguous(), (0, 0, 0, 0)),
    ],
)
def test_a_region_covers_what_is_read_and_not_what_is_only_viewed(read, region, mode):
    with mode(), Reads() as reads:
        reads.watch("layers.3.weight", matrix := torch.zeros(6, 8))
        read(matrix)
    assert reads.regions == {"layers.weight": region}


def on_shared_devices(spec):
    """The sampler's gaps, and for each load the regions and how many numbers came of the experts."""
    from workers.rollout.engine import Engine

    load, loads = Engine.load, []

    def counted(engine, buckets):
        sizes = []

        def watched():
            for bucket in buckets:
                given = [bucket[name] for name in filter(is_expert, bucket)]
                sizes.extend((each.values if isinstance(each, Part) else each).numel() for each in given)
                yield bucket

        load(engine, watched())
        loads.append((engine.regions, sum(sizes)))

    with patch.object(Engine, "load", counted):
        return updates.sampler_gaps(spec), loads


@pytest.mark.slow
def test_after_its_first_load_an_engines_rank_gets_half_of_each_expert(tiny):
    role = oracle.role_of(tiny(**QWEN), optimizer=updates.ADAM)
    layout = {"tp": 2, "ep": 2, "bucket_mb": 0.01}
    spec = WorkerSpec({"actor": role}, ParallelSettings(**layout), rollout=RolloutSettings(tp=2), context=64)
    ranks = on_ranks(2, layout, on_shared_devices, spec, check_devices=True)
    assert ranks[0][0]["fresh"] < 1e-4 < 1e-2 < ranks[0][0]["stale"]
    for rank, (_, ((regions, first), (_, second))) in enumerate(ranks):
        assert {name: each for name, each in regions.items() if is_expert(name)} == halves(rank)
        assert first == 2 * second == 2 * EXPERTS * 3 * WIDTH * 48


class Recording:
    """In an engine's place."""

    dtype = torch.float32

    def __init__(self, regions):
        self.regions, self.loads = regions, []

    def load(self, buckets):
        items = (item for bucket in buckets for item in bucket.items())
        self.loads.append({name: x.padded() if isinstance(x, Part) else x.clone() for name, x in items})

    def sleep(self): ...

    def wake(self, version): ...


def to_two_engines(spec, store):
    """Two trainer ranks, and four of engines. Returns the bytes that each delivery sent, or its tensors."""
    from workers.cluster.process import held
    from workers.training.rank import TrainerRank
    from workers.weight_sync.separate import join_links, send_or_receive

    rank, trainer = torch.distributed.get_rank(), TrainerRank(spec)
    held.update({"trainer": trainer} if rank < 2 else {"engine": Recording(halves(rank % 2))})
    join_links(torch.distributed.FileStore(store, 6), spec, rank, 6, timeout_s=60)
    sent = [send_or_receive(spec, version, is_first=not version) for version in range(2)]
    return sent if rank < 2 else held["engine"].loads


@pytest.mark.slow
def test_holders_feed_engines_on_other_devices_and_each_weight_leaves_them_once(tiny, tmp_path):
    role, layout = (
        oracle.role_of(tiny(**QWEN), optimizer=updates.ADAM),
        {"ep": 2, "bucket_mb": 0.02, "offload": "all"},
    )
    spec = WorkerSpec({"actor": role}, ParallelSettings(**layout), rollout=RolloutSettings(tp=2, workers=4))
    first, second, *engines = on_ranks(
        6, layout, to_two_engines, spec, str(tmp_path / "store"), check_devices=True
    )
    stored = {name: each[(slice(None),)] for name, each in language_weights(role.folder).items()}
    assert first[0] == first[1] + second[1] == sum(each.nbytes for each in stored.values())
    assert second == [0, 2 * 3 * 3 * WIDTH * 48 * 4]  # it holds three experts of each layer
    for rank, (whole, parts) in enumerate(engines):
        torch.testing.assert_close(whole, stored, atol=0, rtol=0)
        expected = {name: each.clone() for name, each in stored.items()}
        for name in filter(is_expert, stored):
            expected[name].chunk(2, int("down" in name))[1 - rank % 2].fill_(torch.nan)
        torch.testing.assert_close(parts, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_under_lora_an_engine_keeps_its_part_of_the_base_model_and_needs_its_files_no_more(
    family, tiny, tmp_path
):
    name, changes = {
        "llama": ("model.layers.1.mlp.down_proj.weight", {}),
        "gpt2": ("transformer.h.1.mlp.c_proj.weight", FAMILIES["gpt2"]),  # which stores it transposed
    }[family]
    folder = shutil.copytree(tiny(**changes), tmp_path / "model")
    weight = load_file(folder / "model.safetensors")[name]
    outputs, inputs = weight.shape if family == "llama" else weight.T.shape
    base = BaseModel(replace(oracle.role_of(folder), adapter=adapters.Lora(4, 8, 0)), torch.float32, "cpu")
    for seed in range(2):
        generator = torch.Generator().manual_seed(seed)
        a, b = torch.randn(4, inputs, generator=generator), torch.randn(outputs, 4, generator=generator)
        trained = dict(zip(adapters.lora_names(name), (a, b), strict=True))
        (bucket,) = base.merged([name], trained, {name.replace(".1.", "."): (3, 9, 5, 20)})
        expected = weight + 2 * (b @ a if family == "llama" else (b @ a).T)
        torch.testing.assert_close(bucket[name].values, expected[3:9, 5:20])
        shutil.rmtree(folder, ignore_errors=True)
