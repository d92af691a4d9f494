"""What verl 0.9.1's keys are here. Importing this loads no heavy library."""

import re
from fnmatch import fnmatchcase
from typing import Any

MODEL, ACTOR, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("model", "actor", "rollout"))
FUNCTION, TURNS = "reward.custom_reward_function", f"{ROLLOUT}.multi_turn"
OVERLONG, DISTILL = "reward.reward_kwargs.overlong_buffer_cfg", "distillation.distillation_loss"
CORRECTION = "algorithm.rollout_correction"

# Each table maps a key of verl's to our key, and to verl's default.
type Table = dict[str, tuple[str, Any]]


def _for_each_role(table: Table) -> Table:
    return {
        f"{theirs}.optim.{key}": (f"{role}.{ours}", default)
        for theirs, role in ((ACTOR, "actor"), ("critic", "critic"))
        for key, (ours, default) in table.items()
    }


# The value carries over as it is. A default of None is left to ours: it is unset, or changes no result.
RENAMED: Table = {
    f"{MODEL}.path": ("model.path", "~/models/deepseek-llm-7b-chat"),
    "data.train_files": ("data.train", "~/data/rlhf/gsm8k/train.parquet"),
    "data.val_files": ("data.val", "~/data/rlhf/gsm8k/test.parquet"),
    "data.prompt_key": ("data.prompt_key", "prompt"),
    "data.max_prompt_length": ("data.max_prompt_tokens", 512),
    f"{ROLLOUT}.prompt_length": ("data.max_prompt_tokens", None),
    "data.shuffle": ("data.shuffle", True),
    f"{MODEL}.custom_chat_template": ("data.chat_template_kwargs.chat_template", None),
    "data.seed": ("run.seed", None),
    "data.train_batch_size": ("batch.prompts", 1024),
    f"{ROLLOUT}.n": ("batch.samples_per_prompt", 1),
    f"{ACTOR}.ppo_mini_batch_size": ("batch.prompts_per_update", 256),
    f"{ACTOR}.ppo_epochs": ("batch.passes", 1),
    "data.max_response_length": ("rollout.max_response_tokens", 512),
    f"{ROLLOUT}.response_length": ("rollout.max_response_tokens", None),
    f"{ROLLOUT}.temperature": ("rollout.temperature", 1.0),
    f"{ROLLOUT}.top_p": ("rollout.top_p", None),
    f"{ROLLOUT}.tensor_model_parallel_size": ("rollout.tp", None),
    **{
        f"{ROLLOUT}.{name}": (f"rollout.engine.{name}", None)
        for name in ("gpu_memory_utilization", "enforce_eager", "max_num_seqs", "max_num_batched_tokens")
    },
    "algorithm.gamma": ("algorithm.gamma", 1.0),
    "algorithm.lam": ("algorithm.lam", 1.0),
    f"{ACTOR}.clip_ratio_high": ("algorithm.clip_high", 0.2),
    f"{ACTOR}.entropy_coeff": ("algorithm.entropy_coef", 0),
    "critic.cliprange_value": ("algorithm.value_clip", 0.5),
    "critic.model.path": ("critic.path", None),
    "actor_rollout_ref.ref.model.path": ("reference.path", None),
    f"{ACTOR}.optim.lr": ("actor.lr", 1e-6),
    "critic.optim.lr": ("critic.lr", 1e-5),
    **_for_each_role({"weight_decay": ("weight_decay", 0.01), "clip_grad": ("max_grad_norm", 1.0)}),
    f"{ACTOR}.megatron.tensor_model_parallel_size": ("parallel.tp", None),
    f"{ACTOR}.megatron.pipeline_model_parallel_size": ("parallel.pp", None),
    f"{ACTOR}.megatron.virtual_pipeline_model_parallel_size": ("parallel.vpp", None),
    f"{ACTOR}.megatron.context_parallel_size": ("parallel.cp", None),
    f"{ACTOR}.ulysses_sequence_parallel_size": ("parallel.cp", None),
    f"{ACTOR}.megatron.sequence_parallel": ("parallel.sequence", None),
    f"{MODEL}.enable_gradient_checkpointing": ("parallel.recompute", None),
    "reward.num_workers": ("reward.processes", None),
    "trainer.max_actor_ckpt_to_keep": ("run.keep", None),
    "cluster.gpu": ("cluster.gpu", None),  # no key of verl's: it tells from-verl what to plan for
}

