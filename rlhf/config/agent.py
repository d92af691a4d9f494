"""The `agent.*` keys."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from models.settings import Settings
from rlhf.config.data import Name
from rlhf.config.reward import is_url


class AgentSettings(Settings):
    tools: Name | Annotated[list[Name], Field(min_length=1)] | None = None
    """Tools that the model may call: `python` and `bash` in the sandbox, `file.py` or `file.py:name`, a JSON
    file of MCP servers, an MCP server's URL, or verl's tool config; or a list of them."""
    env: Name | None = None
    """`file.py:Class`: an environment with state, as TRL's, or with `reset` and `step` as OpenEnv's. Or the
    URL of an OpenEnv server."""
    fn: Name | None = None
    """`file.py:name`: your own agent loop, `async def play(row, chat)`."""
    format: Name | None = None
    """How the model writes tool calls; by default found from its chat template. A built-in name such as
    `hermes`, a JSON file with a transformers `response_template`, or a tool-call parser of vLLM's."""
    mcp_session: Literal["process", "episode"] = "process"
    """Who has a session with an MCP server: each process, whose episodes share it, or each episode, for a
    server that keeps state."""
    max_turns: PositiveInt = 16
    """The most model calls in an episode."""
    max_turn_tokens: PositiveInt | None = None
    """The most tokens that one model call may sample; by default all that the episode has left."""
    max_tool_output_tokens: int = Field(2048, ge=8)
    """A longer tool result or observation is truncated in the middle."""
    timeout_s: float = Field(120, gt=0, le=86_400)
    """The limit for one call of a tool or an environment, and for `agent.fn` between two model calls.
    Waiting for the model does not count."""
    concurrency: int = Field(256, ge=1, le=65_536)
    """The most episodes under way at once."""
    processes: int | None = Field(None, ge=1, le=1024)
    """Processes that run the episodes, each many at once; by default one for every two cores, up to 8.
    An OpenEnv server gets one."""
    resources: dict[str, NonNegativeFloat] = {}
    """What each process takes from the Ray cluster, such as `{CPU: 1}`. With any, Ray spreads the processes,
    and so their sandboxes, over its nodes. Without, they run on the controller's machine."""
    python: Name | None = None
    """Another interpreter for `agent.fn`, such as `other/bin/python`: any Python from 3.10 on."""

    @property
    def is_set(self) -> bool:
        return bool(self.tools or self.env or self.fn)

    @property
    def tool_entries(self) -> list[str]:
        return [self.tools] if isinstance(self.tools, str) else self.tools or []

    @model_validator(mode="after")
    def _one_loop(self) -> Self:
        if self.fn and (self.tools or self.env):
            raise ValueError("agent.fn is a loop of its own; leave agent.tools and agent.env out")
        if self.python and (self.tools or self.env):
            raise ValueError(
                "agent.python is for agent.fn. Serve tools by MCP, and an environment by OpenEnv"
            )
        return self

    def idle_keys(self) -> dict[str, str]:
        if not self.is_set:
            limits = type(self).model_fields.keys() - {"tools", "env", "fn"}
            return dict.fromkeys(limits, "there is no agent.tools, agent.env or agent.fn")
        idle = {"max_tool_output_tokens": "agent.fn builds its own messages"} if self.fn else {}
        if not any(is_url(entry) or is_config(entry) for entry in self.tool_entries):
            idle["mcp_session"] = "agent.tools names no MCP server"
        return idle


def is_config(entry: str) -> bool:
    """Whether an entry of `agent.tools` is a file of MCP servers, or verl's tool config."""
    return entry.endswith((".json", ".yaml", ".yml"))
