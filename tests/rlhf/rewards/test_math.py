"""The `math` grader takes the final answer. The cases are model-written and model-labelled."""

import pytest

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
        pytest.param("a b " * 8000, "5", 0, id="babble"),
        ("", "5", 0),
    ],
)
def test_other_wordings(response, answer, score):
    assert math(response, answer) == score
