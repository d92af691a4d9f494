"""The built-in `math`. It has a file to itself because math-verify is slow to import.

math-verify compares two answers well. It finds LaTeX only between delimiters, and prefers a box or a
phrase such as "final answer" wherever that stands, so the final answer is picked out here.
"""

import re
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

from rlhf.rewards.graders import references
from rlhf.rewards.numerals import readings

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
# Arithmetic in words, and its symbols. Cut off at the word, `3 over 4` would pass for 3.
_IN_WORDS = {
    r"(?<=\d) (times|multiplied by) (?=\d)": "*",
    r"(?<=\d) (over|divided by) (?=\d)": "/",
    r"(?<=\d) (plus|more than) (?=\d)": "+",
    r"\b(minus|negative) (?=\d)": "-",
    r"(?<![\d.])([\d.]+) (less|fewer) than (?=\d)": r"-\1+",
}
_QUANTITY = re.compile(  # a number with a currency, a unit or a flourish that LaTeX would misread
    r"""(\\?\$|[€£¥₹])? (?P<number> -? (\d{1,3} ([,\ ]\d{3})+ | \d+) (\.\d+ | /\d+)? ) (\s|\\[,;\ ])*
    ( (?P<percent> \\?% ) | °[CF]?
    | (?<=\s) [a-z]{1,3} (/(h|hr|s|sec|min|k?g|[ck]?m|[lL]) [²³]? | (?<=m)[²³]) )?
    [^\w\\^+*/=<>()\[\]{}√∞]*""",
    re.VERBOSE,
)
_TINY = re.compile(r"(?<![\d.])0\.0{5}\d{1,130}(?!\d)")
_LONGEST_ANSWER = 400  # characters. More is babble, which should score 0 and not time the parser out
_ANNOUNCEMENTS_TRIED = 8  # a response that repeats itself may have thousands


def math(solution_str: str, ground_truth: Any) -> float:
    """1 if the response's final answer is mathematically equal to the reference."""
    expected = [form for x in references(ground_truth) for text in _readings(x) for form in _reference(text)]
    given = [form for text in _readings(solution_str) for form in _final_answer(text)]
    # By default math-verify passes its own errors and timeouts off as wrong answers.
    return float(verify(expected, given, raise_on_error=True))


def geometry3k(solution_str: str, ground_truth: Any, format_score: float = 0.1) -> float:
    """`format_score` for reasoning in `<think>` tags and then a box, and the rest for a right last box."""
    _, has_box, boxed = solution_str.rpartition("\\boxed{")
    depths = accumulate({"{": 1, "}": -1}.get(each, 0) for each in boxed[:_LONGEST_ANSWER])
    answer = boxed[: next((at for at, depth in enumerate(depths) if depth < 0), 0)] if has_box else ""
    is_right = bool(answer.strip()) and math(f"\\boxed{{{answer}}}", ground_truth)
    after_reasoning = solution_str.partition("</think>")[2] if solution_str.startswith("<think>") else ""
    return (1 - format_score) * is_right + format_score * ("}" in after_reasoning.partition("\\boxed{")[2])


def _readings(text: str) -> list[str]:
    """math-verify rounds decimals to six places, so smaller ones become fractions."""
    return [_TINY.sub(lambda number: str(Fraction(number[0])), each) for each in readings(text)]


@lru_cache(maxsize=4096)
def _reference(answer: str) -> list[Any]:
    delimited = "\\boxed" in answer or answer.replace("\\$", "").count("$") > 1
    forms = _parsed(answer) if delimited else _parsed_latex(answer)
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
        return _parsed(text[_start_of_list(text, boxes) :].replace("\\fbox", "\\boxed"))
    return (rests and _last_stated(rests[-1])) or _last_stated(text)


def _start_of_list(text: str, boxes: list[int]) -> int:
    """Where the last box begins, or the first of those that no word but `and` or `or` parts from it."""
    for earlier, later in reversed(list(pairwise(boxes))):
        between = re.sub(r"\$|\\[][()]", " ", text[earlier:later])
        if any(map(_is_word, _PROSE.finditer(between))):
            return later
    return boxes[0]


def _is_word(match: re.Match[str]) -> bool:
    return not match["kept"] and match[0] not in _JOINING


def _leading_answer(text: str) -> list[Any]:
    """The parsed forms of the mathematics that a text begins with, if it begins with no word."""
    text = _without_markdown(text).lstrip(" :")
    is_below_heading, text = text.startswith("\n"), text.lstrip()
    display = re.match(_DELIMITED, text, re.DOTALL)  # it may have several lines
    start = display.end() if display else 0
    line = text[:start] + text[start:].partition("\n")[0]
    for words, symbols in _IN_WORDS.items():
        line = re.sub(words, symbols, line)
    pieces = _mathematics(line)
    if not pieces or not line.startswith(pieces[0]):
        return []
    if is_below_heading and (len(pieces) > 1 or re.match(r"\d+[.)] ", line)):
        return []  # the first step of a solution
    if re.search(_DELIMITED, pieces[0], re.DOTALL):
        return _parsed(f" {pieces[0]} ", [LatexExtractionConfig()])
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
    return _parsed(text)


def _without_markdown(text: str) -> str:
    """Without the marks of bold text and code. The `**` of `2**3` stays."""
    return re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(])|`", "", text)


def _mathematics(line: str) -> list[str]:
    """The stretches of a line between its words. Those that `and` or `or` join stay together."""
    pieces, start = [], 0
    for match in filter(_is_word, _PROSE.finditer(line)):
        pieces.append(line[start : match.start()])
        start = match.end()
    pieces.append(line[start:])
    trimmed = (re.sub(r"^[\s,:;]*((and|or)\b\s*)?|[\s,:;]*(\b(and|or)\s*)?$", "", piece) for piece in pieces)
    return [piece for piece in trimmed if re.search(r"[^\W_]", piece) and len(piece) <= _LONGEST_ANSWER]


def _parsed_latex(bare: str) -> list[Any]:
    """Also takes what is typed for LaTeX in plain text: `2√3`, `sqrt(3)` and `pi`."""
    if forms := _quantity(bare):  # `5!` may also be a factorial
        return forms + (_parsed(f"\\boxed{{{bare}}}") if re.fullmatch(r"\d{1,3}!", bare) else [])
    bare = re.sub(r"^\$(?=[\d.])", "", bare)  # an amount of money
    bare = re.sub(r"(?:√|(?<![\\A-Za-z])sqrt)\s*(?:\(([^()]*)\)|(\d+|\w))", r"\\sqrt{\1\2}", bare)
    bare = re.sub(r"π|(?<![\\A-Za-z])pi(?![A-Za-z])", r"\\pi ", bare)
    return _parsed(f"\\boxed{{{bare}}}")


def _quantity(text: str) -> list[Any]:
    """The parsed forms of the number, if the text is one quantity. A percentage equals 50 and 0.5 alike."""
    if not (match := _QUANTITY.fullmatch(text.strip())):
        return []
    number = re.sub("[, ]", "", match["number"])
    if match["percent"] and "/" in number:
        return _quantity(number) + _parsed(f"\\boxed{{{number}/100}}")
    return parse(f"{number}%" if match["percent"] else f"\\boxed{{{number}}}", raise_on_error=True)


def _parsed(text: str, *configs: Any) -> list[Any]:
    """math-verify 0.9 gives only the text of what it cannot parse, such as `50\\%` under Hydra's ANTLR."""
    forms = parse(text, *configs, raise_on_error=True)
    return (len(forms) == 1 and isinstance(forms[0], str) and _quantity(forms[0])) or forms
