"""A tool call's arguments, typed as its schema says. Formats with tags give every value as text."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any

_KINDS = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_WORDS = {"true": True, "1": True, "false": False, "0": False, "none": None}
_SCHEMA_DEPTH = 8  # of references and unions, which may form a cycle


def typed(arguments: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """A text that the schema allows stays as it is, and so does one that fits none of its types."""
    properties = parameters.get("properties") or {}
    return {
        name: _read(value, set(_kinds(properties.get(name), parameters, value, _SCHEMA_DEPTH)))
        if isinstance(value, str)
        else value
        for name, value in arguments.items()
    }


def _read(text: str, kinds: set[str]) -> Any:
    if "string" in kinds:
        return text
    kinds = kinds | {"integer"} if "number" in kinds else kinds
    for read in json.loads, int, float, lambda text: _WORDS[text.strip().lower()]:
        with suppress(ValueError, KeyError):
            if _KINDS.get(type(value := read(text))) in kinds:
                return value
    return text


def _kinds(schema: Any, root: dict[str, Any], text: str, depth: int) -> Iterator[str]:
    """The names of the types that a schema allows. A list of choices allows text only if it has this one."""
    if not isinstance(schema, dict) or not depth:
        return
    declared = schema.get("type") or []
    yield from [declared] if isinstance(declared, str) else declared
    if schema.get("nullable"):  # as transformers writes an optional parameter
        yield "null"
    for choice in [schema["const"]] if "const" in schema else schema.get("enum") or ():
        yield "string" if choice == text else _KINDS.get(type(choice), "")
    inner = [each for union in ("anyOf", "oneOf", "allOf") for each in schema.get(union) or ()]
    if reference := schema.get("$ref"):
        inner.append(reduce(lambda part, name: part.get(name, {}), reference.split("/")[1:], root))
    for each in inner:
        yield from _kinds(each, root, text, depth - 1)
