"""The built-in `math`. It has a file to itself because math-verify is slow to import.

math-verify compares two answers well. It finds LaTeX only between delimiters, and prefers a box or a
phrase such as "final answer" wherever that stands, so the final answer is picked out here.
"""

import re
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

from rlhf.rewards.graders import references

_BOX = re.compile(r"\\(boxed|fbox)\b")
_ANNOUNCEMENT = re.compile(
    r"""(?P<supposed> \b(if|whether|suppose|assume|assuming|unless)\b [^.,\n]{0,20} )?
    ( <answer>
    | \banswers?\b [*_ ]* ( [:=] | (?=\n) | (to\ [^.:\n]{1,40}?\ )? (is|are|should\ be|must\ be)\b :? )
    | ^\#{4} (?! .* (?<![\\a-z]) [a-z]{3} )  # GSM8K's marker, but not a heading
    )""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_DELIMITED = r"\$\$.+?\$\$|\\\[.+?\\\]|\\\(.+?\\\)|(?<!\\)\$(?:\\\$|[^$\n])+\$(?!\d)"
_PROSE = re.compile(  # what is not mathematics
    rf"""(?P<kept> {_DELIMITED}
        | \\(text\w*|mbox|mathrm|begin|end) \s* \{{ [^{{}}]* \}} | \\[A-Za-z]+ | \\.
        | (sqrt|pi|sin|cos|tan|cot|sec|csc|log|ln|exp) (?![a-z]) )
    | (?<!\S) [A-Za-z']{{2,}} (?=[,.:;!?]?(\s|$)) (?!\s*[-+=^/]\s)  # a word, but not `xy + 1`
    | (?<!\S) \(? [A-Za-z']{{3,}} (?![\w^])
    | (?<!\S) [Ia] (?=\ [a-z]{{2}})
    | [.?] (?=\s|$)  # the end of a sentence
    """,
    re.DOTALL | re.VERBOSE,
)
_JOINING = ("and", "or")
_LONGEST_ANSWER = 400  # characters. More is babble, which should score 0 and not time the parser out
_ANNOUNCEMENTS_TRIED = 8  # a response that repeats itself may have thousands


def math(solution_str: str, ground_truth: Any) -> float:
    """1 if the response's final answer is mathematically equal to the reference."""
    expected = [form for answer in references(ground_truth) for form in _reference(answer)]
    # By default math-verify passes its own errors and timeouts off as wrong answers.
    return float(verify(expected, _final_answer(solution_str), raise_on_error=True))


@lru_cache(maxsize=4096)
def _reference(answer: str) -> list[Any]:
    delimited = "\\boxed" in answer or answer.replace("\\$", "").count("$") > 1
    forms = parse(answer, raise_on_error=True) if delimited else _parsed_latex(answer)
    if not forms:
        raise ValueError(f"math-verify cannot read the reference answer {answer!r:.200}")
    return forms


def _final_answer(response: str) -> list[Any]:
    """The parsed forms of the last answer that is boxed or announced, else of the last one stated."""
    # Reasoning holds guesses. A response that never leaves it has given no answer.
    text = response.rpartition("</think>")[2].partition("<think>")[0]
    boxes = [match.start() for match in _BOX.finditer(text)]
    announcements = _ANNOUNCEMENT.finditer(text, boxes[-1] if boxes else 0)
    ends = [match.end() for match in announcements if not match["supposed"]]
    rests = [text[end:].partition("</answer>")[0] for end in ends[-_ANNOUNCEMENTS_TRIED:]]
    for rest in reversed(rests):
        if forms := _leading_answer(rest):
            return forms
    if boxes:
        return parse(text[boxes[0] :].replace("\\fbox", "\\boxed"), raise_on_error=True)
    return (rests and _last_stated(rests[-1])) or _last_stated(text)


def _leading_answer(text: str) -> list[Any]:
    """The parsed forms of the mathematics that a text begins with, if it begins with no word."""
    text = _without_markdown(text).lstrip(" :")
    is_below_heading, text = text.startswith("\n"), text.lstrip()
    display = re.match(_DELIMITED, text, re.DOTALL)  # it may have several lines
    start = display.end() if display else 0
    line = text[:start] + text[start:].partition("\n")[0]
    pieces = _mathematics(line)
    if not pieces or not line.startswith(pieces[0]):
        return []
    if is_below_heading and (len(pieces) > 1 or re.match(r"\d+[.)] ", line)):
        return []  # the first step of a solution
    if re.search(_DELIMITED, pieces[0], re.DOTALL):
        return parse(f" {pieces[0]} ", [LatexExtractionConfig()], raise_on_error=True)
    return _parsed_latex(pieces[0])


def _last_stated(text: str) -> list[Any]:
    """The parsed forms of a text's last expression, or of the text if it is one word, such as a name."""
    bare = _without_markdown(text).lstrip(" \n:").rstrip(" \n.")
    if bare.isalpha() and len(bare) > 1 and bare not in ("pi", "π"):
        return _parsed_latex(f"\\text{{{bare}}}")
    pieces = _mathematics(bare.rpartition("\n")[2])
    is_bare = pieces and not re.search(_DELIMITED, pieces[-1])
    if is_bare and (pieces == [bare] or re.search(r"\\[a-z]|[√π^]|sqrt", pieces[-1])):
        return _parsed_latex(pieces[-1])
    return parse(text, raise_on_error=True)


def _without_markdown(text: str) -> str:
    """Without the marks of bold text and code. The `**` of `2**3` stays."""
    return re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(])|`", "", text)


def _mathematics(line: str) -> list[str]:
    """The stretches of a line between its words. Those that `and` or `or` join stay together."""
    pieces, start = [], 0
    for match in _PROSE.finditer(line):
        if not match["kept"] and match[0] not in _JOINING:
            pieces.append(line[start : match.start()])
            start = match.end()
    pieces.append(line[start:])
    trimmed = (re.sub(r"^[\s,:;]*((and|or)\b\s*)?|[\s,:;]*(\b(and|or)\s*)?$", "", piece) for piece in pieces)
    return [piece for piece in trimmed if re.search(r"[^\W_]", piece) and len(piece) <= _LONGEST_ANSWER]


def _parsed_latex(bare: str) -> list[Any]:
    """Also takes what is typed for LaTeX in plain text: `2√3`, `sqrt(3)` and `pi`."""
    bare = re.sub(r"^\$(?=[\d.])", "", bare)  # an amount of money
    bare = re.sub(r"(?:√|(?<![\\A-Za-z])sqrt)\s*(?:\(([^()]*)\)|(\d+|\w))", r"\\sqrt{\1\2}", bare)
    bare = re.sub(r"π|(?<![\\A-Za-z])pi(?![A-Za-z])", r"\\pi ", bare).replace("\u2212", "-")
    return parse(f"\\boxed{{{bare}}}", raise_on_error=True)
