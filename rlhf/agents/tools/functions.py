"""Plain functions as tools, as TRL takes them: with type hints and a Google-style docstring."""

from collections.abc import Callable
from typing import Any

from models.errors import UserError
from rlhf.agents.tools.base import Tool, ToolContext
from rlhf.chat.images import has_image, is_image, is_text_part
from rlhf.chat.messages import Output, text_of
from rlhf.chat.without_torch import json_schema


def function_tool(function: Callable[..., Any]) -> Tool:
    async def call(arguments: dict[str, Any], context: ToolContext) -> Output:
        value = await context.timeout.call(function, **arguments)
        if parts := parts_with_images(value):
            return parts
        is_parts = isinstance(value, list) and value and all(is_text_part(x) and "type" in x for x in value)
        return text_of(value) if is_parts else str(value)

    return Tool(schema_of(function), call)


def parts_with_images(value: Any) -> list[Any]:
    """The content parts in an image, or in a list of images and texts. Any other value has none."""
    parts = [value] if is_image(value) else value if has_image(value) else []
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return json_schema(function)
    except Exception as error:  # its errors share no base
        raise UserError(
            f"{getattr(function, '__name__', function)} needs type hints and a Google-style docstring to "
            f"be a tool, or a leading _ to be none: {error}"
        ) from None
