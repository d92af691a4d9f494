# GRPO teaches a small vision model to tell which of three drawn shapes a question is about.
defaults:
  - algorithm: grpo
  - _self_

model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  image_processor:
    do_image_splitting: false  # one tile of 64 tokens, where the default makes 17
data:
  train: ${bundled:demo/shapes.jsonl}
  val: ${bundled:demo/held_out_shapes.jsonl}
  as_chat: true
  prompt_template: "{prompt} Answer with one word."
  max_prompt_tokens: 128
reward:
  fn: exact_match
  kwargs:
    ignore_case: true
algorithm:
  kl_coef: 0
batch:
  prompts: 12
  samples_per_prompt: 8
rollout:
  max_response_tokens: 4
actor:
  lr: 2.0e-5
val:
  shown: 4
run:
  steps: 12
