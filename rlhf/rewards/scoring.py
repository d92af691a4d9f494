"""The rewards of a run: functions that grade each sample as it ends, and a reward model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from torch import Tensor

from models.errors import RunStopped
from rlhf import console
from rlhf.config.agent import AgentSettings
from rlhf.config.reward import RewardSettings
from rlhf.data.prompts import Prompt, Prompts
from rlhf.rewards.calls import Calls
from rlhf.rewards.contracts import Conversation, Sample
from rlhf.rewards.functions import Functions, has_graders
from rlhf.rewards.model import Classify, RewardModel
from rlhf.rewards.samples import as_written, decode_samples
from rlhf.rewards.scores import Part, Scores, combine
from workers.batch import Batch


class Rewards:
    """Entering starts the functions' processes, and checks the functions against `prompts`.

    `steps` is the run's length, which TRL functions read as `trainer_state.max_steps`.
    With `in_process` the functions run in the caller's process, without time limits.
    If they are `absent`, as when a teacher does all the grading, every sample gets 0.
    """

    def __init__(
        self,
        settings: RewardSettings,
        prompts: Sequence[Prompts],
        tokenizer: Any,
        max_response_tokens: int,
        log: Path | None,
        *,
        steps: int = 0,
        in_process: bool = False,
        agent: AgentSettings | None = None,
        user: Mapping[str, Any] = {},
        absent: bool = False,
    ) -> None:
        self.settings, self.log, self.steps, self.absent = settings, log, steps, absent
        self.tokenizer, self.max_response_tokens = tokenizer, max_response_tokens
        self.functions: Functions | None = None
        self.model: RewardModel | None = None
        self._start_functions = lambda: Functions(
            settings, prompts, self.log, in_process, bool(agent and agent.env), dict(user)
        )
        # An agent or an environment may give the whole reward.
        self._needs_graders = not absent and (not (agent and (agent.fn or agent.env)) or has_graders(prompts))
        self._failure_shown = False

    def __enter__(self) -> Self:
        if self.settings.model:
            self.model = RewardModel(self.settings.model, self.settings.model_label)
        if self.settings.fn or (self._needs_graders and not self.settings.model):
            self.functions = self._start_functions()
        return self

    def __exit__(self, *exception: object) -> None:
        if self.functions:
            self.functions.pool.close()
        self.functions = self.model = None

    def trainer_state(self, step: int) -> SimpleNamespace:
        """What TRL's functions are told in this step. TRL counts the steps that are done."""
        return SimpleNamespace(global_step=max(step - 1, 0), max_steps=self.steps)

    def score(
        self,
        prompts: Sequence[Prompt],
        batch: Batch,
        step: int,
        classify: Classify | None,
        texts: Sequence[str] = (),
        conversations: Mapping[int, Conversation] = {},
    ) -> Scores:
        """The scores of a whole batch. `texts` are for responses that were written and not sampled."""
        grading, rows_by_prompt = Grading(self), defaultdict(list)
        for row, group in enumerate(batch.group.tolist()):
            rows_by_prompt[group].append(row)
        for group, rows in rows_by_prompt.items():
            grading.expect(prompts[group], rows, step)
        responses: dict[int, Any] = dict(enumerate(batch.split(batch.response_ids)))
        responses |= {row: np.array(each.ids) for row, each in conversations.items()}
        grading.add(responses, dict(enumerate(texts)), conversations)
        return grading.finish(range(len(batch)), batch["truncated"], classify)

    def check(self, scores: Scores, step: int) -> None:
        """Stop the run if too many samples failed. Otherwise show the run's first failure."""
        failed, samples, limit = int(scores.failed.sum()), len(scores.failed), self.settings.max_failed
        if failed > limit * samples:
            raise RunStopped(
                f"the reward failed for {failed} of {samples} samples in step {step}, more than "
                f"reward.max_failed={limit:g} allows. The first failure: {scores.first_error}"
            )
        if failed and not self._failure_shown:
            console.warn(f"the reward failed for {failed} samples. The first failure: {scores.first_error}")
            self._failure_shown = True

    def normalised(self, reward: Tensor) -> Tensor:
        """The rewards with mean 0 and deviation 1, if `reward.normalise` asks for that."""
        scored = reward[~reward.isnan()].double()
        if not self.settings.normalise or not len(scored):
            return reward
        deviation = scored.std() if len(scored) > 1 else 0
        return ((reward.double() - scored.mean()) / (deviation + 1e-6)).float()


class Grading:
    """The scoring of samples while they come in. Each has a number of its own."""

    def __init__(self, rewards: Rewards) -> None:
        self._rewards = rewards
        self._prompts: dict[int, Prompt] = {}
        self._groups: dict[int, int] = {}  # the number of the first sample of each one's group
        self._samples: dict[int, Sample] = {}
        self._calls = rewards.functions and Calls(rewards.functions)

    def expect(self, prompt: Prompt, numbers: Sequence[int], step: int) -> None:
        """These samples of one prompt are to come."""
        self._prompts |= dict.fromkeys(numbers, prompt)
        self._groups |= dict.fromkeys(numbers, numbers[0])
        if self._calls:
            self._calls.expect(numbers, self._rewards.trainer_state(step))

    def add(
        self,
        responses: Mapping[int, np.ndarray | Tensor],
        texts: Mapping[int, str] = {},
        conversations: Mapping[int, Conversation] = {},
    ) -> None:
        """Take some responses' ids by their numbers, and start the functions on them."""
        prompts = [self._prompts.pop(number) for number in responses]
        decoded = decode_samples(
            prompts, [ids.tolist() for ids in responses.values()], self._rewards.tokenizer
        )
        samples = dict(zip(responses, decoded, strict=True))
        samples |= {row: as_written(samples[row], text) for row, text in texts.items()}
        samples |= {row: replace(samples[row], conversation=each) for row, each in conversations.items()}
        self._samples |= samples
        if self._calls:
            self._calls.add(samples)

    def finish(self, numbers: Sequence[int], truncated: Tensor, classify: Classify | None) -> Scores:
        """Wait for the scores of these whole groups, and forget them.

        Without `classify`, as in a check, a reward model is left out.
        """
        rewards, settings = self._rewards, self._rewards.settings
        samples, groups = list(map(self._samples.pop, numbers)), list(map(self._groups.pop, numbers))
        of_model = []
        if rewards.model and classify:  # first, while the functions still run
            weight = settings.weights[-1] if settings.weights else 1.0
            of_model.append(Part("model", weight, rewards.model.grade(samples, groups, classify)))
        of_functions = self._calls.parts(numbers) if self._calls else []
        own = [sample.conversation and sample.conversation.grade for sample in samples]
        of_agent = [Part("agent", 1.0, [each or (None, {}) for each in own])] if any(own) else []
        blank = [Part("none", 1.0, [(0.0, {})] * len(samples))] if rewards.absent else []
        return combine(
            of_agent + of_functions + of_model + blank,
            samples,
            truncated,
            settings,
            rewards.max_response_tokens,
        )
