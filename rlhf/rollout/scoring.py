"""The rewards of episodes, which are graded as they end."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from rlhf.episode import Episode, Group, Score, episodes_of
from rlhf.rewards.contracts import Conversation
from rlhf.rewards.scores import Scores
from rlhf.rewards.scoring import Grading, Rewards
from workers.batch import Batch
from workers.launch import Deployment


class Scoring:
    def __init__(self, rewards: Rewards, workers: Deployment) -> None:
        self._grading, self._workers = Grading(rewards), workers

    def expect(self, groups: Sequence[Group]) -> None:
        for group in groups:
            self._grading.expect(group.prompt, list(map(id, group.episodes)), group.step)

    def begin(self, ended: Sequence[tuple[Group, Episode]]) -> None:
        """Start the reward functions on these episodes."""
        talks = {id(each): conversation_of(each) for _, each in ended if each.messages is not None}
        self._grading.add({id(each): each.response_ids for _, each in ended}, conversations=talks)

    def finish(self, groups: Sequence[Group]) -> Scores:
        """Wait for the rewards of these groups, and give each episode its `text` and its `score`."""
        episodes = episodes_of(groups)
        truncated = torch.tensor([each.truncated for each in episodes])
        scores = self._grading.finish(list(map(id, episodes)), truncated, partial(classify, self._workers))
        set_scores(episodes, scores)
        return scores


def classify(workers: Deployment, sequences: Batch) -> Tensor:
    """The reward model's logits, as (sequences, labels)."""
    outputs = workers.trainers.forward("reward", sequences).result()
    return outputs["logits"] if "logits" in outputs else outputs["scores"][:, None]


def conversation_of(x: Episode) -> Conversation:
    outcome = x.grade, x.is_final, x.tool_rewards, x.live_grades
    return Conversation(x.messages or [], x.prompt_messages, list(x.transcript), *outcome)


def set_scores(episodes: Sequence[Episode], scores: Scores) -> None:
    rewards, unshaped = scores.reward.tolist(), scores.unshaped.tolist()
    parts = {name: column.tolist() for name, column in scores.parts.items()}
    for at, episode in enumerate(episodes):
        own = {name: column[at] for name, column in parts.items()}
        episode.text, episode.score = (
            scores.texts[at],
            Score(rewards[at], unshaped[at], own, scores.failures[at]),
        )


def scores_of(episodes: Sequence[Episode]) -> Scores:
    scores = [each.score for each in episodes if each.score]
    names = dict.fromkeys(name for each in scores for name in each.parts)
    return Scores(
        torch.tensor([each.reward for each in scores]),
        torch.tensor([each.unshaped for each in scores]),
        [each.text for each in episodes],
        {name: torch.tensor([each.parts.get(name, math.nan) for each in scores]) for name in names},
        [each.failure for each in scores],
    )
