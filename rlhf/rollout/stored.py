"""An episode as JSON, with its arrays in base64. Reading one runs no code, as a pickle could."""

from base64 import b64decode, b64encode
from dataclasses import asdict, fields
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from rlhf.agents.episodes import Played
from rlhf.agents.tree import Tree
from rlhf.console import printable
from rlhf.data.nested import each_text
from rlhf.plugins.runner import Failure
from rlhf.rewards.contracts import Conversation
from rlhf.rollout.episode import Episode
from rlhf.secrets import redacted

_ARRAYS = {"ids": "<i4", "logprobs": "<f4", "versions": "<i4", "mask": "?", "after": "<i4"}
_CONVERSATION = TypeAdapter(Conversation)


def stored_episode(value: Any) -> Any:
    """`default` for `json.dumps`."""
    if isinstance(value, Failure):
        return asdict(value) | {"text": printable(value.text)}  # a traceback may quote a secret
    if not isinstance(value, Episode | Played | Tree | Conversation):  # such as a date in a message
        return str(value)
    members = {each.name: getattr(value, each.name) for each in fields(value)}
    if isinstance(value, Conversation):
        return members | {"messages": each_text(value.messages, redacted)}
    arrays = {name: members[name].astype(_ARRAYS[name]) for name in _ARRAYS.keys() & members}
    if (routes := members.get("routes")) is not None:
        members["routes"] = [routes.dtype.str, routes.shape, b64encode(routes.tobytes()).decode()]
    return members | {name: b64encode(array.tobytes()).decode() for name, array in arrays.items()}


def episode_from(stored: dict[str, Any]) -> Episode:
    if played := stored["played"]:
        members = _with_arrays(played)
        members["tree"] = played["tree"] and Tree(**_with_arrays(played["tree"]))
        members["conversation"] = _CONVERSATION.validate_python(played["conversation"])
        played = Played(**members)
    return Episode(**_with_arrays(stored) | {"played": played})


def _with_arrays(stored: dict[str, Any]) -> dict[str, Any]:
    names = _ARRAYS.keys() & stored
    if stored.get("routes"):
        dtype, shape, content = stored["routes"]
        stored = stored | {"routes": np.frombuffer(b64decode(content), dtype).reshape(shape)}
    return stored | {name: np.frombuffer(b64decode(stored[name]), _ARRAYS[name]) for name in names}
