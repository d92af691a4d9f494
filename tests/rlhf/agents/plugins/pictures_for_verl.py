import PIL.Image
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse


class Brighten(BaseTool):
    async def execute(self, instance_id, parameters, agent_data):
        grey = agent_data.image_data[-1].getpixel((0, 0))[0] + 1
        return ToolResponse(text="done", image=[PIL.Image.new("RGB", (8, 8), (grey,) * 3)]), None, {}
