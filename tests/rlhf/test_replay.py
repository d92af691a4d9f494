"""`rlhf replay` against the run's own log, and its shares of the gradient against transformers."""

import json
from html.parser import HTMLParser

import pytest
import torch

from rlhf.cli import main
from rlhf.cli.replay.attribution import Attribution
from rlhf.cli.replay.findings import Findings
from rlhf.cli.replay.page import page
from rlhf.config.run import RunSettings
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode
from rlhf.runs.batches import BatchFolder, StoredStep, read_step, stored_steps
from tests import oracle
from tests.runs import metrics
from tests.tiny import read_jsonl, tiny_tokenizer, write_jsonl
from workers.batch import Batch

PLANT = """
class Plant:
    def on_batch(self, step, prompts, batch):
        if step.number == 4:
            reward = batch["reward"].clone()
            reward[7] = 300
            return batch.with_per_response(reward=reward)
"""


def replay(cluster, run, step, out, *overrides):
    cluster.run("replay", run, "--step", step, f"run.dir={out}", *overrides)
    return json.loads((out / "replay.json").read_text())


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")
    }


def assert_as_logged(found, run, steps):
    logged = {row["step"]: row for row in metrics(run)}
    assert [each["step"] for each in found["steps"]] == steps
    for each in found["steps"]:
        assert "actor/grad_norm" in each["metrics"]
        for name, values in each["metrics"].items():
            assert values["replayed"] == pytest.approx(logged[each["step"]][name], rel=1e-4, abs=1e-5), name


def test_another_layout_gives_the_logged_step_and_transformers_shares(cluster, unbroken, tmp_path):
    before = contents(unbroken)
    found = replay(
        cluster,
        unbroken,
        3,
        tmp_path,
        "parallel.pp=2",
        "critic.parallel.pp=1",
        "critic.parallel.tp=2",
        "cluster.workers=2",
    )
    assert contents(unbroken) == before
    assert_as_logged(found, unbroken, [1, 2, 3])

    samples, model = read_jsonl(unbroken / "samples/step_3.jsonl"), oracle.load(unbroken / "exports/step_2")
    batch = Batch.of(*([x[name] for x in samples] for name in ("prompt_ids", "response_ids")), range(12))
    advantages = torch.tensor([x for each in samples for x in each["advantages"]])
    terms = -advantages * oracle.outputs(model, batch, 0.8)["logprobs"] / len(advantages)
    names, weights = zip(*model.named_parameters(), strict=True)
    whole = torch.autograd.grad(terms.sum(), weights, retain_graph=True)
    square = sum(each.square().sum() for each in whole)
    shares = torch.stack(
        [
            sum(
                (x * y).sum()
                for x, y in zip(torch.autograd.grad(term, weights, retain_graph=True), whole, strict=True)
            )
            / square
            for term in terms
        ]
    )
    actor = found["gradients"]["actor"]
    by_row = sorted(actor["samples"], key=lambda each: each["sample"])
    oracle.assert_close(torch.tensor([x for each in by_row for x in each["tokens"]["share"]]), shares, 1e-3)
    assert [each["sample"] for each in actor["samples"][:3]] == batch.sum_responses(shares).topk(
        3
    ).indices.tolist()
    assert actor["tokens"][0]["share"] == pytest.approx(shares[shares.abs().argmax()].item(), abs=1e-3)
    layer = torch.nn.utils.get_total_norm(
        [x for name, x in zip(names, whole, strict=True) if ".layers.3." in name]
    )
    assert actor["layers"]["model.layers.3"] == pytest.approx(layer.item(), rel=1e-4)
    assert found["gradients"]["critic"]["explained"] == pytest.approx(1, abs=1e-2)
    assert max(found["gap"]["by_position"].values()) < 1e-4


def test_a_planted_outlier_comes_first_and_another_setting_tames_it(cluster, task, tmp_path):
    """From a checkpoint, with several updates a step, a reference that is reset, Muon and an adapted KL."""
    (tmp_path / "plant.py").write_text(PLANT)
    keys = [each for each in task if not each.startswith("critic")]
    keys += [
        "algorithm=rloo",
        "batch.prompts_per_update=2",
        "reference.reset_every=3",
        "actor.optimizer=muon",
    ]
    run = tmp_path / "run"
    cluster.run(
        "train",
        *keys,
        f"run.callbacks={tmp_path}/plant.py:Plant",
        "run.steps=5",
        "run.save_every=2",
        "run.keep=3",
        f"run.dir={run}",
    )
    (tmp_path / "plant.py").unlink()

    found = replay(cluster, run, 4, tmp_path / "first", "parallel.tp=2", "cluster.workers=2")
    assert_as_logged(found, run, [3, 4])
    first, second, *_ = found["gradients"]["actor"]["samples"]
    assert (first["sample"], first["reward"]) == (7, 300)
    assert first["row"] == read_jsonl(run / "samples/step_4.jsonl")[7]["row"]
    assert first["share"] > 2 * second["share"]

    other = replay(cluster, run, 4, tmp_path / "second", "algorithm.advantage=grpo")
    norm = other["steps"][-1]["metrics"]["actor/grad_norm"]
    assert norm["replayed"] < norm["logged"] / 20


