"""From prompts to scored groups, for training, validation and `rlhf eval` alike."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from models.errors import UserError
from rlhf import console
from rlhf.agents.episodes import Task
from rlhf.algorithms.algorithm import informative
from rlhf.data.prompts import Prompt
from rlhf.rewards.contracts import Conversation
from rlhf.rewards.scores import Scores
from rlhf.rewards.summary import reward_metrics, validation_metrics
from rlhf.rollout.environment import Environment
from rlhf.rollout.episode import Episode, agent_metrics, batch_of
from rlhf.runs.samples import sample_rows
from rlhf.runs.step import Step
from rlhf.signals import stop_if_asked
from workers.batch import Batch
from workers.launch import Deployment
from workers.rollout.group import sample_numbers
from workers.spec import Request, Sampling

type Timer = Callable[[str], AbstractContextManager]


@dataclass(frozen=True)
class Round:
    """Samples of some prompts. They depend on the run's seed, the occasion and each prompt's place alone."""

    prompts: Sequence[Prompt]
    sampling: Sampling
    occasion: tuple[object, ...] = ()

    @property
    def groups(self) -> list[int]:
        """Each sample's prompt."""
        return [group for group in range(len(self.prompts)) for _ in range(self.sampling.samples)]


class Scored(NamedTuple):
    batch: Batch
    scores: Scores
    agent_metrics: dict[str, float]


