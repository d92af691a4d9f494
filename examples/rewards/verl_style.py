"""verl's two forms.

reward.fn=examples/rewards/verl_style.py:compute_score reward.kwargs.format_score=0.2
"""

import re


def compute_score(data_source, solution_str, ground_truth, extra_info=None, format_score=0.1):
    """One sample a call. Numbers beside `score` are logged, here as reward/compute_score/correct."""
    given = re.findall(r"####\s*(-?[\d,]+)", solution_str)
    expected = str(ground_truth).rpartition("####")[2].strip()
    correct = bool(given) and given[-1].replace(",", "") == expected.replace(",", "")
    return {"score": 1.0 if correct else format_score * bool(given), "correct": correct}


def compute_scores(data_sources, solution_strs, ground_truths, extra_infos):
    """The responses to one prompt in each call."""
    return list(map(compute_score, data_sources, solution_strs, ground_truths, extra_infos))
