"""A family without a port trains through the command line, scored by a sharded classifier."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests import oracle
from tests.runs import metrics
from tests.tiny import UNPORTED, read_jsonl, tiny_tokenizer


@pytest.mark.slow
def test_opt_trains_by_ppo_under_tp(cluster, task, tiny, tmp_path):
    policy = tiny(**UNPORTED["opt"])
    judge = tiny(
        kind=AutoModelForSequenceClassification, model_type="electra", num_labels=1, embedding_size=16
    )
    settings = [each for each in task if not each.startswith(("reward.", "model.", "cluster.workers"))]
    settings += [f"model.path={policy}", f"reward.model={judge}", "cluster.workers=2", "parallel.tp=2"]
    cluster.run("train", *settings, "rollout.tp=2", f"run.dir={tmp_path}", "run.steps=3")

    rows = metrics(tmp_path)
    assert [row["step"] for row in rows] == [1, 2, 3]
    assert all(row["rollout/logprob_gap"] < 1e-4 for row in rows)
    assert all(abs(row["actor/ref_kl"]) > 1e-3 for row in rows[1:])
    classifier = oracle.load(judge, "classifier")
    for sample in read_jsonl(tmp_path / "samples" / "step_3.jsonl"):
        ids = tiny_tokenizer().encode(f"{sample['prompt']} {sample['response']}")
        assert sample["reward"] == pytest.approx(classifier(torch.tensor([ids])).logits.item(), abs=1e-4)
    before, after = (oracle.load(folder).state_dict() for folder in (policy, tmp_path / "model"))
    assert all(
        0 < (after[name] - before[name]).abs().max() < 0.01 for name in before if "k_proj.bias" not in name
    )
