# GRPO on Geometry3K, whose problems have a diagram each, for one 80 GB GPU. The vision tower is frozen.
#     rlhf train --config-dir examples --config-name geometry3k_1gpu run.dir=runs/geometry3k
defaults:
  - algorithm: grpo
  - _self_

model:
  path: Qwen/Qwen2.5-VL-3B-Instruct
  image_processor:
    max_pixels: 602112  # 768 tokens of 28 x 28 pixels
data:
  train: hf:hiyouga/geometry3k:train
  val: hf:hiyouga/geometry3k:validation
  prompt_key: problem
  as_chat: true
  prompt_template: "{prompt}\nWork it out step by step, and put the final answer in \\boxed{}."
  max_prompt_tokens: 1024
reward:
  fn: math
algorithm:
  kl_coef: 0.01
batch:
  prompts: 64
  samples_per_prompt: 8
rollout:
  max_response_tokens: 1024
actor:
  lr: 1.0e-6
run:
  epochs: 5
  eval_every: 20
  keep_best: true
