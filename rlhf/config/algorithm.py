"""The `algorithm.*` keys, whose defaults are the `ppo` preset. Importing this loads no heavy library."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, ValidationInfo, field_validator, model_validator

from models.settings import Settings

type Need = Literal["critic", "greedy", "groups"]

_NEEDS: dict[str, tuple[Need, ...]] = {
    "gae": ("critic",),
    "grpo": ("groups",),
    "dr_grpo": ("groups",),
    "rloo": ("groups",),
    "reinforce": (),
    "remax": ("greedy",),
    "gpg": ("groups",),
    "gdpo": ("groups",),
    "otb": ("groups",),
}
_CLIPS = ("clip_low", "clip_high", "dual_clip")
_BOUNDS_OF = {  # each built-in loss, with those of the bounds that it reads
    "ppo": _CLIPS,
    "gspo": _CLIPS,
    "cispo": _CLIPS[:2],
    "gmpo": _CLIPS[:2],
    "dppo_tv": _CLIPS,
    "dppo_kl": _CLIPS,
    "sapo": (),
    "reinforce": (),
    "score_centering": (),
}
BUILT_IN = {"advantage": tuple(_NEEDS), "loss": tuple(_BOUNDS_OF)}
_CRITERION = re.compile(r"(token|seq_sum|seq_mean)_k[123]|seq_max_k[23]")


class AlgorithmSettings(Settings):
    advantage: str = "gae"
    """How rewards become advantages: `gae`, `grpo`, `dr_grpo`, `rloo`, `reinforce`, `remax`, `gpg`, `gdpo`,
    `otb` or `file.py:name`."""
    advantage_needs: tuple[Need, ...] = ()
    """What your own advantage function needs: any of `critic`, `greedy` and `groups`."""
    gamma: float = Field(1.0, ge=0, le=1)
    """The discount for each token, in `gae` and `reinforce`."""
    lam: float = Field(1.0, ge=0, le=1)
    """GAE's lambda: at 1 the critic is only a baseline; lower values trust it more."""
    gdpo_parts: list[str] = []
    """The parts of the reward that `gdpo` normalises apart, named as in the metrics below `reward/`.
    `total` is the whole reward."""
    gdpo_weights: list[float] | None = None
    """A weight for each of `gdpo_parts`; by default all are 1."""
    whiten: bool = True
    """Shift and scale the advantages to mean 0 and variance 1 over the step's tokens."""

    loss: str = "ppo"
    """The policy loss: `ppo`, `gspo`, `cispo`, `gmpo`, `dppo_tv`, `dppo_kl`, `sapo`, `reinforce`,
    `score_centering` or `file.py:name`."""
    average: Literal["token", "sequence", "constant"] = "token"
    """What weighs the same in a loss: each `token`, each `sequence`, or each token under a `constant`
    divisor, the number of responses times `rollout.max_response_tokens`."""
    clip_low: float = Field(0.2, ge=0, le=1)
    """The ratio of new to old probability is clipped below at 1 - clip_low."""
    clip_high: float = Field(0.2, ge=0)
    """The ratio of new to old probability is clipped above at 1 + clip_high."""
    dual_clip: float | None = Field(None, gt=1)
    """Where the advantage is negative, a ratio above this gives no gradient. Null is off."""
    sapo_temperatures: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.05)
    """How steep SAPO's gate is for a positive advantage, and for a negative one."""
    entropy_coef: float = Field(0.0, ge=0)
    """The weight of the entropy bonus."""
    sampler_cap: float | None = Field(2.0, ge=1)
    """The cap on the per-token weights that correct the sampler's gap. Null leaves the gap uncorrected."""
    sampler_mask: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(gt=1)]] | None = None
    """`[low, high]`: leave a token out of the policy loss if the ratio of its old probability to the
    sampler's lies outside. Null is off."""
    sampler_level: Literal["token", "sequence"] = "token"
    """Whether `sampler_cap` and `sampler_mask` act on each token's ratio, or on a response's product."""
    sampler_reject: dict[str, PositiveFloat | tuple[PositiveFloat, PositiveFloat]] = {}
    """Leave tokens or responses out of the policy loss by how far the sampler was off, as in
    `{seq_max_k2: 2.5}`. A criterion that ends in `k1` takes `[low, high]`."""
    old_policy: Literal["trainer", "sampler"] = "trainer"
    """Whose log-probs the loss's ratio is taken against. `sampler` saves the trainer's pass for them."""
    mask_truncated: bool = False
    """Leave responses that hit the length limit out of the losses. Their rewards stay in the baseline."""
    resample: int = Field(0, ge=0)
    """Dynamic sampling: how many further rounds of prompts a step may draw to replace groups whose
    scores are all equal. 0 is off."""

    kl_coef: float = Field(0.02, ge=0)
    """The weight of the KL divergence from the reference model. At 0 no reference model is loaded."""
    kl_in: Literal["reward", "loss"] = "reward"
    """Whether the KL is taken from each token's reward or added to the loss."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k1"
    """With d = log-prob - reference log-prob: `k1` is d, `k2` is d^2 / 2, `k3` is exp(-d) - 1 + d."""
    kl_target: float | None = Field(None, gt=0)
    """Adapt the KL coefficient after each step, to steer the KL per token to this. Null keeps it fixed."""

    teacher_coef: float = Field(1.0, ge=0)
    """On-policy distillation: each token's advantage gains this much of the teacher's log-prob less the
    policy's. With `teacher_top_k`, it is the weight of the divergence in the loss."""
    teacher_clip: PositiveFloat | None = None
    """The bound, either way, on the teacher's term at one token, before `teacher_coef`. Null is off."""
    teacher_top_k: int | None = Field(None, ge=1)
    """Distil at each position from so many of the teacher's likeliest tokens. Null uses the sampled one."""
    teacher_divergence: Literal["reverse", "forward", "jensen_shannon"] = "reverse"
    """What `teacher_top_k` lowers: `reverse` is KL(policy, teacher), and `forward` is KL(teacher, policy)."""

    value_clip: float | None = Field(0.2, gt=0)
    """How far a value may move within a step before the value loss stops pulling it. Null is off."""
    critic_warmup: int = Field(0, ge=0)
    """Steps at the start in which only the critic trains."""

    @field_validator("advantage", "loss")
    @classmethod
    def _built_in_or_plugin(cls, value: str, info: ValidationInfo) -> str:
        names = BUILT_IN[str(info.field_name)]
        file, _, name = value.rpartition(":")
        if value not in names and not (file.endswith(".py") and name.isidentifier()):
            raise ValueError(f"expected one of {', '.join(names)}, or file.py:name")
        return value

    @field_validator("sampler_reject")
    @classmethod
    def _known_criteria(cls, criteria: dict[str, Any]) -> dict[str, Any]:
        for name, bound in criteria.items():
            if not _CRITERION.fullmatch(name):
                raise ValueError(f"{name} is none of token_kN, seq_sum_kN, seq_mean_kN and seq_max_k2 or _k3")
            if name.endswith("k1") != isinstance(bound, tuple) or (
                name.endswith("k1") and bound[0] > bound[1]
            ):
                raise ValueError(f"{name} takes {'[low, high]' if name.endswith('k1') else 'one number'}")
        return criteria

    @model_validator(mode="after")
    def _has_parts(self) -> Self:
        if self.advantage != "gdpo":
            return self
        if not self.gdpo_parts or len(self.gdpo_weights or self.gdpo_parts) != len(self.gdpo_parts):
            raise ValueError("gdpo needs algorithm.gdpo_parts, and as many algorithm.gdpo_weights if any")
        if self.kl_coef and self.kl_in == "reward" and "total" not in self.gdpo_parts:
            raise ValueError("a KL in the reward needs total among algorithm.gdpo_parts; or set kl_in=loss")
        return self

    @property
    def weighs_by_sampler(self) -> bool:
        """Whether `sampler_cap` weighs the loss. A ratio against the sampler has that weight already."""
        has_ratio = self.old_policy == "sampler" and self.loss not in ("reinforce", "score_centering")
        return self.sampler_cap is not None and not has_ratio

    @property
    def needs_critic(self) -> bool:
        return "critic" in self._needs

    @property
    def needs_greedy(self) -> bool:
        """Whether each prompt also needs the reward of its greedy response."""
        return "greedy" in self._needs

    @property
    def needs_groups(self) -> bool:
        """Whether a prompt's responses are compared with each other, so that one is not enough."""
        return "groups" in self._needs or self.resample > 0

    @property
    def _needs(self) -> tuple[Need, ...]:
        return _NEEDS.get(self.advantage, self.advantage_needs)

    def idle_keys(self) -> dict[str, str]:
        """The keys that have no effect given the others, each with the reason."""
        advantage, loss = f"algorithm.advantage={self.advantage}", f"algorithm.loss={self.loss}"
        idle = {}
        if self.advantage in _NEEDS:  # a plugin receives the settings and may read any of them
            idle["advantage_needs"] = f"{advantage} is not a function of your own"
            if self.advantage not in ("gae", "reinforce"):
                idle["gamma"] = f"{advantage} has no discount"
            if self.advantage != "gae":
                idle["lam"] = f"{advantage} does not use GAE"
            if self.advantage != "gdpo":
                idle |= dict.fromkeys(("gdpo_parts", "gdpo_weights"), f"{advantage} is not gdpo")
        if self.loss in _BOUNDS_OF:
            idle |= {key: f"{loss} has no such bound" for key in _CLIPS if key not in _BOUNDS_OF[self.loss]}
            if self.loss != "sapo":
                idle["sapo_temperatures"] = f"{loss} is not sapo"
        if self.sampler_cap is not None and not self.weighs_by_sampler:
            idle["sampler_cap"] = "under algorithm.old_policy=sampler the ratio corrects the gap"
        if self.loss == "score_centering" or not (self.weighs_by_sampler or self.sampler_mask):
            idle["sampler_level"] = "no weight or mask is taken from a response's ratio to the sampler"
        if not self.kl_coef:
            idle["kl_target"] = "algorithm.kl_coef=0 leaves no coefficient to adapt"
        if not self.needs_critic:
            idle |= dict.fromkeys(("value_clip", "critic_warmup"), f"{advantage} has no critic")
        return idle
