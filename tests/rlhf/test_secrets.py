"""No credential is written or shown, and someone else's run folder runs none of their code."""

import json
import os
import pickle
import shutil
import zlib
from pathlib import Path

import pytest
import yaml

import rlhf
from rlhf import secrets
from rlhf.cli import main
from rlhf.cli.trust import require_trust
from rlhf.config.loading import SCHEMAS, as_written, keys_of
from rlhf.runs.folder import RunFolder
from rlhf.runs.identity import Identity
from tests.tiny import write_jsonl

SECRET = "sesame-0123456789"
REQUIRED = ["model.path=m", "data.train=d"]
FORMAT_1 = Path(__file__).parent / "format_1"
WAYS = [
    "reward.kwargs.api_key=@",
    "reward.kwargs.apiKey=@",
    "reward.kwargs.judge_key=@",
    "reward.kwargs.judge_token=@",
    "reward.kwargs.api_key_2=@",
    "reward.kwargs.api_keys.openai=@",
    "reward.kwargs.credentials.openai=@",
    "reward.kwargs.secrets=[@]",
    "reward.kwargs.auth_header='Basic @'",
    "reward.kwargs.extra_headers.X-Api=@",
    "reward.kwargs.database='host=h password=@'",
    """reward.kwargs.client='{"api_key": "@"}'""",
    "reward.kwargs.client.auth_token=@",
    "reward.kwargs=[{password:@}]",
    "reward.kwargs.headers={X-Anything:@}",
    "reward.kwargs.judge=sk-@",
    "reward.kwargs.line='Authorization: Bearer @'",
    "reward.kwargs.judge='https://127.0.0.1/v1?model=m&key=@'",
    "reward.kwargs.api_key='${oc.env:UNSET_VARIABLE,@}'",
    "reward.fn='http://me:@@127.0.0.1:1/'",
    "reward.fn='http://127.0.0.1:1/?token=@'",
    "reward.fn='http://127.0.0.1:1/hooks/@/reward'",
    "reward.kwargs.judge='https://127.0.0.1/v1/@'",
    "reward.headers=[{Authorization:@}]",
    "reward.headers.Authorization='Bearer @'",
]


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())


def given(way, secret):
    return rlhf.load_config([*REQUIRED, "reward.fn=http://127.0.0.1:1", way.replace("@", secret, 1)])


@pytest.mark.parametrize("way", WAYS)
def test_a_credential_is_not_stored_or_shown_and_may_change(way):
    config = given(way, SECRET)
    assert SECRET in str(config.reward)
    stored = Identity(config, {}).stored
    assert SECRET not in f"{as_written(config)} {stored} {secrets.redacted(str(config.reward))}"
    Identity(given(way, "another-9876543210"), {}).require_same(stored, [])


@pytest.mark.parametrize(
    "setting",
    [
        "reward.kwargs.answer_key=solution",
        "reward.kwargs.answer_key=reference_solution_v2_text",
        "reward.kwargs.target_token=excellent",
        "reward.kwargs.auth_mode=anonymous",
        "reward.kwargs.judge='http://127.0.0.1/v1?metric=exact_match_normalised'",
        "reward.kwargs.judge=http://127.0.0.1/deployments/Qwen2.5-72B-Instruct/get_reward_batch",
        "reward.kwargs.table=http://h/OpenMathInstruct-2/resolve/0f1e2d3c4b5a6978/train-00001-of-32.csv",
        "reward.kwargs.eos_token='</s>'",
        "reward.kwargs.max_tokens=100000",
        "reward.kwargs.pass=0.5",
        "reward.kwargs.judge='http://127.0.0.1/v1?model=small'",
    ],
)
def test_an_ordinary_setting_is_stored_and_may_not_change(setting):
    config = rlhf.load_config([*REQUIRED, setting])
    assert as_written(config)["reward"]["kwargs"] == config.reward.kwargs
    with pytest.raises(rlhf.UserError, match=setting.partition("=")[0]):
        Identity(rlhf.load_config(REQUIRED), {}).require_same(Identity(config, {}).stored, [])


