"""Whole runs of models in the forms in which the largest are published."""

import pytest
from safetensors.torch import load_file

from rlhf.runs.checkpoints import export
from tests import oracle
from tests.every_family import write_family
from tests.quantised import write_fp8
from tests.runs import metrics
from tests.sampling import add_prediction_head, write_sticky_model
from tests.tiny import MOE

pytestmark = pytest.mark.sweep


def train(cluster, task, model, run, *more):
    """The tensors of the run's export, which must be those of its last checkpoint."""
    settings = [each for each in task if not each.startswith(("model.", "cluster.workers"))]
    settings += [f"model.path={model}", f"run.dir={run}", "run.steps=2", "cluster.workers=2"]
    cluster.run("train", *settings, *more)
    assert [row["rollout/logprob_gap"] < 1e-4 for row in metrics(run)] == [True, True]
    export(run, run / "again")
    exported = load_file(run / "model" / "model.safetensors")
    oracle.assert_close(load_file(run / "again" / "model.safetensors"), exported, 1e-6)
    return exported


def test_fp8_files_train_with_drafts_from_their_own_head(cluster, task, tmp_path):
    plain = add_prediction_head(write_sticky_model(tmp_path / "plain", 0, **MOE["deepseek_v3"]))
    model = write_fp8(plain, tmp_path / "fp8", [16, 16])
    exported = train(cluster, task, model, tmp_path / "run", "rollout.speculate=mtp", "rollout.tp=2")
    assert exported.keys() == load_file(plain / "model.safetensors").keys()


def test_a_mixture_without_a_port_trains_by_lora_with_an_engine_of_its_own(cluster, task, tmp_path):
    plain = write_family(tmp_path / "plain", "ernie4_5_moe", num_hidden_layers=2)
    model = write_fp8(plain, tmp_path / "fp8", [16, 16])
    exported = train(cluster, task, model, tmp_path / "run", "model.lora.rank=4", "rollout.workers=1")
    assert exported.keys() == load_file(plain / "model.safetensors").keys()
