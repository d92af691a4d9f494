"""Writes the page of all keys from their classes: `python -m rlhf.config.page docs/settings.md`."""

import json
import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from rlhf.config.loading import SCHEMAS, format_override, keys_of

_INTRODUCTION = """\
# Settings

`make docs` writes this page from the settings classes.

A key is given as `key=value`, or in a YAML file with `--config-name NAME --config-dir DIR`. Quote a value
that holds spaces or brackets for Hydra as well as for the shell: `"data.system_prompt='Be brief.'"`.
`${oc.env:NAME}` reads the environment, and stays unresolved wherever the settings are recorded.

An unknown key is refused, and so is one that the other keys leave without effect. The first tables are
those of `rlhf train`. The commands `check`, `plan`, `eval` and `score` take those of them that they use.
[`algorithm=NAME`](algorithms.md) chooses a preset, which changes some of these defaults.
"""
_SUPERVISED = ("sft", "rm", "dpo")
_TYPES = {"string": "text", "boolean": "true, false", "object": "mapping"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_HEADER = "| key | values | default | meaning |\n|---|---|---|---|"


def settings_page() -> str:
    train = _rows("train")
    parts = [_INTRODUCTION]
    for section, keys in groupby(train, lambda key: key.partition(".")[0]):
        parts.append("\n".join([f"## {section}\n", _HEADER, *(train[key] for key in keys), ""]))
    for command in _SUPERVISED:
        rows = _rows(command)
        absent = ", ".join(f"`{name}`" for name in _absent(train, rows))
        own = [row for key, row in rows.items() if row != train.get(key)]
        lead = f"## rlhf {command}\n\nIt has the keys of `train` without {absent}. These are new or differ:\n"
        parts.append("\n".join([lead, _HEADER, *own, ""]))
    return "\n".join(parts)


def _rows(command: str) -> dict[str, str]:
    fields = keys_of(SCHEMAS[command])
    return {key: _row(key, field) for key, field in fields.items()}


def _absent(train: dict[str, str], own: dict[str, str]) -> Iterator[str]:
    """A section stands for its keys if the command has none of them."""
    sections = {key.partition(".")[0] for key in own}
    names = (key if key.partition(".")[0] in sections else f"{key.partition('.')[0]}.*" for key in train)
    return (name for name in dict.fromkeys(names) if name not in own)


def _row(key: str, field: FieldInfo) -> str:
    schema = TypeAdapter(field.rebuild_annotation()).json_schema()
    default = "required" if field.is_required() else f"`{format_override('', field.default)[1:]}`"
    cells = (f"`{key}`", _values(schema, schema.get("$defs", {})), default, field.description or "")
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def _values(schema: dict[str, Any], definitions: dict[str, Any]) -> str:
    if "$ref" in schema:
        return _values(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in schema:
        return " or ".join(_values(each, definitions) for each in schema["anyOf"])
    if choices := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return ", ".join(f"`{json.dumps(each).strip('"')}`" for each in choices)
    if schema["type"] == "array":
        if "prefixItems" in schema:
            return f"[{', '.join(_values(each, definitions) for each in schema['prefixItems'])}]"
        return f"list of {_values(schema['items'], definitions)}"
    bounds = ", ".join(f"{sign} {schema[name]:g}" for name, sign in _BOUNDS.items() if name in schema)
    return f"{_TYPES.get(schema['type'], schema['type'])} {bounds}".strip()


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(settings_page(), "utf-8")