def test_a_masked_credential_is_not_taken_for_the_credential():
    with pytest.raises(rlhf.UserError, match=r"reward\.kwargs\.api_key is masked"):
        rlhf.load_config([*REQUIRED, "reward.kwargs.api_key=***"])
    assert rlhf.load_config([*REQUIRED, "reward.kwargs.marker=***"]).reward.kwargs == {"marker": "***"}


def test_no_key_of_our_own_passes_for_a_credential():
    keys = {key for schema in SCHEMAS.values() for key in keys_of(schema)}
    assert [key for key in keys if secrets.masked("a-long-value-1234", key) == "***"] == ["reward.headers"]


def test_format_1_kept_credentials_and_resumes_with_others():
    stored = {"reward.fn": f"http://me:{SECRET}@127.0.0.1:1", "reward.kwargs.api_key": SECRET}
    now = ["reward.fn='http://me:new@127.0.0.1:1'", "reward.kwargs.api_key=new", "reward.on_failure=null"]
    contents = {"model.path": "0", "data.train": "0"}
    stored |= dict.fromkeys(contents, "sha256:0")
    Identity(rlhf.load_config([*REQUIRED, *now]), contents).require_same(stored, [])
    moved = Identity(rlhf.load_config([*REQUIRED, now[0].replace(":1", ":2")]), contents)
    with pytest.raises(rlhf.UserError, match=r"reward\.fn was 'http://\*\*\*@127\.0\.0\.1:1'"):
        moved.require_same(stored, [])


@pytest.mark.parametrize(
    "mistake",
    ["reward.kwargs.api_key=@=(", "reward.kwargs.api_key=@,b", "reward.headers=@", "reward.kwargs={token:@"],
)
def test_a_mistake_does_not_quote_the_credential(mistake):
    with pytest.raises(rlhf.UserError, match=mistake.partition("=")[0]) as caught:
        rlhf.load_config([*REQUIRED, mistake.replace("@", SECRET)])
    assert SECRET not in str(caught.value)


def test_a_log_is_scrubbed_where_a_secret_straddles_two_passes(tmp_path):
    secrets.learn({"api_key": SECRET})
    (log := tmp_path / "a.log").write_text(f"one {SECRET} two {SECRET[:5]}")
    done = secrets.scrub(log, 0)
    with log.open("a") as file:
        file.write(f"{SECRET[5:]} three")
    secrets.scrub(log, done)
    assert log.read_text() == f"one {'*' * 17} two {'*' * 17} three"


@pytest.mark.slow
def test_a_plugin_that_prints_and_raises_its_credentials_leaks_none(cluster, task, tmp_path, monkeypatch):
    (tmp_path / "judge.py").write_text(
        "import os\n"
        "def reward_func(completions, trainer_state, api_key, judge):\n"
        "    print(said := f'calling with {api_key} {judge} {os.environ[\"OPENAI_API_KEY\"]}', flush=True)\n"
        "    assert trainer_state.global_step != 1 or api_key.endswith('new'), said\n"
        "    return [len(text) for text in completions]\n"
    )
    for name in "JUDGE", "OPENAI_API_KEY":
        monkeypatch.setitem(cluster.environment, name, f"{SECRET}-{name}")
    command = ["train", *task, "reward.fn=judge.py", "reward.kwargs.judge=${oc.env:JUDGE}", "run.dir=run"]
    command += ["run.steps=2", "run.trackers=[tensorboard]"]
    output = cluster.run(*command, "reward.kwargs.api_key=sesame-old", cwd=tmp_path, status=1)
    assert "calling with *** *** ***" in output
    output += cluster.run(*command, "reward.kwargs.api_key=sesame-new", cwd=tmp_path)
    assert "Resuming after step 1" in output and "sesame" not in output
    assert main(["report", str(tmp_path / "run")]) == 0
    written = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    assert any(b"calling with ***" in content for content in written.values())
    assert [path for path, content in written.items() if b"sesame" in content] == []


