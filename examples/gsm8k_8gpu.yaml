# The same task with an 8B model, for eight 80 GB GPUs.
#     rlhf train --config-dir examples --config-name gsm8k_8gpu run.dir=/shared/runs/gsm8k
defaults:
  - gsm8k_1gpu
  - _self_

model:
  path: meta-llama/Llama-3.1-8B-Instruct
cluster:
  workers: 8
parallel:
  tp: 2
batch:
  prompts: 256
  prompts_per_update: 64
run:
  epochs: 8
