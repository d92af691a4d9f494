"""From verl's settings to ours, one subject at a time."""

from fnmatch import fnmatchcase
from itertools import islice
from math import gcd, prod

from pydantic import ValidationError

from models.errors import UserError
from rlhf.cli.from_verl.translation import Translation
from rlhf.config.data import DataSettings
from rlhf.config.loading import keys_of
from rlhf.config.supervised import SFTConfig
from rlhf.config.verl_keys import (
    ACTOR,
    CORRECTION,
    DISTILL,
    FUNCTION,
    KNOWN,
    MODEL,
    OVERLONG,
    RENAMED,
    ROLLOUT,
    SECTIONS,
    TURNS,
    ours_for,
    why_not_needed,
)
from rlhf.data.columns import Row, find
from rlhf.rewards.graders import grader_for

_OTHER_ADVANTAGES = {"gpg": "gpg", "gdpo": "gdpo", "reinforce_plus_plus_baseline": "dr_grpo"}
_OTHER_ADVANTAGES |= dict.fromkeys(("optimal_token_baseline", "tir_optimal_token_baseline"), "otb")
_PRESETS = {
    **{"gae": "ppo", "grpo": "grpo", "grpo_vectorized": "grpo", "rloo": "rloo", "rloo_vectorized": "rloo"},
    **{"reinforce_plus_plus": "reinforce_pp", "remax": "remax"},
    **dict.fromkeys(_OTHER_ADVANTAGES, "grpo"),
}
_LOSSES = {"vanilla": "ppo", "geo_mean": "gmpo", "gpg": "reinforce"}
_LOSSES |= {name: name for name in ("gspo", "cispo", "dppo_tv", "dppo_kl", "sapo")}
_OPTIMIZERS = dict.fromkeys(("adam", "adamw", "AdamW", "FusedAdam"), "adamw") | {"muon": "muon"}
_SIZES = {"tp": "tensor_model", "pp": "pipeline_model", "vpp": "virtual_pipeline_model", "cp": "context"}
_KL = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_AVERAGES = {"token-mean": "token", "seq-mean-token-mean": "sequence", "seq-mean-token-sum-norm": "constant"}
_TOOL_FORMATS = {"gpt-oss": "harmony", "qwen3_coder": "qwen3_xml", "kimi": "kimi_k2"}
_TOOL_FORMATS |= {name: name for name in ("hermes", "gemma4", "glm")}
_TRACKERS = ("tensorboard", "wandb", "mlflow")
_REWARD_MANAGERS = ("naive", "batch", "prime", "dapo", "gdpo")  # they call the function as we do
_SEGMENTS = 4  # verl interrupts a response whenever the clock says so
_EVERY_CHECKPOINT = 1_000_000  # verl deletes none unless it is told to
_CASES_OF_CODE = 10
_MOST_ROUNDS = 10  # of dynamic sampling, where verl has no limit


def renamed(verl: Translation) -> None:
    for key, (ours, _) in RENAMED.items():
        if verl[key] is not None and not (ours in verl.ours and verl[key] == 1):  # CP has two spellings
            verl.put(ours, verl[key], key)
    for key in [key for key in verl.given if key not in KNOWN and not why_not_needed(key)]:
        if inside := ours_for(key):
            verl.put(inside, verl[key], key)


def lora(verl: Translation) -> None:
    """verl's FSDP and Megatron engines spell it differently."""
    for rank, alpha in ((f"{MODEL}.lora{joint}rank", f"{MODEL}.lora{joint}alpha") for joint in "_."):
        if verl[rank]:
            verl.put("model.lora.rank", verl[rank], rank)
            verl.put("model.lora.alpha", verl[alpha], alpha)


def critic(verl: Translation) -> None:
    for name in "ppo_mini_batch_size", "ppo_epochs":
        if verl[key := f"critic.{name}"] in (None, verl[f"{ACTOR}.{name}"]):
            verl.not_needed("the critic makes the same updates as the actor", key)
        else:
            verl.unsupported("the critic makes the same updates as the actor", key)


