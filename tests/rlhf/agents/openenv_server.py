"""A stand-in for the server of openenv 0.10, on loopback. `tests/integrations/` runs the real one."""

import json
import threading
import time
from collections import Counter

from pydantic import BaseModel, ConfigDict, ValidationError
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

LATE_S = 60


class Guess(BaseModel):
    model_config = ConfigDict(extra="forbid")

    number: int
    metadata: dict = {}


class Move(Guess):
    piece: str


class CallTool(BaseModel):
    type: str = "call_tool"
    tool_name: str
    arguments: dict = {}


def observation(reward=None, done=False, **fields):
    data = {"observation": fields | {"metadata": {}}, "reward": reward, "done": done}
    return {"type": "observation", "data": data}


def error(code, message="", **fields):
    return {"type": "error", "data": {"code": code, "message": message, **fields}}


class OpenEnvServer:
    """Its number is 7. A guess of 13 fails, and the first guess of 99 loses the connection.

    A wait of `LATE_S` is answered only once the next request has come.
    """

    def __init__(self, action=Guess, capacity=100, login=None):
        self._action, self._login, self.room = action, login, threading.Semaphore(capacity)
        self.counts, self.resets, self.redirect = Counter(), [], None

    def __enter__(self):
        self._server = serve(self._session, "127.0.0.1", 0, process_request=self._request)
        self.url = f"http://127.0.0.1:{self._server.socket.getsockname()[1]}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()

    def _request(self, connection, request):
        self.counts[route := request.path.partition("?")[0]] += 1
        if request.headers.get("Authorization") != self._login:
            return connection.respond(401, "Who?")
        if route == "/schema":
            return connection.respond(200, json.dumps({"action": self._action.model_json_schema()}))
        if route == "/ws" and self.redirect:
            (response := connection.respond(307, "")).headers["Location"] = self.redirect
            return response
        return None if route == "/ws" else connection.respond(404, "No.")

    def _session(self, connection):
        if not self.room.acquire(blocking=False):
            self.counts["refused"] += 1
            return connection.send(json.dumps(error("CAPACITY_REACHED")))
        try:
            request = json.loads(connection.recv())
            while answer := self._answer(request):
                is_late = request.get("data", {}).get("arguments") == {"seconds": LATE_S}
                following = connection.recv() if is_late else None
                connection.send(json.dumps(answer))
                request = json.loads(following or connection.recv())
        except ConnectionClosed:
            pass
        finally:
            self.room.release()
        return None

    def _answer(self, request):
        if request["type"] == "state":
            return error("EXECUTION_ERROR", "no state before a reset")
        if request["type"] == "reset":
            self.resets.append(request["data"])
            return observation(hint="Guess.")
        if request["data"] == {"type": "list_tools"}:
            return observation(tools=[{"name": "wait", "description": "Waits.", "input_schema": {}}])
        try:
            action = self._action.model_validate(request["data"])
        except ValidationError as invalid:
            return error("VALIDATION_ERROR", errors=invalid.errors())
        if isinstance(action, CallTool):
            if (seconds := action.arguments["seconds"]) < 0:
                return observation(result=None, error={"error_type": "invalid_args", "message": "negative"})
            time.sleep(0 if seconds == LATE_S else seconds)
            return observation(
                0.5, result={"content": [{"type": "text", "text": f"{seconds} s"}]}, error=None
            )
        self.counts[action.number] += 1
        if action.number == 13:
            return error("EXECUTION_ERROR", "unlucky")
        if action.number == 99 and self.counts[99] == 1:
            return None
        return observation(1, True, hint="right") if action.number == 7 else observation(-0.25, hint="wrong")
