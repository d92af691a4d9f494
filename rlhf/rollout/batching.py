"""From groups of episodes to a `Batch`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from models.images import ImageSpans, identities, spans_within
from rlhf.agents.tree import shared_length
from rlhf.episode import Episode, Group, episodes_of
from workers.batch import Batch
from workers.completion import NO_IDS


def batch_of(groups: Sequence[Group], normalised: Callable[[Tensor], Tensor] = lambda x: x) -> Batch:
    """The groups' episodes in this order, with all their columns, and with their rewards if they are scored.

    Agents' episodes bring `after`, `mask` and `sampled`. The algorithm narrows `mask` to the tokens that
    count in the loss, and `sampled` stays.
    """
    episodes = episodes_of(groups)
    indices = [index for index, group in enumerate(groups) for _ in group.episodes]
    prompts = [shared_context(group.episodes) for group in groups]
    # What an agent's first context has beyond its group's comes at the start of its response.
    heads = [each.context[len(prompts[index]) :] for each, index in zip(episodes, indices, strict=True)]
    responses = [
        np.concatenate([head, x.ids]) if len(head) else x.ids for head, x in zip(heads, episodes, strict=True)
    ]
    batch = replace(Batch.of(prompts, responses, indices), episodes=tuple(episodes))
    if any(each.images for each in episodes):
        batch = _with_images(batch)
    for name in dict.fromkeys(name for each in episodes for name in each.columns):
        batch = _with_column(batch, name)
    if any(each.after is not None for each in episodes):
        batch = _with_trees(batch, [len(head) for head in heads])
    truncated = torch.tensor([each.truncated for each in episodes], dtype=torch.bool)
    return _with_rewards(batch.with_per_response(truncated=truncated), groups, normalised)


def shared_context(episodes: Sequence[Episode]) -> np.ndarray:
    """A group's prompt in the batch: what the first turns of its episodes have in common."""
    if not (begun := [each for each in episodes if len(each.context)]):
        return NO_IDS
    first, *others = begun
    others = [each for each in others if each.context is not first.context or each.images != first.images]
    if not others:
        return first.context
    own, *theirs = (
        identities(x.context, spans_within(x.images, 0, len(x.context))) for x in (first, *others)
    )
    return first.context[: min(shared_length(own, other) for other in theirs)]


def _with_images(batch: Batch) -> Batch:
    lengths, responses = batch.prompt_lengths.tolist(), []
    prompts: list[ImageSpans] = [()] * len(lengths)
    for episode, group in zip(batch.episodes, batch.group.tolist(), strict=True):
        prompts[group] = prompts[group] or spans_within(episode.images, 0, lengths[group])
        responses.append(spans_within(episode.images, lengths[group]))
    return batch.with_images(prompts, responses)


def _with_column(batch: Batch, name: str) -> Batch:
    """The batch with one of its episodes' columns, which is 0 where they have no entry.

    If it covers their contexts, a prompt's tokens get the entries of its first episode that has the column.
    """
    columns = [each.columns.get(name) for each in batch.episodes]
    like = next(each for each in columns if each is not None)

    def last(column: np.ndarray | None, length: int) -> np.ndarray:
        column = like[:0] if column is None else column
        if len(column) >= length:
            return column if len(column) == length else column[len(column) - length :]
        return np.concatenate([np.zeros_like(like, shape=(length - len(column), *like.shape[1:])), column])

    lengths = batch.response_lengths.tolist()
    batch = batch.with_per_token(**{name: _flat(list(map(last, columns, lengths)))})
    if all(
        own is None or len(own) <= len(each.ids) for own, each in zip(columns, batch.episodes, strict=True)
    ):
        return batch
    sizes = batch.prompt_lengths.tolist()
    of_prompts = [last(None, size) for size in sizes]
    for own, length, group in reversed([*zip(columns, lengths, batch.group.tolist(), strict=True)]):
        if own is not None:
            of_prompts[group] = last(own, sizes[group] + length)[: sizes[group]]
    return replace(batch, per_prompt_token=batch.per_prompt_token | {name: _flat(of_prompts)})


def _with_trees(batch: Batch, heads: Sequence[int]) -> Batch:
    """`heads` says how many tokens of its first context each response begins with."""
    masks, afters = [], []
    for episode, head in zip(batch.episodes, heads, strict=True):
        end = len(episode.context)
        masks += [np.zeros(head, bool), episode.mask]
        afters += [np.arange(end - head - 1, end - 1, dtype=np.int32), episode.after]
    return batch.with_per_token(mask=_flat(masks), sampled=_flat(masks), after=_flat(afters))


def _with_rewards(batch: Batch, groups: Sequence[Group], normalised: Callable[[Tensor], Tensor]) -> Batch:
    """`raw_reward` is `reward` before it is `normalised`, and `unshaped_reward` before any shaping too.

    Both include any `token_rewards`. `reward` does not: it is what is earned at the end.
    """
    scores = [each.score for each in batch.episodes]
    if not all(scores):
        return batch
    # A greedy response is the baseline of each of its group's samples, so it counts once for each.
    greedy = [group.greedy.episodes[0].score for group in groups if group.greedy for _ in group.episodes]
    rewards = normalised(torch.tensor([each.reward for each in scores + greedy if each])).tolist()
    columns = {
        "reward": rewards[: len(scores)],
        "raw_reward": [each.reward for each in scores],
        "unshaped_reward": [each.unshaped for each in scores],
    }
    if any(each.token_rewards is not None for each in scores):
        batch = batch.with_per_token(token_rewards=torch.zeros(len(batch.response_ids)))
        for row, (score, own) in enumerate(zip(scores, batch.split(batch["token_rewards"]), strict=True)):
            if score.token_rewards is not None:
                own.numpy()[len(own) - len(score.token_rewards) :] = score.token_rewards
                columns["reward"][row] -= float(score.token_rewards.sum())
    if greedy:
        columns["greedy_reward"] = rewards[len(scores) :]
    return batch.with_per_response(
        **{name: torch.tensor(x, dtype=torch.float32) for name, x in columns.items()}
    )


def _flat(parts: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts))
