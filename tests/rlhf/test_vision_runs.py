"""Whole runs with images, against transformers, vLLM's own multimodal models, and each other."""

import json
import re
import shutil
from functools import cache

import numpy as np
import pytest
import torch

from models.files.tower import tower_weights
from models.images import ImageSpan
from tests import oracle
from tests.ranks import on_ranks
from tests.runs import REWARD, assert_same_steps, assert_same_weights, metrics
from tests.tiny import EOS, read_jsonl, write_jsonl
from tests.tiny_vision import PLACEHOLDER, write_vision_model
from tests.vision_oracle import inputs_of
from tests.vision_sampling import TALL, TWIN, WIDE, Reader

pytestmark = pytest.mark.slow

STEPS, USER, ASSISTANT = 3, 4, 5
FILES = {"wide.png": WIDE, "tall.png": TALL, "twin.png": TWIN}
# Row n asks with the word 10 + n.
SHOWN = [["wide.png"], [], ["tall.png", "wide.png"], ["twin.png"], ["wide.png"], ["tall.png"]]
PAIR = {"chosen": "w7", "rejected": "w8"}
# It kills the engine in the middle of the run, if the test has asked.
KILLER = f"""
import contextlib, os, psutil

class Killer:
    def on_batch(self, step, prompts, batch):
        if step.number == {STEPS - 1} and os.path.exists("kill"):
            os.remove("kill")
            log = os.path.realpath("run/logs/worker_1.log")
            for process in psutil.process_iter():
                with contextlib.suppress(OSError):  # another user's process
                    if os.readlink(f"/proc/{{process.pid}}/fd/1") == log:
                        process.kill()
"""
AGENT = """
import PIL.Image

async def play(row, chat):
    first = await chat(row["prompt"])
    shown = [{"type": "image", "image": PIL.Image.open(row["later"])}, {"type": "text", "text": "w9"}]
    await chat([*row["prompt"], first, {"role": "user", "content": shown}])
"""


def write_task(folder, family):
    """The overrides that all commands share."""
    for name, image in FILES.items():
        (folder / name).write_bytes(image.read())
    rows = [
        {"prompt": [{"role": "user", "content": "<image>" * len(names) + f"w{10 + at}"}], "images": names}
        | {"completion": [{"role": "assistant", "content": f"w{20 + at} w30"}], "later": f"{folder}/tall.png"}
        | {key: [{"role": "assistant", "content": f"w{40 + at} {word}"}] for key, word in PAIR.items()}
        for at, names in enumerate(SHOWN)
    ]
    (folder / "reward.py").write_text(REWARD)
    model, data = write_vision_model(folder / "model", family), write_jsonl(folder / "rows.jsonl", rows)
    return [f"model.path={model}", f"data.train={data}", "cluster.workers=1", "cluster.timeout_s=120"]


def for_rl(folder):
    return [
        *(
            f"reward.fn={folder}/reward.py",
            "reward.processes=1",
            "batch.prompts=3",
            "batch.samples_per_prompt=2",
        ),
        *("rollout.temperature=0.8", "actor.lr=1e-3", "actor.adam_eps=1e-5", "run.export_every=1"),
    ]


def assert_logprobs_of_each_version(run, initial, steps):
    """Each sampled token has transformers' log-prob under its version's export. Returns the samples."""
    reader = cache(lambda version: Reader(run / f"exports/step_{version}" if version else initial))
    rows = [row for step in range(steps) for row in read_jsonl(run / f"samples/step_{step + 1}.jsonl")]
    for row in rows:
        prompt, size = np.array(row["prompt_ids"]), len(row["prompt_ids"])
        (word,) = prompt[(prompt >= 10) & (prompt < 10 + len(SHOWN))]
        bounds = np.flatnonzero(np.diff(prompt == PLACEHOLDER)).reshape(-1, 2) + 1
        spans = [
            ImageSpan(FILES[name], a, b - a) for name, (a, b) in zip(SHOWN[word - 10], bounds, strict=True)
        ]
        spans += [ImageSpan(TALL, size + a, b - a) for a, b in row.get("response_image_spans", ())]
        sampled = np.array(row.get("mask", [1] * len(row["response_ids"])), bool)
        for version in set(np.array(row["versions"])[sampled].tolist()):
            expected = reader(version).logprobs(row["prompt_ids"] + row["response_ids"], spans, 0.8)[
                size - 1 :
            ]
            own = sampled & (np.array(row["versions"]) == version)
            oracle.assert_close(torch.tensor(row["logprobs"])[own], expected[own])
    return rows


