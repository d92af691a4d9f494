"""Automatic tensor parallelism against the unsharded transformers model."""

import re
import warnings
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig

import rlhf
from models.errors import UserError
from models.families import require_supported
from tests import oracle, updates
from tests.quantised import WIDTHS, write_gptq
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, UNPORTED, VOCAB
from workers.layout import check_layout
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec

TEXT = {"input_ids": torch.arange(18).view(2, 9) * 7 % VOCAB}
TEXT["attention_mask"] = (torch.arange(9) < torch.tensor([[9], [6]])).long()
IMAGES = {"pixel_values": torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))}
ENCODER = {"head_dim": ..., "num_key_value_heads": ...}
RESNET = {
    "model_type": "resnet",
    "embedding_size": 8,
    "hidden_sizes": [20],
    "depths": [2],
    "hidden_size": ...,
}
ZAMBA = {"model_type": "zamba2", "layers_block_type": ["mamba", "hybrid"], "chunk_size": 8, **ENCODER}
# name: the class, the config, the inputs, and the blocks of a layer that stay divided inside at TP 2
CASES = {
    "opt": ("CausalLM", UNPORTED["opt"], TEXT, 2),
    "phi3": ("CausalLM", UNPORTED["phi3"], TEXT, 2),
    "bert": ("MaskedLM", {"model_type": "bert", **ENCODER}, TEXT, 2),
    "vit": (
        "ImageClassification",
        {"model_type": "vit", "image_size": 16, "patch_size": 8, **ENCODER},
        IMAGES,
        2,
    ),
    "resnet": ("ImageClassification", RESNET, IMAGES, 0),  # convolutions that narrow, and stored buffers
    "qwen3": ("CausalLM", {"model_type": "qwen3"}, TEXT, 2),  # its plan sums the gradients of two norms
    "ctrl": ("CausalLM", {"model_type": "ctrl", "dff": 80, **ENCODER}, TEXT, 0),  # it scales in place
    "zamba2": (
        "CausalLM",
        ZAMBA,
        TEXT,
        0.5,
    ),  # attention in one layer, and an adapter in its feed-forward block
    "olmo2": ("CausalLM", {"model_type": "olmo2"}, TEXT, 1),  # its plan gathers the heads
}


def kind_of(name):
    return getattr(transformers, f"AutoModelFor{name}")


def logits_and_backward(model, inputs):
    logits = model(**inputs).logits
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    (logits * weights).sum().div(len(logits.flatten(0, -2))).backward()
    return logits.detach()


def run_sharded(folders, out):
    from models.parallel.shards import pieces_of

    records = {}
    for name, (kind, _, inputs, _) in CASES.items():
        model = rlhf.load_sharded(folders[name], kind_of(kind))
        record = records[name] = {"logits": logits_and_backward(model, inputs)}
        record["gradients"] = [(p, p.in_parameter(x.grad)) for x in model.parameters() for p in pieces_of(x)]
        record["shapes"] = {key: x.shape for key, x in model.named_parameters()}
        record["paired"] = sum(getattr(module, "_taken", 0) is None for module in model.modules())
        if kind == "CausalLM":
            record["generated"] = model.generate(inputs["input_ids"][:1], max_new_tokens=5, do_sample=False)
        with rlhf.gathered(model):
            record["whole"] = {key: x.detach().clone() for key, x in model.named_parameters()}
            model.save_pretrained(out / name)
            model.load_state_dict(model.state_dict())
            with pytest.raises(UserError, match="while its parameters are gathered"):
                model(**inputs)
            for parameter in model.parameters() if torch.distributed.get_rank() == 0 else ():
                parameter.data *= 0.5
        assert record["shapes"] == {key: x.shape for key, x in model.named_parameters()}
        record["halved"] = model(**inputs).logits.detach()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        rlhf.load_sharded(folders["gpt2"], kind_of("CausalLM"))
    return records | {"said": [str(warning.message) for warning in said]}


@pytest.fixture(scope="module")
def folders(tiny):
    own = {name: tiny(kind=kind_of(kind), **config) for name, (kind, config, _, _) in CASES.items()}
    return own | {"gpt2": tiny(**FAMILIES["gpt2"])}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


@pytest.fixture(scope="module")
def launched(folders, out):
    return cache(lambda tp: on_ranks(tp, {"tp": tp}, run_sharded, folders, out / str(tp)))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("tp", [2, 3])  # nothing divides by 3
def test_a_sharded_model_equals_the_whole(name, tp, folders, launched, out):
    kind, _, inputs, _ = CASES[name]
    model = kind_of(kind).from_pretrained(folders[name]).eval()
    logits, parameters = logits_and_backward(model, inputs), dict(model.named_parameters())
    records = [rank[name] for rank in launched(tp)]
    for record in records:
        oracle.assert_close(record["logits"], logits)
        assert {model.get_parameter(piece.name) for piece, _ in record["gradients"]} == set(
            model.parameters()
        )
        for piece, gradient in record["gradients"]:
            oracle.assert_close(gradient, model.get_parameter(piece.name).grad[piece.index])
        oracle.assert_close(record["whole"], parameters, 0)
        if kind == "CausalLM":
            expected = model.generate(inputs["input_ids"][:1], max_new_tokens=5, do_sample=False)
            assert record["generated"].tolist() == expected.tolist()
    oracle.assert_close(
        kind_of(kind).from_pretrained(out / str(tp) / name).state_dict(), model.state_dict(), 0
    )
    for parameter in model.parameters():
        parameter.data *= 0.5
    for record in records:
        oracle.assert_close(record["halved"], model(**inputs).logits)


