"""Steps vLLM 0.26's engine core, and finds the tensors of its models that a weight sync does not carry.

Generation is bound by Python, so this steps the core directly. It builds no output objects, keeps no
dictionary for each log-prob, spares the scheduler most allocations, and holds the garbage collector off.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from math import gcd
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from vllm import LLM, SamplingParams

from workers.completion import Completion
from workers.rollout.image_model import image_inputs, keep_images_whole
from workers.rollout.stop import StopStrings
from workers.rollout.tower import EngineTower
from workers.spec import Request, Sampling
from workers.vllm_internals import (
    FinishReason,
    MambaSpec,
    MLAAttention,
    RequestStatus,
    finalize_layerwise_reload,
    initialize_layerwise_reload,
    set_current_vllm_config,
)


class _Response(NamedTuple):
    """What has been sampled of one so far."""

    sampling: Sampling
    ids: list[int]
    logprobs: list[float]
    routes: list[np.ndarray]
    tops: list[list[np.ndarray]]  # for each step: the ids of the likeliest tokens, and their log-probs


class Core:
    def __init__(self, llm: LLM, tokenizer: Callable[[], Any], tower: EngineTower | None = None) -> None:
        """The tokenizer is loaded only for stop strings."""
        self._tokenizer, self._tower = tokenizer, tower
        self._stop_strings: dict[str, StopStrings] = {}
        self._llm, self._client = llm, llm.llm_engine.engine_core
        self._core = self._client.engine_core
        self._responses: dict[str, _Response] = {}
        self._admitted = count()
        self.steps = 0  # passes through the model so far
        if llm.llm_engine.vllm_config.speculative_config is None:  # a draft needs room beyond its token
            _skip_needless_allocations(self._core.scheduler)
        _clear_recurrent_states(self._core.scheduler)
        if tower and tower.vision.processor.family.bidirectional:
            keep_images_whole(self._core.scheduler)

    def add(self, request: Request, prefix: Tensor | None) -> None:
        """`prefix` is a soft prompt."""
        gc.disable()  # until the last response has ended
        prompt = np.asarray(request.prompt).tolist()
        inputs = _inputs(prompt, prefix)
        if request.images:
            assert self._tower, "the engine was built without a tower"
            inputs["images"] = image_inputs(
                self._tower, prompt, request.images, 0 if prefix is None else len(prefix)
            )
        for index in range(request.sampling.samples):
            # Never the same twice: vLLM may remember where an ended request had its recurrent state.
            name = f"{request.number + index}/{next(self._admitted)}"
            self._responses[name] = _Response(request.sampling, [], [], [], [])
            if request.sampling.stop:
                self._stop_strings[name] = StopStrings(
                    self._tokenizer(), request.sampling.stop, prompt, request.sampled
                )
            _submit(self._llm, name, inputs, request.seed + index, request)

    def advance(self, steps: int) -> dict[int, Completion]:
        """Make up to so many steps, or all that remain once no response does. Returns those that ended."""
        ended: dict[int, Completion] = {}
        while (steps > 0 or not self._responses) and self._has_work():
            ended.update(self._step())
            steps -= 1
        if not self._responses:
            gc.enable()
        return ended

    def forget(self) -> None:
        """After vLLM has aborted the unfinished requests, as it does on going to sleep."""
        self._responses.clear()
        self._stop_strings.clear()
        gc.enable()

    def _has_work(self) -> bool:
        return bool(self._core.scheduler.has_requests() or self._core.batch_queue)

    def _step(self) -> Iterator[tuple[int, Completion]]:
        outputs = self._client.get_output().outputs
        self.steps += bool(outputs)
        for output in outputs:
            name, reason = output.request_id, output.finish_reason
            if name not in self._responses:  # it met a stop string while this step was under way
                continue
            sampling, ids, logprobs, routes, tops = self._responses[name]
            for at, token in enumerate(output.new_token_ids):  # several, where a draft was accepted
                ids.append(token)
                logprobs.append(output.new_logprobs.logprobs.item(at, 0))
                if name in self._stop_strings and self._stop_strings[name].end_with(token):
                    self._client.abort_requests([] if reason is not None else [name])
                    reason = FinishReason.STOP
                    break
            if k := _listed(sampling):  # which come after the sampled token
                tops.append([each[: at + 1, 1 : k + 1].copy() for each in output.new_logprobs[:2]])
            if output.routed_experts is not None:  # without those of a draft's tokens beyond a stop string
                cut = len(output.new_token_ids) - at - 1
                routes.append(output.routed_experts[: len(output.routed_experts) - cut].copy())
            if reason is None:
                continue
            if reason not in (FinishReason.STOP, FinishReason.LENGTH):
                raise RuntimeError(f"vLLM ended a response with the reason {reason}")
            del self._responses[name]
            self._stop_strings.pop(name, None)
            columns = {"sampler_logprobs": np.array(logprobs, np.float32)}
            columns |= {"routes": _joined_routes(routes)} if routes else {}
            columns |= _top_columns(sampling, tops) if tops else {}
            completion = Completion(np.array(ids, np.int32), columns, reason == FinishReason.LENGTH)
            yield int(name.partition("/")[0]), completion


def _listed(sampling: Sampling) -> int:
    """How many of the likeliest tokens vLLM must list at each position."""
    return max(sampling.top_logprobs, sampling.top_k or 0) if sampling.returns_kept else sampling.top_logprobs


def _top_columns(sampling: Sampling, tops: list[list[np.ndarray]]) -> dict[str, np.ndarray]:
    """A token that top-k or top-p has cut gets the id -1."""
    ids, logprobs = map(np.concatenate, zip(*tops, strict=True))
    ids, k = np.where(np.isfinite(logprobs), ids, -1).astype(np.int32), sampling.top_logprobs
    columns = {"sampler_top_ids": ids[:, :k], "sampler_top_logprobs": logprobs[:, :k]} if k else {}
    return columns | ({"kept_ids": ids[:, : sampling.top_k]} if sampling.returns_kept else {})


def _joined_routes(parts: list[np.ndarray]) -> np.ndarray:
    """The experts that each token had in each layer, as (tokens, layers, chosen).

    The last token has not been an input. It gets zeros, which change no log-prob that counts.
    """
    parts = [*parts, np.zeros_like(parts[0], shape=(1, *parts[0].shape[1:]))]
    return np.concatenate(parts, dtype=np.uint8 if parts[0].itemsize == 1 else np.int16)  # torch lacks uint16


def loose_tensors(model: nn.Module) -> list[Tensor]:
    """The model's tensors that are not among its parameters and buffers, such as ALiBi's slopes.

    Sleep discards them with the weights, and neither vLLM nor a sync brings them back.
    """
    known = {each.untyped_storage().data_ptr() for each in (*model.parameters(), *model.buffers())}
    # The transformers back end keeps its attention layers, with their scales, in a plain dictionary.
    modules = [*model.modules(), *getattr(model, "attention_instances", {}).values()]
    holders = [*modules, *(module.impl for module in modules if hasattr(module, "impl"))]
    values = [value for holder in holders for name, value in vars(holder).items() if name != "kv_cache"]
    values += [each for value in values if isinstance(value, list | tuple) for each in value]
    values += [each for module in modules for each in (*module.parameters(False), *module.buffers(False))]
    tensors = [value for value in values if isinstance(value, Tensor)]
    return [each for each in tensors if each.untyped_storage().data_ptr() not in known]


def draft_tensors(llm: LLM, policy: nn.Module) -> list[Tensor]:
    """The tensors of the draft head, if there is one, but for those that it shares with the policy."""
    (draft,) = llm.collective_rpc("get_draft_model")
    if draft is None:
        return []
    shared = {each.untyped_storage().data_ptr() for each in (*policy.parameters(), *policy.buffers())}
    tensors = [*draft.parameters(), *draft.buffers(), *loose_tensors(draft)]
    return [each for each in tensors if each.untyped_storage().data_ptr() not in shared]


def derive_weights(model: nn.Module, dtype: torch.dtype) -> set[str]:
    """After a sync, latent attention makes two weights of its own anew. Returns their names."""
    derived = set()
    for name, module in model.named_modules():
        if isinstance(module, MLAAttention):
            module.process_weights_after_loading(dtype)
            derived |= {f"{name}.W_UV", f"{name}.W_UK_T"}
    return derived


@contextmanager
def quantising(llm: LLM, model: nn.Module) -> Iterator[None]:
    """Weights that are loaded within this block are quantised, each layer once it is whole."""
    config = llm.llm_engine.vllm_config
    with set_current_vllm_config(config):
        initialize_layerwise_reload(model)
        yield
        finalize_layerwise_reload(model, config.model_config)


def _skip_needless_allocations(scheduler: Any) -> None:
    """A third of the scheduler's time goes into finding, for each token, that its block still has room."""
    cache = scheduler.kv_cache_manager
    allocate, nothing = cache.allocate_slots, cache.empty_kv_cache_blocks
    block = gcd(*(group.kv_cache_spec.block_size for group in scheduler.kv_cache_config.kv_cache_groups))
    running = RequestStatus.RUNNING

    def allocate_slots(request: Any, tokens: int, **options: Any) -> Any:
        if tokens == 1 and request.num_computed_tokens % block and request.status is running:
            return nothing
        return allocate(request, tokens, **options)

    cache.allocate_slots = allocate_slots


