"""The `data.*` keys."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, InstanceOf, PlainSerializer, PositiveFloat, field_validator

from models.settings import Settings
from rlhf.config.python_object import PythonObject

type Name = Annotated[str, Field(min_length=1)]
type Entry = Name | Annotated[InstanceOf[PythonObject], PlainSerializer(str, return_type=str)]
type Sources = Name | Annotated[list[Entry], Field(min_length=1)]

# Not str.format: prompts are full of braces, as in \boxed{} and JSON, which must stay as they are.
PLACEHOLDER = re.compile(r"\{(\{[^\W\d][\w.]*\})\}|\{([^\W\d][\w.]*)\}")
_FILE_NAME = re.compile(r"[^\s{}]+\.(txt|md|jinja2?|j2|tmpl|tpl|template|prompt)", re.IGNORECASE)


def text_or_file(value: str) -> str:
    """The text of the file that `value` names, without its last line break, or else `value` itself."""
    path = os.path.expanduser(value)  # noqa: PTH111  # pathlib raises for many a text that is no path
    is_file = ("." in value or "/" in value) and os.path.isfile(path)  # noqa: PTH113
    if not is_file and not _FILE_NAME.fullmatch(value):
        return value
    try:
        text = Path(path).read_text("utf-8-sig").removesuffix("\n")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"it names a file, which must be readable as UTF-8 ({error})") from None
    if not text.strip():
        raise ValueError("it names a file, which must hold some text")
    return text


def _with_placeholder(template: str) -> str:
    if not _placeholders(template):
        raise ValueError("the template needs {prompt}, or a column's name in braces")
    return template


type TextOrFile = Annotated[Name, AfterValidator(text_or_file)]
type PromptTemplate = Annotated[TextOrFile, AfterValidator(_with_placeholder)]


class DataSettings(Settings):
    train: Sources | None = None
    """A file, folder, glob or `hf:OWNER/NAME[/CONFIG]:SPLIT`, or a list of them. Training needs it."""
    val: Sources | None = None
    """The validation prompts, given like `data.train`."""
    weights: list[PositiveFloat] | dict[str, PositiveFloat] | None = None
    """Each source's share of a step, whatever its size: a list with a weight for each entry of `data.train`,
    or a mapping from each `data_source`. By default every row comes once in an epoch."""
    prompt_key: Name = "prompt"
    """The column of the prompt: a string is used as it is, messages go through the chat template."""
    answer_key: Name | None = None
    """The column of the reference answer; by default `reward_model.ground_truth`, else `answer`."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """The limit for a prompt; by default what the model's context leaves."""
    overlong: Literal["drop", "truncate", "error"] = "drop"
    """What becomes of a longer prompt. `truncate` keeps its end. A validation row is never dropped."""
    prompt_template: PromptTemplate | None = None
    """Text around the prompt, or the last user message: `{prompt}` stands for it, `{name}` for a column.
    It can be a file's name."""
    system_prompt: TextOrFile | None = None
    """A system message for every prompt, in place of the row's own, or the name of a file that holds it.
    It implies `data.as_chat`."""
    as_chat: bool = False
    """Send a string prompt through the chat template, as a user message."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`. `chat_template` replaces the
    template by this text or file."""
    image_key: Name | None = "auto"
    """The column of a row's images; `auto` is `images`, else `image`. With `null` no column is."""
    max_image_pixels: int = Field(64_000_000, ge=1, le=178_000_000)
    """An image with more pixels is refused, in the data and in an episode."""
    allow_image_urls: bool = False
    """Fetch the images that the data, a tool or an agent gives as URLs."""
    max_train_rows: int | None = Field(None, ge=1)
    """Read only the first so many rows of `data.train`."""
    max_val_rows: int | None = Field(None, ge=1)
    """Read only the first so many rows of `data.val`."""
    shuffle: bool = True
    """Give each epoch its own order, from `run.seed`. Otherwise the order is that of the files."""

    @field_validator("chat_template_kwargs")
    @classmethod
    def _template_from_file(cls, variables: dict[str, Any]) -> dict[str, Any]:
        template = variables.get("chat_template")
        return (
            variables | {"chat_template": text_or_file(template)} if isinstance(template, str) else variables
        )

    def template_columns(self) -> list[str]:
        """The columns that a prompt is made of."""
        names = _placeholders(self.prompt_template or "{prompt}")
        return [self.prompt_key if name == "prompt" else name for name in names]

    def idle_keys(self) -> dict[str, str]:
        idle = {} if self.val else {"max_val_rows": "there is no data.val"}
        if self.prompt_key not in self.template_columns():
            idle["prompt_key"] = "data.prompt_template has no {prompt}"
        if self.system_prompt and not self.as_chat:
            idle["as_chat"] = "data.system_prompt makes every prompt a conversation"
        return idle


def _placeholders(template: str) -> list[str]:
    return [name for _, name in PLACEHOLDER.findall(template) if name]
