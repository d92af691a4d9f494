"""The model being trained, as the controller knows it: config and tokenizer, but no weights."""

import random
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self

from models.errors import UserError
from models.families import is_quantised, is_transposed, require_supported
from models.families.weights import has_head_of_its_own
from models.files import adapters, hub, storage
from models.files.adapters import Adapter, Lora, SoftPrompt
from models.files.classifiers import is_classifier, make_reward_model, stands_alone, write_classifier_source
from models.files.export import (
    add_transformers_4_names,
    copy_sentencepiece_files,
    drop_base,
    name_base,
    write_stop_ids,
)
from models.files.language_model import is_multimodal, processor_files
from models.files.source import (
    load_tokenizer,
    locate,
    read_config,
    stop_ids,
    without_quantization,
)
from models.files.untrained import untrained_weights
from models.files.vocabulary import beyond_embedding
from models.settings import ModelSettings
from models.sizes import context_of
from models.vision import Vision
from rlhf import console
from rlhf.chat.renderer import Renderer
from rlhf.chat.template import Variables
from rlhf.roles.vision import open_vision
from rlhf.secrets import masked
from workers.settings import AdamSettings
from workers.spec import Role


@dataclass(frozen=True)
class Policy:
    path: str
    folder: Path
    config: Any  # transformers', with `model.config` applied
    tokenizer: Any
    adapter: Adapter | None = None
    started: datetime = field(default_factory=datetime.now)  # the time that its chat template is told
    turn_end_ids: frozenset[int] = frozenset()  # tokens at which this run teaches it to stop
    vision: Vision | None = None  # with one it reads images

    @classmethod
    def open(
        cls,
        settings: ModelSettings,
        weights: bool = True,
        seed: int = 0,
        started: datetime | None = None,
        with_tokenizer: bool = True,
    ) -> Self:
        folder = locate(settings.path, "model.path", weights)
        config = read_config(folder, settings.config, "model.path")
        require_supported(config, "model.path")
        if has_head_of_its_own(config, folder):
            if "tie_word_embeddings" in settings.config:
                outcome = "and model.config.tie_word_embeddings drops it"
            else:
                config.tie_word_embeddings = False  # as transformers does
                outcome = "so the two are not tied, although config.json says so"
            console.warn(f"model.path: the stored head differs from the embedding, {outcome}")
        tokenizer = load_tokenizer(folder, "model.path") if with_tokenizer else None
        adapter = _adapter(settings, config, tokenizer, seed)
        vision = open_vision(folder, settings)
        return cls(
            settings.path, folder, config, tokenizer, adapter, started or datetime.now(), vision=vision
        )

    def renderer(self, variables: Variables) -> Renderer:
        """`variables` is `data.chat_template_kwargs`."""
        processor = self.vision.processor if self.vision else None
        return Renderer(self.tokenizer, variables, self.started, processor=processor)

    def without_images(self) -> Self:
        """The policy of a run that will have no image, and so needs nothing of a tower."""
        if self.vision and self.vision.trained:
            raise UserError("model.vision=train would have no effect: the data has no images")
        return replace(self, vision=None)

    @property
    def context(self) -> int:
        """How many tokens a prompt and its response may have."""
        return context_of(self.config) - adapters.prefix_length(self.adapter)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return tuple(sorted({*stop_ids(self.folder, self.config, self.tokenizer), *self.turn_end_ids}))

    def role(self, head: Literal["language", "value"], optimizer: AdamSettings | None = None) -> Role:
        """It reads images through the tower in the files."""
        vision = self.vision and replace(self.vision, trained=False)
        return Role("model.path", self.path, self.folder, self.config, head, optimizer, vision=vision)

    def actor(self, head: Literal["language", "value"], optimizer: AdamSettings) -> Role:
        if (
            is_quantised(self.config)
            and self.config.quantization_config["quant_method"] == "gptq"
            and not self.adapter
        ):
            raise UserError(
                "model.path has a quantization_config, and GPTQ weights stay frozen. Set model.lora.rank, "
                "or use the unquantised weights"
            )
        if head == "value" and isinstance(self.adapter, SoftPrompt):
            raise UserError("model.soft_prompt is for a policy; train a reward model with model.lora.rank")
        return replace(self.role(head, optimizer), adapter=self.adapter, vision=self.vision)

    def reference(self) -> Role:
        return replace(self.role("language"), base_of="actor" if self.adapter else None)

    def description(self, dtype: str) -> dict[str, bytes]:
        """The files that `describe` writes, by name."""
        with tempfile.TemporaryDirectory() as folder:
            self.describe(Path(folder), dtype)
            return {name: path.read_bytes() for name, path in storage.files_in(Path(folder)).items()}

    def describe(self, folder: Path, dtype: str) -> None:
        """Write all of a Hugging Face model but its weights."""
        config = without_quantization(self.config)
        config.dtype = dtype
        base, commit = str(self.folder) if Path(self.path).expanduser().is_dir() else masked(self.path), None
        if hub.is_snapshot(self.folder, self.path):
            base, commit = hub.repository(self.path), self.folder.name
        # A reward model is the language model alone, if it can be that and has learnt from text alone.
        is_reward, outer = is_classifier(config.architectures), config
        is_whole = not is_reward or (is_multimodal(self.folder) and (self.vision or not stands_alone(config)))
        if is_whole and is_multimodal(self.folder):
            outer = without_quantization(read_config(self.folder, {}, "model.path", whole=True))
            outer.update(
                {"text_config": config, "dtype": dtype, "tie_word_embeddings": config.tie_word_embeddings}
            )
            if is_reward:
                vars(config).pop("auto_map", None)
                make_reward_model(outer)
        outer.save_pretrained(folder)
        for file in processor_files(self.folder) if outer is not config else ():
            shutil.copyfile(file, folder / file.name)
        if is_reward and self.vision:  # it must later see images as it has learnt to
            self.vision.processor.save(folder)
        if is_whole and (is_multimodal(self.folder) or untrained_weights(config, self.folder)):
            name_base(folder, f"{base}@{commit}" if commit else base)
        else:
            drop_base(folder)
        write_classifier_source(folder, outer)
        self.tokenizer.save_pretrained(folder)
        copy_sentencepiece_files(self.folder, folder)
        if (generation := self.folder / "generation_config.json").exists():
            shutil.copyfile(generation, folder / generation.name)
        write_stop_ids(folder, self.stop_ids)
        add_transformers_4_names(folder)
        if self.adapter:
            adapters.describe(folder, self.adapter, base, is_transposed(config), commit)


