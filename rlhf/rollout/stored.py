"""A group's episodes as JSON, with their arrays in base64. Reading one runs no code, as a pickle could."""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping, Set
from dataclasses import asdict
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from models.images import Image
from rlhf.chat.plain import each_text
from rlhf.console import printable
from rlhf.episode import Episode, Group, Turn
from rlhf.grade import Grade
from rlhf.plugins.runner import Failure
from rlhf.runs.stored_images import IMAGE, restored_spans, stored_images
from rlhf.secrets import redacted
from workers.completion import Completion

type Stored = dict[str, Any]

_ARRAY = "ndarray"  # the one key of an array's dict
_LAST = object()  # is written when all images have been met
_GRADES: TypeAdapter = TypeAdapter(tuple[Grade | Failure | None, dict[int, Grade | Failure]])


def stored_group(group: Group) -> Stored:
    """What `as_json` needs of a group, which may change afterwards."""
    return {"allowance": group.allowance, "episodes": list(map(_stored_episode, group.episodes))}


def _stored_episode(episode: Episode) -> Stored:
    """Its messages are one text, so that nothing in them is taken for an array."""
    fields = {name: x for name, x in vars(episode).items() if name not in ("prompt", "text", "score")}
    messages = json.dumps(each_text(episode.messages, redacted))
    return fields | {"messages": messages, "turns": [dict(vars(turn)) for turn in episode.turns]}


def as_json(state: Stored, of_data: Set[Image] = frozenset()) -> bytes:
    """Under `images` it has the bytes of each image but those `of_data`, which a resume reads again."""
    images: dict[Image, None] = {}

    def plain(value: Any) -> Any:
        if value is _LAST:
            return stored_images(each for each in images if each not in of_data)
        if isinstance(value, Image):
            images[value] = None
            return {IMAGE: value.hash}
        if isinstance(value, Failure):
            return asdict(value) | {"text": printable(value.text)}  # a traceback may quote a secret
        return {_ARRAY: [value.dtype.str, value.shape, b64encode(value.tobytes()).decode()]}

    return json.dumps(state | {"images": _LAST}, default=plain).encode()


def from_json(content: bytes) -> Stored:
    return json.loads(
        content, object_hook=lambda x: _array(*x[_ARRAY]) if isinstance(x.get(_ARRAY), list) else x
    )


def restore_group(
    group: Group, stored: Stored, segment_tokens: int, images: Mapping[str, Image] = {}
) -> None:
    """Give a new group the episodes that were stored of it. `images` has all that they show."""
    is_old = "rounds" in stored
    group.allowance = stored["rounds"] * segment_tokens if is_old else stored["allowance"]
    for at, each in enumerate(stored["episodes"]):
        episode = Episode(
            group.prompt, **(_from_format_2(each, group, at) if is_old else _fields(each, images))
        )
        episode.grade, episode.live_grades = _GRADES.validate_python((episode.grade, episode.live_grades))
        group.episodes[at] = episode


def _fields(stored: Stored, images: Mapping[str, Image]) -> Stored:
    def with_spans(fields: Stored) -> Stored:
        return fields | {"images": restored_spans(fields.get("images", ()), images)}

    turns = [
        Turn(
            **with_spans(each | {"completion": Completion(*each["completion"]), "stop": tuple(each["stop"])})
        )
        for each in stored["turns"]
    ]
    shown = tuple(images[each[IMAGE]] for each in stored.get("message_images", ()))
    return with_spans(stored) | {
        "turns": turns,
        "messages": json.loads(stored["messages"]),
        "message_images": shown,
    }


def _array(dtype: str, shape: Any, content: str) -> np.ndarray:
    return np.frombuffer(b64decode(content), dtype).reshape(shape)


def _from_format_2(stored: Stored, group: Group, at: int) -> Stored:
    """The fields of an episode that a checkpoint of format 2 holds."""
    played = stored["played"]
    talk = played["conversation"] if played else {"grade": None, "live_grades": {}}
    if not stored["ids"] or any(isinstance(x, dict) for x in (talk["grade"], *talk["live_grades"].values())):
        return {}  # it has not begun, or has failed and is played again
    tokens, sampling = played["tree"] if played else stored, group.sampling
    ids, versions = _array("<i4", -1, tokens["ids"]), _array("<i4", -1, stored["versions"])
    columns = {"sampler_logprobs": _array("<f4", -1, tokens["logprobs"]), "versions": versions}
    if tokens.get("routes"):  # a single response's had no entry for its last token
        columns["routes"] = np.pad(_array(*tokens["routes"]), [(0, int(not played)), (0, 0), (0, 0)])
    ended = {"has_ended": True, "ids": ids, "columns": columns, "truncated": stored["truncated"]}
    if not played:
        context, completion = np.array(group.prompt.ids, np.int32), Completion(ids, columns, truncated=True)
        turn = Turn(context, completion, group.seed + at, sampling.max_tokens, sampling.stop)
        return ended | {"context": context} if stored["has_ended"] else {"turns": [turn]}
    start, mask = tokens["prompt_length"], _array("?", -1, tokens["mask"])
    columns["sampler_logprobs"] = columns["sampler_logprobs"][start:]
    columns["versions"] = np.zeros(len(ids) - start, np.int32)
    columns["versions"][mask[start:]] = versions
    tree = {"ids": ids[start:], "mask": mask[start:], "after": _array("<i4", -1, tokens["after"])[start:]}
    return (
        talk | ended | tree | {"context": ids[:start], "transcript": talk["ids"], "counts": played["counts"]}
    )
