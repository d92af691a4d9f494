#!/usr/bin/env bash
# The three stages of RLHF on a CPU: SFT, then a reward model, then PPO.
#
#     examples/pipeline.sh [OUT [MODEL [STEPS [OVERRIDE ...]]]]
#
# The data is a toy: 20 model-written questions, each with a short answer and an evasion.
# The same command again resumes.
set -euo pipefail

out=${1:-runs/pipeline}
model=${2:-HuggingFaceTB/SmolLM2-135M-Instruct}
steps=${3:-4}
data=$(dirname "$0")/pipeline

# The inner quotes are for Hydra, to which a comma or a bracket in a path would be syntax.
common=("data.train='$data/train.jsonl'" "data.val='$data/val.jsonl'" data.as_chat=true
        batch.prompts=4 "run.steps=$steps" run.keep=1 "${@:4}")

rlhf sft "${common[@]}" "run.dir='$out/sft'" "model.path='$model'" data.completion_key=chosen

rlhf rm "${common[@]}" "run.dir='$out/rm'" "model.path='$out/sft/model'"

rlhf train "${common[@]}" "run.dir='$out/ppo'" "model.path='$out/sft/model'" \
    "reward.model='$out/rm/model'" "critic.path='$out/rm/model'" \
    batch.samples_per_prompt=2 rollout.max_response_tokens=12
