"""Write verl_fixture.jsonl: what verl 0.9.1 computes on two random ragged batches.

verl stays outside the project's environment:

    .uv/bin/uv pip install --python .venv/bin/python --no-deps --target /tmp/verl_site \\
        verl==0.9.1 tensordict==0.10.0 codetiming pyvers orjson
    PYTHONPATH=/tmp/verl_site .venv/bin/python tests/rlhf/algorithms/make_verl_fixture.py

Each line is a batch, or a case: our settings, and verl's results for them as flat lists.
"""

import json
from itertools import product
from pathlib import Path

import torch
import verl
from verl.trainer.config import AlgoConfig
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
from verl.utils.torch_functional import masked_mean
from verl.workers.config import ActorConfig

WIDTH = 9
MODES = {"token": "token-mean", "sequence": "seq-mean-token-mean", "constant": "seq-mean-token-sum-norm"}
NO_DUAL_CLIP = 1e9  # verl cannot switch it off


def draw(seed, tool_turns):
    """Padded columns. The groups are of unequal sizes and interleaved."""
    torch.manual_seed(seed)
    group = torch.tensor([0, 1, 2, 0, 1, 2, 0, 0, 2])
    shape = (len(group), WIDTH)
    lengths = torch.randint(1, WIDTH + 1, group.shape)
    real = torch.arange(WIDTH) < lengths[:, None]
    mask = real & (torch.rand(shape) > 0.3 * tool_turns)
    mask[:, 0] = True

    def near(centre, spread):
        return (centre + spread * torch.randn(shape)).round(decimals=3)

    old, values = near(-4, 0.5), near(0, 1)
    per_token = {
        "mask": mask,
        "old_logprobs": old,
        "logprobs": near(old, 0.9),
        "sampler_logprobs": near(old, 0.6),
        "ref_logprobs": near(old, 1.2),
        "entropy": near(2, 0.3),
        "advantages": near(0, 1),
        "values": values,
        "new_values": near(values, 0.4),
        "returns": near(0, 1),
    }
    per_response = {"reward": near(0, 1)[:, 0], "greedy_reward": near(0, 1)[:, 0][group]}
    return lengths, group, real, per_token, per_response


def advantage_cases(columns, group):
    mask, index = columns["mask"].float(), group.numpy()
    last = (mask * torch.arange(1, WIDTH + 1)).argmax(1)
    scores = torch.nn.functional.one_hot(last, WIDTH) * columns["reward"][:, None]
    grpo = core_algos.compute_grpo_outcome_advantage
    for kl_coef, estimator in [(0, "k1"), (0.1, "k1"), (0.1, "k2"), (0.1, "k3")]:
        kl = core_algos.kl_penalty(columns["sampler_logprobs"], columns["ref_logprobs"], estimator)
        rewards = scores - kl_coef * kl * mask
        common = {"kl_coef": kl_coef, "kl_estimator": estimator}
        for gamma, lam in [(1, 1), (0.97, 0.8)]:
            advantages, returns = core_algos.compute_gae_advantage_return(
                rewards, columns["values"], mask, gamma, lam
            )
            yield common | {"gamma": gamma, "lam": lam}, {"advantages": advantages, "returns": returns}
        if estimator != "k1":
            continue
        results = {
            "grpo": grpo(rewards, mask, index),
            "dr_grpo": grpo(rewards, mask, index, norm_adv_by_std_in_grpo=False),
            "rloo": core_algos.compute_rloo_outcome_advantage(rewards, mask, index),
            "remax": core_algos.compute_remax_outcome_advantage(rewards, columns["greedy_reward"], mask),
        }
        for name, (advantages, _) in results.items():
            yield common | {"advantage": name, "whiten": False}, {"advantages": advantages}
        advantages, _ = core_algos.compute_reinforce_plus_plus_outcome_advantage(
            rewards, mask, AlgoConfig(gamma=0.9)
        )
        yield common | {"advantage": "reinforce", "gamma": 0.9}, {"advantages": advantages}


