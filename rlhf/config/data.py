"""The `data.*` keys."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from models.settings import Settings

type Name = Annotated[str, Field(min_length=1)]
type Sources = Name | Annotated[list[Name], Field(min_length=1)]

# Not str.format: prompts are full of braces, as in \boxed{} and JSON, which must stay as they are.
PLACEHOLDER = re.compile(r"\{(\{[^\W\d][\w.]*\})\}|\{([^\W\d][\w.]*)\}")


class DataSettings(Settings):
    train: Sources
    """A file, folder, glob or `hf:OWNER/NAME[/CONFIG]:SPLIT`, or a list of them."""
    val: Sources | None = None
    """The validation prompts, given like `data.train`."""
    prompt_key: Name = "prompt"
    """The column of the prompt: a string is used as it is, messages go through the chat template."""
    answer_key: Name | None = None
    """The column of the reference answer; by default `reward_model.ground_truth`, else `answer`."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """The limit for a prompt; by default what the model's context leaves."""
    overlong: Literal["drop", "truncate", "error"] = "drop"
    """What becomes of a longer prompt. `truncate` keeps its end. A validation row is never dropped."""
    prompt_template: str | None = None
    """Text around the prompt, or the last user message: `{prompt}` stands for it, `{name}` for a column."""
    system_prompt: Name | None = None
    """A system message for every prompt, in place of the row's own. It implies `data.as_chat`."""
    as_chat: bool = False
    """Send a string prompt through the chat template, as a user message."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    shuffle: bool = True
    """Give each epoch its own order, from `run.seed`. Otherwise the order is that of the files."""

    @field_validator("prompt_template")
    @classmethod
    def _has_placeholder(cls, template: str | None) -> str | None:
        if template is not None and not _placeholders(template):
            raise ValueError("the template needs {prompt}, or a column's name in braces")
        return template

    def template_columns(self) -> list[str]:
        """The columns that a prompt is made of."""
        names = _placeholders(self.prompt_template or "{prompt}")
        return [self.prompt_key if name == "prompt" else name for name in names]

    def idle_keys(self) -> dict[str, str]:
        idle = {}
        if self.prompt_key not in self.template_columns():
            idle["prompt_key"] = "data.prompt_template has no {prompt}"
        if self.system_prompt and not self.as_chat:
            idle["as_chat"] = "data.system_prompt makes every prompt a conversation"
        return idle


def _placeholders(template: str) -> list[str]:
    return [name for _, name in PLACEHOLDER.findall(template) if name]
