"""GPTQ checkpoints load as the weights that vLLM's utilities packed into them."""

import pytest
from safetensors.torch import load_file
from transformers import AutoConfig

from models.errors import UserError
from models.families import require_supported
from models.files.weights import open_weights
from models.settings import ModelSettings
from rlhf.roles.policy import Policy
from tests import oracle, updates
from tests.quantised import WIDTHS, write_gptq
from tests.ranks import on_ranks
from tests.tiny import FAMILIES
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"act_order": False, "group_size": -1},
        {"symmetric": False},
        {"symmetric": False, "form": "gptq_v2"},
    ],
    ids=str,
)
def test_any_slice_equals_vllms_reference(bits, options, tiny, tmp_path):
    packed, plain = write_gptq(tiny(**WIDTHS), tmp_path, bits, **options)
    tensors = open_weights(packed)
    for name, expected in load_file(plain / "model.safetensors").items():
        assert tuple(tensors[name].get_shape()) == expected.shape
        for index in [(slice(None),), (slice(3, 29),), (slice(None), slice(11, 53))][: expected.ndim + 1]:
            oracle.assert_close(tensors[name][index], expected[index], 0)


def forward_all(roles):
    from workers.training.rank import TrainerRank

    worker = TrainerRank(WorkerSpec(roles, ParallelSettings(tp=3)))
    return {name: updates.forward(worker, name) for name in roles}


def test_frozen_roles_load_uneven_shards(tiny, tmp_path):
    sources = {
        "reference": (tiny(**WIDTHS), "language"),
        "reward": (tiny("value", **WIDTHS), "value"),
        "conv1d": (tiny(**FAMILIES["gpt2"] | {"n_inner": 64}), "language"),
    }
    folders = {name: write_gptq(folder, tmp_path / name) for name, (folder, _) in sources.items()}
    roles = {name: oracle.role_of(folders[name][0], head) for name, (_, head) in sources.items()}
    ranks = on_ranks(3, {"tp": 3}, forward_all, roles)
    for name, role in roles.items():
        updates.check_outputs(oracle.load(folders[name][1], role.head), [rank[name] for rank in ranks])


def test_quantised_weights_are_not_trained(tiny, tmp_path):
    policy = Policy.open(ModelSettings(path=str(write_gptq(tiny(**WIDTHS), tmp_path)[0])))
    with pytest.raises(UserError, match=r"Set model\.lora\.rank"):
        policy.actor("language", updates.ADAM)


@pytest.mark.parametrize(
    "change", [{"quant_method": "awq"}, {"bits": 3}, {"checkpoint_format": "marlin"}], ids=str
)
def test_other_quantisations_are_refused_by_name(change):
    config = AutoConfig.for_model("llama", quantization_config={"quant_method": "gptq", "bits": 4} | change)
    ((key, value),) = change.items()
    with pytest.raises(UserError, match=f"model.path: quantization_config.{key} {value!r}"):
        require_supported(config, "model.path")