def policy_cases(columns):
    base = {"kl_coef": 0, "entropy_coef": 0, "sampler_cap": 2, "clip_low": 0.2, "clip_high": 0.28}
    variants = [{"loss": loss, "average": mode} for loss, mode in product(["ppo", "gspo", "cispo"], MODES)]
    variants += [{"dual_clip": 3}, {"sampler_cap": None}, {"entropy_coef": 0.05, "average": "sequence"}]
    variants += [{"loss": "cispo", "clip_low": 1, "clip_high": 4}]
    variants += [{"kl_coef": 0.1, "kl_in": "loss", "kl_estimator": name} for name in ("k1", "k2", "k3")]
    mask, old = columns["mask"], columns["old_logprobs"]
    for settings in (base | variant for variant in variants):
        logprobs, entropy = (columns[name].clone().requires_grad_() for name in ("logprobs", "entropy"))
        mode, name = MODES[settings.get("average", "token")], settings.get("loss", "ppo")
        config = ActorConfig(
            strategy="fsdp",
            rollout_n=1,
            use_dynamic_bsz=True,
            clip_ratio_low=settings["clip_low"],
            clip_ratio_high=settings["clip_high"],
            clip_ratio_c=settings.get("dual_clip", NO_DUAL_CLIP),
        )
        weights = None
        if settings["sampler_cap"]:
            gap = old - columns["sampler_logprobs"]
            weights, _ = compute_rollout_correction_weights(gap, mask, "token", settings["sampler_cap"])
        function = core_algos.get_policy_loss_fn("vanilla" if name == "ppo" else name)
        loss, metrics = function(old, logprobs, columns["advantages"], mask, mode, config, weights)
        kl = core_algos.kl_penalty(logprobs, columns["ref_logprobs"], settings.get("kl_estimator", "k1"))
        loss = loss + settings["kl_coef"] * core_algos.agg_loss(kl, mask, mode)
        loss = loss - settings["entropy_coef"] * core_algos.agg_loss(entropy, mask, mode)
        loss.backward()
        clipped = metrics["actor/pg_clipfrac"] + metrics["actor/pg_clipfrac_lower"]
        results = {"actor/loss": loss, "actor/clip_fraction": torch.tensor(clipped)}
        yield settings, results | {"logprobs": logprobs.grad, "entropy": entropy.grad}


def value_cases(columns):
    for average, mode in MODES.items():
        values = columns["new_values"].clone().requires_grad_()
        loss, clipped = core_algos.compute_value_loss(
            values, columns["returns"], columns["values"], columns["mask"], 0.2, mode
        )
        loss.backward()
        results = {"critic/loss": loss, "critic/clip_fraction": clipped, "values": values.grad}
        yield {"average": average, "value_clip": 0.2}, results


def kl_coef_cases(columns):
    kl = core_algos.kl_penalty(columns["sampler_logprobs"], columns["ref_logprobs"], "k3")
    kl = float(masked_mean(kl, columns["mask"]))
    for target in (round(kl * factor, 2) for factor in (0.5, 0.9, 1.1, 2)):
        controller = core_algos.AdaptiveKLController(0.5, target, horizon=10)
        controller.update(kl, n_steps=1)
        settings = {"kl_coef": 0.5, "kl_estimator": "k3", "kl_target": target}
        yield settings, {"kl_coef": torch.tensor(controller.value)}


def plain(tensors, real):
    def numbers(tensor):
        flat = (tensor[real] if tensor.dim() == 2 else tensor).detach().reshape(-1)
        return [float(f"{value:.8g}") for value in flat.tolist()]

    return {name: numbers(tensor) for name, tensor in tensors.items()}


def lines():
    for seed, tool_turns in enumerate([False, True]):
        lengths, group, real, per_token, per_response = draw(seed, tool_turns)
        shape = {"lengths": lengths.tolist(), "group": group.tolist(), "width": WIDTH}
        yield {"kind": "batch", **shape, "columns": plain(per_token | per_response, real)}
        columns = per_token | per_response
        cases = {
            "advantages": advantage_cases(columns, group),
            "policy": policy_cases(columns),
            "value": value_cases(columns),
            "kl_coef": kl_coef_cases(columns),
        }
        for kind, each in cases.items():
            for settings, results in each:
                yield {"kind": kind, "batch": seed, "settings": settings, "results": plain(results, real)}


if __name__ == "__main__":
    assert verl.__version__ == "0.9.1", verl.__version__
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines())
    Path(__file__).with_name("verl_fixture.jsonl").write_text(text)
