"""The policy, the prompts and the rewards of an RL run, and its agent if it has one."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from models.errors import UserError
from models.families import blueprint_of, experts_of
from models.families.engines import require_samplable
from models.files.adapters import SoftPrompt
from rlhf.agents.agents import Agents
from rlhf.agents.episodes import Setup
from rlhf.chat.template import ChatTemplate
from rlhf.chat.turn_ends import TurnEnds
from rlhf.config.schemas import Config
from rlhf.data.prompts import load_prompts
from rlhf.rewards.scoring import Rewards
from rlhf.roles.policy import Policy
from rlhf.roles.selection import roles_for, worker_spec
from rlhf.runs.checkpoints import start_time
from workers.rollout.speculation import speculative_config
from workers.settings import FP8_NEEDS_BFLOAT16
from workers.spec import Sampling

AGENT_ALLOWANCE = 4096  # tokens that tools' schemas or an agent's own words may add to a row's prompt


class Environment:
    """Building one starts no process and loads no weights."""

    def __init__(self, config: Config, weights: bool = True, training: bool = True) -> None:
        """Without `weights` none need exist. Without `training` the prompts are `data.val`."""
        self.config = config
        algorithm = config.algorithm
        if (
            training
            and config.only_distills
            and (algorithm.needs_critic or algorithm.whiten or algorithm.resample)
        ):
            raise UserError(
                "There is a teacher.path and no reward, which a critic, algorithm.whiten and "
                "algorithm.resample would need. Set algorithm=distill without them, or set reward.fn"
            )
        self.policy = policy = Policy.open(config.model, weights, config.run.seed, start_time(config.run.dir))
        require_samplable(policy.config, on_gpu=True)  # which devices there are shows only in Ray
        limit, context = config.rollout.max_response_tokens, policy.context
        if limit >= context:
            raise UserError(f"rollout.max_response_tokens is {limit}, but the model's context is {context}")
        read = partial(
            load_prompts,
            config.data,
            tokenizer=policy.tokenizer,
            room=context - limit,
            now=policy.started,
            optional=bool(config.agent.env),
            vocab_size=policy.config.vocab_size,
            by_source=bool(config.reward.sources),
        )
        self.prompts = read("train" if training else "val")
        self.val_prompts = read("val") if training and config.data.val else None
        data_sets = [each for each in (self.prompts, self.val_prompts) if each]
        if any(each.has_messages for each in data_sets):  # a base model's EOS may not be what ends a turn
            ends = TurnEnds(ChatTemplate(policy.tokenizer, config.data.chat_template_kwargs, policy.started))
            with suppress(UserError):  # it may refuse every conversation that ends with a reply
                self.policy = policy = replace(policy, turn_end_ids=ends.closing_ids())

        batch, val, rollout = config.batch, config.val, config.rollout
        sampling = partial(Sampling, max_tokens=limit, stop_ids=policy.stop_ids, stop=tuple(rollout.stop))
        self.sampling = sampling(
            batch.samples_per_prompt,
            temperature=rollout.temperature,
            top_p=rollout.top_p,
            top_k=rollout.top_k,
        )
        self.val_sampling = sampling(val.samples_per_prompt, temperature=val.temperature, top_p=val.top_p)
        if rollout.stop and not policy.tokenizer.is_fast:
            raise UserError("rollout.stop needs a fast tokenizer, which tokenizer.json holds")
        if rollout.fp8 and config.model.dtype == "float32":
            raise UserError(FP8_NEEDS_BFLOAT16)
        if rollout.replay_routes:
            _require_replayable(policy)
        speculative_config(rollout, policy.config.hidden_size)  # refuses a head that does not suit
        longest = max(each.longest for each in data_sets)
        if config.agent.is_set:
            longest = min(
                max(longest, config.data.max_prompt_tokens or longest + AGENT_ALLOWANCE), context - limit
            )
        self.longest_prompt = longest
        self.spec = worker_spec(config, roles_for(config, policy, weights, training), longest + limit)
        if (
            teacher := self.spec.roles.get("teacher")
        ) and teacher.config.max_position_embeddings < longest + limit:
            raise UserError(
                f"teacher.path: its context is shorter than the {longest + limit} tokens of a sample"
            )
        self._new_rewards = partial(
            Rewards,
            config.reward,
            data_sets,
            policy.tokenizer,
            limit,
            agent=config.agent,
            user=config.user,
            absent=training and config.only_distills,
        )
        self.agents: Agents | None = None

    @contextmanager
    def running(self, logs: Path | None, steps: int = 0) -> Iterator[None]:
        """Within this block users' code runs, as `rewards` and `agents`. `steps` is the run's length."""
        with ExitStack() as stack:
            self.rewards = stack.enter_context(self._new_rewards(logs and logs / "rewards.log", steps=steps))
            if self.config.agent.is_set:
                self.agents = stack.enter_context(
                    closing(Agents(self._setup(), logs and logs / "agents.log"))
                )
            yield

    def _setup(self) -> Setup:
        config, policy, functions = self.config, self.policy, self.rewards.functions
        return Setup(
            config.agent,
            config.reward,
            policy.folder,
            config.data.chat_template_kwargs,
            policy.started,
            policy.stop_ids,
            self.sampling.stop,
            self.longest_prompt,
            self.sampling.max_tokens,
            config.rollout.segments > 1,
            tuple(at for at, is_live in enumerate(functions.live if functions else ()) if is_live),
            vocab_size=policy.config.vocab_size,
            user=config.user,
        )


def _require_replayable(policy: Policy) -> None:
    family = blueprint_of(policy.config)
    if not family or not experts_of(policy.config):
        raise UserError(
            "rollout.replay_routes would have no effect: the model is no ported mixture of experts"
        )
    if family.window:
        raise UserError("rollout.replay_routes: vLLM records no routes in a model with a sliding_window")
    if isinstance(policy.adapter, SoftPrompt):
        raise UserError("rollout.replay_routes and model.soft_prompt exclude each other")
