"""What an environment is to the built-in loop."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlhf.agents.episodes import StateLost
from rlhf.agents.timeouts import Timeout, awaited
from rlhf.agents.tools.base import Tool
from rlhf.chat.messages import Output
from rlhf.plugins.outages import outage_in


@dataclass
class Environment:
    """An environment in one episode. This one, which does nothing, serves where there is no `agent.env`."""

    instance: Any  # the user's object
    timeout: Timeout
    opening: Output = ""  # is appended to the prompt's last message
    separator: str = ""  # comes between the two
    tools: list[Tool] = field(default_factory=list)
    done: bool = False
    rewards: list[float] = field(default_factory=list)

    async def step(self, reply: str) -> Output | None:
        """The answer to a reply that calls no tool. None ends the episode."""
        return None

    async def reward(self) -> float | None:
        """The episode's reward, if the environment gives one."""
        if hasattr(self.instance, "get_reward"):
            self.rewards.append(float(await self.call(self.instance.get_reward)))
        return sum(self.rewards) if self.rewards else None

    async def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return await self.timeout.wait_for(noticing_outages(awaited(method, *arguments)))


class InvalidAction(Exception):
    """The reply is no action. The model reads why, and goes on."""

    def __init__(self, errors: Sequence[Any]) -> None:
        """`errors` are pydantic's."""
        faults = (f"{'.'.join(map(str, each['loc']))} {each['msg']}".strip() for each in errors)
        super().__init__(f"that is no action: {'; '.join(faults)}")


async def noticing_outages(call: Awaitable[Any]) -> Any:
    """The call's result. An environment that cannot reach its server may have lost its state there."""
    try:
        return await call
    except BrokenPipeError:  # of a program that it has started, which may be the model's
        raise
    except Exception as error:
        if outage := error if isinstance(error, ConnectionError) else outage_in(error):
            raise StateLost(f"agent.env: {outage!r}") from None
        raise