@pytest.fixture(scope="module")
def ppo(cluster, tmp_path_factory):
    """The folder of a task and of its run: PPO with a trained tower, and with samples carried over."""
    folder = tmp_path_factory.mktemp("ppo")
    (folder / "killer.py").write_text(KILLER)
    command = ["train", *write_task(folder, "qwen3_vl"), *for_rl(folder), "model.vision=train"]
    command += [
        "rollout.segments=2",
        "rollout.lag=1",
        "rollout.max_response_tokens=8",
        "rollout.stop=['1 ','2 ']",
    ]
    command += ["critic.lr=1e-3", "critic.adam_eps=1e-5", f"run.callbacks={folder}/killer.py:Killer"]
    command += [f"run.steps={STEPS}", f"run.keep={STEPS}", "run.save_every=1"]
    cluster.run(*command, f"run.dir={folder}/run")
    return folder, command


def test_each_token_has_the_log_prob_of_its_versions_tower_and_language_model(ppo):
    folder, _ = ppo
    rows = assert_logprobs_of_each_version(folder / "run", folder / "model", STEPS)
    assert any(len(set(row["versions"])) > 1 and PLACEHOLDER in row["prompt_ids"] for row in rows)
    before, after = (tower_weights(folder / each) for each in ("model", "run/model"))
    assert all(not torch.equal(before[name][...], after[name][...]) for name in before if ".visual." in name)


def test_a_resume_on_a_separate_engine_that_is_killed_changes_nothing(ppo, cluster, tmp_path):
    folder, command = ppo
    moved = shutil.copytree(folder / "run", tmp_path / "run")
    for later in "model", *(f"checkpoints/step_{step}" for step in range(2, STEPS + 1)):
        shutil.rmtree(moved / later)
    assert json.loads((moved / "checkpoints/step_1/carried.json").read_text())["prompts"]
    (tmp_path / "kill").touch()
    output = cluster.run(*command, "cluster.workers=2", "rollout.workers=1", "run.dir=run", cwd=tmp_path)
    assert re.search(r"rank 1 on .+ died", output)
    assert_same_steps(moved, folder / "run", STEPS, fresh=False)
    assert_same_weights(moved / "model", folder / "run/model")


def served(folder, text, pictures):
    """What vLLM's own class for the family, with its tower and its processor, makes of a prompt."""
    from vllm import LLM, SamplingParams

    from workers.vllm_internals import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # which would import all of vLLM again
    options = {"enforce_eager": True, "max_model_len": 128, "kv_cache_memory_bytes": 2**24, "max_num_seqs": 1}
    options |= {"limit_mm_per_prompt": {"image": 2, "video": 0}, "seed": 0}
    llm = LLM(str(folder), dtype="float32", distributed_executor_backend="external_launcher", **options)
    sampling = SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)
    (result,) = llm.generate(
        {"prompt": text, "multi_modal_data": {"image": pictures}}, sampling, use_tqdm=False
    )
    ids, logprobs = result.outputs[0].token_ids, result.outputs[0].logprobs
    return (
        result.prompt_token_ids,
        list(ids),
        [each[token].logprob for token, each in zip(ids, logprobs, strict=True)],
    )


