"""Which teacher grades each sample of on-policy distillation, and with which prompt."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import replace

import torch

from models.errors import UserError, naming
from models.files.vocabulary import beyond_embedding
from models.sizes import context_of
from rlhf.chat.renderer import Tokens
from rlhf.config.schemas import Config
from rlhf.data.columns import listed
from rlhf.data.prompts import Prompt, Prompts
from rlhf.data.rendering import filled
from rlhf.roles.policy import Policy
from workers.batch import Batch, Columns
from workers.spec import Role

type Forward = Callable[[str, Batch, Sequence[str], int], Columns]  # a role, a batch, its outputs, its top k


class Teachers:
    """It holds no model, and nothing that changes."""

    def __init__(self, config: Config, policy: Policy) -> None:
        self._settings, self._response_tokens = config.teacher, config.rollout.max_response_tokens
        self._renderer = policy.renderer(config.data.chat_template_kwargs)

    def longest_prompt(self, data_sets: Iterable[Prompts], roles: dict[str, Role]) -> int:
        """The most tokens of a privileged prompt. Refuses a row that no teacher can read."""
        longest = 0
        sources: set[str | None] = set()
        for prompts in data_sets:
            sources |= prompts.sources.keys()
            for index in prompts.sources.values():
                self._role_for(prompts[index])
            for prompt in prompts if self._settings.prompt_template else ():
                longest = max(longest, self._fitting_length(prompt, roles[self._role_for(prompt)]))
        for source in sorted(self._settings.sources.keys() - sources):
            known = listed(map(str, sources))
            raise UserError(f"teacher.sources: no row has the data_source {source!r}. They have {known}")
        return longest

    def grade(self, forward: Forward, batch: Batch, top_k: int = 0) -> Columns:
        """`teacher_logprobs`, and with `top_k` also `teacher_top_ids` and `teacher_top_logprobs`."""
        outputs = ("logprobs", "top_ids", "top_logprobs") if top_k else ("logprobs",)
        rows_of: dict[str, list[int]] = defaultdict(list)
        for row in range(len(batch)):
            rows_of[self._role_for(_prompt_of(batch, row))].append(row)
        graded = []
        for role, rows in sorted(rows_of.items()):
            part = batch.bare().without_routes().select(rows)
            part = self._with_privileged_prompts(part) if self._settings.prompt_template else part
            graded.append(replace(part, per_token=forward(role, part, outputs, top_k)))
        order = torch.tensor([row for _, rows in sorted(rows_of.items()) for row in rows]).argsort()
        return {f"teacher_{name}": x for name, x in Batch.concatenate(graded).select(order).per_token.items()}

    def _role_for(self, prompt: Prompt) -> str:
        if role := self._settings.role_for(prompt.source):
            return role
        raise UserError(
            f"teacher.sources has no teacher for the data_source {prompt.source!r} ({prompt.where}). "
            "Add one, or give teacher.path for all other rows"
        )

    def _fitting_length(self, prompt: Prompt, role: Role) -> int:
        ids, room = self._privileged(prompt).ids, context_of(role.config) - self._response_tokens
        label = f"teacher.prompt_template: {prompt.where}: the teacher's prompt"
        if reason := beyond_embedding(ids, role.config.vocab_size, self._renderer.tokenizer):
            raise UserError(f"{label} {reason}")
        if not 0 < len(ids) <= room:
            raise UserError(f"{label} has {len(ids)} tokens, and its context leaves room for 1 to {room}")
        return len(ids)

    def _with_privileged_prompts(self, batch: Batch) -> Batch:
        first_rows = {group: row for row, group in reversed([*enumerate(batch.group.tolist())])}
        prompts = [self._privileged(_prompt_of(batch, row)) for _, row in sorted(first_rows.items())]
        fresh = Batch.of([each.ids for each in prompts], [], [])
        batch = replace(batch, prompt_ids=fresh.prompt_ids, prompt_lengths=fresh.prompt_lengths)
        return batch.with_images([each.images for each in prompts], batch.response_images)

    def _privileged(self, prompt: Prompt) -> Tokens:
        template = self._settings.prompt_template or ""
        row = (prompt.columns or {}) | ({} if prompt.answer is None else {"answer": prompt.answer})
        with naming(f"teacher.prompt_template: {prompt.where}"):
            if not prompt.text:
                raise UserError("the sample has no row of the data to make the teacher's prompt of")
            if (content := deepcopy(prompt.messages)) is None:
                text = self._renderer.prompt(filled(template, prompt.text, row, "teacher.prompt_template"))
            elif last := next((each for each in reversed(content) if each["role"] == "user"), None):
                last["content"] = filled(template, last["content"], row, "teacher.prompt_template")
                text = self._renderer.prompt(content, prompt.variables or {})
            else:
                raise UserError("it wraps the last user message, and this prompt has none")
            return self._renderer.encode([text], {each.hash: each for each in prompt.message_images})[0]


def _prompt_of(batch: Batch, row: int) -> Prompt:
    """A callback may have added a response that belongs to no row of the data."""
    episode = batch.episodes and batch.episodes[row]
    return episode.prompt if episode else Prompt([], "", where=f"response {row} of the batch")
