"""The base of all settings, and the `model.*` keys. Importing this loads no heavy library."""

from typing import Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeInt,
    PositiveFloat,
    ValidationInfo,
    field_validator,
    model_validator,
)


class Settings(BaseModel):
    """One section of keys: typed, frozen, and each described by the string below it."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and kind not in (bool, Any) and bool not in get_args(kind):
            raise ValueError("this key is not a switch")
        return value


class LoraSettings(Settings):
    rank: NonNegativeInt = 0
    """Freeze the policy, and train LoRA of this rank on its layers' linear weights. 0 is no LoRA."""
    alpha: PositiveFloat | None = None
    """LoRA's update is multiplied by alpha / rank. By default it equals the rank."""


class SoftPromptSettings(Settings):
    tokens: NonNegativeInt = 0
    """Freeze the policy, and train so many embeddings in front of every prompt. 0 is no soft prompt."""
    text: str | None = None
    """They start as this text's tokens, repeated to fill them; by default as random tokens."""


class ModelSettings(Settings):
    path: str
    """The policy: a folder or a hub id."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 with float32 master weights on a GPU, and float32 on a CPU."""
    config: dict[str, Any] = {}
    """Overrides of the model's own config, given to trainer and engine alike."""
    vision: Literal["frozen", "train"] = "frozen"
    """Whether the policy's vision tower and its projector are trained; under LoRA too, they are in full."""
    image_processor: dict[str, Any] = {}
    """Overrides of how many tokens an image becomes: Qwen's `max_pixels`, SmolVLM's `do_image_splitting`."""
    lora: LoraSettings = LoraSettings()
    soft_prompt: SoftPromptSettings = SoftPromptSettings()

    @model_validator(mode="after")
    def _one_adapter(self) -> Self:
        if self.lora.rank and self.soft_prompt.tokens:
            raise ValueError("model.lora.rank and model.soft_prompt.tokens exclude each other; set one")
        if self.vision == "train" and self.soft_prompt.tokens:
            raise ValueError("model.soft_prompt.tokens freezes all weights, so model.vision must be frozen")
        return self

    def idle_keys(self) -> dict[str, str]:
        idle = {} if self.lora.rank else {"lora.alpha": "model.lora.rank is 0"}
        return idle | (
            {} if self.soft_prompt.tokens else {"soft_prompt.text": "model.soft_prompt.tokens is 0"}
        )
