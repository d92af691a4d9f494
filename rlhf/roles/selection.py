"""Which models the workers hold for RL."""

from dataclasses import replace

from models.errors import UserError
from models.families import experts_of, is_ported, require_supported, unreadable, unsupported
from models.families.weights import has_head_of_its_own, unused_weights
from models.files.language_model import language_config
from models.files.source import load_tokenizer, locate, read_config
from models.sizes import context_of
from models.vision import Vision
from models.vision.reward import reward_processor
from rlhf import console
from rlhf.config.schemas import Config, ReferenceSettings
from rlhf.data.columns import listed
from rlhf.roles.policy import Policy
from rlhf.roles.vision import vision_like
from workers.settings import LayoutSettings, ParallelSettings
from workers.spec import Role, WorkerSpec


def worker_spec(
    config: Config, policy: Policy, weights: bool, context: int, training: bool = True
) -> WorkerSpec:
    """`context` is the most tokens of a prompt with its response."""
    roles = _training_roles(config, policy, weights) if training else {"actor": policy.role("language")}
    if config.reward.model:
        roles["reward"] = _reward_model(config.reward.model, weights, has_images=bool(policy.vision))
    sizes = config.batch
    spec = WorkerSpec(
        roles,
        config.parallel,
        config.model.dtype,
        sizes.micro_tokens,
        config.rollout,
        context,
        step_samples=sizes.prompts * sizes.samples_per_prompt,
        update_samples=sizes.mini_batch_prompts * sizes.samples_per_prompt,
        step_updates=sizes.passes * -(-sizes.prompts // sizes.mini_batch_prompts),
    )
    return checked(spec)


def _training_roles(config: Config, policy: Policy, weights: bool) -> dict[str, Role]:
    roles = {"actor": policy.actor("language", config.actor)}
    if config.algorithm.kl_coef:
        roles["reference"] = reference_role(config.reference, policy, weights)
    if config.algorithm.needs_critic:
        roles["critic"] = with_layout(_critic(config, policy, weights), "critic", config.critic.parallel)
    for path, (name, key) in config.teacher.models.items():
        teacher = _reading_the_policy(key, path, policy, weights)
        roles[name] = with_layout(teacher, "teacher", config.teacher.parallel)
    return roles


def checked(spec: WorkerSpec) -> WorkerSpec:
    """The spec of any kind of run, after the refusals and warnings about its models."""
    require_balanceable(spec.roles)
    say_what_stays_whole(spec.roles, spec.parallel)
    say_what_is_unused(spec.roles)
    require_context(spec)
    return spec


def with_layout(role: Role, section: str, layout: LayoutSettings) -> Role:
    """The role under `SECTION.parallel`. A dense model with a layout of its own ignores `parallel.ep`."""
    if layout.given and layout.ep is None and not experts_of(role.config):
        layout = layout.model_copy(update={"ep": 1})
    return replace(role, layout_key=f"{section}.parallel", layout=layout)


def say_what_stays_whole(roles: dict[str, Role], shared: ParallelSettings) -> None:
    automatic = {
        (role.key, tp): role
        for role in roles.values()
        if (tp := role.layout.over(shared).tp) > 1
        and (role.head == "classifier" or not is_ported(role.config))
    }
    for (key, tp), role in automatic.items():
        from models.automatic.support import not_sharded  # slow to import, and seldom needed

        if remark := not_sharded(role.config, role.head == "classifier", tp):
            console.warn(f"{key}: {remark}")


def say_what_is_unused(roles: dict[str, Role]) -> None:
    """Warn of stored weights that the models are not given, and which an export would therefore lack."""
    first_of_each = {role.key: role for role in reversed(roles.values())}
    for key, role in first_of_each.items():
        if unused := unused_weights(role.config, role.folder, role.head):
            console.warn(
                f"{key}: the model of its config.json has no place for these stored weights, so they are "
                f"not loaded: {listed(unused)}"
            )


def reference_role(settings: ReferenceSettings, policy: Policy, weights: bool) -> Role:
    """By default the policy as it begins, which under an adapter needs no weights of its own."""
    if settings.path:
        role = _reading_the_policy("reference.path", settings.path, policy, weights)
        return with_layout(role, "reference", settings.parallel)
    if settings.reset_every and policy.adapter:
        raise UserError(
            "reference.reset_every needs a policy whose weights are all trained. With model.lora or "
            "model.soft_prompt, the reference is the policy with its adapter off"
        )
    role = replace(policy.reference(), reset_every=settings.reset_every)
    if settings.reset_every:  # it takes the actor's tower too
        role = replace(role, vision=policy.vision)
    return role if role.base_of else with_layout(role, "reference", settings.parallel)


def require_balanceable(roles: dict[str, Role]) -> None:
    for name, role in roles.items():
        if not role.optimizer or role.optimizer.balance_experts in (0, "auto"):
            continue
        if not (experts := experts_of(role.config)):
            raise UserError(f"{name}.balance_experts: {role.key} is no ported mixture of experts")
        if experts.groups and role.adapter:
            raise UserError(
                f"{name}.balance_experts would move the routers' biases, which an adapter leaves frozen"
            )


def require_context(spec: WorkerSpec) -> None:
    """Refuse a teacher or a reference of its own that cannot read a whole sample."""
    for role in spec.roles.values():
        if role.key.startswith(("teacher.", "reference.")) and context_of(role.config) < spec.context:
            raise UserError(f"{role.key}: its context is shorter than the {spec.context} tokens of a sample")


def _critic(config: Config, policy: Policy, weights: bool) -> Role:
    if config.critic.path is None:
        return policy.role("value", config.critic)
    role = _reading_the_policy("critic.path", config.critic.path, policy, weights)
    return replace(role, head="value", optimizer=config.critic)


def _reading_the_policy(key: str, path: str, policy: Policy, weights: bool) -> Role:
    """A language model that is given the policy's token ids as they are."""
    folder = locate(path, key, weights)
    architecture = read_config(folder, {}, key)
    require_supported(architecture, key)
    if has_head_of_its_own(architecture, folder):
        architecture.tie_word_embeddings = False  # as transformers does
    # `rlhf plan` has no tokenizers.
    # Further tokens of its own do no harm: it is only given the policy's.
    if (
        policy.tokenizer
        and policy.tokenizer.get_vocab().items() - load_tokenizer(folder, key).get_vocab().items()
    ):
        raise UserError(
            f"{key}: {path} has another tokenizer than the policy, whose tokens it must read. Choose a model "
            "with the same vocabulary"
        )
    if architecture.vocab_size < policy.config.vocab_size:
        raise UserError(f"{key}: {path} embeds fewer tokens than the policy can sample")
    return Role(key, path, folder, architecture, "language", vision=vision_like(policy.vision, folder, key))


def _reward_model(path: str, weights: bool, has_images: bool) -> Role:
    """A ported family with one output is sharded like the trainer. Any other is sharded automatically."""
    folder = locate(path, "reward.model", weights)
    architecture = read_config(folder, {}, "reward.model", whole=True)
    if reason := unreadable(architecture):
        raise UserError(f"reward.model: {reason}")
    if processor := reward_processor(folder, architecture):
        vision = Vision(architecture, processor) if has_images else None
        return Role("reward.model", path, folder, language_config(architecture), "value", vision=vision)
    sharded = not unsupported(architecture) and architecture.num_labels == 1
    return Role("reward.model", path, folder, architecture, "value" if sharded else "classifier")