class RolloutStream:
    def __init__(self, environment: Environment, workers: Deployment) -> None:
        self._environment, self._config, self._workers = environment, environment.config, workers
        self._rewards = environment.rewards
        # Of the agent's latest episodes, by the batch's column `episode`.
        self._conversations: dict[int, Conversation] = {}

    def take(self, step: Step) -> tuple[list[Prompt], Batch]:
        """The step's prompts, and their samples with `reward`, `raw_reward` and what the algorithm needs.

        Under dynamic sampling, further rounds replace the groups whose rewards are all equal.
        """
        wanted, retries = self._config.batch.prompts, self._config.algorithm.resample
        self._conversations.clear()
        kept: list[Prompt] = []
        batches = []
        for attempt in range(1 + retries):
            prompts, batch = self._next_groups(step, attempt)
            if retries:
                chosen = informative(batch).nonzero()[: wanted - len(kept), 0]
                prompts = [prompts[index] for index in chosen]
                batch = batch.select(torch.isin(batch.group, chosen).nonzero()[:, 0])
                step.metrics["rollout/rounds"] = attempt + 1
            kept += prompts
            batches.append(batch)
            if len(kept) == wanted:
                break
        else:
            console.warn(
                f"after algorithm.resample={retries} further rounds only {len(kept)} of {wanted} prompts "
                "have rewards that differ; the step trains on those"
            )
        return kept, self._normalised(Batch.concatenate(batches))

    def evaluate(self, prompts: Sequence[Prompt], step: int) -> tuple[Batch, Scores, dict[str, float]]:
        """Sample and score these prompts as `val.*` says. Also returns the `val/` metrics."""
        sampling = self._environment.val_sampling
        ((batch, scores, of_agent),) = self._play([Round(prompts, sampling, ("validation", step))], step)
        if scores.first_error:
            failed = int(scores.failed.sum())
            console.warn(f"{failed} validation samples failed. The first: {scores.first_error}")
        for group, prompt in enumerate(prompts[: self._config.val.shown]):
            row = group * sampling.samples
            console.say(
                f"  {scores.reward[row]:6.2f}  {prompt.text[-200:]!r} -> {scores.texts[row]!r}", "dim"
            )
        of_agent = {f"val/{name}": value for name, value in of_agent.items()}
        return batch, scores, validation_metrics(prompts, batch.group, scores) | of_agent

    def validate(self, step: int) -> dict[str, float]:
        return self.evaluate(list(self._environment.val_prompts or ()), step)[2]

    def generate(self, round_: Round, step: int) -> Batch:
        """The round's samples, unscored."""
        self._workers.weights.deliver().result()
        self._conversations.clear()
        ended = self._episodes([round_], step)
        return self._batch_of(round_, {row: episode for (some,) in ended for row, episode in some.items()})

    def conversations(self, batch: Batch) -> dict[int, Conversation]:
        """By row, if the batch holds an agent's latest episodes."""
        numbers = batch["episode"].tolist() if "episode" in batch else []
        if not self._conversations.keys() >= set(numbers):
            raise UserError("an agent's batch can only be scored before the next one is generated")
        return {row: self._conversations[number] for row, number in enumerate(numbers)}

    def rows(self, prompts: Sequence[Prompt], batch: Batch, count: int) -> list[dict[str, Any]]:
        """The batch's first samples, as the run folder keeps them."""
        return sample_rows(
            prompts, batch, self._environment.policy.tokenizer, count, self.conversations(batch)
        )

    def classify(self, sequences: Batch) -> Tensor:
        """The reward model's logits, as (sequences, labels)."""
        outputs = self._workers.trainers.forward("reward", sequences).result()
        return outputs["logits"] if "logits" in outputs else outputs["scores"][:, None]

    def _next_groups(self, step: Step, attempt: int) -> tuple[list[Prompt], Batch]:
        """The next `batch.prompts` prompts of the data, sampled and scored."""
        size, sampling = self._config.batch.prompts, self._environment.sampling
        prompts = self._environment.prompts.take(step.advance(size), size, self._config.run.seed)
        rounds = [Round(prompts, sampling, (step.number, attempt))]
        if self._config.algorithm.needs_greedy:
            rounds.append(Round(prompts, replace(sampling, samples=1, temperature=0)))
        played = self._play(rounds, step.number, step.timed)
        for each in played:
            self._rewards.check(each.scores, step.number)

        (batch, scores, of_agent), *greedy = played
        batch = batch.with_per_response(reward=scores.reward, unshaped_reward=scores.unshaped)
        for baseline in greedy:
            batch = batch.with_per_response(greedy_reward=baseline.scores.reward[batch.group])
        step.tokens += int(batch.prompt_lengths[batch.group].sum()) + len(batch.response_ids)
        if attempt == 0:  # a fair sample of the data, unlike what dynamic sampling keeps
            step.metrics |= reward_metrics(scores) | {"reward/failed": 0} | self._response_metrics(batch)
            step.metrics |= of_agent
        step.metrics["reward/failed"] += sum(int(each.scores.failed.sum()) for each in played)
        return prompts, batch

    def _play(self, rounds: Sequence[Round], step: int, timed: Timer = nullcontext) -> list[Scored]:
        """Each round's samples and their scores. Reward functions get a sample as soon as it has ended."""
        with timed("sync"):
            self._workers.weights.deliver().result()
        gradings = [self._rewards.begin(each.prompts, each.groups, step) for each in rounds]
        episodes: list[dict[int, Episode]] = [{} for _ in rounds]
        with timed("generate"):
            for ended_by_round in self._episodes(rounds, step):
                for ended, finished, grading in zip(ended_by_round, episodes, gradings, strict=True):
                    finished |= ended
                    talks = {row: each.played.conversation for row, each in ended.items() if each.played}
                    grading.add({row: episode.ids for row, episode in ended.items()}, conversations=talks)
            batches = list(map(self._batch_of, rounds, episodes))
        with timed("reward"):  # a reward model runs only now, since it needs the engine's device
            return [
                Scored(
                    batch,
                    grading.finish(batch["truncated"], self.classify),
                    agent_metrics([*finished.values()], batch),
                )
                for batch, grading, finished in zip(batches, gradings, episodes, strict=True)
            ]

    def _batch_of(self, round_: Round, by_row: dict[int, Episode]) -> Batch:
        episodes = [by_row[row] for row in range(len(by_row))]
        batch = batch_of(round_.prompts, episodes)
        talks = {next(sample_numbers): each.played.conversation for each in episodes if each.played}
        self._conversations |= talks
        return batch.with_per_response(episode=torch.tensor([*talks])) if talks else batch

    def _episodes(self, rounds: Sequence[Round], step: int) -> Iterator[list[dict[int, Episode]]]:
        """Whenever some samples have ended: for each round, those of it by their rows."""
        self._workers.engines.forget()  # what an interrupted call has left
        return self._agents_episodes(rounds, step) if self._environment.agents else self._responses(rounds)

    def _agents_episodes(self, rounds: Sequence[Round], step: int) -> Iterator[list[dict[int, Episode]]]:
        assert self._environment.agents
        state = SimpleNamespace(global_step=max(step - 1, 0), max_steps=self._rewards.steps)
        tasks, places = [], []
        for index, each in enumerate(rounds):
            for row, group in enumerate(each.groups):
                seed = _seed(self._config.run.seed, *each.occasion, group)
                # ReMax's greedy round has no occasion, and must meet the tasks of the round before it.
                shared = _seed(self._config.run.seed, *rounds[0].occasion, group)
                task = Task(next(sample_numbers), each.prompts[group], seed + row, shared, state)
                tasks.append((task, each.sampling))
                places.append((index, row, group))
        for played in self._environment.agents.play(tasks, self._workers.engines):
            ended: list[dict[int, Episode]] = [{} for _ in rounds]
            for place, outcome in played.items():
                index, row, group = places[place]
                ended[index][row] = Episode.of_agent(group, outcome, self._workers.weights.version)
            yield ended

    def _responses(self, rounds: Sequence[Round]) -> Iterator[list[dict[int, Episode]]]:
        requests = []
        places: dict[int, tuple[int, int]] = {}  # by a sample's number: its round and its row there
        for index, each in enumerate(rounds):
            for group, prompt in enumerate(each.prompts):
                numbers = [next(sample_numbers) for _ in range(each.sampling.samples)]
                seed = _seed(self._config.run.seed, *each.occasion, group)
                requests.append(Request(numbers[0], prompt.ids, seed, each.sampling))
                places |= {number: (index, group * len(numbers) + at) for at, number in enumerate(numbers)}
        engines = self._workers.engines
        engines.submit(requests)
        while engines.busy:
            stop_if_asked()
            completions = engines.advance()
            ended: list[dict[int, Episode]] = [{} for _ in rounds]
            for number, ids, logprobs, truncated in completions:
                if number in places:
                    index, row = places[number]
                    group = row // rounds[index].sampling.samples
                    ended[index][row] = Episode(group, ids, logprobs, truncated, completions.version)
            yield ended

    def _response_metrics(self, batch: Batch) -> dict[str, float]:
        if self._environment.sampling.samples > 1:
            equal_groups = 1 - informative(batch).float().mean().item()
        else:  # lone samples are only compared across the step
            rewards = batch["unshaped_reward"]
            equal_groups = float(len(rewards[rewards.isfinite()].unique()) < 2)
        sampled = int(batch["mask"].sum()) if "mask" in batch else len(batch.response_ids)
        return {
            "response/mean_tokens": sampled / len(batch),
            "response/truncated": batch["truncated"].float().mean().item(),
            "reward/equal_groups": equal_groups,
        }

    def _normalised(self, batch: Batch) -> Batch:
        """The batch with `reward.normalise` applied, and the rewards from before that as `raw_reward`."""
        batch = batch.with_per_response(raw_reward=batch["reward"])
        if "greedy_reward" not in batch:
            return batch.with_per_response(reward=self._rewards.normalised(batch["reward"]))
        # Greedy rewards are a baseline for the others, so they are normalised along with them.
        both = self._rewards.normalised(torch.cat([batch["reward"], batch["greedy_reward"]]))
        return batch.with_per_response(reward=both[: len(batch)], greedy_reward=both[len(batch) :])


def _seed(*parts: object) -> int:
    """62 bits, which leaves room to add a sample's number."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 2
