"""Each command's loss, gradient and validation equal what transformers makes of the rows' text."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification

from rlhf.config import supervised as settings
from rlhf.config.loading import load
from rlhf.runs.best import Criterion, usual_metric
from rlhf.runs.step import Progress, Step
from rlhf.runs.trainers import Trainers
from rlhf.supervised import methods
from tests import oracle
from tests.ranks import on_ranks
from tests.tiny import EOS, TEMPLATE, tiny_tokenizer, write_jsonl
from tests.updates import keep_gradients

pytestmark = pytest.mark.slow

BETA = 0.3
# It drops w59 from earlier turns, as others drop reasoning.
FORGETFUL = TEMPLATE.replace("m['content']", "m['content'] if loop.last else m['content'].replace('w59', '')")
LR = {"sft": 1e-3, "rm": 2e-2, "dpo": 1e-4}  # such that the second gradient is far above the tolerance


def chat(*turns):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


# Each row, and what it means: the text that the model reads, with the assistant's words in brackets.
DEMONSTRATIONS = [
    (
        {"messages": chat("w6 w7", "w8 w9", "w10", "w59 w11 w12", "w13", "w14")},
        "<user> w6 w7 </s> <assistant> [w8] [w9] [</s>] <user> w10 </s> <assistant> [w59] [w11] [w12] [</s>]",
        "<user> w6 w7 </s> <assistant> w8 w9 </s> <user> w10 </s> <assistant> w11 w12 </s> "
        "<user> w13 </s> <assistant> [w14] [</s>]",
    ),
    ({"prompt": "w20 w21", "completion": " w22 w23"}, "w20 w21 [w22] [w23] [</s>]"),
    (
        {"prompt": chat("w30", "w31", "w32"), "completion": chat("", "w33")[1:]},
        "<user> w30 </s> <assistant> w31 </s> <user> w32 </s> <assistant> [w33] [</s>]",
    ),
]
PAIRS = [
    (
        {"prompt": "w6 w7", "chosen": " w8 w9", "rejected": " w8 w10 w11"},
        "w6 w7 [w8] [w9] [</s>]",
        "w6 w7 [w8] [w10] [w11] [</s>]",
    ),
    (
        {"chosen": chat("w20", "w21", "w22", "w23 w24"), "rejected": chat("w20", "w21", "w22", "w25")},
        "<user> w20 </s> <assistant> w21 </s> <user> w22 </s> <assistant> [w23] [w24] [</s>]",
        "<user> w20 </s> <assistant> w21 </s> <user> w22 </s> <assistant> [w25] [</s>]",
    ),
    (
        {"chosen": "w30 w31 w42", "rejected": "w30 w31 w53 w34"},
        "w30 w31 [w42] [</s>]",
        "w30 w31 [w53] [w34] [</s>]",
    ),
]
# Under FORGETFUL each of these responses is two sequences.
BRANCHED = (
    {"chosen": chat("w40", "w59 w41", "w42", "w43"), "rejected": chat("w40", "w44 w59", "w45", "w46 w47")},
    "<user> w40 </s> <assistant> [w59] [w41] [</s>] | "
    "<user> w40 </s> <assistant> w41 </s> <user> w42 </s> <assistant> [w43] [</s>]",
    "<user> w40 </s> <assistant> [w44] [w59] [</s>] | "
    "<user> w40 </s> <assistant> w44 </s> <user> w45 </s> <assistant> [w46] [w47] [</s>]",
)
COMMANDS = {
    "sft": (settings.SFTConfig, DEMONSTRATIONS),
    "rm": (settings.RMConfig, PAIRS),
    "dpo": (settings.DPOConfig, [*PAIRS[:2], BRANCHED]),
}


def ids_and_labels(text):
    words = text.split()
    ids = torch.tensor([tiny_tokenizer().convert_tokens_to_ids([word.strip("[]") for word in words])])
    return ids, ids.where(torch.tensor([word.startswith("[") for word in words]), -100)


def log_probability(model, text):
    sequences = map(ids_and_labels, text.split(" | "))
    return sum(-model(ids, labels=labels).loss * (labels >= 0).sum() for ids, labels in sequences)


def expected(command, model, reference):
    """The loss, and the validation metrics."""
    if command == "sft":
        texts = [text for _, *own in DEMONSTRATIONS for text in own]
        loss = -sum(log_probability(model, text) for text in texts) / "".join(texts).count("[")
        return loss, {"val/loss": loss.item()}

    def reward(text):
        if command == "rm":
            return model(ids_and_labels(text)[0]).logits[0, 0]
        return BETA * (log_probability(model, text) - log_probability(reference, text).detach())

    pairs = COMMANDS[command][1]
    chosen, rejected = (torch.stack([reward(pair[side]) for pair in pairs]) for side in (1, 2))
    margin = chosen - rejected
    measures = {"loss": -logsigmoid(margin), "accuracy": margin > 0, "margin": margin, "chosen": chosen}
    return measures["loss"].mean(), {f"val/{name}": x.float().mean().item() for name, x in measures.items()}


class OneReplica:
    """Stands in for `TrainerGroup` on each rank, and keeps each update's result and gradient."""

    def __init__(self, spec):
        from workers.training.rank import TrainerRank

        self.worker, self.updates = TrainerRank(spec), []
        self.spec, self.trained_roles = spec, ["actor"]
        self.gradients = keep_gradients(self.worker, "actor")

    def share_done(self):
        return 0

    def forward_backward(self, *arguments):
        return SimpleNamespace(result=lambda: self.worker.forward_backward(*arguments))

    def optim_step(self, *arguments):
        self.updates.append(self.worker.optim_step(*arguments))
        return SimpleNamespace(result=lambda: self.updates[-1])

    def forward(self, role, batch):
        result = [self.worker.forward(role, batch.bare(), 1.0)]
        torch.distributed.broadcast_object_list(result)
        return SimpleNamespace(result=lambda: result[0].per_token | result[0].per_response)


