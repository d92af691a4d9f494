model:
  path: model
  dtype: auto
  config: {}
  lora:
    rank: 0
    alpha: null
  soft_prompt:
    tokens: 0
    text: null
actor:
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_eps: 1.0e-05
  weight_decay: 0.0
  max_grad_norm: 1.0
  lr: 0.001
  warmup_steps: 0
  schedule: constant
  decay_steps: null
  min_lr: 0.0
parallel:
  tp: 1
  pp: 1
  vpp: 1
  cp: 1
  ep: 1
  sequence: true
  recompute: null
  offload: null
  bucket_mb: 256.0
cluster:
  workers: 1
  address: null
  device: auto
  gpu: null
  wait_s: 30.0
  stall_s: 240.0
  timeout_s: 7200.0
run:
  dir: run
  steps: 2
  epochs: null
  seed: 0
  save_every: 1
  save_minutes: 30.0
  keep: 4
  eval_every: 0
  export_every: 0
  keep_best: true
  logged_samples: 32
  samples_mb: 256.0
  callbacks: []
  allow_changes: []
  fork_from: null
  max_restarts: 3
  profile: null
  silence: []
  trackers: []
  project: rlhf
user: {}
data:
  train: prompts.jsonl
  val: prompts.jsonl
  weights: null
  prompt_key: prompt
  answer_key: null
  max_prompt_tokens: null
  overlong: drop
  prompt_template: null
  system_prompt: null
  as_chat: false
  chat_template_kwargs: {}
  shuffle: true
reward:
  fn: reward.py
  kwargs: {}
  sources: null
  judge:
    url: null
    model: null
    rubric: null
    scale:
    - 0.0
    - 10.0
    request: {}
  headers: {}
  include_prompt: false
  model: null
  model_label: null
  weights: null
  timeout_s: 60.0
  processes: 1
  concurrency: 64
  on_failure: null
  max_failed: 0.5
  clip: null
  length_penalty: 0.0
  length_buffer: 0.2
  truncated_score: null
  normalise: false
algorithm:
  advantage: grpo
  advantage_needs: []
  gamma: 1.0
  lam: 1.0
  whiten: false
  loss: ppo
  average: token
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  entropy_coef: 0.0
  sampler_cap: 2.0
  sampler_mask: null
  mask_truncated: false
  resample: 0
  kl_coef: 0.04
  kl_in: loss
  kl_estimator: k3
  kl_target: null
  teacher_coef: 1.0
  value_clip: 0.2
  critic_warmup: 0
batch:
  prompts: 4
  micro_tokens: null
  samples_per_prompt: 3
  prompts_per_update: null
  passes: 1
rollout:
  max_response_tokens: 6
  stop: []
  temperature: 1.0
  top_p: 1.0
  top_k: null
  segments: 1
  lag: 0
  workers: 0
  speculate: null
  draft_tokens: 3
  fp8: false
  replay_routes: false
  tp: 1
  engine: {}
agent:
  tools: null
  env: null
  fn: null
  format: null
  max_turns: 16
  max_turn_tokens: null
  max_reply_tokens: 2048
  timeout_s: 120.0
  concurrency: 256
  processes: null
val:
  samples_per_prompt: 1
  temperature: 0.0
  top_p: 1.0
  shown: 0
critic:
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
  lr: 1.0e-05
  warmup_steps: 0
  schedule: constant
  decay_steps: null
  min_lr: 0.0
  path: null
teacher:
  path: null
versions:
  rlhf: 0.1.0
  torch: 2.11.0
  megatron-core: 0.21.0
  vllm: 0.26.0
  ray: 2.61.0
  transformers: 5.17.0
  hydra-core: 1.3.8
