"""Users' scripts: `python own_loops.py FUNCTION OVERRIDES`. Each runs in a folder of its own."""

import json
import sys
from pathlib import Path

import pytest
import torch

import rlhf

LR = 1e-3
FIRST = rlhf.Batch.of([[7, 8], [9]], [[10, 11, 12], [13], [14, 15]], [0, 0, 1])
SECOND = rlhf.Batch.of([[20, 21, 22]], [[23, 24]], [0])


def likelihood(outputs, batch):
    return (loss := -outputs["logprobs"].sum() / 6), {"loss": loss}


def entropy(outputs, batch):
    return (loss := 0.3 * outputs["entropy"].sum()), {"loss": loss}


def accumulate(overrides):
    with rlhf.Workers(rlhf.load_config(overrides)) as workers:
        with pytest.raises(rlhf.UserError, match="forward_backward"):
            workers.optim_step("actor", LR)
        with pytest.raises(rlhf.UserError, match="steps"):
            workers.rollout()
        with pytest.raises(rlhf.UserError, match=r"step 2 .* actor"):
            for step in workers.steps():
                if step == 2:
                    workers.forward_backward("actor", SECOND, entropy)
                    continue
                workers.forward_backward("actor", SECOND, likelihood)  # which the error drops
                with pytest.raises(rlhf.RunError, match="ZeroDivisionError"):
                    workers.forward_backward("actor", FIRST, lambda *_: 1 / 0)
                parts = [workers.forward_backward("actor", FIRST, likelihood)]
                workers.generate(workers.prompts(step), step)
                parts.append(workers.forward_backward("actor", SECOND, entropy))
                workers.forward("reference", FIRST)
                workers.save("actor", "between")
                update = workers.optim_step("actor", LR)
        Path("seen.json").write_text(json.dumps([parts, update.metrics, update.grad_norm]))


def policy_gradient(outputs, batch):
    return -(outputs["logprobs"] * batch.spread(batch["weight"])).sum(), {}


def dr_grpo(overrides):
    config = rlhf.load_config(overrides)
    with rlhf.Workers(config) as workers:
        for step in workers.steps():
            batch = workers.rollout()
            reward, group = batch["reward"], batch.group
            mean = (torch.bincount(group, reward) / torch.bincount(group))[group]
            weight = (reward - mean) / (len(batch) * config.rollout.max_response_tokens)
            workers.train(
                "actor", batch.with_per_response(weight=weight), policy_gradient, config.actor.rate(step)
            )
            with pytest.raises(rlhf.UserError, match=r"rollout\.lag"):
                workers.generate(workers.prompts(step), step)


class Counting:
    def on_step_end(self, step):
        step.metrics["counted"] = step.number


def dpo(overrides):
    rows = [{"prompt": f"w{6 + row}", "chosen": " w20 w22", "rejected": f" w{23 + row}"} for row in range(4)]
    rlhf.dpo(rlhf.load_config(overrides, command="dpo"), data=rows, val=rows[:2], callbacks=[Counting()])


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2:])
