import pickle
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from ray import cloudpickle

from models.errors import UserError
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode
from tests.rlhf.algorithms.cases import NAN, ROOT, algorithm, assert_close, batch_of, random_step, run
from workers.batch import Batch

PARAMETERS = {"advantage": "batch, settings", "loss": "logprobs, old_logprobs, batch, settings"}


@pytest.fixture
def plugged(tmp_path):
    def make(key, expression=None, source=None, **keys):
        file = tmp_path / "mine.py"
        file.write_text(source or f"def mine({PARAMETERS[key]}):\n    return {expression}\n")
        return algorithm(**{key: f"{file}:mine", "whiten": False} | keys)

    return make


def test_an_advantage_function_sees_only_scored_responses_with_the_kl_charged(plugged):
    ours = plugged("advantage", "batch['reward'] - batch['reward'].mean()")
    batch = batch_of([2, 1, 1], reward=[3, NAN, 0], sampler_logprobs=[-1] * 4, ref_logprobs=[-2] * 4)
    assert_close(ours.with_advantages(batch, 1.0)["advantages"], [1, 1, 0, -1])
    assert not ours.settings.needs_critic


def test_an_advantage_function_can_ask_for_a_critic(plugged):
    expression = "batch.spread(batch['reward']) - batch['values'], batch['reward']"
    ours = plugged("advantage", expression, advantage_needs=["critic"])
    result = ours.with_advantages(batch_of([2, 1], reward=[1, 2], values=[0.5, 0.25, 3]), 0.0)
    assert_close(result["advantages"], [0.5, 0.75, -1])
    assert_close(result["returns"], [1, 1, 2])
    assert ours.settings.needs_critic and ours.settings.idle_keys().keys() == {"sapo_temperatures"}


def test_an_advantage_function_may_import_when_it_is_called(plugged, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "factors.py").write_text("FACTOR = 3")
    source = f"import sys\nsys.path.append('{tmp_path}/lib')\n"
    source += "def mine(batch, settings):\n import factors\n return factors.FACTOR * batch['reward']"
    ours = plugged("advantage", source=source)
    for _ in range(2):
        assert_close(ours.with_advantages(batch_of([1, 1], reward=[1, 2]), 0.0)["advantages"], [3, 6])


def test_whitening_does_not_change_a_column_that_the_function_returned(plugged):
    batch = batch_of([3], reward=[1], values=[1, 2, 3])
    result = plugged("advantage", "batch['values']", whiten=True).with_advantages(batch, 0.0)
    assert_close(result["advantages"], [-1, 0, 1])
    assert_close(result["values"], [1, 2, 3])


def test_a_loss_gets_the_mask_the_mean_and_the_sampler_correction(plugged):
    ours = plugged("loss", "-batch['advantages'] * (-logprobs).sqrt(), logprobs < -2")  # steep at masked 0
    update = batch_of([3], advantages=[1, 0, 1], mask=[1, 0, 1], sampler_logprobs=[-1, 0, -9])
    result = run(ours.policy_loss(update, 0.0), logprobs=[-1, -1, -4])
    assert_close(result["loss"], -(1 + 2 * 2) / 2)
    assert_close(result["logprobs"], [0.25, 0, 0.25])
    assert_close(result["actor/clip_fraction"], 0.5)


def test_plugins_read_the_datas_columns_and_the_users_keys_and_log(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "import torch\n"
        "def advantage(batch, settings, columns, log):\n"
        "    log('level', columns['level'])\n"
        "    return torch.tensor(columns['level'])\n"
        "def loss(logprobs, old, batch, settings, user, columns, log):\n"
        "    log('scaled', scaled := batch.spread(user['scale'] * torch.tensor(columns['level'])))\n"
        "    return -batch['advantages'] * scaled * batch['extra'] * logprobs\n"
    )
    ours = algorithm("grpo", user={"scale": 2}, advantage=f"{file}:advantage", loss=f"{file}:loss")
    episodes, logged = tuple(Episode(Prompt([], "", columns={"level": x})) for x in (1.0, 5.0, 3.0)), {}
    batch = Batch.of([[0]] * 3, [[0]] * 3, [0, 1, 2]).with_per_response(reward=torch.tensor([0, NAN, 0]))
    batch = batch.with_per_token(sampler_logprobs=-torch.ones(3), extra=torch.ones(3))
    batch = ours.with_advantages(replace(batch, episodes=episodes), 0.0, logged.update)
    assert_close(batch["advantages"], [1, 0, 3])
    assert logged["level"] == 2
    result = run(ours.policy_loss(batch.select([2]), 0.0), logprobs=[-1])
    assert_close(result["logprobs"], [-3 * 6])
    assert_close(result["scaled"], 6)


