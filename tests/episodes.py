"""Agents' episodes that are written by hand."""

import numpy as np

from rlhf.agents.tree import episode_of
from rlhf.data.prompts import Prompt
from rlhf.episode import Group, Turn
from rlhf.rollout.batching import batch_of
from workers.completion import Completion
from workers.spec import Sampling

PROMPT = Prompt([6], "w6")


def turn_of(context, sampled, **columns):
    blank = {
        "sampler_logprobs": np.zeros(len(sampled), np.float32),
        "versions": np.zeros(len(sampled), np.int32),
    }
    return Turn(np.array(context, np.int32), Completion(np.array(sampled, np.int32), blank | columns))


def group_of(*episodes):
    group = Group(PROMPT, Sampling(len(episodes), 4, ()), seed=0, step=1)
    group.episodes = list(episodes)
    return group


def batch_of_turns(*groups):
    """Each group is a list of episodes, and each episode a list of turns."""
    return batch_of([group_of(*(episode_of(PROMPT, turns) for turns in group)) for group in groups])
