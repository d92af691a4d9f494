"""`rlhf plan` on real shapes against worked values, and the settings that `train` chooses with it."""

import re

import pytest
from transformers import DeepseekV3Config, LlamaConfig

from rlhf import UserError, load_config
from rlhf.cli import main
from rlhf.cli.plan.workload import planned_spec
from rlhf.job import Job
from tests.runs import assert_same_steps
from workers.memory.phases import GIB, checkpoint_bytes
from workers.memory.resolve import resolve_memory
from workers.memory.state import ByteCounter

# Llama 3's hidden size, feed-forward width, layers and heads
SHAPES = {"1B": (2048, 8192, 16, 32), "3B": (3072, 8192, 28, 24), "8B": (4096, 14336, 32, 32)}
SHAPES["wide"] = (32768, 114688, 4, 64)  # as large as the 70B, and much quicker to build


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """For each size, the override of a folder that holds only a config.json."""
    overrides = {}
    for name, (hidden, width, layers, heads) in SHAPES.items():
        sizes = {"hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": layers}
        sizes |= {"num_attention_heads": heads, "num_key_value_heads": 8, "max_position_embeddings": 131072}
        folder = tmp_path_factory.mktemp(name)
        LlamaConfig(vocab_size=128256, tie_word_embeddings=name in ("1B", "3B"), **sizes).save_pretrained(
            folder
        )
        overrides[name] = f"model.path={folder}"
    return overrides


@pytest.fixture
def plan(llama, capsys):
    def plan(size, overrides, status=0):
        assert main(["plan", llama[size], *overrides.split()]) == status
        return "".join(capsys.readouterr())

    return plan


def phase(output, name):
    """GiB of weights, gradients, optimizer, activations, KV cache and runtime, and in all."""
    return [float(cell) for cell in re.search(rf"^  {name} +([\d. ]+)$", output, re.MULTILINE)[1].split()]


def gib(size):
    return round(size / GIB, 1)


def test_a_small_model_keeps_everything_on_the_gpu(plan):
    output = plan(
        "1B", "cluster.gpu=H100 algorithm=grpo data.max_prompt_tokens=992 rollout.max_response_tokens=1024"
    )
    count = 1_235_814_400
    assert f"actor {count:,}, reference {count:,}." in output
    assert phase(output, "train actor")[:3] == [gib(2 * 2 * count), gib(4 * count), gib(12 * count)]
    # 512 sequences of 2,048 tokens, each with a key and a value of 8 x 64 numbers in 16 layers
    assert phase(output, "generate")[4] == gib(512 * 2048 * 2 * 8 * 64 * 16 * 2) == 32
    assert f"A checkpoint: {12 * count / GIB:.2f} GiB" in output
    assert "batch.micro_tokens=8192 parallel.recompute=false parallel.offload=none" in output


def test_ppo_on_3b_offloads_since_two_optimizers_exceed_an_h100(plan):
    output, count = plan("3B", "cluster.gpu=h100"), 3_212_749_824
    assert 2 * 18 * count > 80 * GIB and "parallel.offload=optimizer" in output
    assert phase(output, "update actor")[:3] == [gib(3 * 2 * count), gib(4 * count), gib(12 * count)]
    assert phase(output, "generate")[:3] == [gib(4 * 2 * count), 0, 0]
    assert float(re.search(r"Host memory: ([\d.]+)", output)[1]) > gib(2 * 12 * count)


@pytest.mark.slow
def test_layouts_are_ranked_and_the_first_plans_alike_when_pasted(plan):
    output = plan("8B", "cluster.gpu=h100 cluster.workers=8")
    rows = [line.split() for line in output.splitlines() if line.startswith("  parallel.tp")]
    assert len(rows) > 1 and max(float(row[-2]) for row in rows) <= 0.9 * 79
    assert [row[-1] for row in rows] == sorted(row[-1] for row in rows)
    *_, layout, _, memory = output.partition("\nOr, to generate")[0].splitlines()
    again = plan("8B", f"cluster.gpu=h100 {layout} {memory}")
    assert again.count("\n  parallel.tp") == 1 and "chooses" not in again
    assert phase(again, "train actor") == phase(output, "train actor")
    assert phase(again, "generate") == pytest.approx(phase(output, "generate"), abs=0.2)


