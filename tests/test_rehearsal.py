"""The GPU path at full size on the meta device. One process plays every scene, since it patches torch."""

import pickle
import subprocess
import sys
from dataclasses import replace
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import pytest

from benchmarks.rehearsal.workloads import HYBRIDS, REHEARSED
from benchmarks.workloads import WORKLOADS

pytestmark = pytest.mark.slow

GIB = 2**30
STUCK = "torch keeps unused memory from the engine"
LARGEST = "235b-moe"
DEEP = [["70b-first", "70b-last"], [LARGEST]]  # each layout's fullest ranks; only `make sweep` plays them
CUT = ["70b-cut-first", "70b-cut-last"]  # to 16 layers
TURNS = ["8-turns", "16-turns", "32-turns"]
EIGHT_LAYERS = {"num_hidden_layers": 8, "layer_types": None}


def with_config(workload, **changes):
    return replace(workload, config=type(workload.config).from_dict(workload.config.to_dict() | changes))


def planted_faults():
    """What each must be reported as, and the patch that plants it."""
    from models.kernels.flash import FlashAttention2
    from models.llama import mlp, rotary
    from models.parallel import compiled, embedding, tree_attention
    from workers.colocation import Colocation

    def on_the_host(self, positions):
        angles = positions.float()[:, None, None] * self._frequencies.new_ones(4, device="cpu")
        return angles.cos(), angles.sin()

    def reading_back(self, column):
        column.max().item()
        return column[:, None]

    def without_returning_memory(*arguments, add=Colocation.add):
        with patch("workers.colocation.return_freed_memory"):
            add(*arguments)

    activate = mlp.activate.__wrapped__
    return {
        STUCK: patch.object(Colocation, "add", without_returning_memory),
        "mixed devices in mul": patch.object(rotary.Rotary, "__call__", on_the_host),
        "a read-back to the host": patch.object(embedding.Embedding, "_own", reading_back),
        "FlashAttention refuses torch.bfloat16 with heads of 12": patch.object(
            FlashAttention2, "MULTIPLE", 1
        ),
        "FlashAttention refuses torch.float32": patch.object(
            tree_attention, "attention_kernel", lambda *_: FlashAttention2
        ),
        "activate is compiled again": patch.object(mlp, "activate", compiled.torch.compile(activate, False)),
        "activate is compiled for any width": patch.object(
            mlp, "activate", compiled.torch.compile(activate, True)
        ),
    }


