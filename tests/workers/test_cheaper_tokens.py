"""Segments, speculative decoding and FP8 on a real engine. One process runs every experiment."""

import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from models.errors import UserError
from rlhf.episode import Turn
from rlhf.rollout import scheduler
from tests import oracle, sampling
from tests.ranks import on_ranks
from tests.sampling import PROMPT, SAMPLING, gaps, surprise
from tests.tiny import VOCAB, tiny_config
from tests.updates import generate
from workers.batch import Batch
from workers.rollout.speculation import speculative_config
from workers.settings import RolloutSettings
from workers.spec import Request, Sampling

pytestmark = pytest.mark.slow

DRAFTS = ["ngram", "medusa", "eagle"]


def in_segments(engine, length=8, tokens=1):
    """Samples that are resumed after every token."""
    turns = [Turn(np.array(PROMPT), seed=seed, max_tokens=length) for seed in range(128)]
    while waiting := [at for at, each in enumerate(turns) if not each.has_ended]:
        requests = [scheduler.request_for(turns[at], SAMPLING, tokens, at) for at in waiting]
        for at, completion in engine.advance(requests, steps=1000):
            turns[at].completion = turns[at].completion.extended(completion)
    logprobs = np.concatenate([each.completion.columns["sampler_logprobs"] for each in turns])
    batch = Batch.of([PROMPT], [each.sampled for each in turns], [0] * len(turns))
    return batch.with_per_token(sampler_logprobs=torch.from_numpy(logprobs))


def beside_a_longer_request(config, folder):
    """The same samples, alone and beside a request that fills the engine's context."""
    from workers.rollout.engine import Engine

    engine = Engine(config, RolloutSettings(speculate="ngram"), torch.float32, 40)
    engine.load(sampling.through_one_buffer(folder))
    engine.wake(0)
    own = Request(0, [9, 8, 9, 8, 7, 7, 7], 0, Sampling(16, 16, (), temperature=1.0))
    longer = Request(100, [7, 8, 9, 10] * 6, 100, own.sampling)
    return [
        {number: each.ids.tolist() for number, each in engine.advance(requests, 1000) if number < 100}
        for requests in ([own], [own, longer])
    ]


def noise(seed, position):
    generator = torch.Generator().manual_seed(1000 * seed + position)
    return -torch.empty(VOCAB).exponential_(generator=generator).log()


def by_position(config, folder, speculate):
    """Samples from a GPU's sampler. Its kernel, which is vLLM's, gives way to `noise`."""
    from workers.rollout import sampler
    from workers.rollout.engine import Engine

    def gumbel_sample(logits, requests, temperatures, seeds, positions, apply_temperature):
        noises = torch.stack([*map(noise, seeds[requests].tolist(), positions.tolist())])
        return (logits + noises * (temperatures[requests, None] > 0)).argmax(1)

    engine = Engine(config, RolloutSettings(speculate=speculate), torch.float32, 64)
    engine.load(sampling.through_one_buffer(folder))
    engine.wake(0)
    engine.llm.collective_rpc(lambda worker: sampler.draw_by_position(worker.model_runner))
    with patch.object(sampler, "gumbel_sample", gumbel_sample):
        return generate(engine, [PROMPT, PROMPT[:3]], [0, 50], replace(SAMPLING, samples=8, top_k=5))


def start_with(config, head, folder):
    """The refusal of this head without its input layer's weights."""
    from workers.rollout.engine import Engine

    copy = shutil.copytree(head, folder)
    weights = load_file(copy / "model.safetensors")
    save_file(
        {name: each for name, each in weights.items() if name != "fc.weight"}, copy / "model.safetensors"
    )
    with pytest.raises(UserError) as refusal:
        Engine(config, RolloutSettings(speculate=str(copy)), torch.float32, 64)
    return str(refusal.value)


def experiments(config, folders, drafts, flat):
    from workers.rollout.engine import Engine

    engine = Engine(config, RolloutSettings(), torch.float32, 64)
    engine.load(sampling.through_one_buffer(flat))
    engine.wake(0)
    results = {"segments": in_segments(engine)}
    with patch.object(scheduler, "seed_of", lambda seed, sampled: seed):
        results["first seed"] = in_segments(engine)
    results["company"] = beside_a_longer_request(config, folders[0])
    for name, draft in drafts.items():
        results[name] = sampling.after_each_sync(
            config, folders[:1] * 2 + folders[1:], torch.float32, {"speculate": draft}
        )
    results["fp8"] = sampling.after_each_sync(config, folders, torch.bfloat16, {"fp8": True})
    results["by position"] = [by_position(config, folders[0], each) for each in (None, "ngram")]
    return results | {
        "lacking": start_with(config, drafts["eagle"], Path(drafts["eagle"]).with_name("lacking"))
    }


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [sampling.write_sticky_model(tmp_path_factory.mktemp("sticky"), seed) for seed in range(2)]


