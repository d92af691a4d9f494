"""The built-in tools `python` and `bash`, which share one sandbox in each episode."""

from functools import partial
from typing import Any

from rlhf.agents.tools.base import Tool, ToolContext
from rlhf.chat.messages import function_schema
from rlhf.sandbox.box import Sandbox, require_program

# Each tool's program, the name of its one parameter, and what the model reads of both.
SANDBOX_TOOLS = {
    "python": (
        "python3",
        "code",
        "Run a Python program and return what it prints. Files last between calls, and variables do not.",
        "The program.",
    ),
    "bash": (
        "bash",
        "command",
        "Run a bash command and return what it prints. Files last between calls, and processes do not.",
        "The command.",
    ),
}


def sandbox_tool(name: str) -> Tool:
    """Raises `UserError` if no sandbox works on this machine, or the tool's program does not start in it."""
    program, parameter, description, meaning = SANDBOX_TOOLS[name]
    require_program(program)
    properties = {parameter: {"type": "string", "description": meaning}}
    parameters = {"type": "object", "properties": properties, "required": [parameter]}
    schema = function_schema(name, description, parameters)
    return Tool(schema, partial(_call, program, parameter), host="the sandbox")


async def _call(program: str, parameter: str, arguments: dict[str, Any], context: ToolContext) -> str:
    """The sandbox's limit on time holds, and not `agent.timeout_s`, which would count the wait for a core."""
    if arguments.keys() != {parameter} or not isinstance(arguments[parameter], str):
        raise TypeError(f"it takes one argument, the string {parameter!r}")
    box = await context.hold(Sandbox, Sandbox)
    result = await box.run([program, "-c", arguments[parameter]])
    if result.limit:
        ending = f"[stopped at the limit on {result.limit}]"
    else:
        ending = f"[exit code {result.exit_code}]" if result.exit_code else ""
    parts = (each.rstrip("\n") for each in (result.stdout, result.stderr, ending))
    return box.without_temporary_paths("\n".join(filter(None, parts))) or "[no output]"
