"""The settings that `--resume` and `rlhf eval RUN` take from a run folder."""

import io
import json
import shutil
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

import rlhf
from rlhf import cli
from rlhf.config.objects import with_objects
from rlhf.runs.folder import RunFolder
from rlhf.runs.identity import Identity
from tests.oracle import assert_close

REQUIRED = ["model.path=m", "data.train=d", "run.dir=run"]
TESTS = Path(__file__).parent


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def settings_of(monkeypatch, capsys):
    """What a command would run with, or its error's text."""

    def settings_of(*arguments):
        called = []
        monkeypatch.setattr(
            cli, "_call", lambda function, arguments, head_start: called.append(arguments[-1])
        )
        status = cli.main(arguments)
        assert status == (0 if called else 2), capsys.readouterr().err
        return called[0] if called else capsys.readouterr().err

    return settings_of


def launched(*overrides, command="train", **objects):
    config = with_objects(rlhf.load_config([*REQUIRED, *overrides], command=command), **objects)
    with (folder := RunFolder(config.run)).locked():
        folder.write_config(config)
    return config


def received(*overrides):
    """A copy of someone's run."""
    launched(*overrides)
    shutil.copytree(Path("run").rename("original"), "run")


def released(*overrides):
    """A run of the first release, whose checkpoints are of steps 1 and 2."""
    shutil.copytree(TESTS / "format_2/run", "run")
    return rlhf.load_config([*(TESTS / "format_2/overrides.txt").read_text().split(), *overrides])


@pytest.mark.parametrize("command", ["train", "sft", "rm", "dpo"])
def test_a_resume_has_the_settings_of_the_last_launch_again_and_again(command, settings_of, monkeypatch):
    monkeypatch.setenv("SCALE", "7")
    Path("template.txt").write_text("***Now***: \\${prompt} costs ${price}")
    odd = ["data.prompt_template=template.txt", "data.weights={aime-2024.1:3}", "user.scale=${oc.env:SCALE}"]
    first = launched(*odd, "actor.lr=0.25", command=command).replaced({"run.dir": str(Path("run").resolve())})
    for _ in range(2):
        config = settings_of(command, "--resume", "run")
        assert config.model_dump() == first.model_dump()
        assert Identity(config, {}).changes(Identity(first, {}).stored) == []
        RunFolder(config.run).write_config(config)
    assert f"rlhf {command}," in settings_of("dpo" if command == "train" else "train", "--resume", "run")


def test_overrides_lie_on_top(settings_of):
    launched("algorithm=dapo", "run.steps=4", "reward.fn=regex", "reward.kwargs={pattern:a,flags:1}")
    config = settings_of("train", "--resume", "run", "run.epochs=2", "reward.kwargs.pattern=b")
    assert (config.run.steps, config.run.epochs, config.algorithm.clip_high) == (None, 2, 0.28)
    assert config.reward.kwargs == {"pattern": "b", "flags": 1}
    config = settings_of("train", "--resume", "run", "algorithm=ppo", "reward.fn=gsm8k")
    assert (config.algorithm, config.reward.kwargs) == (rlhf.load_config(REQUIRED).algorithm, {})


def test_the_releases_settings_resume_with_their_defaults_and_renamed_keys(settings_of):
    expected = released("reward.on_failure=null", "run.steps=2", f"run.dir={Path('run').resolve()}")
    file = Path("run/config.yaml")
    file.write_text(file.read_text().replace("max_reply_tokens: 2048", "max_reply_tokens: 99"))
    config = settings_of("train", "--resume", "run", "--trust")
    assert config.model_dump() == expected.replaced({"agent.max_tool_output_tokens": 99}).model_dump()
    file.write_text(file.read_text().replace("max_reply_tokens", "of_a_later_release"))
    assert "agent.of_a_later_release" in settings_of("train", "--resume", "run", "--trust")


