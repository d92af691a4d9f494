"""The printed command, read by a real shell and loaded, against what verl 0.9.1 does with the overrides."""

import json
import shlex
import subprocess
from operator import attrgetter

import pytest
import yaml

from rlhf import UserError, load_config
from rlhf.cli import main
from rlhf.config.loading import SCHEMAS, flatten, keys_of, load
from rlhf.config.schemas import Config
from rlhf.config.verl_keys import KNOWN
from tests.runs import metrics
from tests.tiny import write_jsonl

QUICKSTART = """
    data.train_batch_size=256 data.max_prompt_length=512 data.max_response_length=256
    A.model.path=Qwen/Qwen2.5-0.5B-Instruct A.actor.optim.lr=1e-6 A.actor.ppo_mini_batch_size=64
    A.actor.ppo_micro_batch_size_per_gpu=4 A.rollout.name=vllm A.rollout.log_prob_micro_batch_size_per_gpu=8
    A.rollout.tensor_model_parallel_size=1 A.rollout.gpu_memory_utilization=0.4
    A.ref.log_prob_micro_batch_size_per_gpu=4 critic.optim.lr=1e-5
    critic.model.path=Qwen/Qwen2.5-0.5B-Instruct
    critic.ppo_micro_batch_size_per_gpu=4 algorithm.kl_ctrl.kl_coef=0.001 trainer.logger=console
    trainer.val_before_train=False trainer.n_gpus_per_node=1 trainer.nnodes=1 trainer.save_freq=10
    trainer.test_freq=10 trainer.total_epochs=15
"""


def spelled(text):
    return [
        each.replace("A.", "actor_rollout_ref.", 1) if each.lstrip("+").startswith("A.") else each
        for each in text.split()
    ]


def write_rows(path, count):
    """Row i has i + 4 tokens."""
    rows = [
        {"prompt": [{"role": "user", "content": "w7 " * (row + 1)}], "data_source": "openai/gsm8k"}
        | {"reward_model": {"ground_truth": "7"}}
        for row in range(count)
    ]
    return write_jsonl(path, rows)


@pytest.fixture
def translate(capsys, tmp_path, monkeypatch):
    """Gives the arguments that a shell hands to `rlhf train`, and the whole output."""
    monkeypatch.setenv("HOME", str(tmp_path))  # where verl's default files are not

    def translate(text, *more):
        capsys.readouterr()
        assert main(["from-verl", *spelled(text), *more]) == 0, capsys.readouterr().err
        output = capsys.readouterr().out
        script = f"rlhf() {{ shift; printf '%s\\0' \"$@\"; }}\n{output}"
        arguments = subprocess.run(
            ["sh", "-e"], input=script, capture_output=True, text=True, check=True, cwd=tmp_path
        )
        return arguments.stdout.split("\0")[:-1], output

    return translate


def listed(output, title):
    section = output.partition(f"# {title}:\n")[2].partition("\n\n")[0]
    return [line.split()[1].rstrip(":") for line in section.splitlines()]


def assert_settings(arguments, expected, command="train"):
    settings = flatten(load(SCHEMAS[command], arguments).model_dump())
    assert {key: settings[key] for key in expected} == expected


def test_the_quickstart_keeps_its_kl_optimizer_length_and_validation(translate, tmp_path):
    rows = write_jsonl(tmp_path / "train.jsonl", [{"prompt": "?"}] * 7473)  # as many as GSM8K's
    arguments, output = translate(f"python3 -m verl.trainer.main_ppo {QUICKSTART} data.train_files={rows}")
    adam = {"weight_decay": 0.01, "adam_beta1": 0.9, "adam_beta2": 0.999, "adam_eps": 1e-8}
    adam |= {"max_grad_norm": 1, "schedule": "constant", "warmup_steps": 0}
    expected = {
        "actor": {"lr": 1e-6, **adam},
        "critic": {"lr": 1e-5, **adam},
        # The quickstart sets a KL coefficient, but not the switch without which verl ignores it.
        "algorithm": {
            "kl_coef": 0,
            "advantage": "gae",
            "whiten": True,
            "gamma": 1,
            "lam": 1,
            "average": "token",
        }
        | {"clip_low": 0.2, "clip_high": 0.2, "dual_clip": 3, "value_clip": 0.5, "sampler_cap": None},
        "batch": {"prompts": 256, "samples_per_prompt": 1, "prompts_per_update": 64, "passes": 1},
        "val": {"temperature": 0, "samples_per_prompt": 1},
        "run": {"steps": 29 * 15, "save_every": 10, "eval_every": 10, "trackers": []},
    }
    assert_settings(arguments, flatten(expected))
    assert load(SCHEMAS["train"], arguments).run.keep > 29 * 15  # verl keeps every checkpoint
    assert "algorithm.kl_ctrl.kl_coef" in listed(output, "Not needed here")
    assert "actor.weight_decay=0.01" in listed(output, "From verl's defaults")
    keys = [each.partition("=")[0] for each in spelled(f"{QUICKSTART} data.train_files")]
    assert sorted(listed(output, "Translated") + listed(output, "Not needed here")) == sorted(keys)