def data(verl: Translation) -> None:
    filtered = "data.filter_overlong_prompts"
    verl.put("data.overlong", "drop" if verl[filtered] else "truncate", filtered)
    if verl[filtered]:
        verl.notes.append("verl also leaves out validation prompts that are too long. Here they are kept.")


def row_limits(verl: Translation) -> None:
    for split in "train", "val":
        if verl[key := f"data.{split}_max_samples"] > 0:
            verl.put(f"data.max_{split}_rows", verl[key], key)
            verl.notes.append("verl draws a limited number of rows at random. Here they are the first.")


def images(verl: Translation) -> None:
    """After LoRA. verl trains the tower with the rest, if the data has images."""
    column, frozen = "data.image_key", f"{ACTOR}.freeze_vision_tower"
    if verl[column] != "images":
        verl.put(column, verl[column], column)
    rows = _first_rows(verl)
    has_images = (
        any(find(row, verl[column] or "", None) for row in rows) if rows else bool(verl.given.get(column))
    )
    if not has_images and verl.given.get(column) and isinstance(verl.ours.get("data.train"), list):
        has_images = True  # a later file may have them
    if not has_images or verl.command == "eval":
        return
    is_adapted = "model.lora.rank" in verl.ours
    verl.put("model.vision", "frozen" if verl[frozen] or is_adapted else "train", frozen, column)
    if is_adapted and not (verl[frozen] or verl[f"{MODEL}.exclude_modules"]):
        verl.notes.append("verl's LoRA adapts the vision tower too. Here it is frozen, or trained in full.")


def reward(verl: Translation) -> None:
    path, name = f"{FUNCTION}.path", f"{FUNCTION}.name"
    enabled, model = "reward.reward_model.enable", "reward.reward_model.model_path"
    if verl[path]:
        verl.put("reward.fn", f"{str(verl[path]).removeprefix('pkg://')}:{verl[name]}", path, name)
    if verl[enabled] and verl[path]:
        verl.unsupported("a reward function is not given a reward model's server", enabled, model)
    elif verl[enabled]:
        verl.put("reward.model", verl[model], enabled, model)
    elif not (verl[path] or verl["distillation.enabled"]):
        verl.notes.append(
            "Each row's data_source picks a grader, which gives 1 or 0; verl's for DAPO gives -1."
        )


def code(verl: Translation) -> None:
    """verl's grader for code gives the share that passes of a problem's first ten cases."""
    url, most, memory = (
        f"reward.sandbox_fusion.{name}" for name in ("url", "max_concurrent", "memory_limit_mb")
    )
    if verl.ours.keys() & {"reward.fn", "reward.model"} or verl["distillation.enabled"]:
        verl.not_needed("only verl's built-in grader for code uses the server", url, most, memory)
        return
    if verl[url]:
        verl.put("sandbox.backend", verl[url], url)
        verl.put("reward.concurrency", verl[most], most)
        verl.put("sandbox.concurrency", verl[most], most)
        verl.put("sandbox.memory_mb", verl[memory], memory)
        verl.notes.append("Without sandbox.backend, code runs in the built-in sandbox and needs no server.")
    if verl[url] or "code" in map(grader_for, _data_sources(verl)):
        verl.put("reward.kwargs.partial", True, url)
        verl.put("reward.kwargs.max_cases", _CASES_OF_CODE, url)
        verl.notes.append("Without reward.kwargs, code gets 1 only if all its cases pass.")


def _data_sources(verl: Translation) -> set[str]:
    return {str(find(row, "data_source", "")) for row in _first_rows(verl)}


def _first_rows(verl: Translation) -> list[Row]:
    """Those for training, or none if they cannot be read here."""
    from rlhf.data.rows import read_rows

    try:
        files = DataSettings(train=verl.ours.get("data.train")).train
        rows = islice(read_rows(files, "data.train_files", "data_source", quiet=True), 1000)
        return [row for _, row in rows]
    except (UserError, ValidationError):
        return []


