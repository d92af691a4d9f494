"""A verifiers taskset, with `verifiers` and `uv` in a virtual environment of their own, here vf/.

vf/bin/python examples/integrations/verifiers_agent.py reverse-words > tasks.jsonl
rlhf train model.path=MODEL data.train=tasks.jsonl batch.prompts=8 agent.python=vf/bin/python \
    agent.fn=examples/integrations/verifiers_agent.py

Any installed taskset can take the place of reverse_words.py. On its first episode verifiers installs the few
packages of its harness from your package index.
"""

import json
import os
import sys
from functools import cache
from pathlib import Path

import verifiers.v1 as vf

# verifiers would download a uv that it does not find.
if not Path(sys.executable).with_name("uv").exists():
    raise ImportError(f"install uv beside {sys.executable}")
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

# Its default runtime is a remote service. This one is no sandbox, so keep a harness that runs no code.
LOCAL = {"runtime": {"type": "subprocess"}, "harness": {"id": "null"}}


@cache
def load(taskset):
    environment = vf.load_environment(vf.resolve_env_config({"taskset": {"id": taskset}, "agent": LOCAL}))
    return environment, list(environment.taskset)


async def play(row, chat):
    environment, tasks = load(row["data_source"])
    client = vf.EvalClientConfig(base_url=chat.base_url, api_key_var="RLHF_NEEDS_NO_KEY")
    episode = await environment.run_episode(tasks[row["index"]], vf.ModelContext("policy", client))
    if not episode.ok:
        raise RuntimeError([*episode.errors, *(trace.last_error for trace in episode.traces)])
    return sum(trace.reward for trace in episode.traces)


if __name__ == "__main__":
    for index, task in enumerate(load(sys.argv[1])[1]):
        print(json.dumps({"prompt": task.data.prompt_text, "data_source": sys.argv[1], "index": index}))
