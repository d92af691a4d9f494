# GRPO on GSM8K with a calculator, for one 80 GB GPU.
#     rlhf train --config-dir examples --config-name gsm8k_calculator run.dir=runs/calculator
defaults:
  - algorithm: grpo
  - _self_

model:
  path: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: hf:openai/gsm8k/main:train
  val: hf:openai/gsm8k/main:test
  prompt_key: question
  prompt_template: "{prompt}\nUse the calculator for the arithmetic, and end with #### and the number."
  max_prompt_tokens: 640  # with the tool's schema
agent:
  tools: examples/tools/calculator.py
  max_turns: 8
reward:
  fn: gsm8k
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
  epochs: 2
  eval_every: 20
  keep_best: true