# A Mamba mixer's code uses the weights of the last two directly.
STAY_WHOLE = r"token_type|cls_token|vit.embeddings.position|mamba.conv1d|mamba.out_proj"


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_matrix_is_divided_and_blocks_communicate_once(name, launched):
    ranks = [rank[name] for rank in launched(2)]
    for key, whole in ranks[0]["whole"].items():
        if whole.ndim > 1 and not re.search(STAY_WHOLE, key):
            assert sum(rank["shapes"][key].numel() for rank in ranks) == whole.numel(), key
    assert ranks[0]["paired"] == 2 * CASES[name][3]


@pytest.mark.slow
def test_it_says_what_stays_whole(launched):
    (said,) = [text for text in launched(2)[0]["said"] if "stay whole" in text]
    assert "transformer.h.*.attn.c_attn: Conv1D has no parallel counterpart" in said


LAYOUT = {"tp": 2, "recompute": True}


def train_and_classify(roles, classifiers, out):
    from workers.training.rank import TrainerRank

    records = {}
    for family, own in roles.items():
        worker = TrainerRank(WorkerSpec(own, ParallelSettings(**LAYOUT), micro_tokens=40))
        (out / family).mkdir(exist_ok=True)
        worker.export("actor", out / family)
        records[family] = {role: updates.update(worker, role) for role in own}
    worker = TrainerRank(WorkerSpec(classifiers, ParallelSettings(**LAYOUT)))
    return records | {name: worker.forward(name, updates.BATCH, 1.0) for name in classifiers}


@pytest.fixture(scope="module")
def as_roles(tiny, tmp_path_factory):
    out, roles = tmp_path_factory.mktemp("roles"), {}
    for family, config in UNPORTED.items():
        critic = updates.with_value_head(tiny(**config), tmp_path_factory.mktemp("critic"))
        roles[family] = {
            "actor": oracle.role_of(tiny(**config), "language", updates.ADAM),
            "critic": oracle.role_of(critic, "value", updates.ADAM),
        }
    three = {"kind": kind_of("SequenceClassification"), "num_labels": 3}
    bert, (packed, plain) = (
        tiny(model_type="bert", **three, **ENCODER),
        write_gptq(tiny(**three, **WIDTHS), out),
    )
    classifiers = {"bert": oracle.role_of(bert, "classifier"), "gptq": oracle.role_of(packed, "classifier")}
    ranks = on_ranks(4, LAYOUT, train_and_classify, roles, classifiers, out)
    return ranks, roles, {"bert": bert, "gptq": plain}, out


@pytest.mark.slow
@pytest.mark.parametrize("family", UNPORTED)
def test_an_unported_family_is_actor_and_critic_under_tp_and_dp(family, as_roles):
    ranks, roles, _, out = as_roles
    folder = roles[family]["actor"].folder
    updates.check_update(oracle.load(folder), [rank[family]["actor"] for rank in ranks])
    critic = updates.load_critic(folder, roles[family]["critic"].folder)
    updates.check_update(critic, [rank[family]["critic"] for rank in ranks])
    oracle.assert_close(*(load_file(each / "model.safetensors") for each in (out / family, folder)), 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "gptq"])
def test_a_classifier_is_sharded_as_a_reward_model(name, as_roles):
    ranks, _, folders, _ = as_roles
    model, batch = oracle.load(folders[name], "classifier"), updates.BATCH
    rows = zip(batch.group, batch.split(batch.response_ids), strict=True)
    expected = [model(torch.cat([batch.prompts()[group], ids]).long()[None]).logits for group, ids in rows]
    assert [rank[name] is None for rank in ranks] == [False, True, False, True]
    oracle.assert_close(ranks[0][name]["logits"], torch.cat(expected))


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("bert", {}, "no decoder-only"),
        ("trocr", {"decoder_layers": 1}, "no decoder-only"),
        ("t5", {}, "no decoder-only"),
        ("longcat_flash", {"num_layers": 1}, "identity experts"),
        ("olmo2", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
    ],
)
def test_an_architecture_is_refused_by_name(model_type, settings, reason):
    with pytest.raises(
        UserError, match=f"model.path: model_type '{model_type}' is not supported: .*{reason}"
    ):
        require_supported(AutoConfig.for_model(model_type, **settings), "model.path")


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"pp": 2}, r"(?s)opt, .* cannot pipeline .* can be 1/1/1, 2/1/1\."),
        ({"cp": 2}, "parallel.cp must be 1"),
        ({"tp": 2, "sequence": True}, "parallel.sequence would have no effect"),
    ],
)
def test_it_says_what_it_cannot_do(layout, message, tiny):
    with pytest.raises(UserError, match=message):
        check_layout(
            WorkerSpec({"actor": oracle.role_of(tiny(**UNPORTED["opt"]))}, ParallelSettings(**layout)), 2
        )