def test_vllm_serves_the_export_as_transformers_reads_it(ppo):
    export, text = ppo[0] / "run/model", "<user> <|vision_start|><|image_pad|><|vision_end|> w10"
    ((prompt, ids, logprobs),) = on_ranks(1, {}, served, export, text, [WIDE.open()])
    span = ImageSpan(WIDE, 2, prompt.count(PLACEHOLDER))
    oracle.assert_close(torch.tensor(logprobs), Reader(export).logprobs(prompt + ids, [span], 1)[-3:])


@pytest.mark.sweep
def test_an_agent_is_shown_an_image_between_its_turns_under_lora_on_divided_engines(cluster, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    command = [
        "train",
        *write_task(tmp_path, "qwen2_5_vl"),
        *for_rl(tmp_path),
        f"agent.fn={tmp_path}/agent.py",
    ]
    command += ["algorithm=grpo", "model.lora.rank=4", "model.vision=train", "agent.max_turn_tokens=3"]
    command += ["rollout.max_response_tokens=40", "cluster.workers=3", "rollout.workers=2", "rollout.tp=2"]
    cluster.run_as_nccl_would(*command, "run.steps=2", f"run.dir={tmp_path}/run")
    rows = assert_logprobs_of_each_version(tmp_path / "run", tmp_path / "model", 2)
    assert all(len(row["response_image_spans"]) == 1 for row in rows)
    assert [row["rollout/logprob_gap"] < 1e-4 for row in metrics(tmp_path / "run")] == [True, True]


@torch.no_grad()
def log_probabilities(folder, words):
    """Of the reply to each row that `words` gives, with its end, under transformers and its processor."""
    model, totals = oracle.load(folder), []
    for at, names in enumerate(SHOWN):
        reply = [*words(at), EOS]
        inputs = inputs_of(folder, [[USER], *map(FILES.get, names), [10 + at, EOS, ASSISTANT, *reply]])
        logprobs = model(**inputs).logits[0, -len(reply) - 1 : -1].log_softmax(1)
        totals.append(logprobs[range(len(reply)), reply].sum())
    return torch.stack(totals)


@pytest.mark.parametrize(
    ("name", "family"), [("sft", "idefics3"), pytest.param("dpo", "gemma3", marks=pytest.mark.sweep)]
)
def test_a_supervised_loss_after_an_update_is_that_of_the_export(name, family, cluster, tmp_path):
    command = [name, *write_task(tmp_path, family), "model.vision=train", f"batch.prompts={len(SHOWN)}"]
    cluster.run(*command, "actor.lr=1e-3", "run.steps=2", "run.export_every=1", f"run.dir={tmp_path}/run")
    initial, updated = tmp_path / "model", tmp_path / "run/exports/step_1"

    def gain(word):
        before, after = (log_probabilities(each, lambda at: [40 + at, word]) for each in (initial, updated))
        return after - before

    if name == "sft":
        expected = -log_probabilities(updated, lambda at: [20 + at, 30]).mean() / 3
    else:
        expected = -torch.nn.functional.logsigmoid(0.1 * (gain(7) - gain(8))).mean()
    assert metrics(tmp_path / "run")[-1][f"{name}/loss"] == pytest.approx(expected.item(), abs=1e-4)


def test_an_evaluation_shows_the_reward_its_images_and_keeps_their_thumbnails(cluster, tmp_path):
    model, _, *shared = write_task(tmp_path, "idefics3")
    (tmp_path / "count.py").write_text(
        "def reward_func(completions, images):\n    return [len(x) for x in images]\n"
    )
    given = [f"data.val={tmp_path}/rows.jsonl", f"reward.fn={tmp_path}/count.py", "reward.processes=1"]
    cluster.run("eval", model, *shared, *given, "rollout.max_response_tokens=3", f"run.dir={tmp_path}/run")
    rows = read_jsonl(tmp_path / "run/samples/step_0.jsonl")
    assert [(row["reward"], len(row.get("thumbnails", ()))) for row in rows] == [
        (len(x), len(x)) for x in SHOWN
    ]
