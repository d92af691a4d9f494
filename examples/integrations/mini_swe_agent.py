"""A command-line agent, unchanged: mini-swe-agent, in a virtual environment of its own, here mini/.

rlhf train model.path=MODEL data.train=examples/integrations/bugs.jsonl batch.prompts=4 user.venv=mini \
    agent.fn=examples/integrations/mini_swe_agent.py

It runs in a sandbox, from which it reaches its episode's endpoint and nothing else. The model needs a chat
template with tool calls.
"""

from pathlib import Path

import rlhf

COMMAND = ["-m", "minisweagent.run.mini", "--model", "openai/policy", "--agent-class", "default"]
VARIABLES = {
    "MSWEA_CONFIGURED": "true",  # or it asks for a model and a key
    "MSWEA_COST_TRACKING": "ignore_errors",  # the policy has no price
    "MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT": "1",  # a request that the endpoint refuses would be refused again
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",  # or LiteLLM tries to download its price list
}


async def play(row, chat):
    python = Path(chat.user["venv"]).resolve() / "bin" / "python"
    mounts = [
        str(python.parents[1]),
        str(python.resolve().parents[1]),
    ]  # and the Python that it was made from
    options = {"chat": chat, "mounts": mounts, "env": VARIABLES, "timeout_s": 120, "memory_mb": 4096}
    async with rlhf.Sandbox(files={"main.py": row["code"]}, **options) as box:
        result = await box.run([str(python), *COMMAND, "--task", row["prompt"][-1]["content"]])
        if result.exit_code:
            raise RuntimeError(f"mini-swe-agent has failed: {result.limit or result.stderr[-2000:]}")
        code = await box.read("main.py")
    # In a new sandbox and by its output alone, so that the agent cannot read or change the test.
    async with rlhf.Sandbox(files={"main.py": code}) as box:
        result = await box.run(["python", "main.py"], stdin=row["input"])
    return float(result.stdout.strip() == row["output"])
