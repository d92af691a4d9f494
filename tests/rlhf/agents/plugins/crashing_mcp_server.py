"""A test starts it five times, so it does without the SDK, which takes seconds to import."""

import json
import sys

for line in sys.stdin:
    request = json.loads(line)
    if (text := request.get("params", {}).get("arguments", {}).get("text", "")) == "exit":
        sys.exit(1)
    own = {"name": "own", "version": "1"}
    result = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": own},
        "tools/list": {"tools": [{"name": "shout", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": text.upper()}]},
    }.get(request["method"])
    answer = {"result": result} if result else {"error": {"code": -32601, "message": "no such method"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
