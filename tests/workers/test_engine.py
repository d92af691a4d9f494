"""The engine against `LLM.generate` and transformers. One process runs every experiment."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from models.files.language_model import language_weights
from tests import oracle
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, MOE, tiny_tokenizer
from tests.updates import generate
from workers.settings import RolloutSettings
from workers.spec import Sampling

pytestmark = pytest.mark.slow

PROMPTS, SEEDS = [[1, 5, 2, 6], [7 + index % 50 for index in range(80)]], [10, 500]
SAMPLING = Sampling(samples=8, max_tokens=12, stop_ids=(2, 3, 9), temperature=0.7)
NUCLEUS = replace(SAMPLING, top_p=0.5)
HYBRID, LATENT = FAMILIES["qwen3_5_text"], MOE["deepseek_v3"] | {"rms_norm_eps": 0.01}


def awake(folder, **arguments):
    from workers.rollout.engine import Engine

    engine = Engine(oracle.role_of(folder).config, RolloutSettings(engine=arguments), torch.float32, 200)
    engine.load([{name: each[(slice(None),)] for name, each in language_weights(folder).items()}])
    engine.wake(version=0)
    return engine


def two_turns(engine):
    """Each turn's samples, with the number of tokens that went through the model."""
    scheduler, steps, turns = engine.llm.llm_engine.engine_core.engine_core.scheduler, [], []
    schedule, sampling = scheduler.schedule, replace(SAMPLING, samples=4, max_tokens=40, stop_ids=())
    scheduler.schedule = lambda *given: steps.append(schedule(*given)) or steps[-1]
    prompts = [[5], PROMPTS[1], PROMPTS[1][::-1][:65]]  # the last ends one token after a block
    for _ in range(2):
        batch = generate(engine, prompts, [0, 10, 20], sampling)
        turns.append((batch, sum(step.total_num_scheduled_tokens for step in steps)))
        replies = batch.split(batch.response_ids)[::4]
        prompts = [[*prompt, *reply.tolist(), 9, 8] for prompt, reply in zip(prompts, replies, strict=True)]
        steps.clear()
    return turns


def experiments(role, other_folder, hybrid, latent):
    from vllm import SamplingParams

    from models.errors import UserError
    from workers.rollout.engine import Engine

    # First, since vLLM makes the groups for experts only with a process's first engine.
    results = {"latent": generate(awake(latent), PROMPTS, SEEDS, SAMPLING)}
    cramped = RolloutSettings(engine={"num_gpu_blocks_override": 480})
    engine = Engine(role.config, cramped, torch.float32, 200, tokenizer=tiny_tokenizer)

    def sync(folder):
        engine.sleep()
        engine.load([load_file(folder / "model.safetensors")])
        engine.wake(version=1)

    sync(role.folder)
    for name, sampling in {"plain": SAMPLING, "nucleus": NUCLEUS}.items():
        common = {"n": 8, "max_tokens": 12, "temperature": 0.7, "top_p": sampling.top_p, "logprobs": 0}
        parameters = [
            SamplingParams(**common, seed=seed, stop_token_ids=[2, 3, 9], detokenize=False) for seed in SEEDS
        ]
        answers = engine.llm.generate(
            [{"prompt_token_ids": ids} for ids in PROMPTS], parameters, use_tqdm=False
        )
        theirs = [
            (
                each.token_ids,
                [top[token].logprob for token, top in zip(each.token_ids, each.logprobs, strict=True)],
                each.finish_reason,
            )
            for answer in answers
            for each in answer.outputs
        ]
        results[name] = generate(engine, PROMPTS, SEEDS, sampling), theirs
    second = tiny_tokenizer().decode(results["plain"][0].response_ids[1:3].tolist())
    stops = ("w3", second[1:-1])  # a part of a token, and a text across two
    results["stopped"] = generate(engine, PROMPTS, SEEDS, replace(SAMPLING, stop=stops)), stops
    preemptions, scheduler = [], engine.llm.llm_engine.engine_core.engine_core.scheduler
    preempt = scheduler._preempt_request
    scheduler._preempt_request = lambda *given: preemptions.append(1) or preempt(*given)
    results["long"] = generate(engine, PROMPTS, SEEDS, replace(SAMPLING, max_tokens=100, stop_ids=()))
    assert preemptions
    sync(other_folder)
    results["synced"] = generate(engine, PROMPTS, SEEDS, SAMPLING)

    engine.llm.reset_prefix_cache = lambda: False
    attempts = {
        "reset": lambda: sync(role.folder),
        "partial": lambda: engine.load([{"model.norm.weight": torch.ones(48)}]),
        "argument": lambda: Engine(
            role.config, RolloutSettings(engine={"max_num_seq": 1}), torch.float32, 100
        ),
    }
    for name, attempt in attempts.items():
        try:
            attempt()
        except (RuntimeError, UserError) as error:
            results[name] = str(error)
    results["hybrid"] = [two_turns(awake(hybrid, **each)) for each in ({}, {"enable_prefix_caching": False})]
    return results