def test_the_high_entropy_example_trains_each_responses_least_sure_tokens():
    ours = algorithm(loss=f"{ROOT}/examples/high_entropy.py:loss", user={"share": 0.3})
    update = batch_of([4, 2], advantages=[1] * 6, mask=[1, 1, 1, 0, 1, 1], sampler_logprobs=[-1] * 6)
    result = run(ours.policy_loss(update, 0.0), logprobs=[-1] * 6, entropy=[1, 3, 2, 9, 0.2, 0.1])
    assert_close(result["logprobs"], [0, -0.2, 0, 0, -0.2, 0])


@pytest.mark.slow
def test_a_loss_reaches_a_process_that_has_none_of_its_files(tmp_path):
    folder = tmp_path / "plugin"
    (folder / "parts").mkdir(parents=True)
    (folder / "parts" / "sign.py").write_text("def flip(x):\n    return -x\n")
    (folder / "scaling.py").write_text("FACTOR = 3\ndef scaled(x):\n    return FACTOR * x\n")
    (folder / "mine.py").write_text(
        "from __future__ import annotations\n"
        "import dataclasses, torch, scaling\n"
        "from parts.sign import flip\n"
        "@dataclasses.dataclass\n"
        "class Loss:\n"
        "    offset: float\n"
        "    def __call__(self, logprobs, old_logprobs, batch, settings):\n"
        "        return flip(scaling.scaled(torch.mul(logprobs, batch['advantages']))) + self.offset\n"
        "mine = Loss(10)\n"
    )
    path = list(sys.path)
    update = batch_of([1], advantages=[2], mask=[1], sampler_logprobs=[-1])
    sent = cloudpickle.dumps(algorithm(loss=f"{folder}/mine.py:mine").policy_loss(update, 0.0))
    assert sys.path == [*path, str(folder)]  # where it hides no library
    shutil.rmtree(folder)
    worker = (
        "import pickle, sys, torch\n"
        "batch, loss = pickle.load(sys.stdin.buffer)\n"
        "logprobs = torch.tensor([-1.0], requires_grad=True)\n"
        "value, _ = loss({'logprobs': logprobs, 'entropy': torch.zeros(1)}, batch)\n"
        "value.backward()\n"
        "pickle.dump((value.item(), logprobs.grad.item()), sys.stdout.buffer)\n"
    )
    done = subprocess.run([sys.executable, "-c", worker], input=sent, cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert pickle.loads(done.stdout) == (16, -6)


def test_the_examples_in_the_manual_work(tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/algorithms.md").read_text(), re.DOTALL)
    (tmp_path / "mine.py").write_text("\n".join(blocks))
    monkeypatch.chdir(tmp_path)
    ours = algorithm("grpo", advantage="mine.py:beats_mean", loss="mine.py:policy_gradient")
    update = ours.with_advantages(batch_of([1, 1], reward=[0, 5], sampler_logprobs=[-1, -1]), 0.0)
    assert_close(run(ours.policy_loss(update, 0.0), logprobs=[-1, -1])["logprobs"], [0.5, -0.5])


@pytest.mark.parametrize("key", PARAMETERS)
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def other(): pass", "no mine in .*It defines: other"),
        ("mine = 3", "mine must take .*not a callable"),
        ("def mine(only): pass", r"mine must take \(.*batch, settings\)"),
        ("def mine(:", "line 1.*SyntaxError"),
        ("\nimport no_such_module", "line 2.*ModuleNotFoundError"),
        ("raise SystemExit(0)", "line 1.*SystemExit"),
    ],
)
def test_a_bad_file_is_refused_at_once(plugged, key, source, message):
    with pytest.raises(UserError, match=rf"(?s)algorithm\.{key}=.*mine\.py:mine.*{message}"):
        plugged(key, source=source)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"algorithm\.loss=.*there is no Python file"):
        algorithm(loss=f"{tmp_path}/absent.py:mine")


def test_a_loss_that_cannot_travel_is_refused_at_once(plugged):
    with pytest.raises(UserError, match="cannot be sent to the workers"):
        plugged("loss", source="import threading\nlock = threading.Lock()\ndef mine(*_): return lock")


@pytest.mark.parametrize(
    ("key", "expression", "keys", "message"),
    [
        ("advantage", "[1, 2]", {}, r"each response \(2\) or each token \(5\), not list"),
        ("advantage", "batch['reward'][:1]", {}, r"not shape \(1,\)"),
        ("advantage", "batch['reward'] / 0", {}, "NaN or infinite"),
        ("advantage", "batch['values'], batch['values']", {}, "advantage_needs"),
        ("advantage", "batch['values']", {"advantage_needs": ["critic"]}, r"\(advantages, returns\)"),
        ("loss", "logprobs.mean()", {}, r"each token \(5\), not shape \(\)"),
        ("loss", "old_logprobs", {}, "no gradient"),
    ],
)
def test_a_wrong_result_is_explained(plugged, key, expression, keys, message):
    ours = plugged(key, expression, **keys)
    with pytest.raises(UserError, match=rf"algorithm\.{key}=.*{message}"):
        run(ours.policy_loss(ours.with_advantages(random_step([2, 3]), 0.0), 0.0), logprobs=[-1] * 5)
