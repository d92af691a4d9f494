"""The families that read images. It imports no torch, and finds an image's tokens from its size alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import ceil, floor, sqrt
from typing import Any

from models.errors import UserError

type Options = Mapping[str, Any]  # an image processor's settings, under transformers' names
type Size = tuple[int, int]  # height and width


@dataclass(frozen=True)
class VisionFamily:
    modules: tuple[str, ...]  # the tower and its projector, in transformers' base model
    processor: str  # transformers' class, from a picture to pixels
    inputs: tuple[str, ...]  # those of its outputs that `get_image_features` takes
    marker: str  # what the chat template writes for an image
    placeholder: str  # the token whose rows take the features
    expand: Callable[[Size, Options, str], str]  # the text in the marker's place, given one tile's text
    adjustable: Options  # what `model.image_processor` may set, with the values for files that have none
    fixed: Options = field(default_factory=dict)  # the same for the other settings that `expand` reads
    tile_tokens: Callable[[Any], int] = lambda config: 1
    grid: Callable[[Size, Options], Size] | None = None  # an image's rows and columns of tokens, for M-RoPE
    varlen: bool = False  # its tower gives FlashAttention the `cu_seqlens` of its runs of patches
    bidirectional: bool = False  # the tokens of a tile see each other


def _qwen_grid(size: Size, options: Options) -> Size:
    """Whole tokens on each side, of about the picture's shape, and within the bounds on its pixels."""
    side, pixels = options["patch_size"] * options["merge_size"], size[0] * size[1]
    if max(size) > 200 * min(size):
        raise UserError(f"the image has {size[1]} x {size[0]} pixels; a side may be 200 times the other")
    fewest, most = options["size"]["shortest_edge"], options["size"]["longest_edge"]
    rows, columns = (round(length / side) for length in size)
    if rows * columns * side**2 > most:
        rows, columns = (max(1, floor(length / sqrt(pixels / most) / side)) for length in size)
    elif rows * columns * side**2 < fewest:
        rows, columns = (ceil(length * sqrt(fewest / pixels) / side) for length in size)
    return rows, columns


def _qwen(size: Size, options: Options, tile: str) -> str:
    rows, columns = _qwen_grid(size, options)
    return tile * (rows * columns)


def _gemma3(size: Size, options: Options, tile: str) -> str:
    """With pan and scan, a long picture is also shown in crops."""
    whole = f"\n\n<start_of_image>{tile}<end_of_image>\n\n"
    (short, long), smallest = sorted(size), options["pan_and_scan_min_crop_size"]
    crops = max(2, min(floor(long / short + 0.5), long // smallest))
    crops = min(crops, options["pan_and_scan_max_num_crops"])
    is_long = long / short >= options["pan_and_scan_min_ratio_to_activate"]
    if not (options["do_pan_and_scan"] and is_long and min(short, ceil(long / crops)) >= smallest):
        return whole
    introduction = f"Here is the original image {whole} and here are some crops to help you see better "
    return introduction + " ".join([whole] * crops)


def _idefics3(size: Size, options: Options, tile: str) -> str:
    """Rows of tiles, and then the whole picture as one more."""
    edge, side = "<fake_token_around_image>", options["max_image_size"]["longest_edge"]
    whole, is_wide = f"{edge}<global-img>{tile}{edge}", size[1] >= size[0]

    def shorter(longer: int, height: int, width: int) -> int:
        return int(longer / (width / height) if width >= height else longer * (width / height))

    def oriented(longer: int, other: int) -> Size:
        return (max(other, 1), longer) if is_wide else (longer, max(other, 1))

    longest = options["size"]["longest_edge"]
    size = oriented(longest, (other := shorter(longest, *size)) + other % 2)
    if longest > 4096:  # transformers goes no further
        size = oriented(4096, shorter(4096, *size))
    along = ceil(max(size) / side)
    rows, columns = oriented(along, ceil(shorter(along * side, *size) / side))
    if not options["do_image_splitting"] or along == 1:
        return whole
    lines = (
        "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
        for row in range(rows)
    )
    return "\n".join([*lines, "", whole])


_QWEN = VisionFamily(
    modules=("visual",),
    processor="Qwen2VLImageProcessor",
    inputs=("pixel_values", "image_grid_thw"),
    marker="<|image_pad|>",
    placeholder="<|image_pad|>",
    expand=_qwen,
    adjustable={"size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}},
    fixed={"patch_size": 14, "merge_size": 2},
    grid=_qwen_grid,
    varlen=True,
)
# By the model_type of the whole model.
VISION_FAMILIES = dict.fromkeys(
    ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN
) | {
    "gemma3": VisionFamily(
        modules=("vision_tower", "multi_modal_projector"),
        processor="Gemma3ImageProcessor",
        inputs=("pixel_values",),
        marker="<start_of_image>",
        placeholder="<image_soft_token>",
        expand=_gemma3,
        adjustable={
            "do_pan_and_scan": False,
            "pan_and_scan_min_crop_size": 256,
            "pan_and_scan_max_num_crops": 4,
            "pan_and_scan_min_ratio_to_activate": 1.2,
        },
        tile_tokens=lambda config: config.mm_tokens_per_image,
        bidirectional=True,
    ),
    "idefics3": VisionFamily(
        modules=("vision_model", "connector"),
        processor="Idefics3ImageProcessorPil",  # torchvision 0.26 lacks its Lanczos filter
        inputs=("pixel_values", "pixel_attention_mask"),
        marker="<image>",
        placeholder="<image>",
        expand=_idefics3,
        adjustable={"do_image_splitting": True, "size": {"longest_edge": 4 * 364}},
        fixed={"max_image_size": {"longest_edge": 364}},
        tile_tokens=lambda config: (
            (config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2
        ),
    ),
}