@pytest.fixture(scope="module")
def results(tiny):
    return on_ranks(1, {}, experiments, oracle.role_of(tiny()), tiny(seed=1), tiny(**HYBRID), tiny(**LATENT))[
        0
    ]


@pytest.mark.parametrize("name", ["plain", "nucleus"])
def test_stepping_the_core_gives_what_llm_generate_gives(results, name):
    batch, theirs = results[name]
    assert [ids.tolist() for ids in batch.split(batch.response_ids)] == [list(ids) for ids, _, _ in theirs]
    assert batch["sampler_logprobs"].tolist() == pytest.approx(
        [x for _, row, _ in theirs for x in row], abs=1e-5
    )
    assert batch["truncated"].tolist() == [reason == "length" for _, _, reason in theirs]


def test_a_response_ends_with_any_stop_token_or_is_cut_as_sampled(results):
    batch, _ = results["plain"]
    responses = [ids.tolist() for ids in batch.split(batch.response_ids)]
    assert len(set(map(tuple, responses))) == 16
    assert set(batch["truncated"].tolist()) == {True, False}
    for ids, truncated in zip(responses, batch["truncated"], strict=True):
        assert not set(ids[:-1]) & set(SAMPLING.stop_ids)
        assert (
            (len(ids) == 12 and ids[-1] not in SAMPLING.stop_ids)
            if truncated
            else ids[-1] in SAMPLING.stop_ids
        )


def test_a_response_ends_with_the_token_that_completes_a_stop_string(results):
    (whole, _), (batch, stops), decode = results["plain"], results["stopped"], tiny_tokenizer().decode
    expected = []
    for ids in map(torch.Tensor.tolist, whole.split(whole.response_ids)):
        ends = (end for end in range(1, len(ids) + 1) if any(stop in decode(ids[:end]) for stop in stops))
        expected.append(ids[: next(ends, None)])
    assert [ids.tolist() for ids in batch.split(batch.response_ids)] == expected
    assert len(expected[0]) <= 3 and batch["truncated"].sum() < whole["truncated"].sum()


def test_log_probs_are_transformers_across_blocks_preemptions_and_a_sync(results, tiny):
    for batch, folder in (
        (results["plain"][0], tiny()),
        (results["long"], tiny()),
        (results["synced"], tiny(seed=1)),
    ):
        expected = oracle.outputs(oracle.load(folder), batch, SAMPLING.temperature)["logprobs"]
        oracle.assert_close(batch["sampler_logprobs"], expected)


def test_a_hybrid_model_computes_a_shared_start_once_and_samples_as_without_a_cache(results, tiny):
    cached, plain = results["hybrid"]
    for (batch, _), (expected, _) in zip(cached, plain, strict=True):
        assert torch.equal(batch.response_ids, expected.response_ids)
        exact = oracle.outputs(oracle.load(tiny(**HYBRID)), batch, SAMPLING.temperature)["logprobs"]
        oracle.assert_close(batch["sampler_logprobs"], exact)
    # In blocks of 32: three of four samples find 0, 64 and 64 tokens, and then all four 32, 96 and 96.
    assert [whole - own for (_, own), (_, whole) in zip(cached, plain, strict=True)] == [3 * 128, 4 * 224]


def test_the_latents_norms_ignore_the_configs_epsilon_as_in_transformers(results, tiny):
    expected = oracle.outputs(oracle.load(tiny(**LATENT)), results["latent"], SAMPLING.temperature)
    oracle.assert_close(results["latent"]["sampler_logprobs"], expected["logprobs"])


def test_what_would_leave_the_engine_stale_is_an_error(results):
    assert "did not reset its prefix cache" in results["reset"]
    assert "no weights for" in results["partial"]
    assert "Did you mean max_num_seqs?" in results["argument"]
