"""All that we use of vLLM 0.26 beyond its top level, which is the only part that it keeps stable.

`from workers.vllm_internals import FinishReason` imports that name from its home, and nothing else of vLLM.
After an upgrade, `tests/workers/test_vllm_internals.py` names whatever has moved.
"""

from typing import Any

# Each module of vLLM, with the names that we import from it.
HOMES = {
    "vllm.config": "LoadConfig set_current_vllm_config",
    "vllm.distributed.device_communicators": "custom_all_reduce",
    "vllm.entrypoints.openai.chat_completion.protocol": "ChatCompletionRequest",
    "vllm.forward_context": "get_forward_context",
    "vllm.model_executor.layers.attention": "Attention MLAAttention",
    "vllm.model_executor.layers.fused_moe.config": "FusedMoEConfig",
    "vllm.model_executor.layers.fused_moe.cpu_fused_moe": "select_experts",
    "vllm.model_executor.layers.fused_moe.layer": "MoERunner",
    "vllm.model_executor.layers.layernorm": "LayerNorm",
    "vllm.model_executor.layers.linear": (
        "MergedColumnParallelLinear ReplicatedLinear UnquantizedLinearMethod"
    ),
    "vllm.model_executor.layers.mamba.mamba_utils": "is_conv_state_dim_first",
    "vllm.model_executor.layers.quantization.kv_cache": "KVCacheScaleParameter",
    "vllm.model_executor.layers.rotary_embedding": "get_rope",
    "vllm.model_executor.model_loader": "DefaultModelLoader DummyModelLoader register_model_loader",
    "vllm.model_executor.model_loader.reload": "finalize_layerwise_reload initialize_layerwise_reload",
    "vllm.model_executor.models": "config deepseek_v2 kimi_linear qwen3_5 registry",
    "vllm.model_executor.models.interfaces": "SupportsMRoPE SupportsMultiModal",
    "vllm.model_executor.models.qwen3_vl": "Qwen3LLMForCausalLM",
    "vllm.model_executor.models.qwen3_vl_moe": "Qwen3MoeLLMForCausalLM",
    "vllm.model_executor.models.utils": "extract_layer_index",
    "vllm.model_executor.warmup": "kernel_warmup",
    "vllm.multimodal": "MULTIMODAL_REGISTRY",
    "vllm.multimodal.inputs": (
        "MultiModalBatchedField MultiModalFeatureSpec MultiModalFieldElem MultiModalKwargsItem "
        "PlaceholderRange"
    ),
    "vllm.multimodal.processing": "BaseProcessingInfo",
    "vllm.platforms": "current_platform",
    "vllm.platforms.cpu": "CpuPlatform",
    "vllm.sequence": "IntermediateTensors",
    "vllm.tool_parsers": "ToolParserManager",
    "vllm.transformers_utils.config": "_CONFIG_REGISTRY",
    "vllm.triton_utils": "triton",
    "vllm.utils": "flashinfer",
    "vllm.utils.torch_utils": "async_tensor_h2d",
    "vllm.v1.attention.backend": "MultipleOf",
    "vllm.v1.attention.backends": "cpu_attn",
    "vllm.v1.attention.backends.cpu_attn": "CPUAttentionBackend CPUAttentionMetadataBuilder",
    "vllm.v1.engine": "FinishReason",
    "vllm.v1.kv_cache_interface": "MambaSpec",
    "vllm.v1.request": "RequestStatus",
    "vllm.v1.sample": "rejection_sampler",
    "vllm.v1.sample.ops": "topk_topp_sampler",
    "vllm.v1.sample.ops.topk_topp_sampler": "apply_top_k_top_p",
    "vllm.v1.worker.cpu_worker": "CPUWorker",
    "vllm.v1.worker.gpu.sample.gumbel": "gumbel_sample",
    "vllm.v1.worker.gpu_worker": "Worker",
}

