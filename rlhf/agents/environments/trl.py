"""Environments as TRL has them: their public methods are tools."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from models.errors import UserError
from rlhf.agents.environments.base import noticing_outages
from rlhf.agents.timeouts import awaited
from rlhf.agents.tools.base import Tool
from rlhf.agents.tools.functions import function_tool, schema_of
from rlhf.chat.images import has_image


def has_trls_form(instance: Any, first: Any) -> bool:
    """Whether `reset` has returned text, images or nothing, and any `step` has the schema of a tool."""
    try:
        if hasattr(instance, "step"):
            schema_of(instance.step)
    except UserError:
        return False
    return isinstance(first, str | None) or (isinstance(first, list) and has_image(first))


def tools_of(instance: Any) -> list[Tool]:
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if name[0] != "_"]
    return [function_tool(_method(instance, name)) for name in names if name not in ("reset", "get_reward")]


def _method(instance: Any, name: str) -> Callable:
    """The method, which notices outages and a Gymnasium `step`, whose rewards a tool would lose."""
    method = getattr(instance, name)

    @wraps(method)
    async def tool(**arguments: Any) -> Any:
        result = await noticing_outages(awaited(method, **arguments))
        if name == "step" and (hasattr(result, "done") or (isinstance(result, tuple) and len(result) > 2)):
            raise UserError(
                "agent.env: `step` returns a step's result, but was taken for a tool, as in TRL. To have "
                "each reply go to `step`, let `reset` return (observation, info)"
            )
        return result

    return tool
