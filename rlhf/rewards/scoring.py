"""The rewards of a run: functions that grade each episode as it ends, and a reward model."""

import gc
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

from torch import Tensor

from models.errors import RunStopped
from rlhf import console
from rlhf.config.schemas import Config
from rlhf.data.prompts import Prompts
from rlhf.episode import Episode, Group, episodes_of
from rlhf.grade import Grade
from rlhf.plugins.placement import Placement
from rlhf.rewards.calls import Call, results
from rlhf.rewards.context import Context, set_texts
from rlhf.rewards.functions import Function, has_graders, start_functions
from rlhf.rewards.model import Classify, RewardModel
from rlhf.rewards.scores import Part, set_scores
from rlhf.rewards.summary import failures_of
from workers.settings import ClusterSettings
from workers.spec import Sampling


class Rewards:
    """If they are `absent`, as when a teacher does all the grading, every episode gets 0."""

    def __init__(self, config: Config, data: Sequence[Prompts], tokenizer: Any, absent: bool = False) -> None:
        self.settings, self.tokenizer, self.absent = config.reward, tokenizer, absent
        self._config, self._data = config, data
        self.steps = 0  # the run's length, which some functions read
        self.functions: list[Function] = []
        self.model: RewardModel | None = None
        self._started: WeakKeyDictionary[Group, list[Call]] = WeakKeyDictionary()
        self._failure_shown = False

    @contextmanager
    def running(
        self, log: Path | None = None, cluster: ClusterSettings | None = None, debug: bool = False
    ) -> Iterator[Self]:
        """Start the functions' processes for this block, and check the functions against the data.

        Without a `cluster`, `reward.resources` places nothing.
        With `debug` the functions run on this terminal, one call at a time and without time limits.
        """
        settings, agent = self.settings, self._config.agent
        if settings.model:
            self.model = RewardModel(settings.model, settings.model_label)
        # An agent or an environment may give the whole reward.
        needs_graders = not self.absent and (not (agent.fn or agent.env) or has_graders(self._data))
        placement = Placement("reward", settings.python, debug=debug).on(cluster, settings.resources)
        with ExitStack() as stack:
            # A step's episodes would set off a full collection, which visits every object of the libraries.
            stack.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(*gc.get_threshold()[:2], 1000)
            if settings.fn or (needs_graders and not settings.model):
                self.functions = start_functions(self._config, self._data, log, placement, stack)
            yield self

    def begin(self, ended: Sequence[tuple[Group, Episode]]) -> None:
        """Give these episodes their `text`, and start the functions on them. Call it as soon as they end.

        A batched function gets the episodes of a group in one call, once none of them is unfinished.
        """
        set_texts(self.tokenizer, [episode for _, episode in ended])
        singles = [(group, [episode]) for group, episode in ended]
        wholes = [(group, group.episodes) for group in dict(ended) if not group.unfinished]
        for function in self.functions:
            for group, episodes in wholes if function.reward.batched else singles:
                if own := list(filter(function.applies, episodes)):
                    self._started.setdefault(group, []).append(Call(function, own, self._context(group.step)))

    def finish(self, groups: Sequence[Group], classify: Classify | None) -> None:
        """Wait for the functions, and give each episode of these groups its `score`.

        Without `classify`, as in a check, a reward model is left out.
        """
        settings, episodes = self.settings, episodes_of(groups)
        of_model = []
        if self.model and classify:  # first, while the functions still run
            weight = settings.weights[-1] if settings.weights else 1.0
            of_model.append(Part("model", weight, self.model.grade(groups, self.tokenizer, classify)))
        calls = [call for group in groups for call in self._started.pop(group, [])]
        found = results(calls, settings.retry_s)
        parts = [Part("agent", 1.0, {each: each.grade for each in episodes if each.grade})]
        for at, function in enumerate(self.functions):
            live = {each: each.live_grades[at] for each in episodes if at in each.live_grades}
            parts.append(Part(function.name, function.weight, found[function] | live))
            function.pool.begin_step()
        blank = [Part("none", 1.0, dict.fromkeys(episodes, Grade(0.0)))] if self.absent else []
        set_scores(episodes, parts + of_model + blank, settings, self._config.rollout.max_response_tokens)

    def score(self, groups: Sequence[Group], classify: Classify | None) -> None:
        """`begin` and `finish` in one, for groups that have ended."""
        self.begin([(group, episode) for group in groups for episode in group.episodes])
        self.finish(groups, classify)

    def check(self, episodes: Sequence[Episode], step: int) -> None:
        """Stop the run if too many episodes failed. Otherwise show the run's first failure."""
        failures, limit = failures_of(episodes), self.settings.max_failed
        if len(failures) > limit * len(episodes):
            raise RunStopped(
                f"the reward failed for {len(failures)} of {len(episodes)} samples in step {step}, more than "
                f"reward.max_failed={limit:g} allows. The first failure: {failures[0].text}"
            )
        if failures and not self._failure_shown:
            console.warn(
                f"the reward failed for {len(failures)} samples. The first failure: {failures[0].text}"
            )
            self._failure_shown = True

    def normalised(self, reward: Tensor) -> Tensor:
        """The rewards with mean 0 and deviation 1, if `reward.normalise` asks for that."""
        scored = reward[~reward.isnan()].double()
        if not self.settings.normalise or not len(scored):
            return reward
        deviation = scored.std() if len(scored) > 1 else 0
        return ((reward.double() - scored.mean()) / (deviation + 1e-6)).float()

    def _context(self, step: int) -> Context:
        has_environments = bool(self._config.agent.env)
        return Context(self.tokenizer, step, self.steps, self.settings.include_prompt, has_environments)


def groups_of(episodes: Sequence[Episode], keys: Iterable[Hashable], step: int = 0) -> list[Group]:
    """Groups of the episodes whose keys are equal, for episodes that no scheduler has drawn."""
    groups: dict[Hashable, Group] = {}
    for episode, key in zip(episodes, keys, strict=True):
        if key not in groups:
            groups[key] = Group(episode.prompt, Sampling(samples=0, max_tokens=0, stop_ids=()), 0, step)
        groups[key].episodes.append(episode)
    return list(groups.values())
