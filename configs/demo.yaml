# PPO teaches a small model to continue review openings cheerfully, judged by a sentiment classifier.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ${bundled:demo/openings.jsonl}
  val: ${bundled:demo/held_out.jsonl}
reward:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
batch:
  prompts: 16  # five steps are one epoch, so any epoch's mean reward is over the same prompts
  samples_per_prompt: 2
rollout:
  max_response_tokens: 16
actor:
  lr: 4.0e-5
critic:
  lr: 5.0e-5
val:
  shown: 6
run:
  steps: 20
  silence: [truncated]  # the responses are cut at 16 tokens on purpose
