"""What token trees and free-running episodes gain: `python -m benchmarks.agents trees` or `... sleep`.

`trees`: one optimizer step on 8-turn episodes that drop earlier reasoning, as trees and as one sequence for
each call. `sleep`: a step of 8-turn episodes whose tool sleeps for random times.
"""

import argparse
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import torch

import rlhf
from benchmarks.workloads import WORKLOADS
from rlhf.episode import Turn
from rlhf.runs.files import read_metrics
from tests.episodes import batch_of_turns, turn_of

TURNS = 8
PROMPT, REASONING, ANSWER, RESULT = 96, 24, 8, 24  # tokens
_AGENT = """
import asyncio

async def play(row, chat):
    messages = row["prompt"]
    for seconds in row["sleeps"]:
        messages += [await chat(messages), {"role": "user", "content": "w9"}]
        await asyncio.sleep(seconds)
    return len(messages[-2]["content"]) % 2
"""


def episode(draw: random.Random, prompt: list[int]) -> list[Turn]:
    """The history keeps each turn's answer and the tool's result, and not the reasoning."""
    history, turns = prompt, []
    for _ in range(TURNS):
        reasoning, answer, result = (draw.choices(range(4, 40000), k=k) for k in (REASONING, ANSWER, RESULT))
        turns.append(turn_of(history, reasoning + answer))
        history = history + answer + result
    return turns


def trees(folder: Path) -> None:
    draw, workload = random.Random(0), WORKLOADS["cpu"]
    prompts = [draw.choices(range(4, 40000), k=PROMPT) for _ in range(2)]
    episodes = [episode(draw, prompt) for prompt in prompts]  # each with its own prompt: only turns share
    calls = [turn for turns in episodes for turn in turns]
    apart = rlhf.Batch.of(
        [each.context for each in calls], [each.sampled for each in calls], range(len(calls))
    )
    batches = {
        "one sequence for each call": apart.with_per_token(
            mask=torch.ones(len(apart.response_ids), dtype=bool)
        ),
        "trees": batch_of_turns(*([each] for each in episodes)),
    }

    def loss(outputs: dict, batch: rlhf.Batch) -> tuple:
        total = -(outputs["logprobs"] * batch["mask"]).sum()
        return total, {"loss": total}

    workload.write(folder)
    given = [
        *workload.overrides(folder),
        "algorithm.kl_coef=0",
        "cluster.address=local",
        f"run.dir={folder}/run",
    ]
    seconds, updates = {name: [] for name in batches}, {}
    with rlhf.Workers(rlhf.load_config(given)) as workers:
        for name in [*batches] * 3:
            start = time.perf_counter()
            updates[name] = workers.train("actor", batches[name], loss, lr=0.0)
            seconds[name].append(time.perf_counter() - start)
    for name, batch in batches.items():
        tokens, norm = len(batch.prompt_ids) + len(batch.response_ids), updates[name].grad_norm
        print(f"{name}: {tokens:,} tokens, {median(seconds[name]):.1f} s, gradient norm {norm:.6g}")
    slow, fast = map(median, seconds.values())
    print(f"trees are {slow / fast:.2f} times as fast")


def sleep(folder: Path) -> None:
    workload, draw = replace(WORKLOADS["tiny"], prompts=32, samples=2, response_tokens=128), random.Random(0)
    sleeps = np.array([[draw.expovariate(1) for _ in range(TURNS)] for _ in range(workload.prompts)])
    workload.write(folder)
    (folder / "agent.py").write_text(_AGENT)
    rows = (f'{{"prompt": "w{4 + row}", "sleeps": {each}}}\n' for row, each in enumerate(sleeps.tolist()))
    (folder / "prompts.jsonl").write_text("".join(rows))
    given = [*workload.overrides(folder), f"agent.fn={folder}/agent.py", "agent.max_turn_tokens=8"]
    given += ["reward.fn=null", "data.max_prompt_tokens=16", "cluster.address=local", "run.steps=3"]
    run = rlhf.train(rlhf.load_config([*given, f"run.dir={folder}/run"]))
    step, slowest = median(row["time/step"] for row in read_metrics(run)), sleeps.sum(1).max()
    in_lockstep = sleeps.max(0).sum()
    print(f"the slowest episode sleeps {slowest:.1f} s; each turn's slowest add up to {in_lockstep:.1f} s")
    print(f"a step takes {step:.1f} s, {step / slowest:.2f} times the slowest episode")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("which", choices=["trees", "sleep"])
    with tempfile.TemporaryDirectory() as place:
        {"trees": trees, "sleep": sleep}[parser.parse_args().which](Path(place))


if __name__ == "__main__":
    main()
