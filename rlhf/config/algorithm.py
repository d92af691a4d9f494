"""The `algorithm.*` keys, whose defaults are the `ppo` preset. Importing this loads no heavy library."""

from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator

from models.settings import Settings

type Need = Literal["critic", "greedy", "groups"]

_NEEDS: dict[str, tuple[Need, ...]] = {
    "gae": ("critic",),
    "grpo": ("groups",),
    "dr_grpo": ("groups",),
    "rloo": ("groups",),
    "reinforce": (),
    "remax": ("greedy",),
}
BUILT_IN = {"advantage": tuple(_NEEDS), "loss": ("ppo", "gspo", "cispo", "score_centering")}


class AlgorithmSettings(Settings):
    advantage: str = "gae"
    """How rewards become advantages: `gae`, `grpo`, `dr_grpo`, `rloo`, `reinforce`, `remax` or
    `file.py:name`."""
    advantage_needs: tuple[Need, ...] = ()
    """What your own advantage function needs: any of `critic`, `greedy` and `groups`."""
    gamma: float = Field(1.0, ge=0, le=1)
    """The discount for each token, in `gae` and `reinforce`."""
    lam: float = Field(1.0, ge=0, le=1)
    """GAE's lambda: at 1 the critic is only a baseline; lower values trust it more."""
    whiten: bool = True
    """Shift and scale the advantages to mean 0 and variance 1 over the step's tokens."""

    loss: str = "ppo"
    """The policy loss: `ppo`, `gspo`, `cispo`, `score_centering` or `file.py:name`."""
    average: Literal["token", "sequence", "constant"] = "token"
    """What weighs the same in a loss: each `token`, each `sequence`, or each token under a `constant`
    divisor, the number of responses times `rollout.max_response_tokens`."""
    clip_low: float = Field(0.2, ge=0, le=1)
    """The ratio of new to old probability is clipped below at 1 - clip_low."""
    clip_high: float = Field(0.2, ge=0)
    """The ratio of new to old probability is clipped above at 1 + clip_high."""
    dual_clip: float | None = Field(None, gt=1)
    """Where the advantage is negative, a ratio above this gives no gradient. Null is off."""
    entropy_coef: float = Field(0.0, ge=0)
    """The weight of the entropy bonus."""
    sampler_cap: float | None = Field(2.0, ge=1)
    """The cap on the per-token weights that correct the sampler's gap. Null leaves the gap uncorrected."""
    sampler_mask: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(gt=1)]] | None = None
    """`[low, high]`: leave a token out of the policy loss if the ratio of its old probability to the
    sampler's lies outside. Null is off."""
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

    @property
    def roles(self) -> list[str]:
        """The models that the workers must hold for this algorithm."""
        needed = {"actor": True, "reference": self.kl_coef > 0, "critic": self.needs_critic}
        return [role for role, is_needed in needed.items() if is_needed]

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
        built_in = self.advantage in _NEEDS  # a plugin receives the settings and may read any of them
        advantage = f"algorithm.advantage={self.advantage}"
        rules = {
            "advantage_needs": (built_in, f"{advantage} is not a function of your own"),
            "gamma": (
                built_in and self.advantage not in ("gae", "reinforce"),
                f"{advantage} has no discount",
            ),
            "lam": (built_in and self.advantage != "gae", f"{advantage} does not use GAE"),
            "dual_clip": (self.loss == "cispo", "algorithm.loss=cispo bounds the ratio with clip_high"),
            "kl_target": (self.kl_coef == 0, "algorithm.kl_coef=0 leaves no coefficient to adapt"),
            "value_clip": (not self.needs_critic, f"{advantage} has no critic"),
            "critic_warmup": (not self.needs_critic, f"{advantage} has no critic"),
        }
        if self.loss == "score_centering":
            rules |= dict.fromkeys(
                ("clip_low", "clip_high", "dual_clip"), (True, "score centering clips no ratio")
            )
        return {key: reason for key, (idle, reason) in rules.items() if idle}
