"""Scoring made-up episodes, and reading their scores as columns."""

import math

import numpy as np
import torch

from rlhf.config.schemas import Config
from rlhf.episode import Episode
from rlhf.rewards.scoring import groups_of


def config_of(tokens=4, **sections):
    return Config(model={"path": "m"}, data={}, rollout={"max_response_tokens": tokens}, **sections)


def episode(prompt, ids, **fields):
    return Episode(prompt, has_ended=True, ids=np.array(ids, np.int32), **fields)


class Scored:
    def __init__(self, rewards, episodes, step=1, classify=None):
        """The episodes of one `Prompt` object make a group."""
        self.groups = groups_of(episodes, [id(each.prompt) for each in episodes], step)
        rewards.score(self.groups, classify)
        scores = [each.score for each in episodes]
        self.texts, self.failures = [each.text for each in episodes], [each.failure for each in scores]
        self.reward = torch.tensor([each.reward for each in scores])
        self.unshaped = torch.tensor([each.unshaped for each in scores])
        names = {name: None for each in scores for name in each.parts}
        self.parts = {name: torch.tensor([x.parts.get(name, math.nan) for x in scores]) for name in names}
        self.failed = torch.tensor([each is not None for each in self.failures])
        self.outages = torch.tensor([bool(each and each.outage) for each in self.failures])
        self.first_error = next((each.text for each in self.failures if each), None)
