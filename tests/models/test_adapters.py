"""LoRA and soft prompts against PEFT and vLLM, under several layouts."""

from functools import cache

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from models.settings import ModelSettings
from rlhf.policy import Policy
from tests import oracle, updates
from tests.ranks import on_ranks
from tests.tiny import FAMILIES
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
    "soft-granite": (FAMILIES["granite"], SOFT),
    "soft-gpt2": (FAMILIES["gpt2"], SOFT),
}
LAYOUTS = {
    "tp2": (2, {"tp": 2}),
    "tp3-without-sp": (3, {"tp": 3, "sequence": False, "bucket_mb": 0.02}),
    "pp2-dp2": (4, {"pp": 2, "offload": "all", "recompute": True}),
}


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
    from workers.worker import Worker

    records = {}
    for name, own in roles.items():
        worker = Worker(WorkerSpec(own, ParallelSettings(**layout), micro_tokens=30))
        assert list(worker._models) == ["actor"]
        first = updates.update(worker, "actor")
        worker.export("actor", out / name)
        reference = updates.forward(worker, "reference")
        records[name] = {"first": first, "reference": reference, "second": updates.update(worker, "actor")}
    return records


@pytest.fixture(scope="module")
def launched(policies, tmp_path_factory):
    @cache
    def launch(name):
        (size, layout), out = LAYOUTS[name], tmp_path_factory.mktemp(name)
        for case, policy in policies.items():
            policy.describe(out / case, "float32")
        roles = {case: roles_of(policy) for case, policy in policies.items()}
        return on_ranks(size, layout, two_updates, roles, layout, out), out

    return launch


def under_peft(base, export):
    model = PeftModel.from_pretrained(oracle.load(base), export / "adapter").eval()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name or "prompt_encoder" in name)
    return model


def as_saved(name):
    return "prompt_embeddings" if "prompt_encoder" in name else name.replace(".default", "")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_adapter_equals_peft(case, layout, policies, launched):
    (ranks, out), base = launched(layout), policies[case].folder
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


@pytest.mark.parametrize("case", CASES)
def test_the_layout_does_not_change_an_adapter(case, launched):
    first, *others = (
        load_file(launched(name)[1] / case / "adapter" / "adapter_model.safetensors") for name in LAYOUTS
    )
    for other in others:
        oracle.assert_close(other, first)


def test_a_soft_prompt_starts_as_its_text(policies, launched):
    export = launched("tp2")[1] / "soft-granite" / "adapter" / "adapter_model.safetensors"
    table = oracle.load(policies["soft-granite"].folder).get_input_embeddings()
    expected = table(torch.tensor([60, 7, 31, 60, 7]))
    oracle.assert_close(load_file(export)["prompt_embeddings"], expected, 1.001 * updates.LR)  # one Adam step