@pytest.mark.slow
def test_the_quickstart_runs_with_a_tiny_model(translate, tiny, cluster, tmp_path):
    rows, model = write_rows(tmp_path / "rows.jsonl", 11), tiny()
    arguments, _ = translate(
        f"{QUICKSTART} data.train_files={rows} data.val_files={rows} A.model.path={model} "
        f"critic.model.path={model} "
        "data.train_batch_size=4 A.actor.ppo_mini_batch_size=2 data.max_prompt_length=12 "
        "data.max_response_length=4 trainer.total_epochs=2"
    )
    cluster.run("train", *arguments, cwd=tmp_path)
    run = tmp_path / "checkpoints" / "verl_examples" / "gsm8k"
    *_, last = steps = metrics(run)
    assert [row["step"] for row in steps] == [0, 1, 2, 3, 4]  # two whole batches an epoch
    assert (last["reward/mean"], last["reward/equal_groups"]) == (0, 1)  # one sample a prompt, none right
    assert (last["actor/lr"], last["critic/lr"]) == (1e-6, 1e-5)
    assert "val/openai/gsm8k/reward" in last and not {"actor/ref_kl", "time/forward_reference"} & last.keys()
    assert yaml.safe_load((run / "config.yaml").read_text())["actor"]["weight_decay"] == 0.01


