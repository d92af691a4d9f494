"""TRL's form.

reward.fn=[gsm8k,examples/rewards/trl_style.py:brevity] reward.weights=[1,0.1]
"""


def brevity(completion_ids, log_metric, target=200, **kwargs):
    """1 up to `target` tokens, and less beyond. Each column of the data is a list in `kwargs`."""
    lengths = [len(ids) for ids in completion_ids]
    log_metric("longest", max(lengths))
    return [min(1.0, target / length) for length in lengths]


def mentions_answer(completions, answer, **kwargs):
    """Reads the column `answer`. None leaves this part out for a row that has none."""
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [
        float(str(wanted) in text) if wanted else None for text, wanted in zip(texts, answer, strict=True)
    ]