# The same for whole sections.
SECTIONS = {
    f"{MODEL}.override_config": "model.config",
    "data.apply_chat_template_kwargs": "data.chat_template_kwargs",
    "data.mm_processor_kwargs": "model.image_processor",
    f"{FUNCTION}.reward_kwargs": "reward.kwargs",
    f"{ROLLOUT}.engine_kwargs.vllm": "rollout.engine",
}

# The value goes through one of the rules.
CONVERTED: Table = {
    f"{MODEL}.lora_rank": ("model.lora.rank", 0),
    f"{MODEL}.lora_alpha": ("model.lora.alpha", 16),
    f"{MODEL}.lora.rank": ("model.lora.rank", 0),
    f"{MODEL}.lora.alpha": ("model.lora.alpha", 32),
    "data.filter_overlong_prompts": ("data.overlong", False),
    "data.train_max_samples": ("data.max_train_rows", -1),
    "data.val_max_samples": ("data.max_val_rows", -1),
    "data.image_key": ("data.image_key", "images"),
    f"{ACTOR}.freeze_vision_tower": ("model.vision", False),
    f"{MODEL}.mtp.enable": ("rollout.speculate", False),
    f"{MODEL}.mtp.enable_rollout": ("rollout.speculate", False),
    "algorithm.gdpo_reward_keys": ("algorithm.gdpo_parts", None),
    "algorithm.gdpo_reward_weights": ("algorithm.gdpo_weights", None),
    f"{ACTOR}.tau_pos": ("algorithm.sapo_temperatures", 1.0),
    f"{ACTOR}.tau_neg": ("algorithm.sapo_temperatures", 1.05),
    f"{CORRECTION}.bypass_mode": ("algorithm.old_policy", False),
    f"{CORRECTION}.loss_type": ("algorithm.loss", "ppo_clip"),
    f"{CORRECTION}.rollout_rs": ("algorithm.sampler_reject", None),
    f"{CORRECTION}.rollout_rs_threshold": ("algorithm.sampler_reject", None),
    "algorithm.adv_estimator": ("algorithm", "gae"),
    "algorithm.norm_adv_by_std_in_grpo": ("algorithm.advantage", True),
    "algorithm.use_kl_in_reward": ("algorithm.kl_in", False),
    "algorithm.kl_penalty": ("algorithm.kl_estimator", "kl"),
    "algorithm.kl_ctrl.kl_coef": ("algorithm.kl_coef", 0.001),
    "algorithm.kl_ctrl.type": ("algorithm.kl_target", "fixed"),
    "algorithm.kl_ctrl.target_kl": ("algorithm.kl_target", 0.1),
    "algorithm.filter_groups.enable": ("algorithm.resample", False),
    "algorithm.filter_groups.max_num_gen_batches": ("algorithm.resample", 0),
    "algorithm.rollout_correction.rollout_is": ("algorithm.sampler_cap", None),
    "algorithm.rollout_correction.rollout_is_threshold": ("algorithm.sampler_cap", None),
    f"{ACTOR}.use_kl_loss": ("algorithm.kl_in", False),
    f"{ACTOR}.kl_loss_coef": ("algorithm.kl_coef", 0.001),
    f"{ACTOR}.kl_loss_type": ("algorithm.kl_estimator", "low_var_kl"),
    f"{ACTOR}.policy_loss.loss_mode": ("algorithm.loss", "vanilla"),
    f"{ACTOR}.loss_agg_mode": ("algorithm.average", "token-mean"),
    f"{ACTOR}.clip_ratio_low": ("algorithm.clip_low", 0.2),
    f"{ACTOR}.clip_ratio_c": ("algorithm.dual_clip", 3.0),
    f"{ACTOR}.use_dynamic_bsz": ("batch.micro_tokens", False),
    f"{ACTOR}.ppo_max_token_len_per_gpu": ("batch.micro_tokens", None),
    **{
        f"{ACTOR}.{engine}.{what}_offload": ("parallel.offload", False)
        for engine in ("megatron", "fsdp_config", "veomni")
        for what in ("param", "optimizer")
    },
    **_for_each_role(
        {
            "betas": ("adam_beta1", [0.9, 0.999]),
            "lr_warmup_steps": ("warmup_steps", -1),
            "lr_warmup_steps_ratio": ("warmup_steps", 0.0),
            "lr_warmup_init": ("warmup_start", 0.0),
            "init_lr_ratio": ("warmup_start", 0.0),
            "optimizer": ("optimizer", "adamw"),
            "lr_scheduler_type": ("schedule", "constant"),
            "min_lr_ratio": ("min_lr", 0.0),
            "lr_decay_style": ("schedule", "constant"),
            "lr_decay_steps": ("decay_steps", None),
            "min_lr": ("min_lr", 0.0),
        }
    ),
    f"{ROLLOUT}.top_k": ("rollout.top_k", -1),
    f"{ACTOR}.megatron.expert_model_parallel_size": ("parallel.ep", 1),
    f"{ACTOR}.megatron.expert_tensor_parallel_size": ("parallel.ep", 0),  # null, which is the TP size
    f"{ROLLOUT}.expert_parallel_size": ("rollout.engine.enable_expert_parallel", 1),
    **{
        f"{ACTOR}.{engine}router_replay.mode": ("rollout.replay_routes", "disabled")
        for engine in ("", "megatron.", "veomni.")
    },
    "distillation.enabled": ("teacher.path", False),
    "distillation.teacher_models.teacher_model.model_path": ("teacher.path", None),
    f"{DISTILL}.loss_mode": ("algorithm.teacher_coef", "k3"),
    "distillation.teacher_key": ("teacher.sources", "data_source"),
    f"{DISTILL}.topk": ("algorithm.teacher_top_k", 32),
    f"{DISTILL}.loss_max_clamp": ("algorithm.teacher_clip", None),
    f"{DISTILL}.use_policy_gradient": ("algorithm.teacher_coef", False),
    f"{DISTILL}.use_task_rewards": ("reward.fn", True),
    f"{DISTILL}.distillation_loss_coef": ("algorithm.teacher_coef", 1.0),
    "reward.reward_manager.name": ("reward.fn", "naive"),
    f"{OVERLONG}.enable": ("reward.length_penalty", False),
    f"{OVERLONG}.penalty_factor": ("reward.length_penalty", 1.0),
    f"{OVERLONG}.len": ("reward.length_buffer", 0),
    "reward.reward_kwargs.max_resp_len": ("reward.length_buffer", 0),
    "trainer.v1.trainer_mode": ("rollout.segments", "sync"),
    f"{ROLLOUT}.nnodes": ("rollout.workers", 0),
    f"{ROLLOUT}.n_gpus_per_node": ("rollout.workers", "${trainer.n_gpus_per_node}"),
    f"{ROLLOUT}.quantization": ("rollout.fp8", None),
    # Those of the recipes `fully_async_policy` and `one_step_off_policy`.
    "rollout.nnodes": ("rollout.workers", 1),
    "rollout.n_gpus_per_node": ("rollout.workers", 8),
    "async_training.staleness_threshold": ("rollout.lag", 0.1),
    "async_training.require_batches": ("batch.prompts", 1),
    "async_training.trigger_parameter_sync_step": ("batch.prompts", 4),
    "rollout.total_rollout_steps": ("run.steps", None),
    "async_training.partial_rollout": ("rollout.segments", True),
    f"{TURNS}.enable": ("agent.tools", False),
    f"{TURNS}.tool_config_path": ("agent.tools", None),
    f"{TURNS}.function_tool_path": ("agent.tools", None),
    f"{TURNS}.format": ("agent.format", "hermes"),
    f"{TURNS}.max_assistant_turns": ("agent.max_turns", 0),
    f"{TURNS}.max_user_turns": ("agent.max_turns", 0),
    f"{TURNS}.max_tool_response_length": ("agent.max_tool_output_tokens", 256),
    f"{ROLLOUT}.agent.default_agent_loop": ("agent.tools", "single_turn_agent"),
    f"{ROLLOUT}.val_kwargs.temperature": ("val.temperature", 0),
    f"{ROLLOUT}.val_kwargs.n": ("val.samples_per_prompt", 1),
    f"{ROLLOUT}.val_kwargs.top_p": ("val.top_p", 1.0),
    f"{FUNCTION}.path": ("reward.fn", None),
    f"{FUNCTION}.name": ("reward.fn", "compute_score"),
    "reward.reward_model.enable": ("reward.model", False),
    "reward.reward_model.model_path": ("reward.model", None),
    "reward.sandbox_fusion.url": ("sandbox.backend", None),
    "reward.sandbox_fusion.max_concurrent": ("reward.concurrency", 64),
    "reward.sandbox_fusion.memory_limit_mb": ("sandbox.memory_mb", 1024),
    "trainer.critic_warmup": ("algorithm.critic_warmup", 0),
    "trainer.total_epochs": ("run.epochs", 30),
    "trainer.total_training_steps": ("run.steps", None),
    "trainer.save_freq": ("run.save_every", -1),
    "trainer.test_freq": ("run.eval_every", -1),
    "trainer.nnodes": ("cluster.workers", 1),
    "trainer.n_gpus_per_node": ("cluster.workers", 8),
    "trainer.logger": ("run.trackers", []),  # verl's has wandb, but nothing is sent anywhere unasked
    "trainer.project_name": ("run.project", "verl_examples"),
    "trainer.experiment_name": ("run.dir", "gsm8k"),
    "trainer.default_local_dir": ("run.dir", None),
    "trainer.resume_mode": ("run.dir", "auto"),
}
KNOWN = RENAMED | CONVERTED