def play_all(largest):
    import torch

    from benchmarks.rehearsal import shapes
    from benchmarks.rehearsal.step import Rehearsal, Scene
    from workers.settings import ParallelSettings as Layout

    rehearsal, tiny = Rehearsal(), WORKLOADS["tiny"]
    odd, one_token = with_config(tiny, head_dim=12), replace(tiny, prompts=1, samples=1, response_tokens=1)
    dense = Layout(tp=8, pp=4)
    cut_70b = Scene(with_config(WORKLOADS["70b"], num_hidden_layers=16), dense)
    scenes = {
        "1b": Scene(WORKLOADS["yardstick-ppo"], reward_model=True, fullest=2),
        "3b-offloaded": Scene(WORKLOADS["3b-ppo"], fullest=1),
        # The first of four stages has four micro-batches under way.
        "70b-cut-first": replace(cut_70b, fullest=5),
        "70b-cut-last": replace(cut_70b, rank=31, fullest=2),
        "30b-moe": Scene(WORKLOADS["30b-moe"], Layout(tp=2, pp=4, ep=2), engine_tp=2, workers=16, fullest=5),
        "1b-replicas": Scene(WORKLOADS["yardstick"], workers=8, fullest=1),
        "1b-kept": Scene(
            WORKLOADS["yardstick"], Layout(offload="optimizer", recompute=5), updates=2, fullest=1
        ),
        **{name: Scene(REHEARSED[name], Layout(recompute=False), fullest=1) for name in TURNS},
        "4b-linear": Scene(with_config(REHEARSED["4b-linear"], **EIGHT_LAYERS), fullest=4),
        "odd-heads": Scene(odd),
        "wide-heads": Scene(with_config(tiny, head_dim=288)),
        "float32": Scene(tiny, dtype="float32"),
        "tiny": Scene(tiny),
        "fillers": Scene(
            replace(one_token, config=with_config(tiny, num_hidden_layers=4).config), Layout(pp=2, vpp=2), 1
        ),
    }
    if largest:
        scenes |= {
            "70b-first": Scene(WORKLOADS["70b"], dense, fullest=5),
            "70b-last": Scene(WORKLOADS["70b"], dense, rank=31, fullest=2),
            LARGEST: Scene(
                WORKLOADS[LARGEST], Layout(tp=8, pp=8, ep=16), engine_tp=8, workers=256, fullest=9
            ),
        }
        scenes |= {name: Scene(REHEARSED[name], Layout(recompute=False), fullest=2) for name in HYBRIDS}

    def play(scene):
        """Compiling for each new width takes seconds, and these scenes are about the attention kernel."""
        is_eager = any(scene is scenes[name] for name in ("odd-heads", "wide-heads", "float32"))
        with torch.compiler.set_stance("force_eager" if is_eager else "default"):
            return rehearsal.play(scene)

    outcomes = {name: play(scene) for name, scene in scenes.items()}
    with patch.object(shapes, "call", lambda op, args, kwargs: op(*args, **kwargs)):
        outcomes["every kernel run"] = play(scenes["1b-replicas"])
    for finding, planted in planted_faults().items():
        scene = scenes["odd-heads" if "12" in finding else "float32" if "float32" in finding else "tiny"]
        if "compiled" in finding:
            scene = Scene(replace(tiny, prompts=3, prompt_tokens=(4000, 5000)))
        if finding == STUCK:
            scene = scenes["1b-replicas"]
        with planted:
            outcomes[finding] = play(scene)
    return outcomes


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    file = tmp_path_factory.mktemp("rehearsal") / "outcomes"
    largest = [LARGEST] * any(item.get_closest_marker("sweep") for item in request.session.items)
    command = [sys.executable, "-m", "tests.test_rehearsal", file, *largest]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
    return pickle.loads(file.read_bytes())


FULL_SIZE = ["1b", "1b-replicas", "1b-kept", "3b-offloaded", *CUT, "30b-moe"]
FULL_SIZE += [pytest.param(each, marks=pytest.mark.sweep) for each in chain(*DEEP)]


@pytest.mark.parametrize("scene", [*FULL_SIZE, "odd-heads", "wide-heads", "float32", "fillers"])
def test_a_gpu_would_refuse_nothing(scene, outcomes):
    assert outcomes[scene].findings == {}
    costs = outcomes[scene].costs
    for phase in "sync", "forward reference", "train actor", "update actor":
        assert costs[phase].moved.total() > 0
    # Offloaded state has gone to the host before it is saved.
    layout = outcomes[scene].settings.parallel
    assert costs[
        "update actor" if layout.offloads_optimizer and not layout.keep_optimizer else "save actor"
    ].to_host


@pytest.mark.parametrize(
    "fault",
    [
        STUCK,
        "mixed devices in mul",
        "a read-back to the host",
        "FlashAttention refuses torch.bfloat16 with heads of 12",
        "FlashAttention refuses torch.float32",
        "activate is compiled again",
        "activate is compiled for any width",
    ],
)
def test_a_planted_fault_is_found(fault, outcomes):
    assert [finding for finding in outcomes[fault].findings if fault in finding]


@pytest.mark.parametrize(
    "scenes",
    [
        ["1b"],
        ["3b-offloaded"],
        CUT,
        ["30b-moe"],
        *(pytest.param(each, marks=pytest.mark.sweep) for each in DEEP),
    ],
    ids=str,
)
def test_each_phases_planned_peak_is_the_rehearsed_one(scenes, outcomes):
    planned = {phase: size for phase, size in outcomes[scenes[0]].planned.items() if phase != "generate"}
    rehearsed = {phase: max(outcomes[scene].costs[phase].peak for scene in scenes) for phase in planned}
    assert planned == pytest.approx(rehearsed, rel=0.05)
    peak = max(cost.peak for scene in scenes for cost in outcomes[scene].costs.values())
    assert peak == max(rehearsed.values())  # no phase that the plan leaves out is the fullest


