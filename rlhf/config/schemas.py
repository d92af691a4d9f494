"""All keys, section by section. Importing this loads no heavy library."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, PrivateAttr, model_validator

from models.errors import UserError
from models.settings import ModelSettings, Settings
from rlhf.config.agent import AgentSettings
from rlhf.config.algorithm import AlgorithmSettings
from rlhf.config.data import DataSettings
from rlhf.config.reward import RewardSettings, is_url
from rlhf.config.run import NEED_VALIDATION, RunSettings
from rlhf.config.sandbox import SandboxSettings
from rlhf.config.teacher import TeacherSettings
from rlhf.packages import ROOT
from workers.settings import (
    AdamSettings,
    ClusterSettings,
    LayoutSettings,
    ParallelSettings,
    RolloutSettings,
    TrainedLayoutSettings,
)

_RUN_NO_CODE = ("gsm8k", "math", "exact_match", "regex", "judge")
_NOT_IN_EVAL = {  # the keys that it does not use, in sections that it does
    "rlhf eval trains nothing": (
        *("model.lora", "model.soft_prompt"),
        *("rollout.segments", "rollout.lag", "rollout.workers", "rollout.replay_routes"),
        *("rollout.replay_truncation", "rollout.top_logprobs"),
    ),
    "rlhf eval answers all of data.val": ("data.train", "data.shuffle", "data.weights"),
    "rlhf eval samples by val.temperature and val.top_p": (
        "rollout.temperature",
        "rollout.top_p",
        "rollout.top_k",
    ),
}
_DECAYS = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


class ActorSettings(AdamSettings):
    lr: NonNegativeFloat = 1e-6
    """The learning rate, after warm-up and before decay."""
    warmup_steps: NonNegativeInt = 0
    """Step n of these uses n / warmup_steps of the rate."""
    warmup_start: float = Field(0.0, ge=0, lt=1)
    """The share of the rate from which the warm-up rises."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up."""
    decay_steps: PositiveInt | None = None
    """The step after which the schedule has reached `min_lr`. It does not follow `run.steps`."""
    min_lr: NonNegativeFloat = 0.0
    """Where the schedule ends."""

    @model_validator(mode="after")
    def _has_horizon(self) -> Self:
        if self.schedule != "constant" and (self.decay_steps or 0) <= self.warmup_steps:
            raise ValueError(f"schedule={self.schedule} needs decay_steps, larger than warmup_steps")
        if self.min_lr > self.lr:
            raise ValueError("min_lr is larger than lr")
        return self

    def rate(self, step: int) -> float:
        """Steps count from 1."""
        if step <= self.warmup_steps:
            start = self.lr * self.warmup_start
            return start + (self.lr - start) * step / self.warmup_steps
        if self.schedule == "constant" or not self.decay_steps:
            return self.lr
        progress = min(1, (step - 1 - self.warmup_steps) / (self.decay_steps - self.warmup_steps))
        return self.min_lr + (self.lr - self.min_lr) * _DECAYS[self.schedule](progress)

    def idle_keys(self) -> dict[str, str]:
        constant = self.schedule == "constant"
        idle = dict.fromkeys(("decay_steps", "min_lr") if constant else (), "the schedule is constant")
        return idle | ({} if self.optimizer == "muon" else {"muon_momentum": "the optimizer is adamw"})


class CriticSettings(ActorSettings):
    lr: NonNegativeFloat = 1e-5
    """The learning rate, after warm-up and before decay."""
    path: str | None = None
    """A language or reward model with the policy's tokenizer; by default `model.path`."""
    parallel: TrainedLayoutSettings = TrainedLayoutSettings()


class ReferenceSettings(Settings):
    path: str | None = None
    """The reference policy: a language model with the policy's tokenizer; by default `model.path`."""
    reset_every: NonNegativeInt = 0
    """After every so many steps, the reference becomes a copy of the policy. 0 is never."""
    parallel: LayoutSettings = LayoutSettings()

    @model_validator(mode="after")
    def _is_a_copy_or_another_model(self) -> Self:
        if self.path and self.reset_every:
            raise ValueError("reference.path and reference.reset_every exclude each other")
        return self

    def idle_under(self, model: ModelSettings) -> dict[str, str]:
        """The keys that an adapter leaves without effect."""
        if self.path or not (model.lora.rank or model.soft_prompt.tokens):
            return {}
        return {"reference.parallel": "without reference.path, it is the policy with its adapter off"}


class BatchSettings(Settings):
    prompts: PositiveInt = 64
    """Prompts in a step."""
    micro_tokens: PositiveInt | None = None
    """Tokens in a micro-batch, which changes memory and speed only. By default chosen to fit the GPU, and
    2,048 on a CPU."""