def _clear_recurrent_states(scheduler: Any) -> None:
    """vLLM takes a first pass of one token for decoding, and so goes on from another request's state."""
    cache, groups = scheduler.kv_cache_manager, scheduler.kv_cache_config.kv_cache_groups
    allocate, layers = cache.allocate_slots, scheduler.vllm_config.compilation_config.static_forward_context
    recurrent = {at: x.layer_names for at, x in enumerate(groups) if isinstance(x.kv_cache_spec, MambaSpec)}

    def allocate_slots(request: Any, tokens: int, **options: Any) -> Any:
        blocks = allocate(request, tokens, **options)
        if tokens == 1 and not request.num_computed_tokens and blocks is not None:
            for at, names in recurrent.items():
                for state in (state for name in names for state in layers[name].kv_cache):
                    state[blocks.get_block_ids()[at]] = 0
        return blocks

    if recurrent:
        cache.allocate_slots = allocate_slots


def _inputs(prompt: list[int], prefix: torch.Tensor | None) -> dict[str, Any]:
    if prefix is None:
        return {"type": "token", "prompt_token_ids": prompt}
    return {
        "type": "embeds",
        "prompt_embeds": torch.cat([prefix, prefix.new_zeros(len(prompt), prefix.shape[1])]),
        "prompt_token_ids": [0] * len(prefix) + prompt,
        "is_token_ids": [False] * len(prefix) + [True] * len(prompt),
    }


def _submit(llm: LLM, name: str, inputs: dict[str, Any], seed: int, asked: Request) -> None:
    sampling = asked.sampling
    parameters = SamplingParams(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k or 0,
        max_tokens=sampling.max_tokens,
        seed=seed,
        logprobs=_listed(sampling),
        detokenize=False,
        ignore_eos=True,  # the stop ids are the only definition of an end
        skip_clone=True,
        routed_experts_prompt_start=asked.known_tokens,
    )
    request = llm.llm_engine.input_processor.process_inputs(
        name, inputs, parameters, supported_tasks=("generate",)
    )
    request.external_req_id, request.mm_features = name, inputs.get("images")
    # The scheduler searches these for every token; vLLM's own validation insists on a list.
    request.sampling_params.stop_token_ids = frozenset(sampling.stop_ids)
    llm.llm_engine.engine_core.add_request(request)