GRPO = "algorithm.adv_estimator=grpo A.rollout.n=5"
TURNS = "A.rollout.multi_turn"
OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg"
DAPO = f"reward.reward_manager.name=dapo +{OVERLONG}.enable=True +{OVERLONG}.penalty_factor=1.0"
EXPERTS = "A.actor.megatron.expert_model_parallel_size=2 A.actor.megatron.tensor_model_parallel_size=4"
DISTILL = "distillation.distillation_loss"
TEACHER = (
    f"distillation.enabled=True {DISTILL}.loss_mode=k1 {DISTILL}.use_policy_gradient=True "
    "+distillation.teacher_models.big.model_path=big distillation.teacher_models.big.inference.name=vllm"
)
CASES = {
    f"{DAPO} +{OVERLONG}.len=2048 +reward.reward_kwargs.max_resp_len=8192 data.max_response_length=8192": {
        "reward": {"length_penalty": 1, "length_buffer": 0.25}
    },
    # The penalty starts at 600 tokens, and has grown by 200 / 400 where responses end.
    f"{DAPO} +{OVERLONG}.len=400 +reward_model.reward_kwargs.max_resp_len=1000 "
    "data.max_response_length=800": {"reward": {"length_penalty": 0.5, "length_buffer": 0.25}},
    f"+{OVERLONG}.enable=True +{OVERLONG}.len=64": {"reward.length_penalty": 0},  # only DAPO's manager has it
    f"{EXPERTS} A.actor.megatron.expert_tensor_parallel_size=1 A.actor.megatron.router_replay.mode=R3 "
    "A.rollout.enable_rollout_routing_replay=True A.rollout.expert_parallel_size=2": {
        "parallel.ep": 2,
        "rollout": {"replay_routes": True, "engine.enable_expert_parallel": True},
    },
    EXPERTS: {"parallel": {"tp": 4, "ep": 8}},  # Megatron cuts the experts by TP unless told otherwise
    f"{EXPERTS} A.actor.megatron.pipeline_model_parallel_size=2 trainer.nnodes=1": {"parallel.ep": 4},
    "A.rollout.top_p=0.9 A.rollout.top_k=20": {"rollout": {"top_p": 0.9, "top_k": 20}},
    f"{GRPO} A.actor.policy_loss.loss_mode=cispo A.actor.clip_ratio_low=10": {"algorithm.clip_low": 1},
    "algorithm.adv_estimator=grpo": {"algorithm": {"advantage": "reinforce", "whiten": False, "gamma": 1}},
    f"{TEACHER} {DISTILL}.use_task_rewards=False {DISTILL}.distillation_loss_coef=0.5 "
    "custom_reward_function.path=my.py A.actor.use_kl_loss=True": {
        **{"teacher.path": "big", "reward.fn": None},
        "algorithm": {"teacher_coef": 1, "kl_coef": 0, "whiten": False},
    },
    f"{GRPO} {TEACHER} {DISTILL}.distillation_loss_coef=0.5 custom_reward_function.path=my.py": {
        **{"teacher.path": "big", "reward.fn": "my.py:compute_score", "algorithm.teacher_coef": 0.5}
    },
    "uv run --frozen --extra vllm --with transformers==5.0 python3 -m verl.trainer.main_ppo A.rollout.n=3": {
        "batch.samples_per_prompt": 3
    },
    f"{TURNS}.enable=True {TURNS}.tool_config_path=t.yaml {TURNS}.max_user_turns=3 {TURNS}.format=gpt-oss": {
        "agent": {"tools": "t.yaml", "max_turns": 4, "format": "harmony", "max_tool_output_tokens": 256}
    },
    f"{GRPO} A.actor.use_kl_loss=True": {
        "algorithm": {
            "advantage": "grpo",
            "whiten": False,
            "kl_coef": 0.001,
            "kl_in": "loss",
            "kl_estimator": "k3",
        }
    },
    f"{GRPO} algorithm.use_kl_in_reward=True algorithm.kl_ctrl.kl_coef=0.05 "
    "algorithm.kl_ctrl.type=adaptive": {
        "algorithm": {"kl_coef": 0.05, "kl_in": "reward", "kl_estimator": "k1", "kl_target": 0.1}
    },
    f"{GRPO} algorithm.norm_adv_by_std_in_grpo=False A.actor.loss_agg_mode=seq-mean-token-sum-norm": {
        "algorithm": {"advantage": "dr_grpo", "average": "constant", "kl_coef": 0}
    },
    f"{GRPO} A.actor.policy_loss.loss_mode=gspo A.actor.clip_ratio_c=10 critic.optim.lr=1": {
        "algorithm": {"loss": "gspo", "dual_clip": None}
    },
    "algorithm.adv_estimator=reinforce_plus_plus algorithm.rollout_correction.rollout_is=token": {
        "algorithm": {"advantage": "reinforce", "whiten": True, "kl_coef": 0, "sampler_cap": 2}
    },
    "algorithm.rollout_correction.rollout_is=token "
    "algorithm.rollout_correction.rollout_is_threshold='0.5_5'": {
        "algorithm": {"sampler_cap": 5, "sampler_mask": (0.5, 5)}
    },
    "trainer.v1.trainer_mode=colocate_async A.rollout.quantization=fp8": {
        "rollout": {"segments": 4, "lag": 0, "workers": 0, "fp8": True}
    },
    "trainer.v1.trainer_mode=separate_async trainer.n_gpus_per_node=4 A.rollout.nnodes=2": {
        **{"rollout": {"segments": 4, "lag": 1, "workers": 8}, "cluster.workers": 12}
    },
    "-m verl.experimental.fully_async_policy.fully_async_main rollout.n_gpus_per_node=2": {
        **{"rollout": {"segments": 4, "lag": 1, "workers": 2}, "cluster.workers": 10}
    },
    "-m recipe.fully_async_policy.fully_async_main data.train_batch_size=0 A.actor.ppo_mini_batch_size=32 "
    "async_training.require_batches=2 rollout.total_rollout_steps=2560": {
        **{"batch.prompts": 32 * 2 * 4, "run.steps": 10, "algorithm.sampler_cap": 2}
    },
    "async_training.staleness_threshold=0": {"rollout": {"segments": 1, "lag": 0, "workers": 8}},
    "--config-name=one_step_off_ppo_trainer.yaml": {"rollout": {"segments": 1, "lag": 1, "workers": 8}},
    "trainer.critic_warmup=5 trainer.total_epochs=3 trainer.nnodes=2": {
        **{"algorithm.critic_warmup": 4, "run.epochs": 3, "cluster.workers": 16}
    },
    "trainer.total_training_steps=200 A.actor.optim.lr_warmup_steps_ratio=0.1 A.actor.optim.lr=0.5 "
    "A.actor.optim.warmup_style=cosine A.actor.optim.min_lr_ratio=0.25 A.actor.optim.betas=[0.8,0.95]": {
        "actor": {
            "warmup_steps": 20,
            "schedule": "cosine",
            "decay_steps": 200,
            "min_lr": 0.125,
            "adam_beta2": 0.95,
        }
    },
    "A.model.lora_rank=8 A.model.target_modules=all-linear": {"model.lora": {"rank": 8, "alpha": 16}},
    "A.rollout.val_kwargs.n=4 A.rollout.val_kwargs.top_p=0.7": {"val": {"samples_per_prompt": 1, "top_p": 1}},
    "A.rollout.val_kwargs={n:4,temperature:0.6}": {"val": {"samples_per_prompt": 4, "temperature": 0.6}},
    "--config-name ppo_megatron_trainer.yaml A.actor.megatron.context_parallel_size=2 "
    "A.actor.ulysses_sequence_parallel_size=1 A.actor.use_dynamic_bsz=True "
    "A.actor.megatron.param_offload=True A.actor.ppo_max_token_len_per_gpu=3000": {
        "parallel": {"cp": 2, "offload": "all"},
        "batch.micro_tokens": 6000,
    },
    "custom_reward_function.path=my.py +custom_reward_function.reward_kwargs.bonus=0.1": {
        "reward": {"fn": "my.py:compute_score", "kwargs.bonus": 0.1}
    },
    "trainer.logger=['console','wandb'] trainer.project_name=p "
    "trainer.experiment_name=lr${critic.optim.lr}": {
        "run": {"trackers": ["wandb"], "project": "p", "dir": "checkpoints/p/lr1e-05"}
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("overrides", CASES)
def test_worked_cases(overrides, translate):
    arguments, output = translate(overrides)
    assert_settings(arguments, flatten(CASES[overrides]))
    assert not listed(output, "Unsupported")


def test_prompts_that_verl_filters_out_shorten_the_epoch(translate, tiny, tmp_path):
    arguments, _ = translate(
        f"data.train_files={write_rows(tmp_path / 'rows.jsonl', 20)} A.model.path={tiny()} "
        "data.filter_overlong_prompts=True data.train_batch_size=4 A.actor.ppo_mini_batch_size=4 "
        "data.max_prompt_length=12 trainer.total_training_steps=1000"
    )
    assert_settings(arguments, {"run.steps": 9 // 4 * 30, "data.overlong": "drop"})


def test_what_has_no_counterpart_is_listed(translate):
    unsupported = "data.video_key=videos algorithm.adv_estimator=opo A.actor.use_kl_loss=True no.such_key=1"
    _, output = translate(f"{unsupported} algorithm.use_kl_in_reward=True A.rollout.val_kwargs.top_k=-1")
    assert listed(output, "Unsupported") == [each.partition("=")[0] for each in spelled(unsupported)]
    assert output.endswith("# The command is not equivalent: 4 unsupported.\n")


@pytest.mark.parametrize(
    ("overrides", "lacking"),
    [
        ("A.actor.policy_loss.loss_mode=kl_cov", "kl_cov"),
        ("A.model.mtp.enable=True A.model.mtp.enable_train=True", "mtp.enable_train"),
        ("A.actor.megatron.router_replay.mode=R2", "which is R3"),
        (f"{TEACHER} {DISTILL}.use_task_rewards=False {DISTILL}.loss_mode=k3", "forward_kl_topk"),
        (
            f"{TEACHER} {DISTILL}.use_task_rewards=False +distillation.teacher_models.b.model_path=b",
            "data_source",
        ),
        (TEACHER, "add reward.fn"),
    ],
)
def test_a_missing_feature_is_named_once(overrides, lacking, translate):
    _, output = translate(overrides)
    assert lacking in output and output.endswith(": 1 unsupported.\n")


def test_the_sft_trainer_becomes_rlhf_sft(translate, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"turns": []}] * 1000)
    arguments, output = translate(
        f"torchrun --standalone --nnodes 2 --nproc_per_node=4 -m verl.trainer.sft_trainer "
        f"data.train_files={rows} "
        "data.messages_key=turns model.path=base model.lora_rank=8 engine=megatron optim=megatron "
        "engine.tensor_model_parallel_size=2 optim.lr_decay_style=cosine optim.lr_warmup_steps_ratio=0.25 "
        "data.truncation=right trainer.save_freq=after_each_epoch trainer.seed=7"
    )
    expected = {
        "model": {"path": "base", "lora.rank": 8},
        "data": {"completion_key": "turns", "max_tokens": 1024, "overlong": "truncate", "val": None},
        "actor": {
            "lr": 1e-3,
            "weight_decay": 0.01,
            "schedule": "cosine",
            "warmup_steps": 3,
            "decay_steps": 12,
        },
        "run": {"steps": 3 * 4, "save_every": 3, "seed": 7, "dir": "checkpoints/gsm8k-sft/test"},
        **{"batch.prompts": 256, "parallel.tp": 2, "cluster.workers": 8},
    }
    assert_settings(arguments, flatten(expected), "sft")
    assert output.startswith("rlhf sft") and not listed(output, "Unsupported")


def test_the_generation_script_becomes_rlhf_eval(translate):
    arguments, output = translate(
        "python3 -m verl.trainer.main_generation_server data.train_files=q.parquet +data.output_path=a "
        "A.rollout.n=4 A.rollout.top_p=0.7 A.rollout.top_k=50 A.rollout.response_length=99"
    )
    expected = {"val": {"samples_per_prompt": 4, "temperature": 1, "top_p": 0.7}, "data.val": "q.parquet"}
    assert_settings(arguments, flatten(expected | {"rollout.max_response_tokens": 99}), "eval")
    assert output.startswith("rlhf eval") and not listed(output, "Unsupported")


FSDP = (
    f"{GRPO} A.actor.use_dynamic_bsz=True A.actor.ppo_max_token_len_per_gpu=24576 trainer.nnodes=2 "
    "A.rollout.gpu_memory_utilization=0.6 A.actor.ulysses_sequence_parallel_size=2"
)


def test_without_the_models_config_a_note_has_the_command_that_plans(translate):
    arguments, output = translate(FSDP)
    assert_settings(arguments, {"batch.micro_tokens": 2 * 24576, "parallel.cp": 2})
    assert "No layout was planned (model.path: there is no folder" in output
    question = shlex.split(output.partition("run: rlhf plan ")[2].splitlines()[0])
    left_open = {"batch.micro_tokens": None, "parallel.cp": 1, "rollout.engine": {}}
    assert_settings(question, left_open | {"cluster.workers": 16, "cluster.gpu": "h100"}, "plan")


@pytest.mark.slow  # it imports Megatron
def test_an_fsdp_script_gets_a_layout_that_fits(translate, tmp_path):
    sizes = {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64}  # Qwen2.5-32B's
    heads = {"num_attention_heads": 40, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2"} | sizes | heads))
    sft = f"torchrun --nproc_per_node=16 -m verl.trainer.sft_trainer model.path={tmp_path}"
    for command, script in ("train", f"{FSDP} A.model.path={tmp_path}"), ("sft", sft):
        arguments, output = translate(script)
        config = load(SCHEMAS[command], arguments)
        # The weights and their float32 gradients are 183 GiB, so a half does not fit an H100.
        assert config.parallel.tp * config.parallel.pp >= 4 and "planned for 16 x h100" in output
        assert config.batch.micro_tokens is None and "gpu_memory_utilization" not in str(arguments)
    assert "No layout fits 16 x l4" in translate(f"{FSDP} A.model.path={tmp_path} cluster.gpu=l4")[1]


def test_values_survive_the_shell_and_hydra(translate, tmp_path, monkeypatch):
    odd = "it's $(touch ran) `touch ran`\ntouch ran\t[red]a,b \\"
    arguments, output = translate(
        "A.model.path=${oc.env:MODEL} trainer.default_local_dir='007'",
        f'data.train_files=["{odd}\\","null"]',
    )
    monkeypatch.setenv("MODEL", "secret")
    assert_settings(arguments, {"data.train": [odd, "null"], "model.path": "secret", "run.dir": "007"})
    assert "${oc.env:MODEL}" in output and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("algorithm.filter_groups.enable=True", "(from actor_rollout_ref.rollout.n"),
        (f"{DAPO} +{OVERLONG}.len=64", "len must be between 1 and reward.reward_kwargs.max_resp_len"),
        ("distillation.enabled=True", "needs distillation.teacher_models.teacher_model.model_path"),
        ("trainer.nnodes=two", "trainer.nnodes must be a number, not 'two'"),
        ("trainer.project_name=${trainer.project_name}", "cannot resolve ${trainer.project_name}"),
        ("--config-name=dapo_trainer", "dapo_trainer is not read"),
        ("data.train_files", "write key=value"),
    ],
)
def test_mistakes_are_named_in_verls_words(overrides, words, capsys):
    assert main(["from-verl", *spelled(overrides)]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("A.rollout.n=4", "Here it is batch.samples_per_prompt."),
        ("data.train_files=x", "Here it is data.train."),
        ("+custom_reward_function.reward_kwargs.k=1", "Here it is reward.kwargs.k."),
        ("A.model.use_remove_padding=True", "not needed here: batches never have padding"),
        ("A.rollout.ignore_eos=True", "no counterpart: a response ends at its stop token"),
        ("parallel.recompute_all=true", "Did you mean parallel.recompute?"),
    ],
)
def test_train_answers_a_verl_key_with_ours(override, words):
    with pytest.raises(UserError) as error:
        load_config(spelled(override))
    assert words in str(error.value)