def overlong_penalty(verl: Translation) -> None:
    """DAPO's penalty grows by `penalty_factor` over the last `len` tokens before `max_resp_len`."""
    manager, end = "reward.reward_manager.name", "reward.reward_kwargs.max_resp_len"
    enabled, length, factor = (f"{OVERLONG}.{name}" for name in ("enable", "len", "penalty_factor"))
    if verl[manager] not in _REWARD_MANAGERS:
        verl.unsupported("a reward's contract follows from its parameters", manager)
    if verl[manager] != "dapo" or not verl[enabled]:
        return
    if not 0 < verl[length] <= verl[end]:
        raise UserError(f"{length} must be between 1 and {end}")
    limit = verl.ours["rollout.max_response_tokens"]
    if (buffer := limit - (verl[end] - verl[length])) > 0:
        penalty = verl[factor] * buffer / verl[length]
        if not verl.ours.keys() & {"reward.fn", "reward.model"}:
            penalty /= _reward_spread(verl)
        verl.put("reward.length_penalty", penalty, manager, enabled, factor)
        verl.put("reward.length_buffer", buffer / limit, length, end)


def _reward_spread(verl: Translation) -> int:
    """How far apart right and wrong are under verl's grader for the first rows. Ours are always 1 apart."""
    sources = _data_sources(verl)
    if sources and all(source.startswith(("math_dapo", "aime")) for source in sources):
        verl.notes.append("Right and wrong are 2 apart in verl and 1 here, so the length penalty is halved.")
        return 2
    verl.notes.append(
        "On math_dapo and aime rows, right and wrong are 2 apart in verl and 1 here. If the data has those, "
        "halve reward.length_penalty."
    )
    return 1


def agent(verl: Translation) -> None:
    files = [f"{TURNS}.{name}_path" for name in ("tool_config", "function_tool")]
    enabled, loop = f"{TURNS}.enable", f"{ROLLOUT}.agent.default_agent_loop"
    if verl[loop] not in ("single_turn_agent", "tool_agent"):
        verl.unsupported("write the loop as agent.fn", loop)
    if not (paths := [verl[key] for key in files if verl[key]]):
        return
    verl.put("agent.tools", paths if len(paths) > 1 else paths[0], *files, enabled, loop)
    verl.put("data.overlong", "drop", *verl.sources["data.overlong"])  # messages cannot be cut
    replies, results, length, format_ = (
        f"{TURNS}.{name}"
        for name in ("max_assistant_turns", "max_user_turns", "max_tool_response_length", "format")
    )
    # Without a limit only the response's length ends an episode, and a turn has at least one token.
    limits = verl[replies], verl[results] and verl[results] + 1, verl["data.max_response_length"]
    verl.put("agent.max_turns", min(filter(None, limits)), replies, results)
    verl.put("agent.max_tool_output_tokens", max(verl[length], 8), length)
    verl.choose("agent.format", format_, _TOOL_FORMATS)
    verl.notes.append("verl cuts a tool's result by characters. Here the same number counts tokens.")
    verl.notes.append("Every row gets the tools here, unless its agent_name is single_turn_agent.")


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
    for key in [key for key in verl.ours if key.startswith(("reward", "algorithm"))]:
        if not key.startswith(kept):
            verl.drop(key, "verl trains on the teacher's term alone")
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


def optimizers(verl: Translation) -> None:
    """After the run's length, which a schedule of verl's follows."""
    for role, at in ("actor", f"{ACTOR}.optim"), ("critic", "critic.optim"):
        verl.choose(f"{role}.optimizer", f"{at}.optimizer", _OPTIMIZERS)
        betas = verl[f"{at}.betas"]
        for number, beta in enumerate(betas if isinstance(betas, list) else [betas], 1):
            verl.put(f"{role}.adam_beta{number}", beta, f"{at}.betas")
        steps = verl[f"{at}.lr_decay_steps"] or verl["trainer.total_training_steps"]
        for rule in _warm_up, _decay:
            rule(verl, role, at, steps or verl.ours.get("run.steps"))
    if verl[f"{ACTOR}.optim.weight_decay"]:
        verl.notes.append("Weight decay spares norms and biases here. verl's FSDP engine decays them too.")


