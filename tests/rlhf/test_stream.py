"""Samples are scored while others still decode, and each reward finds its sample."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

import rlhf
from rlhf.job import Job
from rlhf.rollout.stream import RolloutStream
from rlhf.runs.step import Progress, Step
from tests.cluster import wait_until
from tests.tiny import write_jsonl
from workers.spec import Completion, Completions

REWARD = """
def compute_score(solution_str, ground_truth):
    open(f"scored {solution_str}", "w").close()
    return ground_truth * int(solution_str[1:])
"""


class BackwardEngines:
    """They end the last sample first, and no further one until that has been scored.

    Sample i of the prompt `wN` is the word N + i.
    """

    def __init__(self):
        self.busy, self._unscored = [], None

    def forget(self):
        self.busy.clear()

    def usage(self):
        return 0, 0

    def submit(self, requests):
        self.busy += [
            (each.number + at, each.prompt[0] + at)
            for each in requests
            for at in range(each.sampling.samples)
        ]

    def advance(self):
        if self._unscored:
            wait_until(Path(f"scored w{self._unscored}").exists, 30)
        number, self._unscored = self.busy.pop()
        return Completions([Completion(number, np.array([self._unscored]), np.zeros(1), False)], version=0)


def test_a_sample_is_scored_before_the_next_has_ended(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("reward.py").write_text(REWARD)
    write_jsonl("a.jsonl", [{"prompt": "w10", "answer": 1}, {"prompt": "w20", "answer": -1}])
    given = [f"model.path={tiny()}", "data.train=a.jsonl", "data.shuffle=false", "reward.fn=reward.py"]
    given += ["batch.prompts=2", "batch.samples_per_prompt=2", "rollout.max_response_tokens=4"]
    job = Job.of(rlhf.load_config(given))
    workers = SimpleNamespace(engines=BackwardEngines(), weights=SimpleNamespace(deliver=lambda: None))
    with job.running(None), RolloutStream(job, workers).take(Step(Progress())) as (_, batch):
        pass
    assert batch.response_ids.tolist() == [10, 11, 20, 21]
    assert batch["reward"].tolist() == [10, 11, -20, -21]
