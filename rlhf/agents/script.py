"""A stand-in for the model, so that `rlhf check` can play an episode without weights."""

from concurrent.futures import Future

import numpy as np

from rlhf.chat.formats import Schemas
from rlhf.chat.renderer import Renderer
from rlhf.data.prompts import Prompt
from rlhf.episode import Turn
from workers.completion import Completion

_EXAMPLES = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


class Script:
    """It calls the first tool once, with made-up arguments, and from then on gives the row's answer."""

    def __init__(self, renderer: Renderer, prompt: Prompt) -> None:
        self._renderer, self._prompt, self._has_called = renderer, prompt, False

    def __call__(self, turn: Turn, tools: Schemas) -> Future[Completion]:
        text = "I do not know." if self._prompt.answer is None else str(self._prompt.answer)
        if tools and not self._has_called:
            function, self._has_called = tools[0].get("function", tools[0]), True
            parameters = function.get("parameters") or {}
            kinds = {
                name: parameters["properties"][name].get("type") for name in parameters.get("required", ())
            }
            arguments = {name: _EXAMPLES.get(str(kind), "1") for name, kind in kinds.items()}
            call = {"name": function["name"], "arguments": arguments}
            text = (self._renderer.format.written(call, tools, self._prompt.variables or {}) or ("", text))[1]
        tokenizer, stop_ids = self._renderer.tokenizer, self._renderer.stop_ids
        end = [tokenizer.eos_token_id] if tokenizer.eos_token_id in stop_ids else list(stop_ids[:1])
        whole = self._renderer.encode_part(text) + end
        ids = np.array(whole[: turn.max_tokens], np.int32)
        future: Future[Completion] = Future()
        future.set_result(Completion(ids, {}, len(ids) < len(whole)))
        return future
