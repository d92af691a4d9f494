# GSM8K with a mixture of experts, for sixteen 80 GB GPUs. `rlhf plan` fits it.
#     rlhf train --config-dir examples --config-name qwen3_30b_a3b cluster.address=auto run.dir=/shared/runs/moe
defaults:
  - gsm8k_1gpu
  - _self_

model:
  path: Qwen/Qwen3-30B-A3B
cluster:
  workers: 16
parallel:
  tp: 2
  ep: 8
rollout:
  tp: 4
  max_response_tokens: 4096
  replay_routes: true
batch:
  prompts: 256
  prompts_per_update: 64
