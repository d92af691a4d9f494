"""A replay buffer: each step also trains on a few earlier groups whose rewards differed.

rlhf train ... run.callbacks=examples/replay_buffer.py:ReplayBuffer user.capacity=256 user.replayed=8
"""

import random

import rlhf


class ReplayBuffer:
    def __init__(self, user):
        self.capacity, self.replayed = user.get("capacity", 256), user.get("replayed", 8)
        self.groups = []  # each is a batch of one prompt's responses

    def on_batch(self, step, prompts, batch):
        # Seeded by the step, so that a resumed run draws the same ones.
        old = random.Random(step.number).sample(self.groups, min(self.replayed, len(self.groups)))
        for index in range(len(prompts)):
            group = batch.select(batch.group == index)
            if group["raw_reward"].std() > 0:
                self.groups.append(group)
        self.groups = self.groups[-self.capacity :]
        step.metrics["replay/groups"] = len(old)
        return rlhf.Batch.concatenate([batch, *old])

    def state_dict(self):
        return self.groups

    def load_state_dict(self, state):
        self.groups = state
