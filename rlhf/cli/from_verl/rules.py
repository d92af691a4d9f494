"""From verl's settings to ours, one subject at a time. Rewards and algorithms have files of their own."""

from itertools import islice
from math import gcd, prod

from pydantic import ValidationError

from models.errors import UserError
from rlhf.cli.from_verl.translation import Translation
from rlhf.config.data import DataSettings
from rlhf.config.loading import keys_of, within
from rlhf.config.supervised import SFTConfig
from rlhf.config.verl_keys import (
    ACTOR,
    KNOWN,
    MODEL,
    RENAMED,
    ROLLOUT,
    TURNS,
    ours_for,
    why_not_needed,
)
from rlhf.data.columns import Row, find

_OPTIMIZERS = dict.fromkeys(("adam", "adamw", "AdamW", "FusedAdam"), "adamw") | {"muon": "muon"}
_SIZES = {"tp": "tensor_model", "pp": "pipeline_model", "vpp": "virtual_pipeline_model", "cp": "context"}
_TOOL_FORMATS = {"gpt-oss": "harmony", "qwen3_coder": "qwen3_xml", "kimi": "kimi_k2"}
_TOOL_FORMATS |= {name: name for name in ("hermes", "gemma4", "glm")}
_TRACKERS = ("tensorboard", "wandb", "mlflow")
_SEGMENTS = 4  # verl interrupts a response whenever the clock says so
_EVERY_CHECKPOINT = 1_000_000  # verl deletes none unless it is told to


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
    rows = first_rows(verl)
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


def first_rows(verl: Translation) -> list[Row]:
    """Those for training, or none if they cannot be read here."""
    from rlhf.data.rows import read_rows

    try:
        files = DataSettings(train=verl.ours.get("data.train")).train
        rows = islice(read_rows(files, "data.train_files", "data_source", quiet=True), 1000)
        return [row for _, row in rows]
    except (UserError, ValidationError):
        return []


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
    verl.drop("rlhf sft has no use for it", *(key for key in verl.ours if not within(key, *known)))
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