def test_a_reward_models_step_replays(cluster, tiny, tmp_path):
    rows = [
        {"prompt": f"w{7 + at}", "chosen": f" w{20 + at} w8", "rejected": f" w{40 + at}"} for at in range(6)
    ]
    keys = [
        f"model.path={tiny()}",
        f"data.train={write_jsonl(tmp_path / 'pairs.jsonl', rows)}",
        "batch.prompts=3",
    ]
    cluster.run(
        "rm", *keys, "actor.lr=1e-2", "actor.optimizer=muon", "cluster.workers=1", f"run.dir={tmp_path}/run"
    )
    found = replay(cluster, tmp_path / "run", 2, tmp_path / "out")
    assert_as_logged(found, tmp_path / "run", [1, 2])
    assert found["gradients"]["actor"]["explained"] == pytest.approx(1, abs=1e-2)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--step", "7"], "step 7"),
        (["--step", "0"], "--step"),
        (["--step", "2", "rollout.temperature=1"], "rollout.temperature"),
        (["--step", "2", "reward.fn=math"], "reward.fn"),
        (["--step", "2", "actor.min_lr=0"], "actor.min_lr"),
        (["--step", "2", "algorithm=remax"], "algorithm.advantage"),
        (["--step", "2", "run.dir=RUN"], "run.dir"),
        (["--step", "2", "run.dir=RUN/replay"], "run.dir"),
    ],
)
def test_what_cannot_be_replayed_is_refused(arguments, named, cluster, unbroken, capsys):
    assert main(["replay", str(unbroken), *(each.replace("RUN", str(unbroken)) for each in arguments)]) == 2
    assert named in capsys.readouterr().err


def kept(folder, steps, checkpoints=(), **settings):
    for step in checkpoints:
        (folder / f"checkpoints/step_{step}").mkdir(parents=True)
    batches = BatchFolder(folder, RunSettings(**settings), 0)
    for step in range(1, steps + 1):
        batches.begin(step, StoredStep(Batch.of([[1]], [[step] * 25_000], [0]), 0.5, 9, False))
    batches.wait()
    return list(stored_steps(folder))


def test_which_batches_are_kept(tmp_path, capsys):
    assert kept(tmp_path / "a", 5, [3]) == [1, 2, 3, 4, 5]
    assert kept(tmp_path / "b", 5, [2, 4]) == [3, 4, 5]
    assert kept(tmp_path / "c", 5, [2, 4], keep_batches=4) == [2, 3, 4, 5]
    assert kept(tmp_path / "d", 5, keep_batches=0) == []
    assert "run.batches_mb" not in "".join(capsys.readouterr())
    assert kept(tmp_path / "e", 5, batches_mb=0.2) == [4, 5]  # of 100 kB each
    assert kept(tmp_path / "f", 2, batches_mb=0.05) == []
    assert "".join(capsys.readouterr()).count("run.batches_mb") == 2

    BatchFolder(tmp_path / "a", RunSettings(), 3)
    batch, *notes = read_step(stored_steps(tmp_path / "a")[3])
    assert (list(stored_steps(tmp_path / "a")), batch.response_ids.tolist(), notes) == (
        [1, 2, 3],
        [3] * 25_000,
        [0.5, 9, False],
    )


class Elements(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("norm", [4.0, float("nan")])
def test_the_page_shows_hostile_text_as_text(norm):
    hostile = '"><img/src=x/onerror=alert(1)>'
    tokenizer, episode = tiny_tokenizer([hostile, *"abc"]), Episode(Prompt([1], hostile, where=hostile))
    batch = Batch.of([[1]], [tokenizer.convert_tokens_to_ids(["a", hostile])], [0]).with_per_token(
        gap=torch.tensor([0.0, 0.5])
    )
    batch = Batch(
        **{name: getattr(batch, name) for name in batch.__dataclass_fields__} | {"episodes": (episode,)}
    )
    findings = Findings(batch, tokenizer)
    gradient = findings.of_gradient([Attribution("actor", batch, torch.tensor([0.5, 1.5]), {hostile: norm})])
    found = {
        "run": hostile,
        "start": hostile,
        "overrides": [hostile],
        "gradients": {"actor": gradient},
        "gap": findings.of_gap(),
    }
    shown = Elements(
        page(found | {"steps": [{"step": 1, "metrics": {hostile: {"logged": None, "replayed": 1.0}}}]})
    )
    assert "img" not in shown.tags and not any("onerror" in each for each in shown.attributes)
    assert shown.text.count(hostile) >= 9 and "75.0%" in shown.text