# Why a key that matches one of the patterns is not needed, whatever its value.
_NOT_NEEDED = {
    "micro-batches are packed to batch.micro_tokens": (
        "*micro_batch_size* *max_token_len_per_gpu *use_dynamic_bsz trainer.balance_batch"
    ),
    "batches never have padding": "*use_remove_padding *pad_to_length* data.pad_mode",
    "a prompt is always computed once for all its responses": "*.use_prefix_grouper",
    "there is one set of kernels": (
        "*use_fused_kernels *fused_kernel_options* *use_liger *use_torch_compile *.entropy_checkpointing "
        "*.entropy_from_logits* *attn_implementation *attention_backend *_fusion *.use_fused_* "
        "*.moe_grouped_gemm *.moe_enable_deepep *.moe_token_dispatcher_type *.moe_shared_expert_overlap "
        "*.persist_layer_norm *.deallocate_pipeline_outputs *.optim.optimizer_impl"
    ),
    "routers compute in float32": "*.moe_router_dtype *.moe_router_enable_expert_bias",
    "the layers are divided among the stages without your help": (
        "*.num_layers_in_*_pipeline_stage *.account_for_*_in_pipeline_split *.pipeline_model_parallel_layout"
    ),
    "Adam steps on the GPU, with its state in float32; rlhf plan says whether that fits": (
        "*.optimizer_cpu_offload *.optimizer_offload_fraction *.overlap_cpu_optimizer_d2h_h2d "
        "*.use_precision_aware_optimizer *.optim.master_weights *.store_param_remainders *.exp_avg*_dtype"
    ),
    "all models train on Megatron, under the layout that the command has": (
        "*model_engine *.strategy *.fsdp_config.* critic.fsdp.* *.ref.megatron.* critic.megatron.* *mbridge "
        "*.ulysses_sequence_parallel_size *.grad_offload *.use_distributed_optimizer *dist_checkpointing* "
        "*.veomni.*"
    ),
    "parallel.recompute and parallel.offload act on all models": (
        "critic.model.enable_gradient_checkpointing *.enable_activation_offload *.recompute_*"
    ),
    "vLLM samples, inside each worker": (
        "*.rollout.name *.rollout.mode *.hybrid_engine *.free_cache_engine *.load_format *.layered_summon "
        "*.model.lora.merge "
        "*.agent.num_workers *.rollout.max_model_len *.enable_chunked_prefill *.enable_prefix_caching "
        "*.checkpoint_engine.* *.disable_log_stats *.vllm.max_model_len *.engine_kwargs.sglang.* "
        "*.engine_kwargs.trtllm.* *.skip_tokenizer_init *.multi_stage_wake_up"
    ),
    "every rollout.tp workers are an engine with all the experts": (
        f"{ROLLOUT}.data_parallel_size {ROLLOUT}.moe_tensor_parallel_size"
    ),
    "router_replay.mode alone decides": "*.enable_rollout_routing_replay",
    "reward models and teachers run on the trainers' GPUs": (
        "reward.reward_model.rollout.* distillation.nnodes distillation.n_gpus_per_node "
        "distillation.teacher_models.*"
    ),
    "it does nothing without a feature that is unsupported or off": (
        f"*.mtp.mtp_* *.mtp.detach_encoder *.mtp.*speculative_* *.mtp.method {DISTILL}.log_prob_min_clamp"
    ),
    "algorithm.advantage=otb computes it by itself": "*.calculate_sum_pi_squared",
    "images are processed once on each worker, by the model's own processor": (
        "data.image_patch_size data.return_multi_modal_inputs *.limit_images *.vllm.*mm_p*processor_cache* "
        "*.vllm.mm_processor_cache_gb"
    ),
    "a model's own code is never run; rlhf check says whether it is needed": "*.trust_remote_code",
    "weights go to the engines after every step, and rollout.segments and rollout.lag bound the staleness": (
        "trainer.v1.*.num_warmup_batches trainer.v1.*.parameter_sync_step *.sampler.max_off_policy_* "
        "data.gen_batch_size"
    ),
    "all of a reply's tool calls run, in order": "*.multi_turn.max_parallel_calls",
    "episodes are trained on the ids that were sampled": "*.multi_turn.tokenization_sanity_check_mode",
    "it is always measured": f"*.calculate_log_probs *.calculate_entropy {OVERLONG}.log",
    "verl reads clip_ratio_low and clip_ratio_high in its place": f"{ACTOR}.clip_ratio",
    "verl 0.9.1 does not act on it": (
        f"data.truncation {ROLLOUT}.val_kwargs.do_sample {ACTOR}.grad_clip critic.grad_clip"
    ),
    "validation runs before the first step and after the last, and changes no weight": (
        "trainer.val_before_train data.val_batch_size data.validation_shuffle"
    ),
    "samples are written to the run folder; see rlhf report": (
        "trainer.log_val_generations trainer.rollout_data_dir trainer.validation_data_dir data.output_path"
    ),
    "a checkpoint holds all models": "trainer.max_critic_ckpt_to_keep *.checkpoint.*",
    "it only tunes verl's own machinery": (
        "data.dataloader_num_workers data.filter_overlong_prompts_workers data.return_raw_chat *.use_shm "
        "ray_kwargs.* *nccl_timeout *profiler.* trainer.use_v1 trainer.device hydra.* transfer_queue.* "
        "data.num_workers data.ignore_input_ids_mismatch"
    ),
}

