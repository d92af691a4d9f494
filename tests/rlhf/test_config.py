"""Overrides are strict, and a mistake is named without a traceback."""

import subprocess
import sys
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import yaml

import rlhf
from rlhf import console
from rlhf.cli import main
from rlhf.config.loading import BUNDLED, as_written, flatten, format_override
from rlhf.config.objects import with_objects
from rlhf.config.schemas import ActorSettings
from tests.cluster import ROOT
from tests.rlhf.agents.scripts import CHATML
from tests.tiny import MOE, write_jsonl
from tests.tiny_vision import png, write_vision_model

REQUIRED = ["model.path=m", "data.train=d"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "model.path"),
        (["model.path=m"], "data.train"),
        ([*REQUIRED, "actor.lrr=1"], "actor.lr?"),
        ([*REQUIRED, "+run.stepz=1"], "run.steps"),
        ([*REQUIRED, "rollout.banana=1"], "max_response_tokens"),
        ([*REQUIRED, "patience=1"], "model, "),
        ([*REQUIRED, "top_k=1"], "rollout.top_k"),
        ([*REQUIRED, "rolout.temperture=1"], "rollout.temperature"),
        ([*REQUIRED, "actor.learning_rate=1"], " lr,"),
        ([*REQUIRED, "actor_rollout_ref.rollout.n=4"], "batch.samples_per_prompt"),
        ([*REQUIRED, "reward.judge.prompt=t"], "rubric"),
        ([*REQUIRED, "data.weights.openai/gsm8k=3"], "data.weights={openai/gsm8k:...}"),
        ([*REQUIRED, "teacher.path=t"], "algorithm=distill"),
        ([*REQUIRED, "algorithm=distill", "teacher.path=t", "algorithm.resample=1"], "algorithm.resample"),
        ([*REQUIRED, "run.steps=many"], "run.steps"),
        ([*REQUIRED, "run.steps=true"], "run.steps"),
        ([*REQUIRED, "actor.lr=nan"], "actor.lr"),
        ([*REQUIRED, "run.steps"], "key=value"),
        ([*REQUIRED, "actor.lr=1,2"], "[a,b]"),
        ([*REQUIRED, "algorithm=grop"], "grpo"),
        ([*REQUIRED, "algorithm=grpo", "critic.lr=1"], "critic.lr"),
        ([*REQUIRED, "algorithm=grpo", "batch.samples_per_prompt=1"], "batch.samples_per_prompt"),
        ([*REQUIRED, "reward.weights=[1,2]"], "reward.weights"),
        ([*REQUIRED, "actor.schedule=cosine"], "decay_steps"),
        ([*REQUIRED, "rollout.engine.dtype=half"], "model.dtype"),
        ([*REQUIRED, "--config-name", "nothing"], "nothing.yaml"),
        (["model.path=./nowhere", "data.train=d"], "./nowhere"),
    ],
)
def test_a_mistake_exits_with_2_and_leaves_nothing(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *arguments]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert "Traceback" not in error
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    "file", [*BUNDLED.glob("*.yaml"), *(ROOT / "examples").glob("*.yaml")], ids=lambda file: file.stem
)
def test_every_shipped_config_passes_check_and_each_of_its_keys_acts(file, tiny, tmp_path):
    """Tiny stand-ins replace what it would download. A key without effect is refused only if it is typed."""
    written = flatten(yaml.safe_load(file.read_text()))
    typed = [format_override(key, value) for key, value in written.items() if key != "defaults"]
    experts = MOE["qwen3_moe"] | {"num_experts": 8, "moe_intermediate_size": 24}
    model = tiny(max_position_embeddings=8192, **experts if "parallel.ep" in written else {})
    if has_images := any(key.startswith("model.image_processor") for key in written):
        family = "idefics3" if "SmolVLM" in written["model.path"] else "qwen2_5_vl"
        model = write_vision_model(tmp_path / "model", family, max_position_embeddings=8192)
        (tmp_path / "picture.png").write_bytes(png(16, 16))
    stand_ins = [f"model.path={model}"]
    if "reward.model" in written:
        stand_ins += [f"reward.model={tiny('value')}"]
    else:
        row = dict.fromkeys(("prompt", "question", "problem", "name"), "w6") | {"answer": "#### 7"}
        row |= {"image": "picture.png"} if has_images else {}
        row |= {"answer": "assert f()", "data_source": "taco"} if "sandbox.timeout_s" in written else {}
        rows = write_jsonl(tmp_path / "rows.jsonl", [row])
        stand_ins += [f"data.train={rows}", f"data.val={rows}"] + ["reward.fn=gsm8k"] * (not written)
    if "agent.tools" in written:
        (tmp_path / "chat.jinja").write_text(CHATML)
        stand_ins += [f"data.chat_template_kwargs.chat_template={tmp_path}/chat.jinja"]
    chosen = ["check", "--config-dir", str(file.parent), "--config-name", file.stem]
    assert main([*chosen, *typed, *stand_ins, *["agent.processes=1"] * ("agent.tools" in written)]) == 0
    loaded = partial(rlhf.load_config, command="check", name=file.stem, folder=str(file.parent))
    assert loaded(typed + stand_ins).model_dump() == loaded(stand_ins).model_dump()


