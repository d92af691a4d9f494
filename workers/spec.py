"""What the controller tells the workers, and what they answer."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from models.files import hub
from models.files.adapters import Adapter
from models.files.source import locate
from models.files.storage import is_url
from models.images import ImageSpans
from models.vision import Vision
from workers.settings import AdamSettings, LayoutSettings, ParallelSettings, RolloutSettings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class Role:
    """One model that the workers hold."""

    key: str  # the setting that named it
    path: str  # as the user gave it
    folder: Path  # where the controller found it
    config: "PreTrainedConfig"
    # A classifier is any transformers model for sequence classification, over one tensor-parallel group.
    head: Literal["language", "value", "classifier"]
    optimizer: AdamSettings | None = None  # frozen without one
    adapter: Adapter | None = None  # with one, only it is trained
    base_of: str | None = None  # this role has no weights: it is that role with its adapter off
    reset_every: int = 0  # it is frozen, but takes the actor's weights after every so many steps
    layout_key: str = "parallel"  # the section of the settings that gives its layout
    layout: LayoutSettings = field(default_factory=LayoutSettings)  # in place of `WorkerSpec.parallel`
    vision: Vision | None = None  # with one it reads images

    def local_folder(self) -> Path:
        """Another node has its own copy of the working directory and its own hub cache.

        `workers.model_files` has made that copy whole before any model is built.
        """
        if self.folder.is_dir() and not is_url(self.path):
            return self.folder
        if hub.is_snapshot(self.folder, self.path):
            return hub.snapshot(self.path, commit=self.folder.name)
        return locate(self.path, self.key)


@dataclass(frozen=True)
class WorkerSpec:
    roles: dict[str, Role]  # the engine samples from "actor"
    parallel: ParallelSettings = field(default_factory=ParallelSettings)
    dtype: str = "auto"
    micro_tokens: int | None = None
    rollout: RolloutSettings | None = None  # no engine without it
    context: int = 0  # the most tokens of a prompt with its response
    step_samples: int = 1  # these three only guide the memory settings
    update_samples: int = 1
    step_updates: int = 1  # of each trained role

    @property
    def engine_workers(self) -> int:
        """The workers that hold only an engine. They have the last ranks."""
        return self.rollout.workers if self.rollout else 0

    def layout_of(self, role: str) -> ParallelSettings:
        """The layout that a role runs under. The actor's is `parallel`."""
        return self.roles[self.roles[role].base_of or role].layout.over(self.parallel)

    def dtype_on(self, gpu: bool) -> str:
        return self.dtype if self.dtype != "auto" else "bfloat16" if gpu else "float32"

    def micro_tokens_on(self, gpu: bool) -> int:
        return self.micro_tokens or (8192 if gpu else 2048)


@dataclass(frozen=True)
class Sampling:
    samples: int  # for each prompt
    max_tokens: int
    stop_ids: tuple[int, ...]
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    stop: tuple[str, ...] = ()  # a response ends with the token that completes one of these
    top_k: int | None = None
    # Stored runs know a sampling by its repr, which these two would change.
    top_logprobs: int = field(default=0, repr=False)  # gives `sampler_top_ids` and `sampler_top_logprobs`
    returns_kept: bool = field(default=False, repr=False)  # gives `kept_ids`, of which there are `top_k`


@dataclass(frozen=True)
class Request:
    """Samples of one prompt. Sample i is called `number + i`, and is drawn with `seed + i`."""

    number: int
    prompt: list[int] | np.ndarray
    seed: int
    sampling: Sampling
    sampled: int = 0  # so many tokens at the prompt's end are the response's earlier segments
    known_tokens: int = 0  # for so many tokens at the prompt's start, no column has an entry
    images: ImageSpans = ()  # in the prompt, whose ids are expanded already


@dataclass(frozen=True)
class Update:
    """The result of one optimizer step. If `grad_norm` is not finite, the step was skipped."""

    metrics: dict[str, float]  # those of its losses, summed over all their batches
    grad_norm: float  # before clipping
