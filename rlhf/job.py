"""What an RL run is made of: the policy, the data, the rewards, and an agent if it has one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from models.errors import UserError
from models.families.engines import require_samplable, unreplayable
from models.files.adapters import SoftPrompt
from rlhf.agents.agents import Agents
from rlhf.agents.episodes import Setup
from rlhf.chat.renderer import Renderer
from rlhf.chat.without_torch import BareTokenizer
from rlhf.config.schemas import Config
from rlhf.data.images import rules_of
from rlhf.data.prompts import load_prompts
from rlhf.rewards.scoring import Rewards
from rlhf.roles.policy import Policy
from rlhf.roles.selection import worker_spec
from rlhf.roles.teachers import Teachers
from rlhf.runs.base_job import BaseJob
from rlhf.runs.checkpoints import as_begun
from rlhf.sandbox.plugins import sandbox_defaults
from workers.rollout.speculation import speculative_config
from workers.settings import FP8_NEEDS_BFLOAT16
from workers.spec import Sampling

AGENT_ALLOWANCE = 4096  # tokens that tools' schemas or an agent's own words may add to a row's prompt


@dataclass(frozen=True)
class Job(BaseJob):
    """Making one starts no process and loads no weights. Users' code runs only within `running`."""

    config: Config
    sampling: Sampling
    val_sampling: Sampling
    rewards: Rewards
    agents: Agents | None

    @staticmethod
    def of(config: Config, weights: bool = True, training: bool = True) -> "Job":
        """Without `weights` none need exist. Without `training` the prompts are `data.val`."""
        config, policy = as_begun(config, weights)
        _require_usable(config, policy)
        limit, room = config.rollout.max_response_tokens, policy.context - config.rollout.max_response_tokens
        read = partial(
            load_prompts,
            config.data,
            tokenizer=policy.tokenizer,
            room=room,
            now=policy.started,
            optional=bool(config.agent.env),
            vocab_size=policy.config.vocab_size,
            by_source=bool(config.reward.sources or config.teacher.sources),
            images=rules_of(config.data, policy.vision),
        )
        prompts = read("train" if training else "val")
        val_prompts = read("val") if training and config.data.val else None
        data_sets = [each for each in (prompts, val_prompts) if each]
        if any(each.has_messages for each in data_sets):  # a base model's EOS may not be what ends a turn
            ends = policy.renderer(config.data.chat_template_kwargs).ends
            with suppress(UserError):  # it may refuse every conversation that ends with a reply
                policy = replace(policy, turn_end_ids=ends.closing_ids())

        if not (config.agent.is_set or any(each.with_images for each in data_sets)):
            policy = policy.without_images()

        longest = max(int(each.lengths.max()) for each in data_sets)
        if config.agent.is_set:
            longest = min(max(longest, config.data.max_prompt_tokens or longest + AGENT_ALLOWANCE), room)
        spec = worker_spec(config, policy, weights, longest + limit, training)
        if teachers := Teachers(config, policy) if training and config.teacher.is_set else None:
            privileged = teachers.longest_prompt(data_sets, spec.roles)
            spec = replace(spec, context=max(spec.context, min(privileged, room) + limit))
        rewards = Rewards(config, data_sets, policy.tokenizer, absent=training and config.only_distills)
        agents = Agents(_agents_setup(config, policy, longest)) if config.agent.is_set else None
        return Job(
            config,
            policy,
            prompts,
            val_prompts,
            spec,
            *_samplings(config, policy),
            rewards,
            agents,
            teachers=teachers,
        )

    def announce_length(self, steps: int) -> None:
        self.rewards.steps = steps

    @contextmanager
    def running(self, logs: Path | None) -> Iterator[None]:
        """Start the processes of the rewards and the agent for this block.

        Without `logs`, as in a check, they all run on this machine and print to its terminal.
        """
        self.announce_length(self.steps if self.config.trains else 0)
        cluster = self.config.cluster if logs else None
        with sandbox_defaults(self.config.sandbox), ExitStack() as stack:
            stack.enter_context(self.rewards.running(logs and logs / "rewards.log", cluster))
            if self.agents:
                live = {at: each.reward for at, each in enumerate(self.rewards.functions) if each.is_live}
                stack.enter_context(self.agents.running(logs and logs / "agents.log", live, cluster))
            yield


def _samplings(config: Config, policy: Policy) -> tuple[Sampling, Sampling]:
    """Those of training and of validation."""
    rollout, val = config.rollout, config.val
    sampling = Sampling(
        config.batch.samples_per_prompt,
        rollout.max_response_tokens,
        policy.stop_ids,
        rollout.temperature,
        rollout.top_p,
        tuple(rollout.stop),
        rollout.top_k,
    )
    return (
        replace(sampling, top_logprobs=rollout.top_logprobs, returns_kept=rollout.replay_truncation),
        replace(
            sampling, samples=val.samples_per_prompt, temperature=val.temperature, top_p=val.top_p, top_k=None
        ),
    )


def _agents_setup(config: Config, policy: Policy, longest_prompt: int) -> Setup:
    if not policy.tokenizer.is_fast:
        raise UserError("model.path: agents need a fast tokenizer, which tokenizer.json holds")
    bare, variables = BareTokenizer(policy.tokenizer), config.data.chat_template_kwargs
    images = rules_of(config.data, policy.vision)
    new_renderer = partial(
        Renderer, bare, variables, policy.started, config.agent.format, policy.stop_ids, images.processor
    )
    return Setup(
        config.agent,
        config.reward,
        new_renderer,
        tuple(config.rollout.stop),
        longest_prompt,
        config.rollout.max_response_tokens,
        config.rollout.segments > 1,
        vocab_size=policy.config.vocab_size,
        user=config.user,
        images=images,
    )


def _require_usable(config: Config, policy: Policy) -> None:
    """Refuse settings that this model rules out."""
    rollout = config.rollout
    require_samplable(policy.config, on_gpu=True)  # which devices there are shows only in Ray
    if (limit := rollout.max_response_tokens) >= policy.context:
        raise UserError(
            f"rollout.max_response_tokens is {limit}, but the model's context is {policy.context}"
        )
    if rollout.stop and not policy.tokenizer.is_fast:
        raise UserError("rollout.stop needs a fast tokenizer, which tokenizer.json holds")
    for key, k in (
        ("top_logprobs", rollout.top_logprobs),
        ("top_k", rollout.replay_truncation and rollout.top_k),
    ):
        if k and k > policy.config.vocab_size:
            raise UserError(f"rollout.{key} is {k}, but the model has {policy.config.vocab_size} tokens")
    if rollout.fp8 and config.model.dtype == "float32":
        raise UserError(FP8_NEEDS_BFLOAT16)
    speculative_config(rollout, policy.config, policy.folder)  # refuses a head that does not suit
    if not rollout.replay_routes:
        return
    if reason := unreplayable(policy.config):
        raise UserError(f"rollout.replay_routes: {reason}")
    if isinstance(policy.adapter, SoftPrompt):
        raise UserError("rollout.replay_routes and model.soft_prompt exclude each other")
