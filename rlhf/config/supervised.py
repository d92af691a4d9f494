"""The keys of `rlhf sft`, `rlhf rm` and `rlhf dpo`. Importing this loads no heavy library."""

from typing import ClassVar, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from models.settings import Settings
from rlhf.config.data import DataSettings, Name, Sources
from rlhf.config.schemas import ActorSettings, BaseConfig, BatchSettings, ReferenceSettings


class SupervisedDataSettings(DataSettings):
    """A prompt is read as `rlhf train` reads it, so that every command shows the model the same text."""

    # A class variable is no key: these two mean nothing without sampling.
    answer_key: ClassVar[None] = None  # type: ignore[misc]
    max_prompt_tokens: ClassVar[None] = None  # type: ignore[misc]

    val: Sources | None = None
    """The validation rows, given like `data.train`."""
    max_tokens: PositiveInt | None = None
    """The limit for a prompt with its response; by default the model's context."""
    overlong: Literal["drop", "truncate", "error"] = "drop"
    """What becomes of a longer row. `truncate` keeps its start. A validation row is never dropped."""


class SFTDataSettings(SupervisedDataSettings):
    completion_key: Name | None = None
    """The column of the response, or of the whole conversation; by default the first of `completion`,
    `messages`, `conversations` and `text` that a row has."""


class PairDataSettings(SupervisedDataSettings):
    chosen_key: Name = "chosen"
    """The column of the better response, or of the whole conversation that ends in it."""
    rejected_key: Name = "rejected"
    """The same for the worse response."""

    @model_validator(mode="after")
    def _two_columns(self) -> Self:
        if self.chosen_key == self.rejected_key:
            raise ValueError("data.chosen_key and data.rejected_key name the same column")
        return self


class FineTunedSettings(ActorSettings):
    lr: NonNegativeFloat = 1e-5
    """The learning rate, after warm-up and before decay."""


class SFTActorSettings(FineTunedSettings):
    balance_experts: NonNegativeFloat | Literal["auto"] = "auto"
    """As in `rlhf train`, but on by default."""


class DPOSettings(Settings):
    beta: PositiveFloat = 0.1
    """The weight of the log-ratio to the reference. A larger one keeps the policy closer to it."""


class SupervisedConfig(BaseConfig):
    data: SupervisedDataSettings
    batch: BatchSettings = BatchSettings()

    def idle_keys(self) -> dict[str, str]:
        sampling = ("run.logged_samples", "run.samples_mb", "run.silence")
        return super().idle_keys() | dict.fromkeys(sampling, "this command samples nothing")


class SFTConfig(SupervisedConfig):
    """The settings of `rlhf sft`."""

    data: SFTDataSettings
    actor: SFTActorSettings = SFTActorSettings()


class RMConfig(SupervisedConfig):
    """The settings of `rlhf rm`."""

    data: PairDataSettings
    actor: FineTunedSettings = FineTunedSettings()

    @model_validator(mode="after")
    def _scored_as_trained(self) -> Self:
        for name in self.data.chat_template_kwargs.keys() - {"chat_template"}:
            raise ValueError(
                f"data.chat_template_kwargs.{name}: as reward.model the model gets no such variable, and "
                "would read other text than it learnt on. Set it inside the chat template"
            )
        return self


class DPOConfig(SupervisedConfig):
    """The settings of `rlhf dpo`."""

    data: PairDataSettings
    dpo: DPOSettings = DPOSettings()
    reference: ReferenceSettings = ReferenceSettings()

    def idle_keys(self) -> dict[str, str]:
        return super().idle_keys() | self.reference.idle_under(self.model)