@pytest.mark.slow
def test_the_proposed_split_fits_and_gives_engines_more_as_responses_grow(plan):
    given = "cluster.gpu=h100 cluster.workers=8 algorithm=grpo rollout.max_response_tokens"
    short, long = (plan("1B", f"{given}={tokens}").splitlines()[-1] for tokens in (512, 32768))
    few, many = (int(re.search(r"rollout.workers=(\d)", each)[1]) for each in (short, long))
    assert 1 <= few < many <= 7
    again = plan("1B", f"{given}=512 {short}")
    # An engine's GPU holds one copy of the weights, and no optimizer. The other workers share that.
    assert phase(again, "generate")[:3] == [gib(2 * 1_235_814_400), 0, 0]
    assert phase(again, "update actor")[2] == gib(12 * 1_235_814_400 / (8 - few))
    assert "leaves none of the 8 workers to train" in plan("1B", f"{given}=512 rollout.workers=8", status=2)


@pytest.mark.slow
def test_when_nothing_fits_each_remedy_does(plan):
    remedies = plan("8B", "cluster.gpu=h100", status=2).partition("would do:\n")[2].splitlines()
    # An update needs 18 bytes for each of 8.03e9 parameters: 135 GiB. Half of it leaves no room for CUDA.
    assert [each.strip() for each in remedies] == [
        "cluster.workers=4",
        "cluster.gpu=b200",
        "algorithm=grpo model.lora.rank=16",
    ]
    for remedy in remedies:
        plan("8B", f"cluster.gpu=h100 {remedy}")


@pytest.mark.slow
def test_a_teacher_gets_a_layout_of_its_own_where_the_students_cannot_hold_it(plan, llama):
    given = (
        f"cluster.gpu=h100 cluster.workers=4 algorithm=distill {llama['wide'].replace('model', 'teacher', 1)}"
    )
    output = plan("1B", f"{given} parallel.tp=1 parallel.pp=1")
    layout = output.partition("Add to rlhf train:\n")[2].splitlines()[0]
    student, teacher = load_config([llama["1B"], *f"{given} {layout}".split()], command="plan").layouts()
    assert (student.replica_size, teacher.tp * teacher.pp) == (1, 4)
    assert phase(plan("1B", f"{given} {layout}"), "forward teacher") == phase(output, "forward teacher")

    # The student is whole on each GPU, beside a quarter of the teacher and a second set of NCCL's buffers.
    output = plan("1B", f"{given} parallel.tp=1 parallel.pp=1 teacher.parallel.tp=4")
    weights, gradients, optimizer, *_, runtime, _ = phase(output, "update actor")
    count, teachers = 1_235_814_400, int(re.search(r"teacher ([\d,]+)", output)[1].replace(",", ""))
    assert weights == pytest.approx(gib(2 * count + 2 * teachers / 4), abs=0.11)
    assert (gradients, optimizer, runtime) == (gib(4 * count), gib(12 * count / 4), 3 + 2)
    assert "leaving the parallel sizes" in plan(
        "1B", f"{given} teacher.parallel.tp=1 teacher.parallel.pp=1", 2
    )


@pytest.mark.slow
def test_the_fullest_stage_may_come_after_the_dense_layers(tmp_path, capsys):
    DeepseekV3Config(num_hidden_layers=10).save_pretrained(tmp_path)
    layout = "parallel.tp=1 parallel.pp=6 parallel.cp=1 parallel.ep=1 rollout.tp=2 cluster.workers=6"
    given = f"model.path={tmp_path} algorithm=grpo algorithm.kl_coef=0 cluster.gpu=900 {layout}"
    assert main(["plan", *given.split()]) == 0
    # The third stage has two layers of 256 experts, and the second and the last only one.
    assert phase(capsys.readouterr().out, "update actor")[0] > gib(2 * 256 * 3 * 7168 * 2048 * 2)


def test_a_given_setting_stays_even_if_it_is_the_obstacle(plan):
    assert "leaving the memory settings to the plan" in plan(
        "3B", "cluster.gpu=h100 parallel.offload=none", 2
    )


def test_mistakes_are_named(plan):
    assert "cluster.gpu is required" in plan("1B", "", 2)
    assert "one of l4, " in plan("1B", "cluster.gpu=h1000", 2)
    assert "must divide the workers (4)" in plan("1B", "cluster.gpu=80 cluster.workers=4 parallel.tp=3", 2)
    assert "could not be measured: model.path" in plan("1B", "cluster.gpu=80 data.train=absent.jsonl")
    with pytest.raises(UserError, match=r"cluster\.gpu"):
        load_config(["model.path=m", "cluster.gpu=-1"], command="plan")