def _adapter(settings: ModelSettings, config: Any, tokenizer: Any, seed: int) -> Adapter | None:
    """The LoRA or the soft prompt that the settings ask for, or `None` to train all weights."""
    lora, count, text = settings.lora, settings.soft_prompt.tokens, settings.soft_prompt.text
    if lora.rank:
        return Lora(lora.rank, lora.alpha or lora.rank, seed)
    if not count:
        return None
    if getattr(config, "hidden_size_per_layer_input", 0):
        raise UserError(
            "model.soft_prompt has no token ids for this model's per-layer embeddings; use model.lora.rank"
        )
    if count >= (context := context_of(config)):
        raise UserError(f"model.soft_prompt.tokens is {count}, but the model's context is {context}")
    if tokenizer is None:  # to `rlhf plan`, only its size matters
        return SoftPrompt((0,) * count)
    if text is None:
        return SoftPrompt(
            tuple(random.Random(seed).choices(range(min(len(tokenizer), config.vocab_size)), k=count))
        )
    ids = tokenizer.encode(text, add_special_tokens=False)
    if reason := beyond_embedding(ids, config.vocab_size, tokenizer):
        raise UserError(f"model.soft_prompt.text {reason}")
    if not 0 < len(ids) <= count:
        raise UserError(
            f"model.soft_prompt.text has {len(ids)} tokens; it needs 1 to model.soft_prompt.tokens ({count})"
        )
    return SoftPrompt(tuple((ids * count)[:count]))
