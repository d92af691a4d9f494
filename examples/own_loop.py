"""A training loop of your own: REINFORCE with each prompt's mean reward as the baseline.

python examples/own_loop.py model.path=MODEL data.train=prompts.jsonl reward.fn=gsm8k run.steps=10
"""

import sys

import torch

import rlhf


def loss(outputs, batch):
    """Runs on the workers, for one micro-batch. They only add its results up, so it divides by itself."""
    total = -(outputs["logprobs"] * batch.spread(batch["weight"])).sum()
    return total, {"actor/loss": total}


def weights(batch, reward):
    """Each response's advantage over the number of tokens. One without a score (NaN) gets no weight."""
    prompts = range(len(batch.prompt_lengths))
    baseline = torch.stack([reward[batch.group == prompt].nanmean() for prompt in prompts])
    return (reward - baseline[batch.group]).nan_to_num() / len(batch.response_ids)


def main(overrides):
    # Dr. GRPO's preset has neither a critic nor a KL term, so the workers hold the actor alone.
    config = rlhf.load_config(["algorithm=dr_grpo", *overrides])
    with rlhf.Workers(config) as workers:
        for step in workers.steps():  # resumes, and logs, validates and saves as rlhf train does
            prompts = workers.prompts(step)
            batch = workers.generate(prompts, step)
            reward = workers.score(prompts, batch, step)
            batch = batch.with_per_response(weight=weights(batch, reward))
            workers.train("actor", batch, loss, lr=config.actor.lr)
            workers.log({"reward/spread": reward.nan_to_num().std()})


if __name__ == "__main__":
    main(sys.argv[1:])
