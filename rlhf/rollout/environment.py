"""The policy, the prompts and the rewards of an RL run: one response to a prompt, and then its reward."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from models.errors import UserError
from rlhf.config.schemas import Config
from rlhf.data.prompts import load_prompts
from rlhf.rewards.scoring import Rewards
from rlhf.roles.policy import Policy
from rlhf.roles.selection import roles_for, worker_spec
from rlhf.runs.checkpoints import start_time
from workers.spec import Sampling


class Environment:
    """Building one starts no process and loads no weights."""

    def __init__(self, config: Config, weights: bool = True, training: bool = True) -> None:
        """Without `weights` none need exist. Without `training` the prompts are `data.val`."""
        self.config = config
        self.policy = policy = Policy.open(config.model, weights, config.run.seed, start_time(config.run.dir))
        limit, context = config.rollout.max_response_tokens, policy.context
        if limit >= context:
            raise UserError(f"rollout.max_response_tokens is {limit}, but the model's context is {context}")
        read = partial(
            load_prompts, config.data, tokenizer=policy.tokenizer, room=context - limit, now=policy.started
        )
        self.prompts = read("train" if training else "val")
        self.val_prompts = read("val") if training and config.data.val else None
        data_sets = [each for each in (self.prompts, self.val_prompts) if each]

        batch, val, stop_ids = config.batch, config.val, policy.stop_ids
        self.sampling = Sampling(batch.samples_per_prompt, limit, stop_ids, config.rollout.temperature)
        self.val_sampling = Sampling(val.samples_per_prompt, limit, stop_ids, val.temperature, val.top_p)
        self.longest_prompt = longest = max(each.longest for each in data_sets)
        self.spec = worker_spec(config, roles_for(config, policy, weights, training), longest + limit)
        self._new_rewards = partial(Rewards, config.reward, data_sets, policy.tokenizer, limit)

    @contextmanager
    def running(self, logs: Path | None, steps: int = 0) -> Iterator[None]:
        """Within this block the reward functions run, as `rewards`. `steps` is the run's length."""
        with self._new_rewards(logs and logs / "rewards.log", steps=steps) as self.rewards:
            yield
