"""Write verl_fixture.jsonl: what verl 0.9.1 computes on two random ragged batches.

verl stays outside the project's environment:

    .uv/bin/uv pip install --python .venv/bin/python --no-deps --target /tmp/verl_site \\
        verl==0.9.1 tensordict==0.10.0 codetiming pyvers orjson
    PYTHONPATH=/tmp/verl_site .venv/bin/python tests/rlhf/algorithms/make_verl_fixture.py

Geometry3K's grader also needs mathruler and pylatexenc there.
Each line is a batch, or a case: our settings, and verl's results for them as flat lists.
"""

import json
from itertools import chain, product
from pathlib import Path

import torch
import verl
from verl.trainer.config import AlgoConfig, RolloutCorrectionConfig
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
from verl.utils.reward_score import geo3k
from verl.utils.torch_functional import masked_mean
from verl.workers.config import ActorConfig, PolicyLossConfig

WIDTH = 9
MODES = {"token": "token-mean", "sequence": "seq-mean-token-mean", "constant": "seq-mean-token-sum-norm"}
NO_DUAL_CLIP = 1e9  # verl cannot switch it off
REJECTIONS = [
    {"token_k1": [0.6, 1.6], "seq_max_k2": 2.5},
    {"seq_sum_k1": [0.2, 3]},
    {"seq_mean_k1": [0.7, 1.2], "token_k3": 0.5},
    {"seq_sum_k2": 2, "seq_mean_k3": 0.6},
]
# Answers as Geometry3K has them, and what a model might put into its box. Each meets each.
ANSWERS = ["48", "4.5", "2 \\sqrt { 5 }", "\\frac { 3 } { 4 }", "12 \\pi", "-3"]
BOXED = [
    *ANSWERS,
    "48^\\circ",
    "48.0",
    "49",
    "4.50",
    "\\frac{9}{2}",
    "2\\sqrt{5}",
    "4.47",
    "0.75",
    "3/4",
    "12\\pi",
]
BOXED += ["48 \\text{ cm}", "x = 48", "", "\\dfrac{3}{4}", "3"]
FORMS = [
    "<think>\nSo.\n</think> It is \\boxed{@}.",
    "\\boxed{@}",
    " <think></think>\\boxed{@}",
    "<think></think>@",
]
FORMS += ["<think>\\boxed{@}</think>", "<think></think>\\boxed{@} or \\boxed{0}", "<think></think>\\boxed{@"]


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
    # Half the temperature gives log p^2 less the logarithm of the sum of all squared probabilities.
    per_token["sharp_logprobs"] = near(2 * old + 1.5, 0.3)
    per_response["part"] = (torch.rand(len(group)) > 0.5).float()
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
        yield from further_advantage_cases(columns, index, rewards, common | {"whiten": False})


def further_advantage_cases(columns, index, rewards, common):
    mask, old = columns["mask"].float(), columns["old_logprobs"]
    advantages, _ = core_algos.compute_gpg_outcome_advantage(rewards, mask, index)
    yield common | {"advantage": "gpg"}, {"advantages": advantages}

    parts = {"total": rewards.sum(1).numpy(), "part": columns["part"].numpy()}
    config = {"gdpo_reward_keys": list(parts), "gdpo_reward_weights": [0.5, 2]}
    layout = {"prompts": torch.zeros(len(mask), 0), "attention_mask": torch.ones_like(mask).long()}
    advantages, _ = core_algos.compute_gdpo_outcome_advantage(
        rewards, mask, index, config=config, non_tensor_batch=parts, batch=layout
    )
    settings = {"advantage": "gdpo", "gdpo_parts": list(parts), "gdpo_weights": [0.5, 2], "whiten": True}
    yield common | settings, {"advantages": advantages}

    squares = (2 * old - columns["sharp_logprobs"]).exp()
    has_turns = bool((mask.diff() > 0).any())
    otb = core_algos.get_adv_estimator_fn("tir_" * has_turns + "optimal_token_baseline")
    for cap in None, 2:
        weights = cap and compute_rollout_correction_weights(old - columns["sampler_logprobs"], mask)[0]
        advantages, _ = otb(rewards, mask, index, old, squares, weights)
        yield common | {"advantage": "otb", "sampler_cap": cap}, {"advantages": advantages}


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


