"""The names of a vision tower's tensors, which are ours and the same however its model is stored."""

from pathlib import Path
from typing import Any

from models.files.weights import open_weights

TOWER = "tower."  # and then the name in transformers' base model


def is_tower(name: str) -> bool:
    return name.startswith(TOWER)


def tower_name(stored: str) -> str:
    """Files may have the prefix of the model with a head, and the level that transformers 4 gave SigLIP."""
    return TOWER + stored.removeprefix("model.").replace(".vision_model.", ".")


def tower_weights(folder: Path) -> dict[str, Any]:
    """The lazy slices of a whole multimodal model, each under the name that it would have in a tower."""
    return {tower_name(name): stored for name, stored in open_weights(folder).items()}
