import re
import subprocess
import sys

import pytest
import torch
from hydra import compose, initialize_config_dir
from pydantic import ValidationError

from rlhf.algorithms.advantages import ESTIMATORS
from rlhf.algorithms.losses import SURROGATES
from rlhf.config.algorithm import BUILT_IN, AlgorithmSettings
from rlhf.config.reward import RewardSettings
from tests.rlhf.algorithms.cases import PRESETS, ROOT, algorithm, random_step, run

NEEDS = {  # critic, greedy, groups
    "ppo": (True, False, False),
    "reinforce_pp": (False, False, False),
    "remax": (False, True, False),
    **dict.fromkeys(["grpo", "dr_grpo", "dapo", "rloo", "gspo", "cispo"], (False, False, True)),
}
CHANGES = {
    "advantage_needs": ["critic"],
    "gamma": 0.5,
    "lam": 0.5,
    "clip_low": 0.05,
    "clip_high": 0.05,
    "dual_clip": 1.3,
    "entropy_coef": 0.1,
    "sampler_cap": 1.1,
    "mask_truncated": True,
    "kl_target": 0.01,
    "value_clip": 0.01,
}


def test_the_defaults_are_the_ppo_preset():
    assert AlgorithmSettings(**PRESETS["ppo"]) == AlgorithmSettings()


def test_the_names_that_are_accepted_are_those_that_exist():
    assert {"advantage": tuple(ESTIMATORS), "loss": tuple(SURROGATES)} == BUILT_IN


@pytest.mark.parametrize("preset", NEEDS)
def test_a_preset_says_what_it_needs_and_sets_no_idle_key(preset):
    settings = algorithm(preset).settings
    assert (settings.needs_critic, settings.needs_greedy, settings.needs_groups) == NEEDS[preset]
    assert not set(settings.idle_keys()) & set(PRESETS[preset])
    assert ("critic_warmup" in settings.idle_keys()) != settings.needs_critic


def test_dapo_adds_the_length_penalty_to_the_users_reward():
    with initialize_config_dir(str(ROOT / "configs"), version_base=None):
        config = compose(overrides=["+algorithm=dapo", "+reward.fn=mine.py:score"])
    assert AlgorithmSettings(**config.algorithm) == algorithm("dapo").settings
    assert RewardSettings(**config.reward) == RewardSettings(fn="mine.py:score", length_penalty=1)


def test_dynamic_sampling_needs_groups():
    assert AlgorithmSettings(resample=1).needs_groups


def everything(ours):
    step, kl_coef = random_step([9, 5, 7, 3] * 3 + [1] * 30), ours.settings.kl_coef
    update = ours.with_advantages(step, kl_coef)
    outputs = step["ref_logprobs"]
    results = [run(ours.policy_loss(update, kl_coef), logprobs=outputs, entropy=outputs)["loss"]]
    results += [run(ours.value_loss(update), values=outputs)["loss"]] if ours.settings.needs_critic else []
    return [*map(torch.Tensor.item, results), ours.next_kl_coef(kl_coef, update)]


@pytest.mark.parametrize("preset", PRESETS)
def test_a_key_is_called_idle_exactly_when_it_changes_nothing(preset):
    before = everything(algorithm(preset))
    unchanged = {
        key for key, value in CHANGES.items() if everything(algorithm(preset, **{key: value})) == before
    }
    assert unchanged == set(algorithm(preset).settings.idle_keys()) & set(CHANGES)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("advantage", "gpro"),
        ("loss", "mine.py"),
        ("loss", "mine.py:"),
        ("advantage_needs", ["reference"]),
        ("gamma", 1.1),
        ("clip_low", -0.1),
        ("dual_clip", 1),
        ("kl_coef", -1),
        ("kl_target", 0),
        ("sampler_cap", 0.5),
        ("resample", True),
    ],
)
def test_a_bad_value_is_refused_by_name(key, value):
    with pytest.raises(ValidationError) as caught:
        AlgorithmSettings(**{key: value})
    assert [error["loc"][0] for error in caught.value.errors()] == [key]


def test_the_settings_load_without_torch():
    code = "import sys, rlhf.config.algorithm; assert not {'torch', 'numpy'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_every_key_and_preset_is_described():
    rows = re.findall(r"^\| `(\w+)`", (ROOT / "docs/algorithms.md").read_text(), re.MULTILINE)
    assert set(rows) >= {*AlgorithmSettings.model_fields, *PRESETS}
    assert all(field.description for field in AlgorithmSettings.model_fields.values())
