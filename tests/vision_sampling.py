"""Sampling from prompts with images, and transformers' log-probs of what was sampled."""

import torch
from transformers import AutoProcessor

from tests import oracle, updates
from tests.tiny_vision import PLACEHOLDER, tiny_image, with_images
from workers.batch import Batch
from workers.launch import build_rank
from workers.spec import Request, Sampling
from workers.weight_sync import load_engine

TEMPERATURE = 0.7
WIDE, TALL, TWIN = tiny_image(22, 9), tiny_image(8, 16, seed=1), tiny_image(22, 9, seed=2)
# Two sizes; text alone; the first prompt's ids with another image; an image twice, around a placeholder that
# an earlier turn has sampled; and the first prompt with a later turn.
PROMPTS = [
    [[1, 7], WIDE, [9, 30], TALL, [12]],
    [[1, 20, 21]],
    [[1, 7], TWIN, [9, 30], TALL, [12]],
    [[1], TALL, [8, PLACEHOLDER, 8], TALL, [5]],
    [[1, 7], WIDE, [9, 30], TALL, [12, 13, 14], TWIN, [5]],
]
_MARKS = {"gemma3": "token_type_ids", "idefics3": None}  # the input that says which tokens are an image's


def sample(engine, processor, tokenizer, samples=2):
    """A batch of samples of `PROMPTS`. The last prompt comes when the others have ended, as a turn would."""
    prompts, spans = zip(*(with_images(processor, tokenizer, parts) for parts in PROMPTS), strict=True)
    sampling = Sampling(samples, 6, (), TEMPERATURE)
    requests = [Request(at * samples, ids, at, sampling, images=spans[at]) for at, ids in enumerate(prompts)]
    ended = dict(engine.advance(requests[:-1], steps=999)) | dict(engine.advance(requests[-1:], steps=999))
    ids, columns, _ = zip(*(ended[number] for number in range(len(prompts) * samples)), strict=True)
    batch = Batch.of(prompts, ids, [number // samples for number in range(len(ids))])
    logprobs = torch.cat([torch.tensor(each["sampler_logprobs"]) for each in columns])
    return batch.with_images(spans, [()] * len(ids)).with_per_token(sampler_logprobs=logprobs)


def around_an_update(spec, tokenizer, export):
    """Samples before and after it, and the trainer's log-probs of both after it."""
    trainer, engine = build_rank(spec)
    processor, batches = spec.roles["actor"].vision.processor, []
    for version in 0, 1:
        if version:
            weights = torch.linspace(-1, 1, len(batches[0].response_ids))
            weighted = batches[0].with_per_token(first=weights, second=weights)
            updates.train(trainer, "actor", weighted, oracle.weighted_sum, updates.LR, TEMPERATURE)
        load_engine(trainer, engine, version)
        batches.append(sample(engine, processor, tokenizer))
    scored = [trainer.forward("actor", batch, TEMPERATURE) for batch in batches]
    trainer.export("actor", export)
    return batches, scored


class Reader:
    """transformers' model and processor in a folder."""

    def __init__(self, folder, **options):
        """`options` are for the image processor."""
        self.model, self.processor = oracle.load(folder), AutoProcessor.from_pretrained(folder)
        self.options = options | {"return_tensors": "pt"}
        # transformers finds images by their id, so a placeholder that is plain text gets another.
        embedding = self.model.get_input_embeddings()
        self.plain = len(embedding.weight)
        embedding.weight = torch.nn.Parameter(torch.cat([embedding.weight, embedding.weight[[PLACEHOLDER]]]))

    @torch.no_grad()
    def logprobs(self, ids, spans, temperature=TEMPERATURE):
        """Of each token but the first."""
        ids = torch.as_tensor(ids).long()
        read = ids.where(ids != PLACEHOLDER, self.plain)
        for span in spans:
            read[span.start : span.stop] = ids[span.start : span.stop]
        inputs = {}
        if spans:
            pixels = self.processor.image_processor([[x.image.open() for x in spans]], **self.options)
            inputs = {name: each for name, each in pixels.items() if name.startswith(("pixel", "image_grid"))}
            if name := _MARKS.get(self.model.config.model_type, "mm_token_type_ids"):
                inputs[name] = (read == PLACEHOLDER)[None].int()
        self.model.model.rope_deltas = None  # which Qwen keeps from its last call
        logits = self.model(read[None], **inputs).logits[0, :-1]
        return (logits / temperature).log_softmax(1).gather(1, ids[1:, None])[:, 0]

    def gap(self, batch):
        """How far the sampler's log-probs are from these."""
        prompts, expected = batch.prompts(), []
        for at, response in zip(batch.group.tolist(), batch.split(batch.response_ids), strict=True):
            whole = self.logprobs(torch.cat([prompts[at], response]), batch.prompt_images[at])
            expected.append(whole[-len(response) :])
        return (torch.cat(expected) - batch["sampler_logprobs"]).abs().max().item()