def _warm_up(verl: Translation, role: str, at: str, steps: int | None) -> None:
    count, ratio = f"{at}.lr_warmup_steps", f"{at}.lr_warmup_steps_ratio"
    if verl[count] > 0:
        verl.put(f"{role}.warmup_steps", verl[count], count)
    elif verl[ratio] and steps:
        verl.put(f"{role}.warmup_steps", int(verl[ratio] * steps), ratio)
    elif verl[ratio]:
        verl.unsupported(f"the run's length is unknown; set {role}.warmup_steps", ratio)
    if verl.ours.get(f"{role}.warmup_steps"):
        rate, share = f"{at}.lr_warmup_init", f"{at}.init_lr_ratio"
        verl.put(
            f"{role}.warmup_start", verl[share] or (verl[rate] and verl[rate] / verl[f"{at}.lr"]), share, rate
        )
        verl.notes.append("The warm-up is one step ahead of verl's, whose first step has the starting rate.")


def _decay(verl: Translation, role: str, at: str, steps: int | None) -> None:
    """verl's Megatron and FSDP engines spell a schedule differently."""
    megatron = f"{at}.lr_decay_style" in verl.given
    style = f"{at}.lr_decay_style" if megatron else f"{at}.lr_scheduler_type"
    floor = f"{at}.min_lr" if megatron else f"{at}.min_lr_ratio"
    if verl[style] != "constant" and not steps:
        verl.unsupported(f"the run's length is unknown; set {role}.schedule and {role}.decay_steps", style)
        return
    verl.choose(f"{role}.schedule", style, {name: name for name in ("constant", "linear", "cosine")})
    if verl.ours[f"{role}.schedule"] != "constant":
        verl.put(f"{role}.decay_steps", steps, f"{at}.lr_decay_steps")
        verl.put(f"{role}.min_lr", verl[floor] * (1 if megatron else verl[f"{at}.lr"]), floor)


def sampling(verl: Translation) -> None:
    if verl[top_k := f"{ROLLOUT}.top_k"] > 0:
        verl.put("rollout.top_k", verl[top_k], top_k)


def speculation(verl: Translation) -> None:
    keys = f"{MODEL}.mtp.enable", f"{MODEL}.mtp.enable_rollout"
    if all(verl[key] for key in keys):
        verl.put("rollout.speculate", "mtp", *keys)


def validation(verl: Translation) -> None:
    at = ROLLOUT if verl.command == "eval" else f"{ROLLOUT}.val_kwargs"
    temperature, count, top_p, top_k = (f"{at}.{name}" for name in ("temperature", "n", "top_p", "top_k"))
    verl.put("val.temperature", verl[temperature], temperature)
    if verl[temperature]:
        verl.put("val.samples_per_prompt", verl[count], count)
        verl.put("val.top_p", verl[top_p] or 1.0, top_p)
    else:
        verl.not_needed("at a temperature of 0 all of a prompt's responses are the same", count, top_p, top_k)


def memory(verl: Translation) -> None:
    nodes, gpus = "trainer.nnodes", "trainer.n_gpus_per_node"
    if nodes in verl.given or gpus in verl.given:
        verl.put("cluster.workers", verl[nodes] * verl[gpus], nodes, gpus)
    dynamic, tokens = f"{ACTOR}.use_dynamic_bsz", f"{ACTOR}.ppo_max_token_len_per_gpu"
    if verl[dynamic] and isinstance(verl[tokens], int):
        verl.put("batch.micro_tokens", verl[tokens] * verl.ours.get("parallel.cp", 1), tokens)
    if wanted := [key for key, (ours, _) in KNOWN.items() if ours == "parallel.offload" and verl[key]]:
        verl.put("parallel.offload", "all" if "param_offload" in str(wanted) else "optimizer", *wanted)