@pytest.mark.slow
def test_what_the_folder_could_not_keep_is_asked_for(settings_of):
    launched("reward.kwargs.api_key=sesame-123", "user.host='http://me:sesame-4@h'", reward=len, val=["a"])
    for command in ["train", "--resume", "run", "--trust"], ["eval", "run", "--trust"]:
        assert "data.val, reward.fn" in settings_of(*command)
        command += ["reward.fn=f.py", "data.val=v"]
        assert "user.host, reward.kwargs.api_key" in settings_of(*command)
        config = settings_of(*command, "reward.kwargs.api_key=again", "user.host=h")
        assert config.reward.kwargs == {"api_key": "again"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("reward.fn", ["gsm8k", "os:system"]),
        ("run.callbacks", "run/theirs.py:Callback"),
        ("algorithm.loss", "run/theirs.py:loss"),
        ("agent.fn", "math"),
        ("rollout.engine", {"trust_remote_code": True}),
        ("data.val", "http://127.0.0.1:1/rows.jsonl"),
        ("user", {"home": ["${oc.env:HOME}"]}),
        ("run.trackers", ["wandb"]),
    ],
)
def test_a_setting_that_could_do_harm_needs_trust(key, value, settings_of):
    received("data.val=v", "reward.fn=gsm8k")
    tree = yaml.safe_load(Path("run/config.yaml").read_text())
    section, _, name = key.partition(".")
    tree[section] |= {name: value} if name else value
    Path("run/config.yaml").write_text(yaml.safe_dump(tree))
    assert key in settings_of("train", "--resume", "run")
    evaluated = settings_of("eval", "run")
    if section in ("run", "algorithm"):  # which rlhf eval does not take
        assert getattr(evaluated, section).model_dump()[name] != value
    else:
        assert key in evaluated


def test_on_a_terminal_the_user_is_asked(settings_of, monkeypatch):
    received("reward.fn=mine.py")
    answers = io.StringIO("\nyes\n")
    answers.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", answers)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert "--trust" in settings_of("train", "--resume", "run")
    assert settings_of("train", "--resume", "run").reward.fn == "mine.py"


def test_an_earlier_checkpoint_is_resumed_in_another_folder(settings_of):
    released()
    run = Path("run").resolve()
    config = settings_of("train", "--resume", "run/checkpoints/step_1", "--trust")
    assert (config.run.dir, config.run.resume_from) == (f"{run}-from-step_1", f"{run}/checkpoints/step_1")
    assert settings_of("train", "--resume", "run", "--trust", "run.dir=new").run.resume_from == str(run)
    assert settings_of("train", "--resume", "run", "--trust", "run.dir=./run").run.resume_from is None
    for place, named in ("run/checkpoints/step_7", "1, 2, best"), ("run/best", "best"), ("none", "none"):
        assert named in settings_of("train", "--resume", place, "--trust")


@pytest.mark.slow
def test_eval_finds_the_weights_by_step_name_or_path(settings_of):
    released()
    places = {"": "exports/step_2", "1": "exports/step_1", "step_1": "exports/step_1", "best": "best"}
    for name, folder in places.items():
        config = settings_of("eval", "run", *name.split(), "--trust", "val.shown=1")
        assert config.model.path == str(Path("run", folder).resolve())
    assert (config.rollout.max_response_tokens, config.run.dir, config.val.shown) == (6, None, 1)
    assert settings_of("eval", "run/checkpoints/step_1", "--trust").model.path.endswith("exports/step_1")
    assert settings_of("eval", "run", "--trust", "model.path=base").model.path == "base"
    assert "model.path" in settings_of("eval", "run", "1", "--trust", "model.path=base")
    step = json.loads(Path("run/best/validation.json").read_text())["step"]
    same = f"run/exports/step_{step}" if step else TESTS / "format_1/model"
    assert_close(*(load_file(Path(each, "model.safetensors")) for each in ("run/best", same)), 0)
