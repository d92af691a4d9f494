"""`rlhf rm` on every ported family: its export scores alike in each of its uses."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer, dynamic_module_utils

from rlhf.config.loading import load
from rlhf.config.supervised import RMConfig
from rlhf.job import Job
from rlhf.supervised import methods
from tests import oracle, updates
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, MOE, MULTIMODAL, tiny_tokenizer, write_jsonl, write_multimodal_model
from tests.tiny_vision import VISION, write_vision_model

pytestmark = pytest.mark.slow

PAIRS = [
    {"prompt": "w6 w7", "chosen": " w8 w9", "rejected": " w10"},
    {"prompt": "w11", "chosen": " w12", "rejected": " w13 w14 w15"},
]
WITHOUT_A_CLASSIFIER = ("granite", "glm4_moe")  # in transformers


def train_and_use(start, task, folder):
    """The scores of the model that has made a step, and of its export in each use."""
    from rlhf.cli import score
    from rlhf.config.schemas import Config
    from workers.training.rank import TrainerRank

    if '"qwen2"' in (start / "config.json").read_text():  # transformers would read its words as bytes
        AutoTokenizer.from_pretrained = lambda *_, **__: tiny_tokenizer()
    pairs, export = write_jsonl(folder / "pairs.jsonl", PAIRS), folder / "model"
    job = methods.SupervisedJob.of(load(RMConfig, [f"model.path={start}", f"data.train={pairs}"]))
    trainer = TrainerRank(job.spec)
    updates.train(trainer, "actor", *methods.reward_model_loss(methods.batch_of(job.prompts)), 1e-2, 1.0)
    job.policy.describe(export, "float32")
    trainer.export("actor", export)

    uses = [f"model.path={start}", f"critic.path={export}", f"reward.model={export}"]
    spec = Job.of(load(Config, [*task, *uses])).spec
    user = TrainerRank(replace(spec, roles={name: spec.roles[name] for name in ("critic", "reward")}))
    roles = (trainer, "actor"), (user, "critic"), (user, "reward")
    scores = {name: worker.forward(name, updates.BATCH, 1.0)["scores"] for worker, name in roles}
    return scores | {"rlhf score": score._classifier(str(export))(updates.BATCH)[:, 0]}


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[pytest.mark.sweep] * (name not in WITHOUT_A_CLASSIFIER))
        for name in FAMILIES | MOE | MULTIMODAL | VISION
    ],
)
def test_a_reward_model_of_any_family_scores_as_in_transformers(family, tiny, task, tmp_path, monkeypatch):
    if config := (FAMILIES | MOE).get(family):
        start = tiny(**config)
    else:  # with a vision tower, which these pairs do not use
        start = (write_vision_model if family in VISION else write_multimodal_model)(
            tmp_path / "start", family
        )
    (uses,) = on_ranks(1, {}, train_and_use, start, task, tmp_path)

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    eager = dict.fromkeys(("attn_implementation", "experts_implementation"), "eager")
    model, report = AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "model", trust_remote_code=True, output_loading_info=True, **eager
    )
    assert not any(report.values())
    assert torch.equal(model.score.weight, load_file(tmp_path / "model/model.safetensors")["score.weight"])
    expected = oracle.outputs(model, updates.BATCH, 1.0)["scores"]
    assert expected.std() > 0.01
    oracle.assert_close(uses, dict.fromkeys(uses, expected))