class SampledBatchSettings(BatchSettings):
    samples_per_prompt: PositiveInt = 8
    """Responses to each prompt."""
    prompts_per_update: PositiveInt | None = None
    """Prompts in one optimizer step; by default `batch.prompts`. More needs a callback that adds some."""
    passes: PositiveInt = 1
    """Passes over the step's samples."""

    @property
    def mini_batch_prompts(self) -> int:
        return self.prompts_per_update or self.prompts


class ValSettings(Settings):
    samples_per_prompt: PositiveInt = 1
    """Responses to each validation prompt. Several need a temperature."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that make up this much probability."""
    shown: NonNegativeInt = 0
    """How many responses each validation prints."""

    @model_validator(mode="after")
    def _sampling_needs_temperature(self) -> Self:
        if 0 < self.temperature < 0.01:
            raise ValueError("val.temperature must be 0, or at least 0.01")
        if self.temperature == 0 and (self.samples_per_prompt > 1 or self.top_p < 1):
            raise ValueError("val.samples_per_prompt and val.top_p need a val.temperature above 0")
        return self


class BaseConfig(Settings):
    """What every kind of training has."""

    model: ModelSettings
    actor: ActorSettings = ActorSettings()
    parallel: ParallelSettings = ParallelSettings()
    cluster: ClusterSettings = ClusterSettings()
    run: RunSettings = RunSettings()
    user: dict[str, Any] = {}
    """Your own keys, as `user.NAME=VALUE`. Callbacks and plugins get them by having a parameter `user`."""
    data: DataSettings

    trains: ClassVar[bool] = True
    # Keys whose value came from the environment and may be a secret, with what the user wrote.
    _written: dict[str, Any] = PrivateAttr(default_factory=dict)
    _typed: list[str] = PrivateAttr(default_factory=list)  # the keys of the user's overrides

    def replaced(self, values: Mapping[str, Any]) -> Self:
        """A copy with these values, by `section.name`. They are not checked."""
        config = self
        for key, value in values.items():
            section, _, name = key.partition(".")
            changed = getattr(config, section).model_copy(update={name: value})
            config = config.model_copy(update={section: changed})
        return config

    def layouts(self) -> list[ParallelSettings]:
        """`parallel`, and the layout of each other role of the run that may have its own."""
        idle = self.idle_keys().keys()
        used = (section for name, section in self if idle.isdisjoint((name, f"{name}.parallel")))
        return [self.parallel, *(x.parallel.over(self.parallel) for x in used if hasattr(x, "parallel"))]

    def require_inputs(self) -> None:
        """Check what a script may give as objects: the rows and the reward."""
        if self.trains and self.data.train is None:
            raise UserError("data.train is required, unless a script gives the rows as data=")

    def idle_keys(self) -> dict[str, str]:
        """Keys, or whole sections, that have no effect given the others, each with the reason."""
        idle = {} if self.data.val else dict.fromkeys(NEED_VALIDATION, "there is no data.val")
        if self.model.soft_prompt.tokens and self.actor.optimizer == "muon":
            idle["actor.optimizer"] = "a soft prompt leaves the layers' matrices frozen"
        return idle | {
            f"{name}.{key}": reason
            for name, section in self
            for key, reason in getattr(section, "idle_keys", dict)().items()
        }


