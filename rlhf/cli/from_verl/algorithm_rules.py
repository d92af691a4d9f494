"""From verl's advantages, losses, corrections and teachers to ours."""

from fnmatch import fnmatchcase

from models.errors import UserError
from rlhf.cli.from_verl.translation import Translation
from rlhf.config.verl_keys import (
    ACTOR,
    CORRECTION,
    DISTILL,
    FUNCTION,
    KNOWN,
    ROLLOUT,
)

_OTHER_ADVANTAGES = {"gpg": "gpg", "gdpo": "gdpo", "reinforce_plus_plus_baseline": "dr_grpo"}
_OTHER_ADVANTAGES |= dict.fromkeys(("optimal_token_baseline", "tir_optimal_token_baseline"), "otb")
_PRESETS = {
    **{"gae": "ppo", "grpo": "grpo", "grpo_vectorized": "grpo", "rloo": "rloo", "rloo_vectorized": "rloo"},
    **{"reinforce_plus_plus": "reinforce_pp", "remax": "remax"},
    **dict.fromkeys(_OTHER_ADVANTAGES, "grpo"),
}
_LOSSES = {"vanilla": "ppo", "geo_mean": "gmpo", "gpg": "reinforce"}
_LOSSES |= {name: name for name in ("gspo", "cispo", "dppo_tv", "dppo_kl", "sapo")}
_KL = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_AVERAGES = {"token-mean": "token", "seq-mean-token-mean": "sequence", "seq-mean-token-sum-norm": "constant"}
_MOST_ROUNDS = 10  # of dynamic sampling, where verl has no limit


def advantage(verl: Translation) -> None:
    verl.choose("algorithm", estimator := "algorithm.adv_estimator", _PRESETS)
    if (
        estimator in verl.verdicts and verl[f"{ROLLOUT}.n"] > 1
    ):  # nearer to any of the others than a critic is
        verl.put("algorithm", "grpo", estimator)
    if verl.ours["algorithm"] == "grpo":
        divided = "algorithm.norm_adv_by_std_in_grpo"
        verl.put("algorithm.advantage", "grpo" if verl[divided] else "dr_grpo", divided)
    if other := _OTHER_ADVANTAGES.get(verl[estimator]):
        verl.put("algorithm.advantage", other, estimator)
        verl.put("algorithm.whiten", other in ("gdpo", "dr_grpo"), estimator)
    if other == "gdpo":
        _reward_parts(verl)
    if verl.ours["algorithm"] in ("grpo", "rloo") and verl[f"{ROLLOUT}.n"] == 1:
        verl.put("algorithm.advantage", "reinforce", f"{ROLLOUT}.n")
        verl.put("algorithm.gamma", 1.0)
        if not verl["distillation.enabled"]:
            verl.notes.append("With one response to a prompt, the advantage is the reward, as in verl.")
    # verl's actor first trains in step `critic_warmup`, and ours in the one after it.
    verl.put("algorithm.critic_warmup", max(0, verl["trainer.critic_warmup"] - 1), "trainer.critic_warmup")
    enabled, rounds = "algorithm.filter_groups.enable", "algorithm.filter_groups.max_num_gen_batches"
    if verl[enabled]:
        verl.put("algorithm.resample", (max(0, verl[rounds]) or _MOST_ROUNDS) - 1, enabled, rounds)
        verl.notes.append("verl draws until a step is full. Here algorithm.resample bounds the rounds.")


def _reward_parts(verl: Translation) -> None:
    """GDPO's are keys of the dict that the reward function returns."""
    keys, weights = (f"algorithm.gdpo_reward_{name}" for name in ("keys", "weights"))
    if not (isinstance(verl[keys], list) and verl[f"{FUNCTION}.path"]):
        raise UserError(f"gdpo needs a list as {keys}, and {FUNCTION}.path")
    name = verl[f"{FUNCTION}.name"]
    verl.put("algorithm.gdpo_parts", [name if x == "score" else f"{name}/{x}" for x in verl[keys]], keys)
    verl.put("algorithm.gdpo_weights", verl[weights], weights)
    if not verl[divided := "algorithm.norm_adv_by_std_in_grpo"]:
        verl.unsupported("gdpo divides each part by its group's deviation", divided)