@pytest.fixture(scope="module")
def drafts(models, tmp_path_factory):
    return {"ngram": "ngram"} | sampling.write_draft_heads(tmp_path_factory.mktemp("drafts"), models[0])


@pytest.fixture(scope="module")
def results(models, drafts, tiny):
    flat = tiny(tie_word_embeddings=True)
    return on_ranks(1, {}, experiments, oracle.role_of(models[0]).config, models, drafts, flat)[0]


def test_segments_have_the_policys_distribution_and_would_not_under_their_first_seed(results, tiny):
    model = tiny(tie_word_embeddings=True)
    assert surprise(model, results["segments"]) < 4 < 12 < surprise(model, results["first seed"])
    assert gaps(model, results["segments"]).abs().max() < 1e-4


@pytest.mark.parametrize("name", DRAFTS)
def test_speculation_keeps_the_distribution_and_the_log_probs_across_syncs(results, models, name):
    for folder, (batch, _, _) in zip([models[0], *models], results[name], strict=True):
        assert surprise(folder, batch) < 4
        assert gaps(folder, batch).abs().max() < 1e-4


@pytest.mark.parametrize("name", DRAFTS)
def test_drafts_save_decode_steps_also_after_a_sleep(results, name):
    """Of 40 tokens, each step gives its own and three drafted ones. The first two n-grams give only one."""
    assert [steps for _, steps, _ in results[name][:2]] == [12 if name == "ngram" else 11] * 2


@pytest.mark.parametrize("name", DRAFTS)
def test_a_stop_string_cuts_an_accepted_draft_short(results, name):
    *_, batch = results[name][0]
    texts = [" ".join(f"w{token}" for token in ids) for ids in batch.split(batch.response_ids)]
    assert "w7 w7 w7" in texts and not any("w7 w7 w7" in text[:-1] for text in texts)


def test_with_drafts_a_sample_does_not_depend_on_its_neighbours(results):
    alone, in_company = results["company"]
    assert len(alone) == 16 and alone == in_company


def test_on_a_gpu_a_token_follows_from_its_seed_and_position_with_or_without_drafts(results, models):
    plain, drafted = results["by position"]
    model, seeds = oracle.load(models[0]), [*range(8), *range(50, 58)]
    for seed, group, response_ids in zip(seeds, plain.group, plain.split(plain.response_ids), strict=True):
        ids = torch.cat([prompt := plain.prompts()[group], response_ids]).long()
        logits = model(ids[None]).logits[0, :-1] / SAMPLING.temperature
        logits = logits.masked_fill(logits < logits.topk(5).values[:, -1:], -torch.inf)
        drawn = (logits + torch.stack([noise(seed, at) for at in range(len(logits))])).argmax(1)
        assert drawn[len(prompt) - 1 :].tolist() == response_ids.tolist()
    assert torch.equal(drafted.response_ids, plain.response_ids)
    oracle.assert_close(drafted["sampler_logprobs"], plain["sampler_logprobs"])


def test_a_head_that_lacks_a_weight_is_refused(results):
    assert "rollout.speculate" in results["lacking"] and "fc.weight" in results["lacking"]


def test_fp8_is_near_the_weights_of_each_sync(results, models):
    for own, other, (batch, _, _) in zip(models, models[::-1], results["fp8"], strict=True):
        assert 1e-4 < gaps(own, batch).abs().mean() < 0.02 < 0.2 < gaps(other, batch).abs().mean()


def test_a_head_that_does_not_suit_is_refused(models, drafts, tmp_path):
    cases = {
        "neither ngram, mtp nor a draft head's folder": ({"speculate": str(tmp_path)}, 48),
        "48 wide, and the model 64": ({"speculate": drafts["eagle"]}, 64),
        "has 3 Medusa heads": ({"speculate": drafts["medusa"], "draft_tokens": 4}, 48),
        "neither a Medusa nor an EAGLE head": ({"speculate": str(models[0])}, 48),
    }
    for message, (settings, width) in cases.items():
        with pytest.raises(UserError, match=message):
            speculative_config(RolloutSettings(**settings), tiny_config(hidden_size=width), None)
