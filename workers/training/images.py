"""A micro-batch's images in its pack: their rows, their positions, and the attention within them."""

from dataclasses import replace

import numpy as np
import torch
from megatron.core import parallel_state

from models.images import ImageSpan, spans_within
from models.parallel.packing import Pack, in_pack_order
from models.parallel.segments import Segments
from models.vision.positions import mrope_positions
from models.vision.processor import ImageProcessor
from workers.batch import Batch


def with_images(
    packed: Pack, batch: Batch, processor: ImageProcessor, prefix: int, sequence_parallel: bool
) -> Pack:
    """The batch's pack with all but its `features`. Its prompts begin with `prefix` further rows."""
    prompts = [(prefix, *each) for each in zip(batch.prompts(), batch.prompt_images, strict=True)]
    responses = [
        (0, *each) for each in zip(batch.split(batch.response_ids), batch.response_images, strict=True)
    ]
    spans: list[ImageSpan] = []
    places, size = [], 0  # for each span, the rows that take its features
    for before, ids, own in in_pack_order(prompts, responses, batch.group.tolist()):
        size += before
        spans += spans_within(own, 0, to=size)
        places += [size + x.start + np.flatnonzero(ids[x.start : x.stop] == processor.token_id) for x in own]
        size += len(ids)

    segments, length = packed.segments, len(packed.ids)
    start = length * parallel_state.get_context_parallel_rank()
    if processor.family.bidirectional:
        runs = (run for rows in places for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1))
        blocks = [range(run[0], run[-1] + 1) for run in runs]
        packed = replace(packed, segments=Segments(segments.lengths, segments.parents, blocks))
    if processor.family.grid:
        positions = mrope_positions(processor, spans, segments.lengths, segments.parents)
        packed = replace(packed, mrope_positions=torch.from_numpy(positions[start : start + length]))

    if sequence_parallel:
        length //= parallel_state.get_tensor_model_parallel_world_size()
        start += length * parallel_state.get_tensor_model_parallel_rank()
    cuts = [slice(*rows.searchsorted([start, start + length]).tolist()) for rows in places]
    own_rows = np.concatenate([rows[cut] for rows, cut in zip(places, cuts, strict=True)]) - start
    portions = [(span.image, cut) for span, cut in zip(spans, cuts, strict=True) if cut.start < cut.stop]
    return replace(packed, image_rows=torch.from_numpy(own_rows), portions=portions)
