"""How loading prompts scales, how fast GSM8K is graded, and how fast oversized rows are refused.

    python -m benchmarks.data_and_rewards [loading] [grading] [refusing] [--rows 1000000]

Needs GSM8K in ../shared. Exits with status 1 if a target is missed.
"""

import argparse
import gzip
import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from models.errors import UserError
from rlhf.config.data import DataSettings
from rlhf.config.schemas import Config
from rlhf.data.prompts import load_prompts
from rlhf.data.rows import read_rows
from rlhf.episode import Episode
from rlhf.rewards.scoring import Rewards, groups_of

GSM8K = Path(__file__).resolve().parents[2] / "shared/data/gsm8k"


def gsm8k(name):
    with gzip.open(GSM8K / name, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def timed_load(path, model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    start, processor = time.perf_counter(), time.process_time()
    prompts = load_prompts(DataSettings(train=str(path)), "train", tokenizer, 1024)
    prompts.take(0, 1024, seed=0)
    # Not ru_maxrss, which a process inherits from its parent.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**20
    return time.perf_counter() - start, time.process_time() - processor, peak, prompts.lengths.mean()


def loading(options, folder):
    """Rows in verl's layout, each size in a process of its own so that it has its own peak of memory."""
    problems, results = gsm8k("train.jsonl.gz"), []
    for rows in options.rows // 10, options.rows:
        path = folder / "prompts.jsonl"
        with path.open("w") as file:
            for index, problem in enumerate(islice(cycle(problems), rows)):
                row = {
                    "prompt": [{"role": "user", "content": f"Problem {index}. {problem['question']}"}],
                    "data_source": "openai/gsm8k",
                    "reward_model": {"ground_truth": problem["answer"].rpartition("#### ")[2]},
                    "extra_info": {"index": index, "answer": problem["answer"]},
                }
                file.write(json.dumps(row) + "\n")
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            wall, processor, peak, tokens = process.submit(timed_load, path, options.model).result()
        print(
            f"{rows:,} prompts of {tokens:.0f} tokens: {wall:.1f} s ({processor:.1f} of CPU), {peak:.2f} GiB"
        )
        results.append((wall, processor))
    wall, processor = (large / small for small, large in zip(*results, strict=True))
    print(f"ten times the prompts: {wall:.1f} times the time ({processor:.1f} of CPU). Target: 12, and 2 GiB")
    return wall <= 12 and peak < 2


def grading(options, folder):
    """1,024 problems with 8 model solutions each, from token ids to rewards, through the pool."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompts = load_prompts(
        DataSettings(train=str(GSM8K / "test_verl_format.parquet")), "train", tokenizer, 1024
    )
    rows = gsm8k("example_model_solutions.jsonl.gz")[:1024]
    cases = [case for row in rows for case in 2 * [each for each in row.values() if isinstance(each, dict)]]
    responses = tokenizer([case["solution"].replace("A: ", "#### ") for case in cases])["input_ids"]
    chosen = [prompts[index] for index in range(len(rows))]
    keys = [index // 8 for index in range(len(cases))]
    responses = [np.array(ids, np.int32) for ids in responses]
    config = Config.model_validate({"model": {"path": "unused"}, "data": {}, "reward": {"processes": 2}})
    start, times = time.perf_counter(), []
    with Rewards(config, [prompts], tokenizer).running() as rewards:
        print(f"two processes start in {time.perf_counter() - start:.2f} s")
        for step in range(5):
            start = time.perf_counter()
            episodes = [
                Episode(chosen[at], has_ended=True, ids=ids) for at, ids in zip(keys, responses, strict=True)
            ]
            rewards.score(groups_of(episodes, keys, step), None)
            times.append(time.perf_counter() - start)
    right = [each.score.reward for each in episodes] == [float(case["is_correct"]) for case in cases]
    median = statistics.median(times)
    print(
        f"{len(cases):,} responses of {statistics.fmean(map(len, responses)):.0f} tokens: {median:.2f} s "
        f"({min(times):.2f} to {max(times):.2f}). Target: 2 s. They equal the labels: {right}"
    )
    return right and median < 2


def refusing(options, folder):
    long = "a" * 100_000_000
    files = {
        "long.jsonl": f'{{"prompt": "{long}"}}\n',
        "long.csv": f"prompt\n{long}\n",
        "long.txt": long,
        "deep.jsonl": f'{{"prompt": "a", "b": {"[" * 10_000}{"]" * 10_000}}}\n',
    }
    met = True
    for name, text in files.items():
        (folder / name).write_text(text)
        start, verdict = time.perf_counter(), "accepted"
        try:
            list(read_rows(str(folder / name), "data.train", "prompt"))
        except UserError as error:
            verdict = str(error).rpartition(": ")[2]
        seconds = time.perf_counter() - start
        print(f"{name}: {verdict}, after {seconds:.2f} s")
        met &= verdict != "accepted" and seconds < 5
    return met


def main():
    parts = {part.__name__: part for part in (loading, grading, refusing)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", choices=list(parts))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        met = [parts[name](options, Path(folder)) for name in options.parts or parts]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
