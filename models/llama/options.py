"""Which Llama configs the port covers."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# Static scalings. Frequencies that change with the length would differ between sampler and trainer.
ROPE_TYPES = ("default", "linear", "llama3")


def unsupported(config: "PreTrainedConfig") -> str | None:
    rope = config.rope_parameters
    if rope["rope_type"] not in ROPE_TYPES:
        return f"rope_type {rope['rope_type']!r} is not supported; the supported are {', '.join(ROPE_TYPES)}"
    if rope.get("partial_rotary_factor", 1) != 1:
        return "partial_rotary_factor is not supported"
    if config.hidden_act != "silu":
        return f"hidden_act {config.hidden_act!r} is not supported; only silu is"
    return None