def test_every_answer_is_a_key_of_ours():
    ours = {*keys_of(Config), "algorithm"}
    assert [key for key, _ in KNOWN.values() if key not in ours and key.rpartition(".")[0] not in ours] == []


@pytest.mark.parametrize(("source", "penalty"), [("math_dapo", 0.5), ("openai/gsm8k", 1)])
def test_the_overlong_penalty_keeps_its_weight_against_the_graders_range(
    translate, tmp_path, source, penalty
):
    rows = write_jsonl(tmp_path / "train.jsonl", [{"prompt": "?", "data_source": source}] * 1024)
    penalised = f"{DAPO} +{OVERLONG}.len=64 +reward.reward_kwargs.max_resp_len=512"
    arguments, _ = translate(f"A.model.path=m data.train_files={rows} {penalised}")
    assert_settings(arguments, {"reward.length_penalty": penalty})


def test_code_keeps_verls_partial_credit_and_its_server(translate, tmp_path):
    credit = {"reward.kwargs.partial": True, "reward.kwargs.max_cases": 10}
    rows = write_jsonl(tmp_path / "train.jsonl", [{"prompt": "?", "data_source": "taco"}] * 1024)
    arguments, _ = translate(f"A.model.path=m data.train_files={rows}")
    assert_settings(arguments, credit | {"sandbox.backend": "auto"})
    url = "http://127.0.0.1:8080/run_code"
    server = f"reward_model.sandbox_fusion.url={url} reward.sandbox_fusion.max_concurrent=128"
    arguments, output = translate(f"A.model.path=m {server} reward.sandbox_fusion.memory_limit_mb=512")
    limits = {"reward.concurrency": 128, "sandbox.concurrency": 128, "sandbox.memory_mb": 512}
    assert_settings(arguments, credit | limits | {"sandbox.backend": url})
    assert not listed(output, "Unsupported")


