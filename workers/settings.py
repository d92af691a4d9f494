"""The keys that say where and how the work runs. Importing this loads no heavy library."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from models.settings import Settings

# What CUDA can use of each card, rounded down.
GPU_GIB = {
    **{"l4": 22, "a10g": 22, "a100-40": 39, "l40s": 44},
    **{"h100": 79, "a100": 79, "h20": 95, "h200": 139, "b200": 178},
}
SIZES = ("tp", "pp", "vpp", "cp", "ep")
FP8_NEEDS_BFLOAT16 = "rollout.fp8 needs model.dtype=bfloat16, since vLLM does not quantise float32"
ENGINE_LIMITS: dict[str, Any] = {"max_num_seqs": 512, "max_num_batched_tokens": 16384}  # on a GPU

# vLLM's arguments that decide what is sampled or how weights arrive, with the key to use instead.
_OWNED_BY_US = {
    **dict.fromkeys(("model", "tokenizer", "revision", "hf_config_path"), "model.path"),
    "dtype": "model.dtype",
    **dict.fromkeys(("quantization", "quantization_config"), "model.dtype or rollout.fp8"),
    **dict.fromkeys(("speculative_config", "spec_method", "spec_model", "spec_tokens"), "rollout.speculate"),
    **dict.fromkeys(("generation_config", "override_generation_config"), "rollout.temperature"),
    "hf_overrides": "model.config",
    "max_model_len": "data.max_prompt_tokens and rollout.max_response_tokens",
    "seed": "run.seed",
    "max_logprobs": "rollout.top_logprobs",
    "enable_return_routed_experts": "rollout.replay_routes",
    "tensor_parallel_size": "rollout.tp",
    "data_parallel_size": "cluster.workers",
    **dict.fromkeys(
        (
            *(
                "load_format",
                "skip_tokenizer_init",
                "logprobs_mode",
                "logits_processors",
                "enable_sleep_mode",
            ),
            *("moe_backend", "enable_eplb"),  # these would rearrange the experts' weights
            *("distributed_executor_backend", "pipeline_parallel_size", "worker_cls"),
        )
    ),
}


class RolloutSettings(Settings):
    max_response_tokens: PositiveInt = 512
    """A response that reaches this length is cut off and flagged as truncated. For an agent it bounds the
    whole episode after its first prompt, tool results included."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Stop strings. A response ends with the token that completes one, and keeps it."""
    temperature: float = Field(1.0, ge=0.01)
    """Logits are divided by this, in the sampler and the trainer alike. vLLM goes no lower than 0.01."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that make up this much probability. Without `replay_truncation` the
    trainer keeps the whole distribution, and `algorithm.sampler_cap` corrects for the difference."""
    top_k: PositiveInt | None = None
    """Sample from so many of the likeliest tokens, with the same correction. Null is all of them."""
    replay_truncation: bool = False
    """The trainer takes each log-prob over the tokens that `top_k` and `top_p` had left the sampler, and so
    has the sampler's own distribution. It needs `top_k`, and stores so many ids for each token."""
    top_logprobs: NonNegativeInt = 0
    """The engines also return so many of their likeliest tokens at each position, as the columns
    `sampler_top_ids` and `sampler_top_logprobs`."""
    segments: int = Field(1, ge=1, le=64)
    """Partial rollouts: a segment of generation gives each sample at most 1 / segments of
    `max_response_tokens`, and unfinished samples carry over to later steps. 1 is off."""
    lag: int = Field(0, ge=0, le=1)
    """At 1, the next step's samples come from the weights before this step's update (one-step off-policy),
    so that engines on workers of their own generate while the trainers train."""
    workers: NonNegativeInt = 0
    """How many of `cluster.workers` hold only engines, and leave the rest to the trainers. At 0 every
    worker holds both."""
    speculate: Annotated[str, Field(min_length=1)] | None = None
    """Speculative decoding: `ngram`, `mtp` for the model's own multi-token prediction head, or a folder
    with a frozen Medusa or EAGLE head."""
    draft_tokens: int = Field(3, ge=1, le=32)
    """How many tokens `rollout.speculate` proposes at a time."""
    fp8: bool = False
    """Sample with weights and a KV cache in FP8. The trainer keeps `model.dtype`."""
    replay_routes: bool = False
    """Routing replay, for a mixture of experts: the actor gives each token to the experts that the sampler
    chose for it."""
    tp: PositiveInt = 1
    """The engine's tensor-parallel size."""
    engine: dict[str, Any] = {}
    """Further arguments for vLLM, such as `max_num_seqs`. Unless given, `gpu_memory_utilization` is chosen
    to fit the GPU."""

    @field_validator("engine")
    @classmethod
    def _not_ours(cls, engine: dict[str, Any]) -> dict[str, Any]:
        for name in engine.keys() & _OWNED_BY_US.keys():
            cure = f"use {_OWNED_BY_US[name]}" if _OWNED_BY_US[name] else "leave it out"
            raise ValueError(f"rollout.engine.{name} is set by the trainer; {cure}")
        return engine

    @model_validator(mode="after")
    def _kept_tokens_are_few(self) -> Self:
        if self.replay_truncation and not self.top_k:
            raise ValueError(
                "rollout.replay_truncation needs a rollout.top_k, such as 64, to bound what is stored"
            )
        return self

    @property
    def cuts_the_tail(self) -> bool:
        """Whether the sampler leaves out tokens that the trainer keeps."""
        return (self.top_p < 1 or self.top_k is not None) and not self.replay_truncation

    @property
    def segment_tokens(self) -> int:
        return -(-self.max_response_tokens // self.segments)

    def idle_keys(self) -> dict[str, str]:
        return {} if self.speculate else {"draft_tokens": "there is no rollout.speculate"}


class ParallelSettings(Settings):
    tp: PositiveInt = 1
    """Tensor-parallel size. Heads, widths and the vocabulary need not divide by it."""
    pp: PositiveInt = 1
    """Pipeline stages. The layers need not divide by it."""
    vpp: PositiveInt = 1
    """Interleaved chunks of layers on each pipeline stage."""
    cp: PositiveInt = 1
    """Context-parallel size: how many workers share each micro-batch's tokens."""
    ep: PositiveInt = 1
    """Expert-parallel size: how many workers of a pipeline stage divide a layer's experts among them. It
    takes no further workers, and the experts need not divide by it."""
    sequence: bool = True
    """Under tensor parallelism, also divide the norms and residuals by token."""
    recompute: bool | NonNegativeInt | None = None
    """Keep only a layer's input, and compute the layer again for the backward pass: for all layers, for
    none, or for so many of each pipeline chunk's. By default as few as fit the GPU."""
    offload: Literal["none", "optimizer", "all"] | None = None
    """What waits in host memory while unused: nothing, optimizer state, or that and idle models. By
    default chosen to fit the GPU."""
    keep_optimizer: bool | None = None
    """Offloaded optimizer state stays on the GPU from a step's first update to its last, and does not
    leave after each. By default where that fits."""
    bucket_mb: PositiveFloat = 256
    """MiB of weights or gradients that are sent between workers at a time."""

    @property
    def sizes(self) -> tuple[int, ...]:
        """Those that `SIZES` names. Layouts with the same sizes share their process groups."""
        return self.tp, self.pp, self.vpp, self.cp, self.ep

    @property
    def replica_size(self) -> int:
        return self.tp * self.pp * self.cp

    @property
    def bucket_bytes(self) -> int:
        return int(self.bucket_mb * 2**20)

    @property
    def offloads_optimizer(self) -> bool:
        return self.offload in ("optimizer", "all")

    def recomputed(self, layers: int) -> int:
        """How many of a pipeline chunk's `layers` are computed again."""
        return layers if self.recompute is True else min(layers, self.recompute or 0)

    def idle_keys(self) -> dict[str, str]:
        return {"keep_optimizer": "parallel.offload is none"} if self.offload == "none" else {}


class LayoutSettings(Settings):
    """What a role has in place of `parallel.*`. It runs on the same workers as the actor."""

    tp: PositiveInt | None = None
    """This model's tensor-parallel size; by default `parallel.tp`."""
    pp: PositiveInt | None = None
    """Its pipeline stages; by default `parallel.pp`."""
    vpp: PositiveInt | None = None
    """Its interleaved chunks on each stage; by default `parallel.vpp`, or 1 if it has one stage."""
    cp: PositiveInt | None = None
    """Its context-parallel size; by default `parallel.cp`."""
    ep: PositiveInt | None = None
    """Its expert-parallel size; by default `parallel.ep`."""
    sequence: bool | None = None
    """Whether its norms and residuals are divided by token; by default `parallel.sequence`."""

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, shared: ParallelSettings) -> ParallelSettings:
        """The whole layout: these settings, and `shared` for the rest."""
        if not (given := self.given):
            return shared
        return shared.model_copy(update=({"vpp": 1} if self.pp == 1 else {}) | given)