def layouts(verl: Translation) -> None:
    """The critic's and the reference's own sizes, where they differ from the actor's."""
    for role, theirs in ("critic", "critic"), ("reference", "actor_rollout_ref.ref"):
        for ours, name in _SIZES.items():
            size = verl[key := f"{theirs}.megatron.{name}_parallel_size"]
            if size and size != (verl.ours.get(f"parallel.{ours}") or 1):
                verl.put(f"{role}.parallel.{ours}", size, key)


def experts(verl: Translation) -> None:
    """After the trainers' GPUs are known."""
    ep, cut = (f"{ACTOR}.megatron.expert_{name}_parallel_size" for name in ("model", "tensor"))
    if verl[ep] > 1:
        # Megatron also cuts each expert. Here they stay whole, and are spread over as many GPUs.
        size = verl[ep] * (verl[cut] or verl.ours.get("parallel.tp", 1))
        stage = verl.ours.get("cluster.workers", 0) // (verl.ours.get("parallel.pp") or 1)
        verl.put("parallel.ep", gcd(size, stage), ep, cut)
    if verl[engine := f"{ROLLOUT}.expert_parallel_size"] > 1:
        verl.put("rollout.engine.enable_expert_parallel", True, engine)
    for key in [key for key, (ours, _) in KNOWN.items() if ours == "rollout.replay_routes"]:
        if verl[key] == "R3":
            verl.put("rollout.replay_routes", True, key)
        elif verl[key] != "disabled":
            verl.unsupported("only the sampler's routes are replayed, which is R3", key)


def fully_async_batch(verl: Translation) -> None:
    """That recipe has no `data.train_batch_size`. Its engines get new weights after so many mini-batches."""
    if _is_fully_async(verl):
        factors = [f"{ACTOR}.ppo_mini_batch_size"]
        factors += [f"async_training.{name}" for name in ("require_batches", "trigger_parameter_sync_step")]
        verl.put("batch.prompts", prod(verl[key] for key in factors), *factors, "data.train_batch_size")


def _is_fully_async(verl: Translation) -> bool:
    return any(key.startswith("async_training.") for key in verl.given)


def asynchronous(verl: Translation) -> None:
    """After the trainers' GPUs are known. verl has a trainer mode for this, and two older recipes."""
    mode, stale, partial = (
        "trainer.v1.trainer_mode",
        "async_training.staleness_threshold",
        "async_training.partial_rollout",
    )
    is_fully_async = _is_fully_async(verl)
    is_recipe = is_fully_async or bool(verl.given.keys() & {"rollout.nnodes", "rollout.n_gpus_per_node"})
    if is_fully_async:
        verl.put("rollout.segments", _SEGMENTS if verl[stale] and verl[partial] else 1, partial, stale)
    else:
        verl.choose(
            "rollout.segments", mode, {"sync": 1, "colocate_async": _SEGMENTS, "separate_async": _SEGMENTS}
        )
    if is_recipe or verl[mode] == "separate_async":
        nodes, gpus = (
            f"{'rollout' if is_recipe else ROLLOUT}.{name}" for name in ("nnodes", "n_gpus_per_node")
        )
        engines, trainers = verl[nodes] * verl[gpus], verl["trainer.nnodes"] * verl["trainer.n_gpus_per_node"]
        verl.put("rollout.workers", engines, nodes, gpus)
        verl.put("cluster.workers", trainers + engines, nodes, gpus, *verl.sources.get("cluster.workers", ()))
        verl.put("rollout.lag", int(not is_fully_async or verl[stale] > 0), stale if is_fully_async else mode)
    segments = verl.ours["rollout.segments"]
    if (segments > 1 or verl.ours.get("rollout.lag")) and verl.ours.get("algorithm.sampler_cap", 1) is None:
        verl.put("algorithm.sampler_cap", 2.0, *verl.sources["rollout.segments"])
        verl.notes.append("Samples are stale, so algorithm.sampler_cap corrects them, as in decoupled PPO.")
    if segments > 1:
        verl.notes.append("verl's clock decides where a response is interrupted. Here rollout.segments does.")
        if "agent.tools" in verl.ours:
            samples = verl.ours["batch.samples_per_prompt"] + (verl.ours["algorithm"] == "remax")
            verl.put("agent.concurrency", segments * verl.ours["batch.prompts"] * samples, mode)
    if verl[quantization := f"{ROLLOUT}.quantization"] == "fp8":
        verl.put("rollout.fp8", True, quantization)
        verl.notes.append("The KV cache is in FP8 too, unless you set rollout.engine.kv_cache_dtype=auto.")
    elif verl[quantization]:
        verl.unsupported("engines are quantised to fp8, or not at all", quantization)


