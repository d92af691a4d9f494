def compute_score(data_source, solution_str, ground_truth, extra_info):
    """The share of even words."""
    words = solution_str.split()
    return sum(int(word[1:]) % 2 == 0 for word in words) / max(len(words), 1)