def further_policy_cases(columns):
    base = {"kl_coef": 0, "sampler_cap": None, "clip_low": 0.2, "clip_high": 0.28, "dual_clip": 3}
    bypass = {"old_policy": "sampler"}
    variants = [
        ("dppo_tv", {"loss": "dppo_tv", "clip_low": 0.005, "clip_high": 0.03, "average": "constant"}),
        ("dppo_kl", {"loss": "dppo_kl", "clip_low": 0.002, "clip_high": 0.02, "sampler_cap": 2}),
        ("sapo", {"loss": "sapo", "sapo_temperatures": [0.8, 1.5], "average": "sequence", "sampler_cap": 2}),
        ("geo_mean", {"loss": "gmpo", "average": "sequence"}),
        ("gpg", {"loss": "reinforce"}),
        ("vanilla", {"sampler_cap": 2, "sampler_level": "sequence"}),
        ("bypass_mode", bypass | {"sampler_cap": 2}),
        ("bypass_mode", bypass | {"loss": "reinforce", "sampler_cap": 2, "sampler_level": "sequence"}),
        *(("bypass_mode", bypass | {"sampler_reject": each}) for each in REJECTIONS),
    ]
    mask, sampler = columns["mask"], columns["sampler_logprobs"]
    for name, variant in variants:
        settings, logprobs = base | variant, columns["logprobs"].clone().requires_grad_()
        level = settings["sampler_cap"] and settings.get("sampler_level", "token")
        criteria = settings.get("sampler_reject", {})
        bounds = ("_".join(map(str, x)) if isinstance(x, list) else str(x) for x in criteria.values())
        correction = RolloutCorrectionConfig(
            rollout_is=level,
            rollout_rs=",".join(criteria) or None,
            rollout_rs_threshold=",".join(bounds) or None,
            loss_type="reinforce" if settings.get("loss") == "reinforce" else "ppo_clip",
        )
        config = ActorConfig(
            strategy="fsdp",
            rollout_n=1,
            use_dynamic_bsz=True,
            clip_ratio_low=settings["clip_low"],
            clip_ratio_high=settings["clip_high"],
            tau_pos=0.8,
            tau_neg=1.5,
            policy_loss=PolicyLossConfig(rollout_correction=correction),
            global_batch_info={"batch_num_tokens": mask.sum()},  # as its trainer counts, before any rejection
        )
        old = sampler if name == "bypass_mode" else columns["old_logprobs"]
        weights = level and compute_rollout_correction_weights(old - sampler, mask, level)[0]
        # verl's GMPO takes one advantage for a response.
        advantages = columns["reward"][:, None] * mask if name == "geo_mean" else columns["advantages"]
        mode = MODES[settings.get("average", "token")]
        loss, _ = core_algos.get_policy_loss_fn(name)(old, logprobs, advantages, mask, mode, config, weights)
        loss.backward()
        yield settings, {"actor/loss": loss, "logprobs": logprobs.grad}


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
    pairs = [*product(FORMS[:1], BOXED, ANSWERS), *product(FORMS[1:], ["48", "49"], ["48"])]
    graded = [(form.replace("@", boxed), answer) for form, boxed, answer in pairs]
    yield {"kind": "geometry3k", "scores": [[*each, geo3k.compute_score(*each)] for each in graded]}
    for seed, tool_turns in enumerate([False, True]):
        lengths, group, real, per_token, per_response = draw(seed, tool_turns)
        shape = {"lengths": lengths.tolist(), "group": group.tolist(), "width": WIDTH}
        yield {"kind": "batch", **shape, "columns": plain(per_token | per_response, real)}
        columns = per_token | per_response
        cases = {
            "advantages": advantage_cases(columns, group),
            "policy": chain(policy_cases(columns), further_policy_cases(columns)),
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