def second_step(overrides, out):
    """The first step moves the model off its reference, and the reward head off zero. It is exported."""
    results = {}
    for command, (schema, _) in COMMANDS.items():
        job = methods.SupervisedJob.of(loaded := load(schema, overrides[command]))
        assert job.spec.rollout is None
        workers = OneReplica(job.spec)
        methods.learn(job, Trainers(workers, step := Step(Progress())), step, methods.next_batch(job, step))
        if torch.distributed.get_rank() == 0:
            job.policy.describe(out / command, "float32")
        workers.worker.export("actor", out / command)
        validation = methods.validate(job, workers)
        methods.learn(
            job, Trainers(workers, step := Step(Progress(1, 3))), step, methods.next_batch(job, step)
        )
        results[command] = (
            workers.updates[-1].metrics,
            workers.gradients[-1],
            (validation, Criterion.of(usual_metric(loaded))),
        )
    return results


@pytest.mark.parametrize("tp", [1, 2])
def test_sft_rm_and_dpo_equal_transformers(tp, tiny, tmp_path):
    start, overrides = tiny(pad_token_id=EOS, tie_word_embeddings=True), {}
    for command, (_, rows) in COMMANDS.items():
        file = write_jsonl(tmp_path / f"{command}.jsonl", [row for row, *_ in rows])
        overrides[command] = [
            f"model.path={start}",
            f"data.train={file}",
            f"parallel.tp={tp}",
            f"actor.lr={LR[command]}",
        ]
        # Twice the rows, so that validation takes them in batches of unequal weight.
        again = write_jsonl(
            tmp_path / f"{command}-again.jsonl", [row for row, *_ in sorted(rows * 2, key=str)]
        )
        overrides[command] += [f"data.val={again}", "batch.prompts=3", "batch.micro_tokens=20"]
    for command in "sft", "dpo":
        overrides[command].append(f'data.chat_template_kwargs.chat_template="{FORGETFUL}"')
    overrides["dpo"].append(f"dpo.beta={BETA}")
    ranks = on_ranks(tp, {"tp": tp}, second_step, overrides, tmp_path)

    for command in COMMANDS:
        model = oracle.load(tmp_path / command, "value" if command == "rm" else "language")
        # transformers gives the pad id's embedding no gradient as an input, though here it is also EOS.
        model.get_input_embeddings().padding_idx = None
        loss, validation = expected(command, model, oracle.load(start))
        gradients = oracle.gradients(model, loss)
        assert all(gradient.abs().max() > 1e-3 for gradient in gradients.values())
        unseen = {name: torch.ones_like(gradient, dtype=torch.bool) for name, gradient in gradients.items()}
        for _, blocks, (metrics, criterion) in (rank[command] for rank in ranks):
            assert metrics == pytest.approx(validation, abs=1e-4)
            assert criterion == (("val/loss", -1) if command == "sft" else ("val/accuracy", 1))
            for name, origin, values in blocks:
                where = tuple(slice(at, at + size) for at, size in zip(origin, values.shape, strict=True))
                oracle.assert_close(values, gradients[name][where])
                unseen[name][where] = False
        assert not any(mask.any() for mask in unseen.values())
        assert ranks[0][command][0][f"{command}/loss"] == pytest.approx(loss.item(), abs=1e-4)

    model, report = AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "rm", output_loading_info=True
    )
    assert not any(report.values())
    assert (model.config.architectures, model.num_labels) == (["LlamaForSequenceClassification"], 1)
