from mcp.server import MCPServer

server = MCPServer("own")


@server.tool()
def shout(text: str) -> str:
    """The text in capitals."""
    if not text:
        raise ValueError("nothing to shout")
    return text.upper()


server.run()
