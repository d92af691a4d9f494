"""The one place that reaches into vLLM 0.26's engine core.

Generation is bound by Python, so this steps the core directly. It builds no output objects, keeps no
dictionary for each log-prob, spares the scheduler most allocations, and holds the garbage collector off.
"""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from math import gcd
from typing import Any

import numpy as np
import torch
from vllm import LLM, SamplingParams
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from workers.batch import Batch
from workers.spec import Sampling

_request_numbers = count()


def sample(
    llm: LLM,
    prompts: Sequence[list[int]],
    seeds: Sequence[int],
    sampling: Sampling,
    prefix: torch.Tensor | None,
) -> Batch:
    """Sample i of a prompt is drawn with the prompt's seed + i. `prefix` is a soft prompt."""
    client = llm.llm_engine.engine_core
    responses: dict[str, tuple[list[int], list[float]]] = {}
    stopped = set()
    with _lean(client.engine_core.scheduler):
        for prompt, seed in zip(prompts, seeds, strict=True):
            inputs = _inputs(prompt, prefix)
            for number in range(sampling.samples):
                responses[_submit(llm, inputs, seed + number, sampling)] = ([], [])
        core = client.engine_core
        while core.scheduler.has_requests() or core.batch_queue:
            for output in client.get_output().outputs:
                if output.new_token_ids:
                    ids, logprobs = responses[output.request_id]
                    ids += output.new_token_ids
                    logprobs.append(output.new_logprobs.logprobs.item(0))
                if output.finish_reason is None or output.finish_reason == FinishReason.LENGTH:
                    continue
                if output.finish_reason != FinishReason.STOP:
                    raise RuntimeError(f"vLLM ended a response with the reason {output.finish_reason}")
                stopped.add(output.request_id)

    group = np.arange(len(prompts)).repeat(sampling.samples)
    batch = Batch.of(prompts, [ids for ids, _ in responses.values()], group)
    flat = np.concatenate([logprobs for _, logprobs in responses.values()], dtype=np.float32)
    truncated = torch.tensor([name not in stopped for name in responses])
    return batch.with_per_token(sampler_logprobs=torch.from_numpy(flat)).with_per_response(
        truncated=truncated
    )


@contextmanager
def _lean(scheduler: Any) -> Iterator[None]:
    """A third of the scheduler's time goes into finding, for each token, that its block still has room."""
    cache = scheduler.kv_cache_manager
    allocate, nothing = cache.allocate_slots, cache.empty_kv_cache_blocks
    block = gcd(*(group.kv_cache_spec.block_size for group in scheduler.kv_cache_config.kv_cache_groups))
    running = RequestStatus.RUNNING

    def allocate_slots(request: Any, tokens: int, **options: Any) -> Any:
        if tokens == 1 and request.num_computed_tokens % block and request.status is running:
            return nothing
        return allocate(request, tokens, **options)

    collecting = gc.isenabled()
    gc.disable()
    cache.allocate_slots = allocate_slots
    try:
        yield
    finally:
        del cache.allocate_slots
        if collecting:
            gc.enable()


def _inputs(prompt: list[int], prefix: torch.Tensor | None) -> dict[str, Any]:
    if prefix is None:
        return {"type": "token", "prompt_token_ids": prompt}
    return {
        "type": "embeds",
        "prompt_embeds": torch.cat([prefix, prefix.new_zeros(len(prompt), prefix.shape[1])]),
        "prompt_token_ids": [0] * len(prefix) + prompt,
        "is_token_ids": [False] * len(prefix) + [True] * len(prompt),
    }


def _submit(llm: LLM, inputs: dict[str, Any], seed: int, sampling: Sampling) -> str:
    name = str(next(_request_numbers))
    parameters = SamplingParams(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        max_tokens=sampling.max_tokens,
        seed=seed,
        logprobs=0,
        detokenize=False,
        ignore_eos=True,  # the stop ids are the only definition of an end
        skip_clone=True,
    )
    request = llm.llm_engine.input_processor.process_inputs(
        name, inputs, parameters, supported_tasks=("generate",)
    )
    request.external_req_id = name
    # The scheduler searches these for every token; vLLM's own validation insists on a list.
    request.sampling_params.stop_token_ids = frozenset(sampling.stop_ids)
    llm.llm_engine.engine_core.add_request(request)
    return name
