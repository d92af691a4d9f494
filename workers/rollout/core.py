"""The one place that reaches into vLLM 0.26's engine core.

Generation is bound by Python, so this steps the core directly. It builds no output objects, keeps no
dictionary for each log-prob, and holds the garbage collector off.
"""

import gc
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from vllm import LLM, SamplingParams
from vllm.v1.engine import FinishReason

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
    collecting = gc.isenabled()
    gc.disable()
    try:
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
    finally:
        if collecting:
            gc.enable()

    group = np.arange(len(prompts)).repeat(sampling.samples)
    batch = Batch.of(prompts, [ids for ids, _ in responses.values()], group)
    flat = np.concatenate([logprobs for _, logprobs in responses.values()], dtype=np.float32)
    truncated = torch.tensor([name not in stopped for name in responses])
    return batch.with_per_token(sampler_logprobs=torch.from_numpy(flat)).with_per_response(
        truncated=truncated
    )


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
