"""A group's episodes as JSON, with their arrays in base64. Reading one runs no code, as a pickle could."""

import json
from base64 import b64decode, b64encode
from dataclasses import asdict
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from rlhf.console import printable
from rlhf.data.nested import each_text
from rlhf.episode import Episode, Group, Turn
from rlhf.grade import Grade
from rlhf.plugins.runner import Failure
from rlhf.secrets import redacted
from workers.completion import Completion

type Stored = dict[str, Any]

_OF_RESPONSES = ("ids", "columns", "truncated")  # the fields that are stored of an episode that has ended
_OF_AGENTS = (
    *("context", "mask", "after", "messages", "prompt_messages", "transcript"),
    *("grade", "is_final", "tool_rewards", "live_grades", "counts"),
)
_GRADES: TypeAdapter = TypeAdapter(tuple[Grade | Failure | None, dict[int, Grade | Failure]])


def stored_group(group: Group) -> Stored:
    """What `as_json` needs of a group, which may change afterwards. Scores are not stored."""
    return {"allowance": group.allowance, "episodes": list(map(_stored_episode, group.episodes))}


def _stored_episode(episode: Episode) -> Stored:
    if not episode.has_ended:
        return {
            "turns": [
                (*x.completion, x.seed, x.max_tokens, x.known_tokens)
                for x in episode.turns
                if np.array_equal(x.context, episode.prompt.ids)
            ]
        }
    if episode.messages is None:
        return {name: getattr(episode, name) for name in _OF_RESPONSES}
    stored = {name: getattr(episode, name) for name in _OF_RESPONSES + _OF_AGENTS}
    return stored | {"messages": each_text(episode.messages, redacted)}


def as_json(state: Stored) -> bytes:
    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.dtype.str, value.shape, b64encode(value.tobytes()).decode()
        if isinstance(value, Failure):
            return asdict(value) | {"text": printable(value.text)}  # a traceback may quote a secret
        return str(value)  # such as a date in a message

    return json.dumps(state, default=plain).encode()


def restore_group(group: Group, stored: Stored, segment_tokens: int) -> None:
    """Give a new group the episodes that were stored of it."""
    if "rounds" in stored:
        episodes = [_from_format_2(each, group, at) for at, each in enumerate(stored["episodes"])]
        stored = json.loads(as_json({"allowance": stored["rounds"] * segment_tokens, "episodes": episodes}))
    group.allowance, group.episodes = stored["allowance"], [_episode(x, group) for x in stored["episodes"]]


def _episode(stored: Stored, group: Group) -> Episode:
    prompt, context, stop = group.prompt, np.array(group.prompt.ids, np.int32), group.sampling.stop
    if "turns" in stored:  # an agent gives a turn its own context and stop strings when it asks for it again
        turns = [
            Turn(context, Completion(_array(*ids), _arrays(columns), cut), seed, most, stop, 0, known)
            for ids, columns, cut, seed, most, known in stored["turns"]
        ]
        return Episode(prompt, turns)
    arrays = _arrays({name: stored[name] for name in ("context", "ids", "mask", "after") if name in stored})
    fields: Stored = {"context": context} | stored | arrays | {"columns": _arrays(stored["columns"])}
    grades = _GRADES.validate_python((stored.get("grade"), stored.get("live_grades", {})))
    fields["grade"], fields["live_grades"] = grades
    return Episode(prompt, has_ended=True, **fields)


def _arrays(stored: Stored) -> dict[str, np.ndarray]:
    return {name: _array(*each) for name, each in stored.items()}


def _array(dtype: str, shape: Any, content: str) -> np.ndarray:
    return np.frombuffer(b64decode(content), dtype).reshape(shape)


def _from_format_2(stored: Stored, group: Group, at: int) -> Stored:
    """An episode as checkpoints of format 2 hold it, as `_stored_episode` would give it."""
    played = stored["played"]
    talk = played["conversation"] if played else {"grade": None, "live_grades": {}}
    if not stored["ids"] or any(isinstance(x, dict) for x in (talk["grade"], *talk["live_grades"].values())):
        return {"turns": []}  # it has not begun, or has failed and is played again
    tokens = played["tree"] if played else stored
    ids, versions = _array("<i4", -1, tokens["ids"]), _array("<i4", -1, stored["versions"])
    columns = {"sampler_logprobs": _array("<f4", -1, tokens["logprobs"]), "versions": versions}
    if not played:
        episode = {"ids": ids, "columns": columns, "truncated": stored["truncated"]}
    else:
        start, mask = tokens["prompt_length"], _array("?", -1, tokens["mask"])
        columns["versions"] = np.zeros(len(ids), np.int32)
        columns["versions"][mask] = versions
        columns = {name: column[start:] for name, column in columns.items()}
        tree = {"ids": ids, "mask": mask, "after": _array("<i4", -1, tokens["after"])}
        episode = talk | {name: column[start:] for name, column in tree.items()}
        episode |= {"context": ids[:start], "columns": columns, "transcript": talk["ids"]}
        episode |= {"truncated": played["truncated"], "counts": played["counts"]}
    if tokens.get("routes"):  # a single response's had no entry for its last token
        columns["routes"] = np.pad(_array(*tokens["routes"]), [(0, int(not played)), (0, 0), (0, 0)])
    if stored["has_ended"]:
        return episode
    return {"turns": [(ids, columns, True, group.seed + at, group.sampling.max_tokens, 0)]}