def test_a_tool_format_is_mapped_and_an_unknown_format_or_script_is_named(translate, capsys):
    given = f"A.model.path=m {TURNS}.enable=True {TURNS}.tool_config_path=t.yaml {TURNS}.format="
    assert "agent.format=kimi_k2" in translate(given + "kimi")[0]
    assert "multi_turn.format" in translate(given + "own")[1].partition("# Unsupported")[2]
    assert main(["from-verl", "torchrun", "--nnodes=1", "-m", "own.trainer", "model.path=m"]) == 2
    assert "own.trainer" in "".join(capsys.readouterr())


def test_tools_from_the_environment_keep_their_limits(translate):
    arguments, _ = translate(f"{TURNS}.tool_config_path=${{oc.env:TOOLS}} {TURNS}.max_assistant_turns=3")
    assert "agent.max_turns=3" in arguments


CORRECTION = "algorithm.rollout_correction"
GROUPS = "algorithm.adv_estimator=grpo A.rollout.n=4"
NAMED = "+distillation.teacher_models"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            "A.actor.policy_loss.loss_mode=sapo +A.actor.policy_loss.tau_neg=2",
            {
                "algorithm.loss": "sapo",
                "algorithm.sapo_temperatures": (1, 2),
                "algorithm.average": "sequence",
            },
        ),
        (
            "A.actor.policy_loss.loss_mode=dppo_kl A.actor.clip_ratio_c=9",
            {"algorithm.loss": "dppo_kl", "algorithm.dual_clip": 9},
        ),
        (
            "algorithm.adv_estimator=gpg A.rollout.n=4 A.actor.policy_loss.loss_mode=gpg",
            {"algorithm.advantage": "gpg", "algorithm.loss": "reinforce", "algorithm.whiten": False},
        ),
        (
            "algorithm.adv_estimator=gdpo A.rollout.n=4 +algorithm.gdpo_reward_keys=[a,score] "
            "custom_reward_function.path=f.py",
            {"algorithm.gdpo_parts": ["compute_score/a", "compute_score"], "algorithm.whiten": True},
        ),
        (
            f"{GROUPS} {CORRECTION}.bypass_mode=true {CORRECTION}.rollout_is=token "
            f"{CORRECTION}.rollout_rs=seq_mean_k1 {CORRECTION}.rollout_rs_threshold=2",
            {"algorithm.old_policy": "sampler", "algorithm.sampler_reject": {"seq_mean_k1": (0.5, 2)}},
        ),
        (
            f"{CORRECTION}.rollout_is=sequence {CORRECTION}.rollout_is_threshold=3",
            {"algorithm.sampler_level": "sequence", "algorithm.sampler_cap": 3},
        ),
        (
            f"distillation.enabled=True {NAMED}.a.key=x/y.z {NAMED}.a.model_path=p {NAMED}.b.key=w "
            f"{NAMED}.b.model_path=q {DISTILL}.use_task_rewards=False {DISTILL}.loss_mode=forward_kl_topk "
            f"{DISTILL}.loss_max_clamp=10",
            {"teacher.sources": {"x/y.z": "p", "w": "q"}, "algorithm.teacher_top_k": 32}
            | {"algorithm.teacher_divergence": "forward", "algorithm.teacher_clip": 10},
        ),
        (
            "A.actor.megatron.tensor_model_parallel_size=2 critic.megatron.tensor_model_parallel_size=1",
            {"parallel.tp": 2, "critic.parallel.tp": 1},
        ),
        (
            "data.val_max_samples=5 A.actor.optim.lr_warmup_steps=4 A.actor.optim.lr_warmup_init=5e-7",
            {"data.max_val_rows": 5, "actor.warmup_start": 0.5},
        ),
        ("data.image_key=pictures", {"data.image_key": "pictures", "model.vision": "train"}),
        ("data.image_key=images A.actor.freeze_vision_tower=True", {"model.vision": "frozen"}),
        ("A.model.mtp.enable=True A.model.mtp.enable_rollout=True", {"rollout.speculate": "mtp"}),
    ],
)
def test_further_features_get_their_keys(overrides, expected, translate):
    arguments, output = translate(overrides)
    config = load_config(arguments)
    assert {key: attrgetter(key)(config) for key in expected} == expected and "Unsupported" not in output
