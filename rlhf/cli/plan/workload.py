"""The workers' spec for a run that may have no weights, tokenizer or data yet."""

from models.errors import UserError
from rlhf.config.schemas import PlanConfig
from rlhf.job import Job
from rlhf.roles.policy import Policy
from rlhf.roles.selection import worker_spec
from workers.spec import WorkerSpec

_USUAL_PROMPT = 1024


def planned_spec(config: PlanConfig) -> tuple[WorkerSpec, str]:
    """The spec, and in words where its prompt length comes from."""
    source = "assumed; set data.max_prompt_tokens or data.train"
    if config.data.max_prompt_tokens:
        source = "data.max_prompt_tokens"
    elif config.data.train:
        try:
            return Job.of(config, weights=False).spec, "the data's longest"
        except UserError as error:
            source = f"assumed, since the data could not be measured: {str(error).rstrip('.')}"

    policy = Policy.open(config.model, weights=False, with_tokenizer=False)
    limit = config.rollout.max_response_tokens
    prompt = config.data.max_prompt_tokens or min(_USUAL_PROMPT, policy.context - limit)
    if not 0 < prompt <= policy.context - limit:
        raise UserError(
            f"the model's context is {policy.context}, too short for rollout.max_response_tokens={limit} "
            "and a prompt. Lower that, or data.max_prompt_tokens"
        )
    return worker_spec(config, policy, weights=False, context=prompt + limit), source
