# GRPO teaches a small model to write programs that pass hidden tests, which run in the sandbox.
defaults:
  - algorithm: grpo
  - _self_

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ${bundled:demo/programs.jsonl}
  val: ${bundled:demo/held_out_programs.jsonl}
  prompt_template: |
    Read a line and print it in capitals.
    ```python
    line = input()
    print(line.upper())
    ```

    {prompt}
    ```python
reward:
  fn: code
sandbox:
  timeout_s: 1
algorithm:
  kl_coef: 0
batch:
  prompts: 6
  samples_per_prompt: 8
rollout:
  max_response_tokens: 24
  temperature: 0.8
  stop: ["```"]
actor:
  lr: 2.0e-5
val:
  shown: 4
run:
  steps: 5
