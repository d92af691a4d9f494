"""reasoning-gym's generated puzzles, with the package in a virtual environment of its own, here gym/.

gym/bin/python examples/integrations/reasoning_gym_tasks.py 1000 chain_sum spell_backward > puzzles.jsonl
rlhf train model.path=MODEL data.train=puzzles.jsonl reward.python=gym/bin/python \
    reward.fn=examples/integrations/reasoning_gym_tasks.py

The tasks in RUN_THE_ANSWER need reasoning_gym_sandboxed.py as their reward.
"""

import json
import sys

from reasoning_gym import create_dataset
from reasoning_gym.utils import SYSTEM_PROMPTS, extract_answer

# In reasoning-gym 0.1.25 their scorers give the answer to `eval`, directly or through SymPy's parser.
RUN_THE_ANSWER = {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion", "countdown", "puzzle24"}
RUN_THE_ANSWER |= {"intermediate_integration", "polynomial_multiplication", "simple_integration"}


def compute_score(data_source, solution_str, extra_info):
    if data_source in RUN_THE_ANSWER:
        raise ValueError(f"{data_source} runs the model's answer as code; use reasoning_gym_sandboxed.py")
    return score(data_source, solution_str, extra_info)


def score(task, response, extra_info):
    """1 for full marks, else 0. The default scorer gives partial credit to any text with the answer."""
    puzzles = create_dataset(task, seed=extra_info["seed"], size=1)
    if (puzzle := puzzles[0])["question"] != extra_info["question"]:
        raise ValueError(f"{task} now makes another puzzle from the seed {extra_info['seed']}")
    return float(puzzles.score_answer(extract_answer(response), puzzle) == 1)


def row(task, seed):
    question = create_dataset(task, seed=seed, size=1)[0]["question"]
    prompt = [{"role": "system", "content": SYSTEM_PROMPTS["simple"]}, {"role": "user", "content": question}]
    return {"prompt": prompt, "data_source": task, "extra_info": {"seed": seed, "question": question}}


if __name__ == "__main__":
    count, *tasks = sys.argv[1:]
    for seed in range(int(count)):
        print(json.dumps(row(tasks[seed % len(tasks)], seed)))
