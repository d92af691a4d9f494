"""LoRA and soft prompts against PEFT and vLLM, under several layouts."""

from functools import cache

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from models.errors import UserError
from models.settings import ModelSettings
from rlhf.roles.policy import Policy
from tests import oracle, updates
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, UNPORTED
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Position ids are not supported")]

LORA = {"lora": {"rank": 3, "alpha": 6}}
SOFT = {"soft_prompt": {"tokens": 5, "text": "w60 w7 w31"}}
# name: the model's config, the adapter
CASES = {
    "lora-llama": ({"tie_word_embeddings": True}, LORA),
    "lora-gpt2": (FAMILIES["gpt2"], LORA),
    "lora-gpt_neox": (FAMILIES["gpt_neox"], LORA),
    "lora-phi3": (UNPORTED["phi3"], LORA),
    "soft-opt": (UNPORTED["opt"], SOFT),
    "soft-granite": (FAMILIES["granite"], SOFT),
    "soft-gpt2": (FAMILIES["gpt2"], SOFT),
}
# name: the workers, the layout, and the cases that `make test` runs under it. `make sweep` runs the rest.
LAYOUTS = {
    "tp2": (2, {"tp": 2}, list(CASES)),
    "tp3-without-sp": (3, {"tp": 3, "sequence": False, "bucket_mb": 0.02}, ["lora-gpt_neox", "soft-granite"]),
    "pp2-dp2": (4, {"pp": 2, "offload": "all", "recompute": True}, ["lora-llama", "soft-gpt2"]),
}
RUNS = [
    (case, layout)
    for layout, (_, sizes, _) in LAYOUTS.items()
    for case, (config, _) in CASES.items()
    if config not in UNPORTED.values() or "pp" not in sizes
]


def is_usual(case, layout):
    return case in LAYOUTS[layout][2]


@pytest.fixture(scope="module")
def policies(tiny):
    return {
        name: Policy.open(ModelSettings(path=str(tiny(**config)), **adapter))
        for name, (config, adapter) in CASES.items()
    }


def roles_of(policy):
    return {"actor": policy.actor("language", updates.ADAM), "reference": policy.reference()}


def two_updates(roles, layout, out):
    """The first moves LoRA's B off zero. The export lies between the two."""
    from workers.training.rank import TrainerRank

    records = {}
    for name, own in roles.items():
        worker = TrainerRank(WorkerSpec(own, ParallelSettings(**layout), micro_tokens=30))
        assert list(worker.models) == ["actor"]
        first = updates.update(worker, "actor")
        worker.export("actor", out / name)
        reference = updates.forward(worker, "reference")
        records[name] = {"first": first, "reference": reference, "second": updates.update(worker, "actor")}
    return records


@pytest.fixture(scope="module")
def launched(policies, tmp_path_factory):
    @cache
    def launch(name, usual):
        (size, layout, _), out = LAYOUTS[name], tmp_path_factory.mktemp(name)
        for case, policy in policies.items():
            policy.describe(out / case, "float32")
        roles = {x: roles_of(policies[x]) for x in CASES if (x, name) in RUNS and is_usual(x, name) == usual}
        return on_ranks(size, layout, two_updates, roles, layout, out), out

    return launch


def under_peft(base, export):
    model = PeftModel.from_pretrained(oracle.load(base), export / "adapter").eval()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name or "prompt_encoder" in name)
    return model


def as_saved(name):
    return "prompt_embeddings" if "prompt_encoder" in name else name.replace(".default", "")


@pytest.mark.parametrize(
    ("case", "layout"), [pytest.param(*x, marks=() if is_usual(*x) else pytest.mark.sweep) for x in RUNS]
)
def test_an_adapter_equals_peft_and_is_the_same_under_any_layout(case, layout, policies, launched):
    (ranks, out), base = launched(layout, is_usual(case, layout)), policies[case].folder
    first, reference, second = (
        [rank[case][key] for rank in ranks] for key in ("first", "reference", "second")
    )
    updates.check_update(under_peft(base, out / case), second, as_saved)
    updates.check_outputs(oracle.load(base), reference)
    with pytest.raises(AssertionError, match="not close"):
        updates.check_outputs(oracle.load(base), second)
    if "lora" in case:
        updates.check_outputs(oracle.load(base), first)
        updates.check_outputs(oracle.load(out / case), second)
    else:
        assert not list((out / case).glob("*.safetensors"))
    if layout != "tp2":
        files = (
            each / case / "adapter" / "adapter_model.safetensors" for each in (out, launched("tp2", True)[1])
        )
        oracle.assert_close(*map(load_file, files))


def test_a_soft_prompt_starts_as_its_text(policies, launched):
    export = launched("tp2", True)[1] / "soft-granite" / "adapter" / "adapter_model.safetensors"
    table = oracle.load(policies["soft-granite"].folder).get_input_embeddings()
    expected = table(torch.tensor([60, 7, 31, 60, 7]))
    oracle.assert_close(load_file(export)["prompt_embeddings"], expected, 1.001 * updates.LR)  # one Adam step


def train_a_reward_model(role, other_rank, out):
    from workers.training.rank import TrainerRank

    worker, other = (
        TrainerRank(WorkerSpec({"actor": each}, ParallelSettings(tp=2))) for each in (role, other_rank)
    )
    for _ in range(2):  # the head starts at zero, so the first update does not reach LoRA
        updates.update(worker, "actor")
    worker.export("actor", out)
    updates.save(worker, "actor", out / "saved")
    with pytest.raises(UserError, match=r"has no .*lora_.* of the shape"):
        other.load("actor", out / "saved")
    return updates.update(worker, "actor")


def test_a_reward_model_trains_its_head_beside_lora(tiny, tmp_path):
    policy, other = (Policy.open(ModelSettings(path=str(tiny()), lora={"rank": rank})) for rank in (3, 2))
    policy.config.num_labels = 1
    policy.describe(tmp_path, "float32")
    roles = [each.actor("value", updates.ADAM) for each in (policy, other)]
    records = on_ranks(2, {"tp": 2}, train_a_reward_model, *roles, tmp_path)
    updates.check_outputs(oracle.load(tmp_path, "value"), records)
    base = AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=1)
    adapted = PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True).get_base_model()

    def ours(name):
        return "score.weight" if "score" in name else f"base_model.model.{as_saved(name)}"

    updates.check_update(adapted, records, ours)