# What there is no counterpart for, and the values at which a key asks for nothing of it.
_MISSING: dict[str, tuple[str, tuple[Any, ...]]] = {
    "*.val_kwargs.top_k": ("validation has no top-k sampling", (-1, 0)),
    "*.ignore_eos": ("a response ends at its stop token", (False,)),
    "data.video_key": ("there is no training on videos", (None,)),
    "*.mtp.enable_train": ("a multi-token head is kept and can speculate, but is not trained", (False,)),
    f"{MODEL}.exclude_modules": (
        "LoRA adapts the language model's layers, and no other",
        (None, ".*visual.*"),
    ),
    f"{MODEL}.modules_to_save": ("beside LoRA only the whole vision tower can be trained", (None,)),
    "*.moe_z_loss_coeff": ("routers have no z-loss", (0,)),
    "*.moe_aux_loss_coeff": ("set actor.balance_experts, whose loss has transformers' scale", (0,)),
    "*.moe_router_load_balancing_type": ("actor.balance_experts uses the family's own method", ("none",)),
    "*.moe_router_bias_update_rate": ("set actor.balance_experts", (0,)),
    "*.rollout_is_batch_normalize": ("importance weights are not normalised", (False,)),
    f"{DISTILL}.clip_ratio*": ("set algorithm.clip_low and algorithm.clip_high", (0.2,)),
    f"{DISTILL}.policy_loss_mode": ("set algorithm.loss", ("vanilla",)),
    "actor_rollout_ref.*.dtype": ("model.dtype is bfloat16 or float32, for all models", ("bfloat16",)),
    "*.lora_adapter_path": ("training cannot start from an adapter; merge it into model.path", (None,)),
    "*.lora_A_init_method": ("LoRA starts as in PEFT", ("kaiming",)),
    f"{ROLLOUT}.do_sample": ("training always samples", (True,)),
    f"{TURNS}.interaction_config_path": ("write the interaction as agent.env or agent.fn", (None,)),
    f"{TURNS}.tool_response_truncate_side": ("a long result loses its middle", ("middle",)),
    f"{TURNS}.use_inference_chat_template": ("each call's context is the template's own", (True,)),
    f"{ROLLOUT}.agent.agent_loop_config_path": ("write the loop as agent.fn", (None,)),
    f"{ROLLOUT}.pipeline_model_parallel_size": ("engines have only rollout.tp", (1,)),
    "critic.model.lora*rank": ("the critic trains all its weights", (0,)),
    f"{MODEL}.target_modules": ("LoRA adapts all of a layer's linear weights", ("all-linear",)),
    "*.shuffle": ("a step's updates take its prompts in order", (False,)),
    "trainer.val_only": ("use rlhf eval", (False,)),
    "trainer.default_hdfs_dir": ("run.dir must be a mounted folder", (None,)),
    "trainer.resume_from_path": ("verl's checkpoints cannot be read; export one for model.path", (None,)),
}

