"""A reward model that reads images, from an episode's messages to its score."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from models.files.source import read_config
from rlhf.config.loading import load
from rlhf.config.schemas import Config
from rlhf.episode import Episode, Group
from rlhf.job import Job
from rlhf.rewards.model import RewardModel
from tests import oracle
from tests.ranks import on_ranks
from tests.tiny import write_jsonl, write_tiny_model
from tests.tiny_vision import tiny_processor, write_vision_model
from tests.vision_oracle import TALL, WIDE, inputs_of
from workers.spec import Sampling, WorkerSpec

REPLIES = {"w20 w21": [20, 21], "w22": [22]}


def scores(role, batch):
    from workers.training.rank import TrainerRank

    return TrainerRank(WorkerSpec({"reward": role})).forward("reward", batch, 1.0)["scores"]


@pytest.mark.slow
def test_a_classifier_that_transformers_has_saved_sees_the_images_in_its_own_tokens(tmp_path):
    """The policy is of another family."""
    config = read_config(write_vision_model(tmp_path / "base", "gemma3"), {}, "", whole=True)
    config.num_labels = 1
    folder = write_tiny_model(tmp_path / "reward", AutoModelForSequenceClassification, config=config)
    tiny_processor("gemma3").save_pretrained(folder)
    shown = {"wide.png": WIDE, "tall.png": TALL}
    for name, image in shown.items():
        (tmp_path / name).write_bytes(image.read())
    rows = [{"prompt": [{"role": "user", "content": "<image> w9"}], "images": [name]} for name in shown]
    policy, data = (
        write_vision_model(tmp_path / "policy", "qwen2_5_vl"),
        write_jsonl(tmp_path / "a.jsonl", rows),
    )
    settings = [f"model.path={policy}", f"data.train={data}", f"reward.model={folder}"]
    job = Job.of(load(Config, [*settings, "rollout.max_response_tokens=8", "batch.prompts=2"]))
    groups = [Group(job.prompts[row], Sampling(2, 8, ()), seed=0, step=1) for row in range(2)]
    for group in groups:
        group.episodes = [Episode(group.prompt, text=text) for text in REPLIES]

    def classify(batch):
        return on_ranks(1, {}, scores, job.spec.roles["reward"], batch)[0][:, None]

    grades = RewardModel(str(folder), None).grade(groups, job.policy.tokenizer, classify)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    sequences = [[[4], image, [9, 2, 5, *ids, 2]] for image in shown.values() for ids in REPLIES.values()]
    expected = torch.cat([model(**inputs_of(folder, parts)).logits[0] for parts in sequences])
    oracle.assert_close(torch.tensor([grade.score for grade in grades.values()]), expected)