def loss(verl: Translation) -> None:
    mode, bypass, kind = (
        f"{ACTOR}.policy_loss.loss_mode",
        f"{CORRECTION}.bypass_mode",
        f"{CORRECTION}.loss_type",
    )
    if verl[bypass]:  # which takes the loss's place
        verl.put("algorithm.old_policy", "sampler", bypass)
        verl.choose("algorithm.loss", kind, {"ppo_clip": "ppo", "reinforce": "reinforce"})
    else:
        verl.choose("algorithm.loss", mode, _LOSSES)
    verl.choose("algorithm.average", f"{ACTOR}.loss_agg_mode", _AVERAGES)
    if verl.ours["algorithm.loss"] in ("sapo", "gmpo") and verl.ours["algorithm.average"] != "sequence":
        verl.put("algorithm.average", "sequence", mode)
        verl.notes.append(
            "verl averages this loss by sequence, but a KL or an entropy term by loss_agg_mode."
        )
    if verl.ours["algorithm.loss"] == "sapo":
        temperatures = f"{ACTOR}.tau_pos", f"{ACTOR}.tau_neg"
        verl.put("algorithm.sapo_temperatures", [verl[key] for key in temperatures], *temperatures)
    # No ratio is below 0, so all values from 1 on mean the same.
    verl.put("algorithm.clip_low", min(verl[f"{ACTOR}.clip_ratio_low"], 1), f"{ACTOR}.clip_ratio_low")
    if verl.ours["algorithm.loss"] in ("ppo", "dppo_tv", "dppo_kl"):
        verl.put("algorithm.dual_clip", verl[f"{ACTOR}.clip_ratio_c"], f"{ACTOR}.clip_ratio_c")


def correction(verl: Translation) -> None:
    """After the loss."""
    level, cap = (f"{CORRECTION}.rollout_is{end}" for end in ("", "_threshold"))
    is_in_ratio = "algorithm.old_policy" in verl.ours and verl.ours["algorithm.loss"] == "ppo"
    if is_in_ratio:
        verl.not_needed("in bypass mode verl only measures these weights", level, cap)
    elif verl[level] in ("token", "sequence"):
        verl.put("algorithm.sampler_level", verl[level], level)
        try:
            *low, high = map(float, str(verl[cap] or 2).split("_", 1))
        except ValueError:
            raise UserError(f"{cap} must be a number, or low_high, not {verl[cap]!r}") from None
        verl.put("algorithm.sampler_cap", high, level, cap)
        if low:
            verl.put("algorithm.sampler_mask", [*low, high], cap)
    else:
        verl.put("algorithm.sampler_cap", None, level)
        if verl[level] is not None:
            verl.unsupported("the sampler's gap is corrected by token or by sequence", level)
    criteria, thresholds = (f"{CORRECTION}.rollout_rs{end}" for end in ("", "_threshold"))
    if verl[criteria]:
        names, bounds = ([x.strip() for x in str(verl[key]).split(",")] for key in (criteria, thresholds))
        try:
            pairs = zip(names, bounds * len(names) if len(bounds) == 1 else bounds, strict=True)
            verl.put(
                "algorithm.sampler_reject", {x: _bound(x, text) for x, text in pairs}, criteria, thresholds
            )
        except (ValueError, ZeroDivisionError):
            raise UserError(f"{thresholds} needs a number, or low_high, for each of {criteria}") from None


def _bound(criterion: str, text: str) -> float | list[float]:
    *low, high = map(float, text.split("_", 1))
    return [*(low or [1 / high]), high] if low or criterion.endswith("k1") else high