_OLDER_SPELLINGS = {
    r"^custom_reward_function\.": f"{FUNCTION}.",
    r"^reward_model\.enable$": "reward.reward_model.enable",
    r"^reward_model\.model\.path$": "reward.reward_model.model_path",
    r"^reward_model\.reward_manager$": "reward.reward_manager.name",
    r"^(reward_model\.)?sandbox_fusion\.": "reward.sandbox_fusion.",
    r"^reward_model\.reward_kwargs\.": "reward.reward_kwargs.",
    r"\.policy_loss\.tau_": ".tau_",
    r"\.optim\.warmup_style$": ".optim.lr_scheduler_type",
}

# The SFT trainer's keys, as those of the PPO trainer that mean the same. The patterns apply in turn.
SFT_SPELLINGS = {
    r"^(engine|model)$": r"\1.strategy",
    r"^model\.": f"{MODEL}.",
    r"^(optim|checkpoint)\.": rf"{ACTOR}.\1.",
    r"^engine\.ulysses_": f"{ACTOR}.ulysses_",
    r"^engine\.(\w+_parallel_size|sequence_parallel|dtype|override_\w+\.)": rf"{ACTOR}.megatron.\1",
    r"^engine\.": f"{ACTOR}.fsdp_config.",
    r"^data\.use_dynamic_bsz$": f"{ACTOR}.use_dynamic_bsz",
    r"^data\.max_token_len_per_gpu$": f"{ACTOR}.ppo_max_token_len_per_gpu",
    r"^trainer\.max_ckpt_to_keep$": "trainer.max_actor_ckpt_to_keep",
    r"^trainer\.seed$": "data.seed",
}
SFT_DEFAULTS = {
    "data.train_files": "~/data/gsm8k/train.parquet",
    "data.val_files": None,
    "data.train_batch_size": 256,
    "data.max_length": 1024,
    "data.messages_key": "messages",
    "data.truncation": "error",
    f"{ACTOR}.optim.lr": 1e-3,
    f"{ACTOR}.use_dynamic_bsz": True,
    "trainer.n_gpus_per_node": 1,
    "trainer.total_epochs": 4,
    "trainer.project_name": "gsm8k-sft",
    "trainer.experiment_name": "test",
}
AUTOMODEL_DEFAULTS = {
    f"{ACTOR}.optim.{key}": value
    for key, value in {"lr": 1e-5, "lr_scheduler_type": "cosine", "min_lr_ratio": 0.01}.items()
}


