"""An environment in OpenEnv's MCP form, served on loopback. It runs under the Python that has `openenv`."""

import sys

import fastmcp
import uvicorn
from openenv.core.env_server import Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Halving(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        server = fastmcp.FastMCP("halving")

        @server.tool
        def halve(number: int) -> int:
            """Half of an even number."""
            if number % 2:
                raise ValueError("it is odd")
            return number // 2

        super().__init__(server)

    def reset(self, **columns):
        return Observation()

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        observation.reward = float(isinstance(action, CallToolAction) and not observation.error)
        return observation

    def _step_impl(self, action, **options):
        raise NotImplementedError

    @property
    def state(self):
        return State()


app = create_fastapi_app(Halving, CallToolAction, CallToolObservation, max_concurrent_envs=4)
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