class Config(BaseConfig):
    """The settings of `rlhf train`."""

    reward: RewardSettings = RewardSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    batch: SampledBatchSettings = SampledBatchSettings()
    rollout: RolloutSettings = RolloutSettings()
    agent: AgentSettings = AgentSettings()
    sandbox: SandboxSettings = SandboxSettings()
    val: ValSettings = ValSettings()
    critic: CriticSettings = CriticSettings()
    reference: ReferenceSettings = ReferenceSettings()
    teacher: TeacherSettings = TeacherSettings()

    @model_validator(mode="before")
    @classmethod
    def _data_for_agents(cls, values: Any) -> Any:
        """An agent's prompt is a list of messages, and an environment may bring its own tasks."""
        agent, data = (values.get(name) if isinstance(values, dict) else None for name in ("agent", "data"))
        if not (
            isinstance(agent, dict) and isinstance(data, dict) and any(map(agent.get, ("tools", "env", "fn")))
        ):
            return values
        if data.get("as_chat") is False:
            raise ValueError("data.as_chat must be true for an agent, whose prompt is a list of messages")
        if data.get("overlong") == "truncate":
            raise ValueError("data.overlong=truncate cannot cut an agent's messages; use drop or error")
        blank = {"train": str(ROOT / "configs" / "no_prompts.jsonl")} if agent.get("env") else {}
        return values | {"data": blank | data | {"as_chat": True}}

    @property
    def only_distills(self) -> bool:
        """Whether there is a teacher and no reward."""
        return self.teacher.is_set and not (self.reward.is_set or self.agent.fn or self.agent.env)

    def require_inputs(self) -> None:
        super().require_inputs()
        self.reward.require_fitting_functions()
        if self.algorithm.needs_groups and self.batch.samples_per_prompt < 2 and not self.only_distills:
            raise UserError(
                "batch.samples_per_prompt must be at least 2: this algorithm compares a prompt's responses"
            )
        needs_reward = self.algorithm.needs_critic or self.algorithm.whiten or self.algorithm.resample
        if self.trains and self.only_distills and needs_reward:
            raise UserError(
                "There is a teacher and no reward, which a critic, algorithm.whiten and "
                "algorithm.resample would need. Set algorithm=distill without them, or set reward.fn"
            )

    @model_validator(mode="after")
    def _losses_have_their_inputs(self) -> Self:
        if self.algorithm.loss == "score_centering" and not self.rollout.top_logprobs:
            raise ValueError("algorithm.loss=score_centering needs rollout.top_logprobs, such as 32")
        if self.teacher.prompt_template and self.agent.is_set:
            raise ValueError("teacher.prompt_template cannot rewrite the calls of an agent")
        return self

    @model_validator(mode="after")
    def _paused_episodes_fit(self) -> Self:
        segments, samples = self.rollout.segments, self.batch.samples_per_prompt + self.algorithm.needs_greedy
        needed = segments * self.batch.prompts * samples
        if self.agent.is_set and segments > 1 and self.agent.concurrency < needed:
            raise ValueError(
                f"agent.concurrency must be at least {needed}: with rollout.segments={segments}, so many "
                "episodes may be under way or paused at once"
            )
        return self

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys() | self.reference.idle_under(self.model)
        if not self.algorithm.needs_critic:
            idle["critic"] = f"algorithm.advantage={self.algorithm.advantage} has no critic"
        if not self.algorithm.kl_coef:
            idle["reference"] = "algorithm.kl_coef=0 needs no reference"
        if not self.teacher.is_set:
            idle |= {f"algorithm.teacher_{x}": "there is no teacher.path" for x in ("coef", "clip", "top_k")}
        if not self.algorithm.teacher_top_k:
            idle["algorithm.teacher_divergence"] = "there is no algorithm.teacher_top_k"
        if self.only_distills:
            idle["reward"] = "there is no reward.fn and no reward.model"
        runs_no_code = [each in _RUN_NO_CODE or is_url(each) for each in self.reward.functions]
        if runs_no_code and all(runs_no_code) and not (self.agent.is_set or self.run.callbacks):
            idle["sandbox"] = "no reward, agent or callback runs code"
        return idle

    def _all_but(self, used: tuple[str, ...], reason: str) -> dict[str, str]:
        sections = {name: type(each) for name, each in self if isinstance(each, Settings)}
        keys = (f"{name}.{key}" for name, section in sections.items() for key in section.model_fields)
        return {key: reason for key in keys if not f"{key}.".startswith(tuple(f"{each}." for each in used))}


class PlanConfig(Config):
    """The settings of `rlhf plan`: any of `train`'s, so that the same overrides serve both."""

    trains = False


class EvalConfig(Config):
    """The settings of `rlhf eval`."""

    trains = False

    def require_inputs(self) -> None:
        if self.data.val is None:
            raise UserError("data.val is required: the prompts to answer")
        super().require_inputs()

    def idle_keys(self) -> dict[str, str]:
        used = ("model", "data", "reward", "val", "rollout", "agent", "sandbox", "parallel", "cluster")
        idle = self._all_but((*used, "run.dir", "run.seed", "batch.micro_tokens"), "rlhf eval trains nothing")
        return super().idle_keys() | idle | {key: why for why, keys in _NOT_IN_EVAL.items() for key in keys}


class OptionalModelSettings(ModelSettings):
    path: str | None = None  # type: ignore[assignment]
    """The model whose tokenizer and chat template are used."""


class ScoreConfig(Config):
    """The settings of `rlhf score`."""

    model: OptionalModelSettings
    trains = False

    def idle_keys(self) -> dict[str, str]:
        used = ("model.path", "data", "reward", "sandbox", "rollout.max_response_tokens")
        pool = ("reward.timeout_s", "reward.processes", "reward.max_failed", "reward.normalise")
        return (
            super().idle_keys()
            | self._all_but(used, "rlhf score only grades")
            | dict.fromkeys(
                (*pool, "reward.resources"), "rlhf score calls each function itself, and shows its result"
            )
        )
