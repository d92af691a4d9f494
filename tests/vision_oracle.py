"""Batches with images, and what transformers' own processor and model make of each of their sequences."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from transformers import AutoProcessor

from models.files.source import read_config
from models.files.tower import tower_name
from models.images import Image, spans_within
from models.vision import Vision
from models.vision.processor import ImageProcessor
from tests import oracle, updates
from tests.tiny_vision import tiny_image, with_images
from workers.batch import Batch

WIDE, TALL, SMALL, TWIN = tiny_image(21, 9), tiny_image(10, 17, 1), tiny_image(5, 5, 2), tiny_image(21, 9, 3)


@dataclass(frozen=True)
class Sample:
    """A response as runs, each with the run that it follows: -1 for the prompt, and None for nothing."""

    prompt: list  # of lists of ids, and images
    runs: list
    replica: int = 0  # where there are two


_ONE, _TWO, _TEXT = [[1, 7], WIDE, [9]], [[1], TALL, SMALL, [30, 31], WIDE, [5]], [[1, 20, 21]]
FLAT = [  # the second replica has no image
    Sample(_ONE, [(-1, [[11, 12, 13]])]),
    Sample(_TEXT, [(-1, [[40, 41]])], 1),
    Sample(_TWO, [(-1, [[14, 15]])]),
    Sample(_ONE, [(-1, [[16], SMALL, [17, 18]])]),
    Sample([[1, 8]], [(-1, [[42]])]),
    Sample(_ONE, [(-1, [[19] * 30])]),  # which takes its prompt into a second micro-batch
    Sample([[1, 7], TWIN, [9]], [(-1, [[11, 12, 13]])]),  # the first one's ids, with another image
]
TREES = [  # both replicas have WIDE
    Sample(
        _ONE, [(-1, [[11], TALL, [12]]), (0, [[13, 14]]), (0, [[15], SMALL, [16]]), (2, [[17]]), (-1, [[18]])]
    ),
    Sample(_TEXT, [(-1, [[22], WIDE, [23]]), (None, [[1], SMALL, [24]]), (0, [[25, 26]])], 1),
    Sample(_TEXT, [(-1, [[27, 28]]), (-1, [[29]])], 1),
]


@cache
def processor_of(folder):
    return AutoProcessor.from_pretrained(folder)


def role_of(folder, head="language", optimizer=None, trained=False, **overrides):
    config = read_config(folder, {}, "model.path", whole=True)
    vision = Vision(config, ImageProcessor.open(folder, config, overrides), trained)
    return replace(oracle.role_of(folder, head, optimizer), vision=vision)


def batch_of(role, samples):
    """With a random weight for every output."""

    def tokens(parts):
        return with_images(role.vision.processor, processor_of(role.folder).tokenizer, parts)

    prompts = list({id(sample.prompt): sample.prompt for sample in samples}.values())
    responses, spans, after = [], [], []
    for sample in samples:
        size, ids, own = len(tokens(sample.prompt)[0]), [], ()
        last = {None: -1, -1: size - 1}
        for run, (parent, parts) in enumerate(sample.runs):
            more, images = tokens(parts)
            own += spans_within(images, 0, to=len(ids))
            after += [last[parent], *range(size + len(ids), size + len(ids) + len(more) - 1)]
            ids += more
            last[run] = size + len(ids) - 1
        responses.append(ids)
        spans.append(own)
    prompt_ids, prompt_spans = zip(*map(tokens, prompts), strict=True)
    group = [[id(each) for each in prompts].index(id(sample.prompt)) for sample in samples]
    batch = Batch.of(prompt_ids, responses, group).with_images(prompt_spans, spans)
    weights = torch.randn(3, len(after), generator=torch.Generator().manual_seed(0)) / 20
    after = torch.tensor(after)
    if any(len(sample.runs) > 1 for sample in samples):
        batch = batch.with_per_token(after=after, mask=after >= 0)
    return batch.with_per_token(first=weights[0], second=weights[1]).with_per_response(
        third=weights[2, : len(batch)]
    )


def inputs_of(folder, parts, **options):
    """transformers' inputs for one sequence."""
    processor = processor_of(folder)
    words = processor.tokenizer.convert_ids_to_tokens
    image = processor.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}]).split()[1]
    text = " ".join(image if isinstance(part, Image) else " ".join(words(part)) for part in parts)
    images = [part.open() for part in parts if isinstance(part, Image)]
    return processor(text=[text], images=[images] if images else None, return_tensors="pt", **options)


