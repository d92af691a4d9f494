"""What a workload with images adds: a model in SmolVLM's form, its processor, and the pictures."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from transformers import (
    Idefics3Config,
    Idefics3ImageProcessor,
    Idefics3Processor,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

MARKERS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]  # ids 4 to 7
_SHUFFLE = 4  # a square of so many patches a side becomes one token
_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}{% endfor %}"
)


def smolvlm(language: PreTrainedConfig, tower: dict[str, int]) -> Idefics3Config:
    text = language.to_dict() | {"tie_word_embeddings": False}
    return Idefics3Config(
        text_config=text, vision_config=tower, image_token_id=4, scale_factor=_SHUFFLE, pad_token_id=0
    )


def processor(tokenizer: PreTrainedTokenizerBase, config: Idefics3Config) -> Idefics3Processor:
    """It makes one tile of an image."""
    side, patch = config.vision_config.image_size, config.vision_config.patch_size
    size = {"longest_edge": side}
    images = Idefics3ImageProcessor(do_image_splitting=False, size=size, max_image_size=size)
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.chat_template = _TEMPLATE
    return Idefics3Processor(images, tokenizer, (side // patch // _SHUFFLE) ** 2, chat_template=_TEMPLATE)


def row(prompt: str, folder: Path, number: int) -> dict[str, Any]:
    """A prompt in TRL's form, with a picture of noise that no other has."""
    noise = np.random.default_rng(number).integers(256, size=(256, 256, 3), dtype=np.uint8)
    Image.fromarray(noise).save(folder / f"{number}.png")
    return {"prompt": [{"role": "user", "content": prompt}], "image": f"{number}.png"}
