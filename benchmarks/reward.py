"""The reward of every workload, in verl's form."""


def compute_score(solution_str: str, **_: object) -> float:
    """The share of words whose number is odd."""
    words = solution_str.split()
    return sum(word[-1] in "13579" for word in words) / max(len(words), 1)