def test_the_prompts_are_measured_where_there_is_data(task):
    spec, source = planned_spec(load_config(task, command="plan"))
    assert (spec.context, source) == (9 + 6, "the data's longest")


def test_a_soft_prompt_is_counted_without_a_tokenizer(plan):
    output = plan("1B", "cluster.gpu=h100 algorithm=grpo model.soft_prompt.tokens=10")
    assert f"actor {1_235_814_400 + 10 * 2048:,}." in output


@pytest.mark.parametrize(
    ("overrides", "chosen"),
    [
        ("", (8192, False, "none")),
        # One sequence's activations: 33,000 tokens x 16 layers x 38,000 numbers x 2 bytes, or 37 GiB.
        ("rollout.max_response_tokens=32000 cluster.gpu=44", (8192, 7, "optimizer")),
        # A recomputed layer saves 2.2 GiB. Adam takes 13.8, and eight GiB less leave 7.2 less to use.
        ("rollout.max_response_tokens=32000 cluster.gpu=44 parallel.offload=none", (8192, 13, None)),
        ("rollout.max_response_tokens=32000 cluster.gpu=36", (8192, 10, "optimizer")),
        ("rollout.max_response_tokens=32000 cluster.gpu=44 parallel.recompute=true", (8192, None, "none")),
        ("batch.micro_tokens=777 parallel.recompute=true", (None, None, "none")),
    ],
)
def test_on_a_gpu_train_chooses_only_what_is_open(overrides, chosen, llama):
    config = load_config([llama["1B"], "algorithm=grpo", *overrides.split()], command="plan")
    resolved = resolve_memory(planned_spec(config)[0], 1, actual=80 * GIB, named=config.cluster.gpu_bytes)
    keys = ("batch.micro_tokens", "parallel.recompute", "parallel.offload")
    assert tuple(map(resolved.chosen.get, keys)) == chosen and resolved.fits
    assert resolved.spec.micro_tokens == (chosen[0] or 777)
    # The share is of the real GPU. It holds one copy of the weights, and leaves room for two more.
    share = resolved.spec.rollout.engine["gpu_memory_utilization"] * 80
    assert 2.3 < share < resolved.capacity / GIB - 2 * 2.3


def test_one_recomputed_layer_fewer_than_the_plans_does_not_fit(plan):
    given = "cluster.gpu=44 algorithm=grpo rollout.max_response_tokens=32000 parallel.offload=optimizer"
    layers = int(re.search(r"parallel.recompute=(\d+)", plan("1B", given))[1])
    plan("1B", f"{given} parallel.recompute={layers}")
    plan("1B", f"{given} parallel.recompute={layers - 1}", status=2)


def test_offloaded_optimizers_stay_between_updates_where_they_fit(plan):
    given = "cluster.gpu=h100 parallel.offload=optimizer batch.passes=2"
    small, large = plan("1B", given), plan("3B", given)
    assert "keep_optimizer=true" in small and "keep_optimizer=false" in large
    assert phase(small, "train actor")[2] == gib(2 * 12 * 1_235_814_400)
    assert phase(small, "generate")[2] == phase(large, "train actor")[2] == 0


@pytest.mark.slow
def test_the_checkpoint_is_as_large_as_planned(task, unbroken):
    sizes = [path.stat().st_size for path in unbroken.glob("checkpoints/step_6/*/rank_*.bin")]
    assert checkpoint_bytes(Job.of(load_config(task)).spec, ByteCounter(2)) == sum(sizes)


@pytest.mark.slow
def test_a_run_prints_what_it_chose_and_the_choice_changes_no_result(cluster, task, unbroken, tmp_path):
    tight = ("batch.micro_tokens=null", "cluster.gpu=1", "cluster.workers=2", "parallel.tp=2")
    output = cluster.run("train", *task, *tight, f"run.dir={tmp_path}", "run.steps=2")
    assert "chosen: batch.micro_tokens=1024 parallel.recompute=true parallel.offload=all" in output
    assert "warning: this layout may not fit" in output
    assert_same_steps(tmp_path, unbroken, 2)