@pytest.mark.sweep
@pytest.mark.parametrize(
    "arguments",
    [
        "235b-moe 256",
        "671b-moe 512",
        "3b-ppo 4 parallel.tp=1 parallel.pp=2 critic.parallel.tp=4 reference.parallel.pp=4",
    ],
)
def test_a_step_in_the_proposed_layouts_takes_the_memory_that_the_plan_prints(arguments):
    """The command fails if a phase is more than 5% off."""
    command = [sys.executable, "-m", "benchmarks.rehearsal.planned", *arguments.split()]
    print(output := subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True))
    compared = {line[:20].strip() for line in output.splitlines() if line.endswith("%")}
    assert compared >= {"start", "sync", "forward reference", "train actor", "update actor"}


def test_remembering_the_kernels_shapes_changes_no_figure(outcomes):
    assert outcomes["1b-replicas"].costs == outcomes["every kernel run"].costs


def test_gradients_are_released_outside_training(outcomes):
    outcome, parameters = outcomes["1b"], 1.236e9
    assert outcome.settings.parallel.offload == "none"
    # Four models in bfloat16, and a master and two moments for two of them.
    assert outcome.costs["save actor"].peak == pytest.approx((4 * 2 + 2 * 12) * parameters, rel=0.01)


def test_a_checkpoint_copies_the_state_once_and_pins_nothing(outcomes):
    assert outcomes["1b"].costs["save actor"].to_host == 12 * 1_235_814_400
    assert outcomes["1b"].pinned == 0


def test_a_kept_optimizer_goes_to_the_host_once_for_two_updates(outcomes):
    step = [cost.to_host for phase, cost in outcomes["1b-kept"].costs.items() if phase != "start"]
    assert sum(step) == pytest.approx(12 * 1_235_814_400, rel=0.001)


def test_training_with_a_kept_optimizer_and_some_recomputed_layers_takes_what_is_planned(outcomes):
    outcome = outcomes["1b-kept"]
    assert outcome.planned["train actor"] == pytest.approx(outcome.costs["train actor"].peak, rel=0.05)


def test_only_the_embeddings_gradient_is_added_in_a_pass_of_its_own(outcomes):
    # For two micro-batches, each of which reads 2 + 4 bytes a number and writes 4.
    embedding = 2 * 10 * 128256 * 2048
    assert outcomes["1b"].costs["train actor"].moved["add_"] == pytest.approx(embedding, rel=0.05)


def test_ppo_on_3b_fits_an_ordinary_host(outcomes):
    outcome, parameters = outcomes["3b-offloaded"], 3.213e9
    assert outcome.pinned >= 2 * 12 * parameters * 0.99
    assert outcome.pinned < outcome.planned_host < 110 * GIB


def test_a_training_pass_takes_three_forward_passes_and_the_logits_again(outcomes):
    costs = outcomes["1b"].costs
    assert 3 < costs["train actor"].flops / costs["forward reference"].flops < 3.3


@pytest.mark.parametrize(
    "scene", ["32-turns", "4b-linear", *(pytest.param(x, marks=pytest.mark.sweep) for x in HYBRIDS)]
)
def test_trees_and_linear_attention_take_the_planned_memory(scene, outcomes):
    outcome = outcomes[scene]
    assert outcome.findings == {}
    for phase in "forward reference", "train actor":
        assert outcome.planned[phase] == pytest.approx(outcome.costs[phase].peak, rel=0.05)


def test_an_episodes_memory_grows_linearly_with_its_turns(outcomes):
    at_8, at_16, at_32 = (outcomes[scene].costs["train actor"].peak for scene in TURNS)
    assert (at_32 - at_16) / 16 == pytest.approx((at_16 - at_8) / 8, rel=0.02)


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(play_all(largest=LARGEST in sys.argv)))