@pytest.fixture
def foreign(tmp_path, monkeypatch, capfd):
    """`foreign(settings, *overrides)` scores the samples of a downloaded run that has these settings."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run/samples").mkdir(parents=True)
    (tmp_path / "run/run.lock").touch()
    write_jsonl(tmp_path / "run/samples/step_1.jsonl", [{"prompt": "a", "response": "b"}])
    (tmp_path / "run/theirs.py").write_text(
        "open('ran', 'w').close()\ndef compute_score(solution_str, worth=1):\n    return worth\n"
    )

    def score(settings, *overrides):
        base = {"model": {"path": None}, "data": {}, "rollout": {"max_response_tokens": 8}, "versions": {}}
        (tmp_path / "run/config.yaml").write_text(yaml.safe_dump(base | settings))
        return main(["score", "run/samples/step_1.jsonl", *overrides]), "".join(capfd.readouterr())

    return score


def test_ones_own_run_is_trusted_even_when_moved_but_a_copy_of_it_is_not(tmp_path):
    config = rlhf.load_config(["model.path=m", "data.train=d", "reward.fn=mine.py", f"run.dir={tmp_path}/a"])
    with (folder := RunFolder(config.run)).locked():
        folder.write_config(config)
    settings, moved = {"reward.fn": "mine.py"}, (tmp_path / "a").rename(tmp_path / "moved")
    require_trust(settings, moved)
    with pytest.raises(rlhf.UserError, match=r"reward\.fn=mine\.py"):
        require_trust(settings, shutil.copytree(moved, tmp_path / "copy"))


@pytest.mark.slow
def test_score_runs_a_foreign_reward_only_when_it_is_named(foreign):
    theirs = {
        "reward": {"fn": "run/theirs.py", "kwargs": {"worth": 7}},
        "algorithm": {"loss": "run/theirs.py:f"},
    }
    status, output = foreign(theirs)
    assert status == 2 and "reward.fn=run/theirs.py" in output
    assert foreign(theirs, "reward.fn=regex", "reward.kwargs.pattern=b")[0] == 0
    assert not Path("ran").exists()
    assert "reward 7" in foreign(theirs, "reward.fn=run/theirs.py")[1]
    assert "reward 7" in foreign(theirs, "--trust")[1]
    assert Path("ran").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": {"fn": ["gsm8k", "http://127.0.0.1:1"]}}, "reward.fn=[gsm8k,http://127.0.0.1:1]"),
        ({"reward": {"fn": "regex", "kwargs": {"pattern": "${oc.env:HOME}"}}}, "reward.kwargs.pattern="),
        ({"reward": {"fn": "gsm8k"}, "data": {"train": "http://127.0.0.1:1/a.jsonl"}}, "data.train=http"),
        ({"reward": {"fn": "regex", "kwargs": {"api_key": "***"}}}, "reward.kwargs.api_key"),
        ({"reward": "${oc.env:HOME}"}, "config.yaml"),
    ],
)
def test_a_foreign_folder_names_no_host_and_reads_no_variable(foreign, settings, message):
    status, output = foreign(settings)
    assert status == 2 and message in output


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def resealed(checkpoint, name, content):
    """As its author would have sealed it."""
    (checkpoint / name).write_bytes(content)
    state = json.loads((checkpoint / "state.json").read_bytes())
    del state["crc32"]
    state["files"][name] = [len(content), zlib.crc32(content)]
    state["crc32"] = zlib.crc32(json.dumps(state, sort_keys=True).encode())
    (checkpoint / "state.json").write_text(json.dumps(state))
    return checkpoint


def test_a_foreign_checkpoint_runs_no_pickle_and_writes_nowhere_else(tmp_path):
    first, second = (shutil.copytree(FORMAT_1 / "run/checkpoints/step_2", tmp_path / name) for name in "ab")
    content = pickle.dumps(MakesAFolder(tmp_path / "ran"))
    with pytest.raises(rlhf.UserError, match="holds no saved model"):
        rlhf.export(resealed(first, "actor/.metadata", content), tmp_path / "out")
    assert not (tmp_path / "ran").exists()
    pickle.loads(content)
    assert (tmp_path / "ran").exists()
    with pytest.raises(rlhf.UserError, match="names files outside"):
        rlhf.export(resealed(second, "description/../outside", b"x"), tmp_path / "out")