def kl(verl: Translation) -> None:
    in_reward = ("algorithm.use_kl_in_reward", "algorithm.kl_ctrl.kl_coef", "algorithm.kl_penalty")
    in_loss = (f"{ACTOR}.use_kl_loss", f"{ACTOR}.kl_loss_coef", f"{ACTOR}.kl_loss_type")
    verl.put("algorithm.kl_coef", 0, in_reward[0], in_loss[0])
    for place, (switch, coefficient, estimator) in {"reward": in_reward, "loss": in_loss}.items():
        if not verl[switch]:
            verl.not_needed(f"verl ignores it without {switch}=True", coefficient, estimator)
        elif verl.ours["algorithm.kl_coef"]:
            verl.unsupported(
                "the KL is in the reward or in the loss, not both", switch, coefficient, estimator
            )
        else:
            verl.put("algorithm.kl_coef", verl[coefficient], coefficient)
            verl.put("algorithm.kl_in", place, switch)
            verl.choose("algorithm.kl_estimator", estimator, _KL)
    kind, target = "algorithm.kl_ctrl.type", "algorithm.kl_ctrl.target_kl"
    if verl[in_reward[0]] and verl[kind] == "adaptive":
        verl.put("algorithm.kl_target", verl[target], kind, target)
        verl.notes.append("The KL coefficient adapts as verl's does with a horizon of ten steps' responses.")


def distillation(verl: Translation) -> None:
    """After the rewards, the loss and the KL, which verl sets aside when there is no task reward."""
    enabled = "distillation.enabled"
    mode, gradient, rewarded, coefficient = (
        f"{DISTILL}.{name}"
        for name in ("loss_mode", "use_policy_gradient", "use_task_rewards", "distillation_loss_coef")
    )
    if not verl[enabled]:
        return
    teachers = [key for key in verl.given if fnmatchcase(key, "distillation.teacher_models.*.model_path")]
    if not teachers:
        raise UserError(f"{enabled} needs distillation.teacher_models.teacher_model.model_path")
    _teachers(verl, [key for key in teachers if key not in KNOWN] or teachers)  # named ones replace it
    if verl[clamp := f"{DISTILL}.loss_max_clamp"] is not None:
        verl.put("algorithm.teacher_clip", verl[clamp], clamp)
    if verl[mode] == "forward_kl_topk" and not verl[gradient]:
        verl.put("algorithm.teacher_top_k", verl[f"{DISTILL}.topk"], f"{DISTILL}.topk", mode)
        verl.put("algorithm.teacher_divergence", "forward", mode)
        verl.not_needed(
            "all other tokens count as one more outcome, and no log-prob is clamped",
            f"{DISTILL}.log_prob_min_clamp",
        )
        verl.notes.append(
            "verl sums the KL over the teacher's top tokens. Here all others are one more outcome."
        )
    elif verl[mode] not in ("k1", "kl") or not verl[gradient]:
        reason = "there are k1 with use_policy_gradient=True, and forward_kl_topk without it"
        verl.unsupported(reason, mode if mode in verl.given else enabled)
    verl.put(
        "algorithm.teacher_coef", verl[coefficient] if verl[rewarded] else 1.0, coefficient, mode, gradient
    )
    if verl[rewarded]:
        if not verl.ours.keys() & {"reward.fn", "reward.model"}:
            reason = "with a teacher, data_source picks no grader; add reward.fn=gsm8k or reward.fn=math"
            verl.unsupported(reason, rewarded if rewarded in verl.given else enabled)
        verl.notes.append("verl clips the task's and the teacher's terms apart. Here their sum is clipped.")
        return
    kept = ("algorithm.teacher_", "algorithm.average", "algorithm.sampler_")
    of_the_task = (key for key in verl.ours if key.startswith(("reward", "algorithm")))
    verl.drop("verl trains on the teacher's term alone", *(x for x in of_the_task if not x.startswith(kept)))
    verl.put("algorithm", "distill", enabled, rewarded)
    verl.put("algorithm.dual_clip", 3.0)
    verl.notes.append("verl still grades the responses for its metrics. Here nothing is graded.")


def _teachers(verl: Translation, paths: list[str]) -> None:
    """One serves all rows, and each of several those that have its key."""
    column, keys = "distillation.teacher_key", [f"{each.removesuffix('.model_path')}.key" for each in paths]
    if len(paths) > 1 and verl[column] == "data_source" and all(verl[key] for key in keys):
        sources = {str(verl[key]): verl[path] for key, path in zip(keys, paths, strict=True)}
        verl.put("teacher.sources", sources, "distillation.enabled", column, *keys, *paths)
        verl.put("teacher.path", None, *paths)
    else:
        verl.put("teacher.path", verl[paths[0]], "distillation.enabled", paths[0])
        verl.unsupported("several teachers are chosen among by data_source, each with its key", *paths[1:])
