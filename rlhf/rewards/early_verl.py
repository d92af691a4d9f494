"""Rewards for early forks of verl, whose `solution_str` was the prompt and the response together."""

import inspect
import re
from pathlib import Path
from typing import Any

_QUOTED_MARKER = re.compile(
    r"""["'](?:\\n|\s)*(Assistant: ?|ASSISTANT: ?|<\\?\|im_start\\?\|>assistant|<\|assistant\|>"""
    r"""|<\uff5cAssistant\uff5c>|<\|start_header_id\|>assistant(?:<\|end_header_id\|>)?|\[/INST\]"""
    r"""|<start_of_turn>model|assistant(?=\\n))(?:\\n)*(?:["']|\\s|\(\.)"""
)


def assistant_marker_in(function: Any) -> str | None:
    """The start of an assistant's turn, if the function's file or a sibling that it imports quotes one."""
    function = inspect.unwrap(getattr(function, "func", function))
    function = function if inspect.isroutine(function) else type(function).__call__
    if not hasattr(function, "__code__"):
        return None
    own = Path(function.__code__.co_filename)
    imported = [each for each in function.__globals__.values() if inspect.isfunction(each)]
    files = {Path(each.__code__.co_filename) for each in imported}
    modules = [each for each in function.__globals__.values() if inspect.ismodule(each)]
    files |= {Path(vars(each).get("__file__") or "") for each in modules}
    for file in (own, *sorted(each for each in files if own.parent in each.parents[:2])):
        if file.is_file() and (match := _QUOTED_MARKER.search(file.read_text("utf-8", "replace"))):
            return match[1]
    return None