def test_a_users_file_chooses_a_preset_and_overrides_come_last(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults:\n- algorithm: dapo\n- _self_\nalgorithm:\n  resample: 7\n")
    config = rlhf.load_config([*REQUIRED, "algorithm.clip_low=0.1"], name="mine", folder=str(tmp_path))
    algorithm = config.algorithm
    assert (algorithm.resample, algorithm.clip_high, algorithm.clip_low) == (7, 0.28, 0.1)


@pytest.mark.parametrize(
    ("key", "objects"),
    [("data.max_val_rows", {"val": ["w7"]}), ("sandbox.timeout_s", {"callbacks": [object()]})],
)
def test_a_scripts_objects_may_give_a_key_its_effect(key, objects):
    config = rlhf.load_config([*REQUIRED, "reward.fn=gsm8k", f"{key}=3"])
    assert flatten(as_written(with_objects(config, **objects)))[key] == 3
    with pytest.raises(rlhf.UserError, match=key):
        with_objects(config)


def test_a_value_from_the_environment_is_used_and_not_stored(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "secret")
    config = rlhf.load_config([*REQUIRED, "reward.kwargs.key=${oc.env:JUDGE_KEY}"])
    assert config.reward.kwargs == {"key": "secret"}
    assert "secret" not in str(as_written(config))
    config = rlhf.load_config([*REQUIRED, format_override("user.path", r"C:\\${oc.env:JUDGE_KEY}")])
    assert config.user == {"path": r"C:\secret"}
    assert "secret" not in str(as_written(config))
    config = rlhf.load_config([*REQUIRED, "user={qwen2.5:'${oc.env:JUDGE_KEY}'}"])
    assert as_written(config)["user"] == {"qwen2.5": "${oc.env:JUDGE_KEY}"}


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("linear", [0.5, 1, 1, 0.7, 0.4, 0.1, 0.1]), ("cosine", [0.5, 1, 1, 0.775, 0.325, 0.1, 0.1])],
)
def test_the_rate_is_a_function_of_the_step(schedule, rates):
    settings = ActorSettings(lr=1, min_lr=0.1, warmup_steps=2, decay_steps=5, schedule=schedule)
    assert [settings.rate(step) for step in range(1, 8)] == pytest.approx(rates)


def test_a_mistyped_key_is_found_before_anything_heavy_is_imported():
    code = (
        "import sys; from rlhf.cli import main; "
        "print(main(['train', 'actor.lrr=1']), {'torch', 'transformers', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2 set()\n"


def test_a_long_phase_shows_how_far_it_has_come(capsys, monkeypatch):
    monkeypatch.setattr(console, "_PROGRESS_LINE_S", 0.01)
    clock, shown = iter([100.0, *[130.0] * 10**4]), threading.Event()
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with console.progress("Training", lambda: shown.set() or 0.25):
        assert shown.wait(60)
    assert "Training: 25% after 0:00:30, about 0:01:30 left" in capsys.readouterr().out


@pytest.mark.slow
def test_every_public_name_exists():
    assert all(callable(getattr(rlhf, name)) for name in rlhf.__all__)


@pytest.mark.parametrize("name", ["mine", "mine.yml"])
def test_a_file_may_end_in_yml(tmp_path, name):
    (tmp_path / "base.yaml").write_text("run: {seed: 5}")
    (tmp_path / "mine.yml").write_text("defaults: [base, {algorithm: grpo}, _self_]\nrun: {steps: 7}")
    config = rlhf.load_config(REQUIRED, name=name, folder=str(tmp_path))
    assert (config.run.seed, config.run.steps, config.algorithm.needs_critic) == (5, 7, False)


@pytest.mark.parametrize("ending", [".yaml", ".yml"])
def test_a_file_is_found_by_its_path_and_named_in_an_error(tmp_path, ending):
    file = tmp_path / "it's mine" / f"mine{ending}"
    file.parent.mkdir()
    file.write_text("defaults: [beside, _self_]")
    file.with_name("beside.yaml").write_text("run: {steps: 7}")
    assert rlhf.load_config(REQUIRED, name=str(file)).run.steps == 7
    assert rlhf.load_config(REQUIRED, name="mine", folder=str(file.parent)).run.steps == 7
    file.write_text("run: {steps: 7")
    with pytest.raises(rlhf.UserError) as error:
        rlhf.load_config(REQUIRED, name=str(file))
    assert str(file) in str(error.value)


def test_a_warm_up_rises_from_its_start():
    actor = rlhf.load_config(
        [*REQUIRED, "actor.lr=1", "actor.warmup_steps=4", "actor.warmup_start=0.2"]
    ).actor
    assert [actor.rate(step) for step in (1, 4, 5)] == pytest.approx([0.4, 1, 1])
