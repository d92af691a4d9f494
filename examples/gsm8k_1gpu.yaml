# GRPO on GSM8K, for one 80 GB GPU.
#     rlhf train --config-dir examples --config-name gsm8k_1gpu run.dir=runs/gsm8k
defaults:
  - algorithm: grpo
  - _self_

model:
  path: meta-llama/Llama-3.2-1B-Instruct
data:
  train: hf:openai/gsm8k/main:train
  val: hf:openai/gsm8k/main:test
  prompt_key: question
  as_chat: true
  prompt_template: "{prompt}\nWork it out step by step, and end with #### and the number."
  max_prompt_tokens: 512
reward:
  fn: gsm8k
algorithm:
  kl_coef: 0.001
batch:
  prompts: 64
  samples_per_prompt: 8
rollout:
  max_response_tokens: 512
actor:
  lr: 1.0e-6
run:
  epochs: 2
  eval_every: 20
  keep_best: true