# What we reach through objects that vLLM hands us: each class, with the members that we use or replace.
MEMBERS = {
    "vllm.config.cache.CacheConfig": "block_size cache_dtype mamba_cache_mode user_specified_block_size",
    "vllm.config.compilation.CompilationConfig": "custom_ops static_forward_context",
    "vllm.config.load.LoadConfig": "model_loader_extra_config",
    "vllm.config.model.ModelConfig": "hf_config is_hybrid is_mm_prefix_lm quantization runner",
    "vllm.config.parallel.ParallelConfig": "worker_cls",
    "vllm.config.scheduler.SchedulerConfig": (
        "long_prefill_token_threshold max_num_batched_tokens max_num_seqs"
    ),
    "vllm.config.vllm.VllmConfig": (
        "cache_config compilation_config model_config parallel_config scheduler_config speculative_config"
    ),
    "vllm.entrypoints.llm.LLM": "llm_engine",
    "vllm.entrypoints.openai.engine.protocol.ExtractedToolCallInformation": "content tool_calls",
    "vllm.forward_context.ForwardContext": "attn_metadata no_compile_layers",
    "vllm.model_executor.layers.activation.XIELU": "",
    "vllm.model_executor.layers.attention.Attention": "get_attn_backend impl kv_cache layer_name",
    "vllm.model_executor.layers.attention.MLAAttention": "process_weights_after_loading",
    "vllm.model_executor.layers.fused_moe.layer.MoERunner": "routed_experts router",
    "vllm.model_executor.layers.fused_moe.routed_experts.RoutedExperts": (
        "activation apply_router_weight_on_input custom_routing_function e_score_correction_bias expert_map "
        "forward_monolithic num_expert_group renormalize routed_scaling_factor scoring_func top_k topk_group "
        "use_grouped_topk"
    ),
    "vllm.model_executor.layers.fused_moe.router.base_router.BaseRouter": "capture_fn",
    "vllm.model_executor.layers.layernorm.RMSNorm": "variance_epsilon",
    "vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn.KimiGatedDeltaNetAttention": (
        "A_log _forward dt_bias head_dim layer_norm_epsilon local_num_heads o_norm prefix"
    ),
    "vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn.OlmoHybridGatedDeltaNetAttention": (
        "_forward_core _full_forward allow_neg_eigval conv1d"
    ),
    "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn.QwenGatedDeltaNetAttention": (
        "A_log conv1d dt_bias head_k_dim key_dim num_k_heads prefix tp_size"
    ),
    "vllm.model_executor.layers.mamba.mamba_mixer.MambaMixer": (
        "A D _ssm_transform cache_config conv1d dt_proj in_proj out_proj"
    ),
    "vllm.model_executor.layers.mamba.mamba_mixer2.MambaMixer2": (
        "A D cache_config conv1d conv_ssm_forward dt_bias head_dim split_hidden_states_B_C_fn ssm_state_size "
        "tped_conv_size tped_dt_size tped_intermediate_size"
    ),
    "vllm.model_executor.layers.mla.MLAModules": "kv_a_layernorm kv_a_proj_with_mqa kv_b_proj o_proj q_proj",
    "vllm.model_executor.layers.rotary_embedding.mrope.MRotaryEmbedding": (
        "_compute_cos_sin_cache cache_max_position_num max_position_embeddings mrope_section scaling_factor"
    ),
    "vllm.model_executor.model_loader.default_loader.DefaultModelLoader": "get_all_weights",
    "vllm.model_executor.models.AXK1.AXK1DecoderLayer": "is_layer_sparse post_mlp_layernorm",
    "vllm.model_executor.models.bloom.BloomMLP": "gelu_impl",
    "vllm.model_executor.models.deepseek_v2.DeepSeekV2FusedQkvAProjLinear": "_use_min_latency_gemm",
    "vllm.model_executor.models.deepseek_v2.DeepseekV2Attention": (
        "kv_a_layernorm kv_a_proj_with_mqa kv_b_proj kv_lora_rank num_local_heads o_proj q_a_layernorm "
        "q_a_proj q_b_proj qk_nope_head_dim qk_rope_head_dim scaling"
    ),
    "vllm.model_executor.models.gemma3n.Gemma3nAttention": "is_kv_shared k_norm",
    "vllm.model_executor.models.gemma3n.Gemma3nSelfDecoder": "get_per_layer_input_embeddings",
    "vllm.model_executor.models.kimi_linear": "MultiHeadLatentAttentionWrapper",
    "vllm.model_executor.models.kimi_linear.KimiMoE": "gate",
    "vllm.model_executor.models.laguna.LagunaMoE": "experts",
    "vllm.model_executor.models.llama4.Llama4Attention": "attn_temperature_tuning",
    "vllm.model_executor.models.llama4.Llama4ForCausalLM": "",
    "vllm.model_executor.models.transformers.base.Base": "_decorate_for_torch_compile attention_instances",
    "vllm.multimodal.inputs.MultiModalFeatureSpec": "mm_position",
    "vllm.tool_parsers.abstract_tool_parser.ToolParser": "extract_tool_calls",
    "vllm.v1.attention.backend.CommonAttentionMetadata": "mm_req_doc_ranges",
    "vllm.v1.attention.backends.cpu_attn.CPUAttentionMetadata": (
        "block_table num_actual_tokens query_start_loc scheduler_metadata slot_mapping"
    ),
    "vllm.v1.attention.backends.gdn_attn.GDNAttentionMetadata": (
        "has_initial_state non_spec_query_start_loc non_spec_state_indices_tensor"
    ),
    "vllm.v1.attention.backends.mamba_attn.BaseMambaAttentionMetadata": (
        "has_initial_states_p num_decodes num_prefills query_start_loc_p state_indices_tensor_d "
        "state_indices_tensor_p"
    ),
    "vllm.v1.core.kv_cache_manager.KVCacheBlocks": "get_block_ids",
    "vllm.v1.core.kv_cache_manager.KVCacheManager": "allocate_slots empty_kv_cache_blocks",
    "vllm.v1.core.sched.scheduler.Scheduler": (
        "_try_schedule_encoder_inputs has_requests kv_cache_config kv_cache_manager max_num_scheduled_tokens "
        "scheduler_config vllm_config"
    ),
    "vllm.v1.engine.EngineCoreOutput": "finish_reason new_logprobs new_token_ids request_id routed_experts",
    "vllm.v1.engine.EngineCoreOutputs": "outputs",
    "vllm.v1.engine.EngineCoreRequest": "external_req_id mm_features sampling_params",
    "vllm.v1.engine.core.EngineCore": "batch_queue scheduler",
    "vllm.v1.engine.core_client.InprocClient": "abort_requests add_request engine_core get_output",
    "vllm.v1.engine.input_processor.InputProcessor": "process_inputs",
    "vllm.v1.engine.llm_engine.LLMEngine": "engine_core input_processor vllm_config",
    "vllm.v1.kv_cache_interface.KVCacheConfig": "has_mamba_layers kv_cache_groups num_blocks",
    "vllm.v1.kv_cache_interface.KVCacheGroupSpec": "kv_cache_spec layer_names",
    "vllm.v1.request.Request": "mm_features num_computed_tokens status",
    "vllm.v1.sample.metadata.SamplingMetadata": "all_greedy generators temperature",
    "vllm.v1.sample.ops.topk_topp_sampler.TopKTopPSampler": "forward forward_native",
    "vllm.v1.sample.sampler.Sampler": "topk_topp_sampler",
    "vllm.v1.spec_decode.llm_base_proposer.SpecDecodeBaseProposer": "draft_attn_groups",
    "vllm.v1.worker.cpu_model_runner.CPUModelRunner": "warming_up_model",
    "vllm.v1.worker.gpu.model_runner.GPUModelRunner": "attn_groups kv_caches max_num_reqs",
    "vllm.v1.worker.gpu_input_batch.InputBatch": "generators num_reqs sampling_metadata",
    "vllm.v1.worker.gpu_model_runner.GPUModelRunner": (
        "attn_groups discard_request_mask drafter input_batch kv_caches max_num_reqs sampler seq_lens"
    ),
    "vllm.v1.worker.gpu_worker.Worker": "get_draft_model get_model model_runner use_v2_model_runner",
    "vllm.v1.worker.utils.AttentionGroup": "metadata_builders",
}

_HOME_OF = {name: home for home, names in HOMES.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(name)
    return getattr(__import__(_HOME_OF[name], fromlist=[name]), name)
