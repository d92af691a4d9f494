"""Episodes of a job, with a script where the engines would be."""

import asyncio
import os
import pickle
import sys
import threading
from collections import Counter
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

import rlhf
from rlhf import secrets
from rlhf.agents import agents, player
from rlhf.episode import episodes_of
from rlhf.job import Job
from rlhf.plugins.outages import host
from rlhf.plugins.pool import Request
from rlhf.plugins.runner import Failure, controller
from rlhf.rollout.evaluation import evaluate
from tests.fake_workers import FakeWorkers
from tests.rlhf.agents.scripts import END, byte_tokenizer
from tests.tiny import write_jsonl, write_tiny_model

PLUGINS = Path(__file__).parent / "plugins"
TOKENIZER = byte_tokenizer()
KEY = "marker0123456789"


def settings(folder, names, columns={}):  # noqa: B006
    sizes = {"vocab_size": len(TOKENIZER), "max_position_embeddings": 4096, "num_hidden_layers": 1}
    TOKENIZER.save_pretrained(
        write_tiny_model(folder / "model", eos_token_id=TOKENIZER.eos_token_id, **sizes)
    )
    rows = [{"prompt": f"({name})", "case": name, **columns.get(name, {})} for name in names]
    data = write_jsonl(folder / "rows.jsonl", rows)
    return [f"model.path={folder}/model", f"data.train={data}", "rollout.max_response_tokens=900"]


def play_in_this_process(patch):
    """Until the patch is undone, agents run on a thread here. A process of theirs takes 3 s to start."""

    class Pool:
        is_replaying = False

        def __init__(self, sources, size, concurrency, log, on_request, *placement):
            def ask(question):
                (reply := Future()).set_running_or_notify_cancel()
                on_request(Request(question, reply.set_result))
                return reply

            patch.setattr(controller, "ask", ask)
            asyncio.set_event_loop(loop := asyncio.new_event_loop())
            self._plugin, self._loop = sources[0].load(), loop
            self.descriptions = [dict(self._plugin.description)]
            asyncio.set_event_loop(None)
            threading.Thread(target=loop.run_forever, daemon=True).start()

        def submit(self, plugin, task):
            return asyncio.run_coroutine_threadsafe(self._call(task), self._loop)

        async def _call(self, task):
            try:
                return pickle.loads(pickle.dumps(await self._plugin.call(task)))
            except Exception as error:
                return Failure.of(error)

        async def _cancel_all(self):
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            await asyncio.gather(*(task for task in tasks if task.cancel()), return_exceptions=True)

        def close(self):
            asyncio.run_coroutine_threadsafe(self._cancel_all(), self._loop).result(30)
            self._loop.call_soon_threadsafe(self._loop.stop)
            for name, module in list(sys.modules.items()):
                if str(vars(module or sys).get("__file__")).startswith(str(PLUGINS)):
                    del sys.modules[name]

        begin_step = cancel_waiting = staticmethod(lambda: None)

    host.cache_clear()
    patch.setattr(agents, "Pool", Pool)
    # What a player does to its process.
    patch.setattr(player, "exit_when_blocked", lambda *_, **__: None)
    for name in "no_proxy", "NO_PROXY", "OPENAI_AGENTS_DISABLE_TRACING":
        patch.setenv(name, os.environ.get(name, ""))
    patch.setattr(secrets, "_known", set())
    patch.setattr(sys, "path", list(sys.path))


@contextmanager
def played(folder, scripts, *overrides, columns={}, in_process=True):  # noqa: B006
    """One episode for each script, whose nth call gets the nth reply. Results go by the scripts' names."""
    requests = Counter()

    def reply(request, seed):
        context = TOKENIZER.decode(request.prompt)
        ((name, script),) = [each for each in scripts.items() if f"user\n({each[0]})" in context]
        requests[name] += 1
        return TOKENIZER.encode(script[context.count("<|start|>assistant") - 1] + END)

    def play(*names):
        groups, metrics = evaluate(job, workers, [prompts[name] for name in names], 1)
        episodes = dict(zip(names, map(summary, episodes_of(groups), names), strict=True))
        return SimpleNamespace(metrics=metrics, play=play, **episodes)

    def summary(episode, name):
        score = episode.score
        return SimpleNamespace(
            messages=episode.messages,
            said=[each["content"] for each in episode.messages if each["role"] != "assistant"][1:],
            reward=score.reward,
            error=getattr(episode.grade, "text", None),
            outage=bool(score.failure and score.failure.outage),
            requests=requests[name],
            trained=TOKENIZER.decode(episode.ids[episode.mask]),
            parts=score.parts,
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("SEARCH_API_KEY", KEY)
        if in_process:
            play_in_this_process(patch)
        given = [*settings(folder, scripts, columns), "reward.processes=1", "agent.processes=1", *overrides]
        job, workers = Job.of(rlhf.load_config(given)), FakeWorkers(reply)
        prompts = dict(zip(scripts, job.prompts, strict=True))
        with job.running(folder):
            yield play(*scripts)


def error(text):
    return str({"error": text})
