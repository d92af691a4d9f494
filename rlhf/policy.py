"""The model being trained, as the controller knows it: config and tokenizer, but no weights."""

import copy
import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from models.errors import UserError
from models.families import require_supported
from models.settings import ModelSettings
from models.source import load_tokenizer, locate, read_config, stop_ids
from workers.settings import AdamSettings
from workers.spec import Role

_PROBES, _PROBE_BYTES = 256, 4096


@dataclass(frozen=True)
class Policy:
    path: str
    folder: Path
    config: Any  # transformers', with `model.config` applied
    tokenizer: Any

    @classmethod
    def open(cls, settings: ModelSettings, weights: bool = True) -> Self:
        folder = locate(settings.path, "model.path", weights)
        config = read_config(folder, settings.config, "model.path")
        require_supported(config, "model.path")
        tokenizer = load_tokenizer(folder, "model.path")
        if len(tokenizer) > config.vocab_size:
            raise UserError(
                f"model.path: its tokenizer has {len(tokenizer)} tokens, its model only {config.vocab_size}"
            )
        return cls(settings.path, folder, config, tokenizer)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return tuple(stop_ids(self.folder, self.config, self.tokenizer))

    def role(self, head: Literal["language", "value"], optimizer: AdamSettings | None = None) -> Role:
        return Role("model.path", self.path, self.folder, self.config, head, optimizer)

    def describe(self, folder: Path, dtype: str) -> None:
        """Write all of a Hugging Face model but its weights."""
        config = copy.deepcopy(self.config)
        config.dtype = dtype
        config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        if (generation := self.folder / "generation_config.json").exists():
            shutil.copyfile(generation, folder / generation.name)


def fingerprint(folder: Path) -> str:
    """Tells models apart wherever they lie, from their config and evenly spaced pieces of their weights."""
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    for path in sorted(folder.glob("model*.safetensors")):
        with path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, max(_PROBE_BYTES, size // _PROBES)):
                digest.update(os.pread(file.fileno(), _PROBE_BYTES, offset))
    return digest.hexdigest()
