"""A user's program against the first release, which uses all of its Python API in one process.

Never adapt it to a change: mend the product. It runs in a copy of `../format_1`, for the model, the prompts
and the reward, and writes what it has seen to `seen.json`. The file of that name here is the release's.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import rlhf

PLUGINS = """
import torch
from models.errors import UserError
from workers.batch import Batch

def beats_mean(batch: Batch, settings):
    if not isinstance(batch, Batch) or settings.kl_in != "loss":
        raise UserError("these are not the documented arguments")
    reward, group = batch.sum_responses(batch["token_rewards"]), batch.group
    return (batch["reward"] - torch.bincount(group, reward)[group] / torch.bincount(group)[group]).sign()

def policy_gradient(logprobs, old_logprobs, batch, settings):
    return -batch["advantages"] * logprobs, (logprobs - old_logprobs).abs() > settings.clip_high
"""
TRL_REWARD = """
def length(prompts, completions, completion_ids, trainer_state, log_metric, **columns):
    log_metric("steps_left", trainer_state.max_steps - trainer_state.global_step)
    return [len(set(ids)) / 10 for ids in completion_ids]
"""
COMMON = ["model.path=model", "cluster.workers=1", "cluster.timeout_s=120"]
TRAINED = [*COMMON, "batch.prompts=4", "actor.lr=1e-3", "actor.adam_eps=1e-5"]
SAMPLED = ["reward.processes=1", "rollout.max_response_tokens=6"]
RL = [*TRAINED, *SAMPLED, "data.train=prompts.jsonl", "batch.samples_per_prompt=3"]
seen = {}


def refused(kind, function, *arguments):
    try:
        function(*arguments)
    except kind:
        return True
    return False


def weights(folder):
    return {name: each.flatten()[:3] for name, each in load_file(Path(folder, "model.safetensors")).items()}


def metrics(folder, *names):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: row[name] for name in ("step", *names) if name in row} for row in rows]


def contents(batch):
    names = "prompt_ids", "prompt_lengths", "response_ids", "response_lengths", "group", "unit"
    return {name: getattr(batch, name) for name in names}


def batches():
    batch = rlhf.Batch.of(
        prompts=[[6, 7], [8]], responses=[[9], [10, 11], [12], [13]], group=[0, 0, 1, 1], unit=2
    )
    batch = batch.with_per_token(x=torch.arange(5.0)).with_per_response(y=torch.tensor([1, 2, 3, 4]))
    joined = rlhf.Batch.concatenate(batches=[batch.select(rows=[2, 3]), batch])
    seen["batch"] = [contents(joined), joined["x"], joined["y"], len(joined), "x" in joined]
    seen["batch, by response"] = [batch.spread(values=batch["y"]), batch.sum_responses(values=batch["x"])]
    seen["batch, in pieces"] = [batch.split(values=batch["x"]), batch.prompts(), "x" in batch.bare()]
    seen["batch, of sequences"] = contents(rlhf.Batch.sharing_prefixes([[[6, 7, 8], [6, 7, 9]]]).to("cpu"))


def whole_runs():
    Path("mine.py").write_text(PLUGINS)
    Path("lengths.py").write_text(TRL_REWARD)
    Path("mine.yaml").write_text(
        "defaults: [{algorithm: grpo}, _self_]\nreward: {fn: [reward.py, lengths.py:length]}"
    )
    own = ["algorithm.advantage=mine.py:beats_mean", "algorithm.loss=mine.py:policy_gradient"]
    config = rlhf.load_config(overrides=[*RL, *own, "run.steps=2", "run.dir=rl"], name="mine", folder=".")
    folder = rlhf.train(config=config)
    names = "reward/mean", "reward/length/steps_left", "actor/grad_norm", "actor/ref_kl"
    seen["train"] = [folder.name, metrics(folder, *names), weights(folder / "model")]
    rlhf.export(checkpoint=folder, out="exported")
    seen["export"] = weights("exported")

    given = [*COMMON, *SAMPLED, "model.path=exported", "data.val=prompts.jsonl", "reward.fn=reward.py"]
    folder = rlhf.evaluate(config=rlhf.load_config([*given, "run.dir=eval"], command="eval"))
    seen["evaluate"] = [folder.name, metrics(folder, "val/reward", "val/failed")]

    rows = [{"prompt": f"w{6 + row}", "chosen": " w20 w22", "rejected": f" w{21 + row}"} for row in range(4)]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, more in {"sft": ["data.completion_key=chosen"], "rm": [], "dpo": ["dpo.beta=0.5"]}.items():
        given = [*TRAINED, *more, "data.train=pairs.jsonl", "run.steps=2", f"run.dir={name}"]
        folder = getattr(rlhf, name)(config=rlhf.load_config(given, command=name))
        seen[name] = [folder.name, metrics(folder, f"{name}/loss"), weights(folder / "model")]


def loss(outputs, batch):
    per_token = outputs["values"].square() if "values" in outputs else -outputs["logprobs"]
    total = (per_token * batch.spread(batch["reward"].nan_to_num())).sum() / 50
    return total, {"loss": total}


def own_loops():
    config = rlhf.load_config([*RL, "reward.fn=reward.py", "critic.adam_eps=1e-5", "run.dir=own"])
    with rlhf.Workers(config=config) as workers:
        prompts = workers.prompts(step=2)
        seen["prompts"] = [(each.ids, each.text, each.answer, each.columns) for each in prompts]
        seen["members"] = [workers.folder.name, workers.tokenizer.decode(prompts[0].ids)]
        batch = workers.generate(prompts=prompts, step=2)
        batch = batch.with_per_response(reward=workers.score(prompts=prompts, batch=batch, step=2))
        seen["generate"] = [contents(batch), batch["sampler_logprobs"], batch["truncated"], batch["reward"]]
        for role in "actor", "critic":
            update = workers.train(role=role, batch=batch, loss=loss, lr=0.05)
            seen[f"train {role}"] = [update.metrics, update.grad_norm]
        for role in "actor", "reference", "critic":
            outputs = workers.forward(role=role, batch=batch.select([0, 5]))
            seen[f"forward {role}"] = dict(outputs)
        seen["after training"] = workers.generate(prompts, 2).response_ids
        workers.save(role="actor", folder="saved")
        seen["an untrained role"] = refused(rlhf.UserError, workers.train, "reference", batch, loss, 0.1)

    with rlhf.Workers(rlhf.load_config([*RL, "algorithm=dr_grpo", "reward.fn=reward.py"])) as workers:
        seen["before loading"] = workers.generate(prompts, 2).response_ids
        workers.load(role="actor", folder="saved")
        seen["after loading"] = workers.generate(prompts, 2).response_ids
        workers.train("actor", batch, loss, 0.01)
        workers.export(folder=workers.folder / "model")
        seen["own export"] = weights(workers.folder / "model")
        seen["a loss that fails"] = refused(
            rlhf.RunError, workers.train, "actor", batch, lambda *_: 1 / 0, 0.1
        )


def sharded():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = rlhf.load_sharded(path="model", kind=AutoModelForCausalLM, dtype=torch.float32)
    ids = torch.tensor([[6, 7, 8, 9]], device=model.device)
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    with rlhf.gathered(module=model):
        model.save_pretrained("sharded")
    seen["sharded"] = [model.generate(ids, max_new_tokens=3), weights("sharded")]


if __name__ == "__main__":
    seen["a mistake"] = refused(rlhf.UserError, rlhf.load_config, ["actor.lrr=1"])
    for part in batches, own_loops, whole_runs, sharded:
        part()
    lines = (f"{json.dumps(name)}: {json.dumps(seen[name], default=torch.Tensor.tolist)}" for name in seen)
    Path("seen.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