def current_spelling(key: str, sft: bool = False) -> str:
    for older, newer in ((SFT_SPELLINGS if sft else {}) | _OLDER_SPELLINGS).items():
        key = re.sub(older, newer, key)
    return key


def ours_for(key: str) -> str | None:
    if key in KNOWN:
        return KNOWN[key][0]
    inside = (ours + key.removeprefix(name) for name, ours in SECTIONS.items() if key.startswith(f"{name}."))
    return next(inside, None)


def why_not_needed(key: str) -> str | None:
    reasons = (why for why, each in _NOT_NEEDED.items() if any(fnmatchcase(key, one) for one in each.split()))
    return next(reasons, None)


def missing(key: str) -> tuple[str, tuple[Any, ...]] | None:
    return next((entry for pattern, entry in _MISSING.items() if fnmatchcase(key, pattern)), None)


def answer(key: str) -> str | None:
    """What to tell someone who gave one of our commands this key, if it is verl's."""
    theirs = current_spelling(key)
    # The patterns would also match many a mistyped key of ours.
    is_verls = theirs.startswith(("actor_rollout_ref.", "trainer.", "critic.", "data."))
    if is_verls and (reason := why_not_needed(theirs)) and theirs not in KNOWN:
        here = f"It is not needed here: {reason}"
    elif (ours := ours_for(theirs)) and ours != key:
        here = f"Here it is {ours}"
    elif theirs.startswith(("actor_rollout_ref.", "trainer.")):
        here = "It has no counterpart" + (f": {entry[0]}" if (entry := missing(theirs)) else "")
    else:
        return None
    return (
        f"{key} is a key of verl's. {here}. rlhf from-verl translates a whole command, with verl's defaults."
    )
