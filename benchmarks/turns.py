"""The controller's work on episodes of 40 turns and of 400: `python -m benchmarks.turns`.

The agent has a real process, and the engines are a script. Requests are pickled, as Ray would have them.
The figure is the controller's CPU time for a step, up to its batch and the rows of `samples/`.
"""

import pickle
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import rlhf
from rlhf.job import Job
from tests.fake_workers import FakeWorkers, steps
from tests.tiny import EOS, write_tiny_model
from workers.spec import Request

REPLY, RESULT = 30, 30  # tokens
_AGENT = f"""
async def play(row, chat):
    messages = row["prompt"]
    for _ in range(row["turns"]):
        messages += [await chat(messages), {{"role": "user", "content": " ".join(["w9"] * {RESULT})}}]
    return 1
"""


def main() -> None:
    lengths = [40, 40, 40, 400] * 2
    seconds: dict[int, list[float]] = {turns: [] for turns in lengths}

    def reply(request: Request, seed: int) -> list[int]:
        pickle.dumps(workers.requests.pop())
        return [7] * (REPLY - 1) + [EOS]

    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        write_tiny_model(folder / "model", max_position_embeddings=32768)
        (folder / "agent.py").write_text(_AGENT)
        (folder / "prompts.jsonl").write_text("".join(f'{{"prompt": "w8", "turns": {x}}}\n' for x in lengths))
        given = [f"model.path={folder}/model", f"data.train={folder}/prompts.jsonl", "data.shuffle=false"]
        given += [
            f"agent.fn={folder}/agent.py",
            "agent.max_turns=400",
            "agent.processes=1",
            "batch.prompts=1",
        ]
        given += [
            "batch.samples_per_prompt=1",
            "rollout.max_response_tokens=32000",
            "data.max_prompt_tokens=16",
        ]
        job, workers, resume = Job.of(rlhf.load_config(given)), FakeWorkers(reply), []
        with job.running(None):
            for turns in lengths:
                start = time.process_time()
                (step,) = steps(job, workers, 1, *resume)
                seconds[turns].append(time.process_time() - start)
                assert step.metrics["agent/turns"] == turns and not step.metrics["agent/branches"]
                resume = [step.progress]
    short, long = map(median, seconds.values())
    print(f"an episode of 40 turns: {short * 1000:.0f} ms; of 400: {long * 1000:.0f} ms")
    print(f"the longer costs {long / short:.1f} times as much")
    sys.exit(long > 15 * short)


if __name__ == "__main__":
    main()
