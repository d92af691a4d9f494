"""The Llama against transformers, beyond what every layout is held to: padding, RoPE, files and the head."""

import json
import shutil

import pytest
import torch

from models.errors import UserError
from models.files.source import locate
from tests import oracle
from tests.ranks import on_ranks
from tests.tiny import VOCAB

pytestmark = pytest.mark.slow

IDS = torch.randint(VOCAB, (3, 7), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1, 1, 1, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0, 0]])
POSITIONS = (MASK.cumsum(1) - 1).clamp(min=0) * 2  # with gaps, so that ignoring them shows
WEIGHTS = torch.randn(3, 7, VOCAB, generator=torch.Generator().manual_seed(1)) * MASK[..., None] / 20
LLAMA3 = {
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def build(role, sequence_parallel=True):
    from models.parallel.stage import parallel_config
    from models.registry import stage_class

    parallel = parallel_config(role.config, torch.float32, sequence_parallel)
    model = stage_class(role.config)(role.config, parallel, role.head)
    model.load(role.folder)
    return model


def padded(role):
    from models.parallel.shards import pieces_of

    results = []
    for sequence_parallel in False, True:
        for gather in True, False:
            model = build(role, sequence_parallel)
            columns = slice(None) if gather else slice(model.vocab.start, model.vocab.stop)
            logits = model.logits(IDS, MASK, POSITIONS, gather)
            (logits * WEIGHTS[..., columns]).sum().backward()
            gradients = [
                (p.name, p.index, p.in_parameter(x.grad)) for x in model.parameters() for p in pieces_of(x)
            ]
            results.append((columns, logits.detach(), gradients))
    return results


@pytest.mark.parametrize("tp", [1, 2])
def test_a_padded_batch_gives_transformers_logits_and_gradients(tp, tiny):
    model = oracle.load(tiny())
    expected = model(IDS, MASK, POSITIONS).logits * MASK[..., None]
    gradients = oracle.gradients(model, (expected * WEIGHTS).sum())
    for rank in on_ranks(tp, {"tp": tp}, padded, oracle.role_of(tiny())):
        for columns, logits, pieces in rank:
            oracle.assert_close(logits, expected[..., columns])
            assert {name for name, _, _ in pieces} == gradients.keys()
            for name, index, gradient in pieces:
                oracle.assert_close(gradient, gradients[name][index])


@torch.no_grad()
def packed_outputs(roles, batch):
    from models.parallel.packing import pack

    packed = pack(batch.prompts(), batch.split(batch.response_ids), batch.group.tolist()).to(
        torch.device("cpu")
    )
    results = []
    for role in roles:
        try:
            results.append(build(role)(packed))
        except UserError as error:
            results.append(str(error))
    return results


def with_config(source, folder, **changes):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def test_rope_spellings_and_sharded_files(tiny, tmp_path):
    oracle.load(tiny()).save_pretrained(tmp_path / "sharded", max_shard_size="50KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 2
    spellings = [
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_theta": 500.0, "rope_type": "llama3", **LLAMA3}},
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_theta": 500.0},
    ]
    folders = [with_config(tiny(), tmp_path / str(index), **each) for index, each in enumerate(spellings)]
    folders.append(tmp_path / "sharded")
    wider = with_config(tiny(), tmp_path / "wider", intermediate_size=81)
    roles = [*map(oracle.role_of, [*folders, wider]), oracle.role_of(tiny(), "value")]
    batch = oracle.random_batch()
    *results, misshapen, headless = on_ranks(2, {"tp": 2}, packed_outputs, roles, batch)[1]
    for folder, result in zip(folders, results, strict=True):
        oracle.assert_close(result, oracle.outputs(oracle.load(folder), batch))
    for scaled in results[:3]:
        assert (scaled["logprobs"] - results[3]["logprobs"]).abs().max() > 0.01
    assert "has the shape (80, 48), where (81, 48) is needed" in misshapen
    assert "lack score.weight" in headless


def test_smollm2_at_two_uneven_ranks():
    from transformers import AutoTokenizer

    from workers.batch import Batch

    folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct", "model.path")
    encode = AutoTokenizer.from_pretrained(folder).encode
    responses = [encode(text) for text in (" Paris, on the Seine.", " a large city", " four.<|im_end|>")]
    batch = Batch.of([encode("The capital of France is"), encode("Two and two make")], responses, [0, 0, 1])
    with torch.no_grad():
        expected = oracle.outputs(oracle.load(folder), batch)
    for tp in 1, 2:
        (result,) = on_ranks(tp, {"tp": tp}, packed_outputs, [oracle.role_of(folder)], batch)[0]
        oracle.assert_close(result, expected)


def head(cases):
    """With the hidden state 1, a head's weights are its logits, and their gradient the logits'."""
    from models.parallel import heads
    from models.parallel.layers import own_part

    results = []
    for logits, temperature, output in cases:
        own = own_part(len(logits))
        weight = torch.tensor(logits[own.start : own.stop])[:, None].requires_grad_()
        outputs = heads.logprobs_and_entropy(
            torch.ones(1, 1), weight, torch.tensor([-own.start]), temperature
        )
        outputs[0, output].backward()
        results.append((outputs[0].tolist(), weight.grad[:, 0].tolist()))
    return results


def test_the_head_on_worked_values():
    cases = [([0.0] * 4, 1.0, 0), ([2.0, 1.0, 0.0], 0.5, 0), ([0.0] * 61, 1.0, 1)]
    first, second = on_ranks(2, {"tp": 2}, head, cases)
    assert [first[0][1], second[0][1]] == [pytest.approx([0.75, -0.25]), pytest.approx([-0.25, -0.25])]
    assert first[1][0] == second[1][0] == pytest.approx([-0.1429, 0.4411], abs=1e-4)
    assert first[2][0] == pytest.approx([-4.1109, 4.1109], abs=1e-4)
    assert first[2][1] + second[2][1] == pytest.approx([0] * 61, abs=1e-6)


def largest_allocation(rows):
    from torch.utils._python_dispatch import TorchDispatchMode

    from models.parallel import heads

    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    heads.CHUNK_LOGITS["cpu"] = 8 * 1000
    torch.manual_seed(0)
    hidden, weight = torch.randn(rows, 4, requires_grad=True), torch.randn(1000, 4, requires_grad=True)
    targets = torch.randint(1000, (rows,))
    with Largest() as largest:
        ours = heads.logprobs_and_entropy(hidden, weight, targets, 1.0)
        gradients = torch.autograd.grad(ours.mean(), [hidden, weight])
    distribution = torch.distributions.Categorical(logits=hidden @ weight.T)
    theirs = torch.stack([distribution.log_prob(targets), distribution.entropy()], 1)
    torch.testing.assert_close(
        [ours, *gradients], [theirs, *torch.autograd.grad(theirs.mean(), [hidden, weight])], atol=1e-4, rtol=0
    )
    return largest.elements


def test_the_head_never_holds_a_micro_batchs_logits():
    assert on_ranks(1, {}, largest_allocation, 403) == [8 * 1000]


def errors_in_bfloat16():
    """Of the log-probs and the gradients, against float64 on the same rounded inputs."""
    from models.parallel.heads import logprobs_and_entropy

    torch.manual_seed(0)
    inputs = [(torch.randn(rows, 64) * 1.5).bfloat16().requires_grad_() for rows in (50, 300)]
    targets = torch.randint(300, (50,))
    ours = logprobs_and_entropy(*inputs, targets, 1.0)[:, 0]
    theirs = (inputs[0].double() @ inputs[1].double().T).log_softmax(1)[range(50), targets]
    gradients = zip(*(torch.autograd.grad(each.sum(), inputs) for each in (ours, theirs)), strict=True)
    return (ours - theirs).abs().max().item(), max((a - b).norm() / b.norm() for a, b in gradients).item()


def test_the_head_does_not_round_its_logits_to_bfloat16():
    ((logprobs, gradients),) = on_ranks(1, {}, errors_in_bfloat16)
    assert logprobs < 1e-4 and gradients < 2**-7
