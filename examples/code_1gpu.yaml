# GRPO on competition problems in verl's format, for one 80 GB GPU.
# Each row's data_source picks its grader: `code`, which runs in the sandbox, or `math`.
#     rlhf train --config-dir examples --config-name code_1gpu run.dir=runs/code
defaults:
  - algorithm: grpo
  - _self_

model:
  path: Qwen/Qwen2.5-Coder-1.5B-Instruct
data:
  train: hf:PRIME-RL/Eurus-2-RL-Data:train
  val: hf:PRIME-RL/Eurus-2-RL-Data:validation
  max_prompt_tokens: 1024
  overlong: drop
reward:
  kwargs:
    partial: true  # a small model seldom passes every case
    max_cases: 10
sandbox:
  timeout_s: 4
algorithm:
  kl_coef: 0.001
batch:
  prompts: 64
  samples_per_prompt: 8
rollout:
  max_response_tokens: 1024
actor:
  lr: 1.0e-6
run:
  steps: 400
  eval_every: 50
  keep_best: true
