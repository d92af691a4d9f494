"""The workers' spec for a run that may have no weights, tokenizer or data yet."""

from dataclasses import replace

from models.errors import UserError
from models.families import require_supported
from models.files.adapters import Adapter, Lora, SoftPrompt
from models.files.source import locate, read_config
from rlhf.config.schemas import PlanConfig
from rlhf.job import Job
from rlhf.roles.policy import Policy
from rlhf.roles.selection import roles_for, worker_spec
from rlhf.roles.vision import open_vision
from workers.spec import WorkerSpec

_USUAL_PROMPT = 1024


def planned_spec(config: PlanConfig) -> tuple[WorkerSpec, str]:
    """The spec, and in words where its prompt length comes from."""
    folder = locate(config.model.path, "model.path", weights=False)
    architecture = read_config(folder, config.model.config, "model.path")
    require_supported(architecture, "model.path")
    policy = Policy(config.model.path, folder, architecture, tokenizer=None, adapter=_adapter(config))
    policy = replace(policy, vision=open_vision(folder, config.model))

    limit = config.rollout.max_response_tokens
    prompt, source, is_text = _prompt_tokens(config, room=policy.context - limit)
    roles = roles_for(config, policy.without_images() if is_text else policy, weights=False, training=True)
    if not 0 < prompt <= policy.context - limit:
        raise UserError(
            f"the model's context is {policy.context}, too short for rollout.max_response_tokens={limit} "
            "and a prompt. Lower that, or data.max_prompt_tokens"
        )
    return worker_spec(config, roles, prompt + limit), source


def _adapter(config: PlanConfig) -> Adapter | None:
    """Only its size matters."""
    rank, tokens = config.model.lora.rank, config.model.soft_prompt.tokens
    return Lora(rank, rank, seed=0) if rank else SoftPrompt((0,) * tokens) if tokens else None


def _prompt_tokens(config: PlanConfig, room: int) -> tuple[int, str, bool]:
    """The longest prompt, how that is known, and whether the run is known to have no images."""
    if config.data.max_prompt_tokens:
        return config.data.max_prompt_tokens, "data.max_prompt_tokens", False
    assumed = "assumed; set data.max_prompt_tokens or data.train"
    if config.data.train and room > 0:
        try:
            job = Job.of(config, weights=False)
            return job.longest_prompt, "the data's longest", not job.policy.vision
        except UserError as error:
            assumed = f"assumed, since the data could not be measured: {str(error).rstrip('.')}"
    return min(_USUAL_PROMPT, room), assumed, False