class TrainedLayoutSettings(LayoutSettings):
    recompute: bool | NonNegativeInt | None = None
    """Which of its layers are computed again for the backward pass; by default `parallel.recompute`."""


class ClusterSettings(Settings):
    workers: PositiveInt | None = None
    """One for each device. Required on an existing cluster; else every GPU, or what the layout needs."""
    address: str | None = None
    """A Ray cluster's address. By default the job's cluster or `RAY_ADDRESS`, else a private local Ray."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is `cuda` if the cluster has a GPU at the start. Name `cuda` if it scales up from none."""
    gpu: PositiveFloat | str | None = Field(None, union_mode="left_to_right")
    """The GPU that memory is planned for: a name such as `h100`, or its GiB. By default the workers' own."""
    wait_s: NonNegativeFloat = 30
    """How long to wait for resources, at the start and after a failure. Raise it for an autoscaler."""
    stall_s: float = Field(240, ge=1)
    """A rank that gives no sign of life for so long hangs, and so do ranks that all do nothing. Raise it if
    your own loss waits for something outside. Object storage may also refuse checkpoints for so long."""
    timeout_s: PositiveFloat = 7200
    """The limit for one call to the workers, however busy they are, and for any collective within it."""

    @field_validator("gpu")
    @classmethod
    def _known(cls, gpu: float | str | None) -> float | str | None:
        if isinstance(gpu, str) and gpu.lower() not in GPU_GIB:
            raise ValueError(f"expected a number of GiB, or one of {', '.join(GPU_GIB)}")
        return gpu

    @property
    def gpu_bytes(self) -> int:
        """0 if none is named."""
        return int(2**30 * (GPU_GIB[self.gpu.lower()] if isinstance(self.gpu, str) else self.gpu or 0))


class AdamSettings(Settings):
    optimizer: Literal["adamw", "muon"] = "adamw"
    """`muon` updates the matrices of the decoder layers with Muon, and all other weights with AdamW."""
    muon_momentum: float = Field(0.95, ge=0, lt=1)
    """Muon's decay of its Nesterov momentum."""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """AdamW's decay of the first moment."""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """AdamW's decay of the second moment."""
    adam_eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay, on matrices only."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradients are scaled down to this norm."""
    balance_experts: NonNegativeFloat | Literal["auto"] = 0.0
    """How strongly a mixture's experts are [kept evenly loaded](experts.md#balancing): the weight of the
    auxiliary loss, or the step of the routers' biases. `auto` is the family's own, and 0 under an adapter."""