def records(verl: Translation) -> None:
    project, name, folder, resume = (
        f"trainer.{key}" for key in ("project_name", "experiment_name", "default_local_dir", "resume_mode")
    )
    if verl[resume] == "disable":
        verl.not_needed("without run.dir each launch has a new folder", name, folder, resume)
    elif verl[folder]:
        verl.put("run.dir", verl[folder], folder)
    else:
        verl.put("run.dir", f"checkpoints/{verl[project]}/{verl[name]}", project, name)
    if verl[resume] != "resume_path":
        verl.not_needed(f"verl ignores it without {resume}=resume_path", "trainer.resume_from_path")
    for ours, key in ("run.eval_every", "trainer.test_freq"), ("run.save_every", "trainer.save_freq"):
        if verl.given.get(key) != "after_each_epoch":
            verl.put(ours, max(0, verl[key]), key)
        elif verl.epoch_steps:
            verl.put(ours, verl.epoch_steps, key)
        else:
            verl.unsupported(f"an epoch's length is unknown; set {ours}", key)
    if "run.keep" not in verl.ours and verl.ours.get("run.save_every"):
        verl.put("run.keep", _EVERY_CHECKPOINT, "trainer.max_actor_ckpt_to_keep")
    loggers = verl["trainer.logger"] if isinstance(verl["trainer.logger"], list) else [verl["trainer.logger"]]
    verl.put("run.trackers", [each for each in loggers if each in _TRACKERS], "trainer.logger")
    verl.put("run.project", verl[project], project)
    if others := [str(each) for each in loggers if each not in (*_TRACKERS, "console", "file")]:
        verl.unsupported(
            f"{', '.join(others)} is left out; there are {', '.join(_TRACKERS)}", "trainer.logger"
        )


def supervised(verl: Translation) -> None:
    """After the rules that verl's SFT trainer shares with its PPO trainer."""
    known = keys_of(SFTConfig)
    for key in [
        key for key in verl.ours if key not in known and not key.startswith(tuple(SECTIONS.values()))
    ]:
        verl.drop(key, "rlhf sft has no use for it")
    verl.put("data.max_tokens", verl["data.max_length"], "data.max_length")
    verl.put("data.completion_key", verl["data.messages_key"], "data.messages_key")
    # Without padding, verl keeps a row's start whichever side is named.
    verl.put(
        "data.overlong", "error" if verl["data.truncation"] == "error" else "truncate", "data.truncation"
    )
    verl.put("actor.balance_experts", 0)
    verl.not_needed("it only chooses among verl's engines", "optim")


def generation(verl: Translation) -> None:
    """verl's generation script reads the training keys, and `rlhf eval` those of validation."""
    verl.put("data.val", verl["data.train_files"], "data.train_files")
    verl.not_needed("verl's generation script does not act on it", f"{ROLLOUT}.top_k")
    verl.notes.append("rlhf eval also grades the responses, and writes them to samples/ in its run folder.")
