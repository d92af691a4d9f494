"""Tools as verl takes them."""

from verl.tools.base_tool import BaseTool
from verl.tools.function_tool import function_tool
from verl.tools.schemas import ToolResponse


class Check(BaseTool):
    truths = {}

    async def create(self, instance_id=None, **kwargs):
        instance_id, response = await super().create(instance_id)
        self.truths[instance_id] = kwargs["create_kwargs"]["truth"]
        return instance_id, response

    async def execute(self, instance_id, parameters, **kwargs):
        assert kwargs["agent_data"].messages[-1]["role"] == "assistant" and len(self.config["key"]) == 16
        is_right = parameters["answer"] == self.truths[instance_id]
        return ToolResponse(text="right" if is_right else "wrong"), 0.5 * is_right, {}

    async def release(self, instance_id, **kwargs):
        del self.truths[instance_id]


@function_tool("lookup")
def look_up(key: str):
    """Looks up.

    Args:
        key: What.
    """
    return {key: 1}, 0.25, {}
