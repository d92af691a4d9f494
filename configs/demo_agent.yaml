# GRPO teaches a small model to look a name up with a tool, and to answer from the result.
defaults:
  - algorithm: grpo
  - _self_

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ${bundled:demo/visitors.jsonl}
  val: ${bundled:demo/held_out_visitors.jsonl}
  max_prompt_tokens: 128
agent:
  fn: ${bundled:demo/reception.py}
  max_turn_tokens: 12
algorithm:
  kl_coef: 0
batch:
  prompts: 4
  samples_per_prompt: 8
rollout:
  max_response_tokens: 64
actor:
  lr: 2.0e-5
val:
  shown: 4
run:
  steps: 8