def outputs(model, folder, samples, **options):
    """Each run is computed as the end of a whole sequence. A token that follows none gets 0."""
    columns = {}
    for sample in samples:
        paths = {None: [], -1: sample.prompt}
        for run, (parent, parts) in enumerate(sample.runs):
            paths[run] = paths[parent] + parts
            inputs, own = inputs_of(folder, paths[run], **options), inputs_of(folder, parts, **options)
            ids, count = inputs["input_ids"][0], own["input_ids"].shape[1]
            if hasattr(model, "score"):
                values = model.score(model.base_model(**inputs).last_hidden_state)[0, :, 0]
                row = {"values": values[:-1]}
            else:
                logits = model(**inputs).logits[0, -len(ids) : -1] / updates.TEMPERATURE
                distribution = torch.distributions.Categorical(logits=logits)
                row = {"logprobs": distribution.log_prob(ids[1:]), "entropy": distribution.entropy()}
            for name, column in row.items():
                columns.setdefault(name, []).append(torch.nn.functional.pad(column, (1, 0))[-count:])
        if hasattr(model, "score"):
            columns.setdefault("scores", []).append(values[-1:])
    return {name: torch.cat(parts) for name, parts in columns.items()}


def expected(model, role, **options):
    """The outputs for FLAT and for TREES, and the gradients of both together, under our names."""
    pairs = [(outputs(model, role.folder, x, **options), batch_of(role, x)) for x in (FLAT, TREES)]
    gradients = oracle.gradients(model, sum(oracle.weighted_sum(*pair)[0] for pair in pairs))
    towers = role.vision.processor.family.modules

    def ours(name):
        if any(f".{module}." in name for module in towers):
            return tower_name(name)
        return name.replace(".text_model.", ".")

    results = [
        replace(batch, per_token={}, per_response={})
        .with_per_token(**{name: x.detach() for name, x in columns.items() if name != "scores"})
        .with_per_response(**{name: x.detach() for name, x in columns.items() if name == "scores"})
        for columns, batch in pairs
    ]
    return results, {ours(name): x for name, x in gradients.items() if x is not None}


def _shares(worker, name):
    role, replicas = worker.spec.roles["actor"], worker.spec.layout_of(name).replica_size
    replicas = torch.distributed.get_world_size() // replicas
    for samples in FLAT, TREES:
        rows = np.flatnonzero([each.replica % replicas == worker.replica(name) for each in samples])
        yield rows, batch_of(role, samples).select(rows)


def forward(worker, name):
    return {
        "outputs": [(rows, worker.forward(name, x, updates.TEMPERATURE)) for rows, x in _shares(worker, name)]
    }


def update(worker, name):
    """This rank's outputs, and its gradient blocks and their norm after passes over FLAT and TREES."""
    record, gradients = forward(worker, name), updates.keep_gradients(worker, name)
    for _, share in _shares(worker, name):
        if isinstance(
            error := worker.forward_backward(name, share, oracle.weighted_sum, updates.TEMPERATURE), Exception
        ):
            raise error
    return record | {"norm": worker.optim_step(name, updates.LR).grad_norm, "blocks": gradients[0]}


def check_outputs(results, records):
    for at, whole in enumerate(results):
        answered = [pair for record in records if (pair := record["outputs"][at])[1] is not None]
        assert sorted(row for rows, _ in answered for row in rows) == list(range(len(whole)))
        for rows, ours in answered:
            theirs = whole.select(rows)
            oracle.assert_close(ours.per_token | ours.per_response, theirs.per_token | theirs.per_response)
