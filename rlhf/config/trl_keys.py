"""What the arguments of TRL 1.20's trainers are here."""

_OURS = {
    "model.path": "model_name_or_path",
    "model.dtype": "bf16 dtype torch_dtype",
    "model.lora.rank": "use_peft lora_r",
    "model.lora.alpha": "lora_alpha",
    "data.train": "dataset_name train_dataset",
    "data.val": "eval_dataset",
    "data.max_prompt_tokens": "max_prompt_length",
    "data.max_tokens": "max_length",
    "data.shuffle": "shuffle_dataset",
    "reward.fn": "reward_funcs",
    "reward.weights": "reward_weights",
    "reward.model": "reward_model_name_or_path",
    "teacher.path": "teacher_model_name_or_path",
    "algorithm.kl_coef, or dpo.beta": "beta",
    "algorithm.clip_low": "epsilon",
    "algorithm.clip_high": "epsilon_high",
    "algorithm.dual_clip": "delta",
    "algorithm.loss, with algorithm.average": "loss_type importance_sampling_level",
    "algorithm.advantage": "scale_rewards",
    "algorithm.mask_truncated": "mask_truncated_completions",
    "algorithm.sampler_cap": "vllm_importance_sampling_correction vllm_importance_sampling_clip_max",
    "batch.samples_per_prompt": "num_generations",
    "batch.prompts": "generation_batch_size",
    "batch.prompts_per_update": "steps_per_generation",
    "batch.prompts, with batch.micro_tokens": "per_device_train_batch_size gradient_accumulation_steps",
    "batch.passes": "num_iterations",
    "rollout.max_response_tokens": "max_completion_length max_new_tokens",
    "rollout.tp": "vllm_tensor_parallel_size",
    "rollout.workers, or nothing: vLLM always samples": "use_vllm vllm_mode",
    "rollout.engine.gpu_memory_utilization": "vllm_gpu_memory_utilization",
    "agent.env": "environment_factory",
    "agent.max_turns": "max_tool_calling_iterations",
    "val.samples_per_prompt": "num_generations_eval",
    "actor.lr": "learning_rate",
    "actor.schedule": "lr_scheduler_type",
    "actor.adam_eps": "adam_epsilon",
    "parallel.recompute": "gradient_checkpointing",
    "run.dir": "output_dir resume_from_checkpoint",
    "run.steps": "max_steps",
    "run.epochs": "num_train_epochs",
    "run.save_every": "save_steps",
    "run.keep": "save_total_limit",
    "run.eval_every": "eval_steps",
    "run.trackers": "report_to",
    "run.logged_samples": "log_completions",
}
TRL_KEYS = {theirs: ours for ours, names in _OURS.items() for theirs in names.split()}


def answer(key: str) -> str | None:
    """What to tell someone who gave this key, if its last word is TRL's."""
    word = key.rpartition(".")[2]
    return f"{key} is not a key. TRL's {word} is {TRL_KEYS[word]} here." if word in TRL_KEYS else None
