"""The `math` grader takes the final answer. The cases are model-written and model-labelled."""

import pytest

from rlhf.rewards.graders import gsm8k
from rlhf.rewards.math_grader import math

# A right answer, and a wrong one that a careless reading would confuse with it.
ANSWERS = [
    (r"2\sqrt{3}", "2"),
    (r"\frac{\sqrt{2}}{2}", r"\sqrt{2}"),
    (r"-\dfrac{3}{4}", r"\dfrac{3}{4}"),
    (r"3\pi", "3"),
    (r"\left( 3, \frac{\pi}{2} \right)", r"\left( 3, \pi \right)"),
    (r"(-\infty, 2] \cup [5, \infty)", r"(-\infty, 2]"),
    ("6 - 5i", "6"),
    ("x^2 + 2x + 1", "x^2 + 1"),
    ("0.25", "25"),
    (r"\begin{pmatrix} 1/2 \\ 3 \end{pmatrix}", r"\begin{pmatrix} 3 \\ 1/2 \end{pmatrix}"),
]
WORDINGS = [
    "RIGHT",
    "First 7 + 1 = 8.\nAnswer: RIGHT",
    "**Final Answer:** RIGHT.",
    "The answer is RIGHT because 2 + 2 = 4. I checked it 3 times.",
    "The final answer is $RIGHT$. I hope it is correct.",
    "### Answer\n\\[\nRIGHT\n\\]",
    r"So we get \boxed{RIGHT}. If the answer is 7, the sum fails.",
    r"<think>Perhaps \boxed{WRONG}.</think> Answer: RIGHT",
    r"Perhaps \boxed{WRONG}.</think> It is $RIGHT$.",
    r"<think>The final answer is $WRONG$. I hope</think><answer>RIGHT</answer>",
    r"I get \boxed{WRONG}. Wait, that is off. The answer is RIGHT.",
    "Answer: WRONG\nNo, on second thought it is $\\boxed{RIGHT}$",
]
QUANTITIES = ["25%.", r"$25\%$.", r"\boxed{25\%}", "25°.", "€25.", "25 cm².", "25 km/h.", "25!"]
QUANTITIES += ["25 ✅", "25。", "25 - the total number of apples."]


@pytest.mark.parametrize("wording", WORDINGS)
def test_the_final_answer_decides(wording):
    for right, wrong in ANSWERS:
        response = wording.replace("RIGHT", right).replace("WRONG", wrong)
        assert (math(response, right), math(response, wrong)) == (1, 0), response


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("Answer: 2√3", r"\sqrt{12}", 1),
        ("Answer: 2*sqrt(3)/pi", r"\frac{2\sqrt{3}}{\pi}", 1),
        ("The answer is $1,200.50 a day.", "1200.5", 1),
        ("The answer is approximately 0.5", r"\frac12", 1),
        ("Answer: x = 3/4", "0.75", 1),
        ("Answer: Evelyn", r"\text{Evelyn}", 1),
        ("The answers are 1 and -2.", "-2, 1", 1),
        (r"The roots are \boxed{1} and \boxed{-2}.", "-2, 1", 1),
        (r"So the side is 2\sqrt{3}.", r"2\sqrt{3}", 1),
        (r"So the side is 2\sqrt{3}.", "2", 0),
        (r"\boxed{5}. The answer is correct, since 2 + 2 = 4.", "5", 1),
        ("\\boxed{5}\n#### 2. Check", "5", 1),
        ("Answer:\n1. Add 3 and 4 to get 7.\n2. Double it, so there are 14.", "14", 1),
        ("Answer: With 3 boxes, she has 12.", "12", 1),
        ("The answer is 5. This answer is correct because 2 + 2 = 4.", "5", 1),
        ("Answer: 1 or 2", "1", 0),
        ("Answer: 1 or 2", "2", 0),
        (r"<think>It may be \boxed{5}, but", "5", 0),
        (r"<think>\boxed{5}</think> I give up.", "5", 0),
        (".25", r"\frac14", 1),
        *[(f"The answer is {each}", "25", 1) for each in QUANTITIES],
        *[(f"The answer is {each}", "2", 0) for each in QUANTITIES],
        (r"\boxed{12.5\%}", "0.125", 1),
        ("Answer: 12.5", r"12.5\%", 1),
        ("Answer: 1 000", "1000", 1),
        ("Answer: 5!", "120", 1),
        ("Answer: 5 x/y", "5", 0),
        ("Answer: 5²", "5", 0),
        ("Answer: 2 million", "2", 0),
        ("Answer: 2.5 million", "2500000", 1),
        ("Answer: negative 3", "3", 0),
        ("Answer: 3 over 4", "0.75", 1),
        (r"\boxed{12}. Check: the answer is 3 times 4.", "3", 0),
        (r"\boxed{38}. So the answer is 2 less than 40.", "38", 1),
        (r"I get $\boxed{3}$. Hmm, redo. Final answer: $\boxed{5}$", "5", 1),
        pytest.param("a b " * 8000, "5", 0, id="babble"),
        ("", "5", 0),
    ],
)
def test_other_wordings(response, answer, score):
    assert math(response, answer) == score


# A spelling, its value, and what a careless reading makes of it.
NUMERALS = [
    ("3 1/2", "3.5", "3"),
    ("-3 1/2", "-3.5", "-2.5"),
    ("3 and 1/2", "3.5", "3"),
    ("3½", "3.5", "3"),
    ("½", "0.5", "1"),
    ("1\u20442", "0.5", "1"),
    ("1.5e3", "1500", "1.5"),
    ("1.5E-3", "0.0015", "1.5"),
    ("1e-7", "0.0000001", "0.0000002"),
    ("\uff11\uff12", "12", "1"),
    ("\u20135", "-5", "5"),
    (r"1\,000", "1000", "0"),
    ("1\u202f000", "1000", "1"),
    ("2 million", "2000000", "2"),
    (r"0.1\overline{6}", "1/6", "0.1"),
    ("6÷4", "1.5", "6"),
]


@pytest.mark.parametrize(
    ("spelling", "value", "misreading"),
    [*NUMERALS, ("1.5\u00d710³", "1500", "15"), ("2¹⁰", "1024", "2"), ("∛8", "2", "8")],
)
def test_a_number_counts_however_it_is_spelled(spelling, value, misreading):
    for wording in "Answer: N", r"\boxed{N}", "So we need N.":
        response = wording.replace("N", spelling)
        assert (math(response, value), math(response, misreading)) == (1, 0), response
    assert math(f"Answer: {value}", spelling) == 1


@pytest.mark.parametrize(("spelling", "value", "misreading"), NUMERALS)
def test_gsm8k_reads_the_same_spellings(spelling, value, misreading):
    assert (gsm8k(f"#### {spelling}", value), gsm8k(f"#### {spelling}", misreading)) == (1, 0)


def test_an_ambiguous_spelling_has_both_its_meanings():
    assert [math(r"\boxed{2e-1}", answer) for answer in ("0.2", "2e - 1", "2")] == [1, 1, 0]
    assert [math("The answers are 3 and 1/2.", answer) for answer in (r"3, \frac12", "3")] == [1, 0]


def test_a_guess_does_not_count_in_reasoning_that_the_template_has_opened(judge):
    words = ["<think>", "</think>", r"\boxed{5}"]
    score = judge(None, [{"prompt": "<think>", "answer": "5"}], words, fn="math")
    assert score(r"\boxed{5}", r"</think> \boxed{5}").reward.tolist() == [0, 1]
