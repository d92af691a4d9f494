"""The planner's bytes against those that real ranks hold, and its parameters against transformers'."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from models.files.adapters import Lora, SoftPrompt
from tests import oracle
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, MOE, SHARED, UNPORTED, needs_shared
from tests.updates import train
from workers.batch import Batch
from workers.memory.activations import Pass, Shape
from workers.memory.state import ByteCounter, Place
from workers.settings import AdamSettings, ParallelSettings
from workers.spec import Role, WorkerSpec

# workers, the layout, the dtype and the actor's adapter
LAYOUTS = {
    "one-worker": (1, {}, "float32", None),
    "dp3-small-buckets": (3, {"bucket_mb": 0.02}, "bfloat16", None),
    "uneven-tp3": (3, {"tp": 3}, "float32", None),
    "pp2-interleaved-cp2": (4, {"pp": 2, "vpp": 2, "cp": 2, "bucket_mb": 0.02}, "float32", None),
    "tp2-dp2-lora": (4, {"tp": 2}, "bfloat16", Lora(4, 4, 0)),
    "tp2-pp2-soft-prompt": (4, {"tp": 2, "pp": 2}, "float32", SoftPrompt((7, 8, 9))),
    "tp2-dp2-ep2-uneven": (4, {"tp": 2, "ep": 2, "bucket_mb": 0.02}, "bfloat16", None),
    "tp2-without-a-port": (2, {"tp": 2}, "float32", None),
}


def storages(tensors):
    return {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}


def held_after_an_update(spec):
    """The rank's place, and for each role the bytes of all storages behind its tensors."""
    from megatron.core import parallel_state as ranks

    from workers.training.rank import TrainerRank

    worker, held = TrainerRank(spec), {}
    for name, role in spec.roles.items():
        model = worker.models[name]
        parameters = [each for stage in model.stages for each in stage.parameters()]
        weights, gradients, optimizer = storages(parameters), {}, {}
        if role.optimizer:
            train(worker, name, oracle.random_batch(), oracle.weighted_sum, 1e-3, 1.0)
            states = [(run.master, run.state) for run in model.optimizer._runs.values()]
            gradients = storages(each.main_grad for each in parameters if each.requires_grad)
            gradients |= storages(master.grad for master, _ in states)
            optimizer = storages(
                x for master, each in states for x in (master, *(each[key] for key in each if key != "step"))
            )
        held[name] = [
            sum(each.values()) for each in (weights, gradients, dict(optimizer.items() - weights.items()))
        ]
    sharing = ranks.get_data_parallel_rank(with_context_parallel=True)
    place = ranks.get_tensor_model_parallel_rank(), ranks.get_pipeline_model_parallel_rank(), sharing
    return (*place, ranks.get_expert_model_parallel_rank(), ranks.get_expert_data_parallel_rank()), held


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_weights_gradients_and_optimizer_equal_every_real_ranks(name, tiny):
    workers, layout, dtype, adapter = LAYOUTS[name]
    config = UNPORTED["opt"] if "port" in name else {"num_hidden_layers": 5, "tie_word_embeddings": True}
    folder = tiny(**MOE["qwen2_moe"] if "ep" in layout else config)
    roles = {
        "actor": replace(oracle.role_of(folder, optimizer=AdamSettings()), adapter=adapter),
        "reference": oracle.role_of(folder),
        "critic": oracle.role_of(folder, "value", AdamSettings(optimizer="muon")),
    }
    spec, counter = (
        WorkerSpec(roles, ParallelSettings(**layout), dtype),
        ByteCounter(getattr(torch, dtype).itemsize),
    )
    for place, held in on_ranks(workers, layout, held_after_an_update, spec):
        states = {
            name: counter.state(role, spec.parallel, workers, Place(*place)) for name, role in roles.items()
        }
        assert {name: [each.weights, each.gradients, each.optimizer] for name, each in states.items()} == held


def saved_by_one_layer(role, tokens):
    """With the fused functions split into forward and backward as a GPU's compiler would."""
    from models.llama import attention, mlp
    from models.parallel import norms
    from models.parallel.packing import pack
    from workers.training.model import MegatronModel

    torch.compiler.set_stance("default")
    for module, name in (attention, "rotate"), (mlp, "activate"), (norms, "rms_norm"):
        setattr(module, name, torch.compile(getattr(module, name), backend="aot_eager_decomp_partition"))
    (stage,) = MegatronModel(role, ParallelSettings(), torch.bfloat16, tokens).stages
    batch = Batch.of([[5]], [[5] * (tokens - 1)], [0])
    packed, saved = pack(batch.prompts(), [batch.response_ids], [0]), []
    hidden = torch.zeros(tokens, 1, len(stage.norm.weight), dtype=torch.bfloat16, requires_grad=True)
    rotation = stage.rotaries["full_attention"](packed.positions)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        stage.requires_grad_().layers[0](hidden, packed, rotation, {})
    shared = storages([*stage.parameters(), *rotation])
    return sum(size for address, size in storages(saved).items() if address not in shared)


@pytest.mark.slow
def test_a_layers_activations_are_close_to_what_autograd_saves(tiny):
    role, tokens = oracle.role_of(tiny(hidden_size=256, head_dim=64, intermediate_size=1024)), 100
    (saved,) = on_ranks(1, {}, saved_by_one_layer, role, tokens)
    assert Pass(Shape.of(role), ParallelSettings(), 0, tokens, 2).layer() == pytest.approx(saved, rel=0.02)


@needs_shared
@pytest.mark.parametrize(
    "name", ["Llama-3.2-3B", "Qwen2.5-7B", "Qwen3-0.6B", "Qwen3-30B-A3B", "gpt2", "pythia-70m", "opt-125m"]
)
def test_parameters_are_as_many_as_transformers_has(name):
    config = AutoConfig.for_model(**json.loads((SHARED / "bench" / "model_configs.json").read_bytes())[name])
    with torch.device("meta"):
        expected = AutoModelForCausalLM.from_config(config).num_parameters()
    assert ByteCounter(2).whole(Role("model.path", name, SHARED, config, "language")).parameters == expected


@pytest.mark.parametrize("family", FAMILIES | MOE)
def test_every_port_can_be_counted_without_weights(family, tiny):
    folder = tiny(**(FAMILIES | MOE)[family])
    counted = ByteCounter(2).whole(oracle.role_of(folder, "language")).parameters
    assert counted == sum(each.numel() for each in load_file(folder / "model.safetensors").values())
