"""The base of all settings, and the `model.*` keys. Importing this loads no heavy library."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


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
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation not in (bool, Any):
            raise ValueError("this key is not a switch")
        return value


class ModelSettings(Settings):
    path: str
    """The policy: a folder or a hub id."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 with float32 master weights on a GPU, and float32 on a CPU."""
    config: dict[str, Any] = {}
    """Overrides of the model's own config, given to trainer and engine alike."""
