"""`rlhf replay` against the run's own log, and its shares of the gradient against transformers."""

import json
from argparse import Namespace
from dataclasses import replace
from datetime import datetime
from html.parser import HTMLParser

import pytest
import torch

from models.errors import UserError
from rlhf.algorithms.algorithm import Algorithm
from rlhf.cli import main
from rlhf.cli.replay import command
from rlhf.cli.replay.attribution import Attribution
from rlhf.cli.replay.findings import Findings
from rlhf.cli.replay.page import page
from rlhf.cli.replay.settings import to_replay
from rlhf.config.loading import load_config
from rlhf.config.run import RunSettings
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode, Score
from rlhf.plugins.runner import Failure
from rlhf.runs.batches import BatchFolder, StoredStep, read_step, stored_steps
from rlhf.runs.checkpoints import Checkpoint
from rlhf.runs.folder import RunFolder
from rlhf.runs.identity import DEFAULT
from rlhf.runs.step import Progress
from rlhf.runs.stored_batch import batch_as_bytes, batch_from_bytes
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
    for sample in found["gradients"]["actor"]["samples"]:
        line = int(sample["row"].rpartition("pairs.jsonl, line ")[2])
        assert rows[line - 1]["prompt"] in sample["tokens"]["prompt"].split()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--step", "7"], "step 7"),
        (["--step", "0"], "--step"),
        (["--step", "2", "rollout.temperature=1"], "rollout.temperature"),
        (["--step", "2", "reward.fn=math"], "reward.fn"),
        (["--step", "2", "actor.min_lr=0"], "actor.min_lr"),
        (["--step", "2", "algorithm.resample=2"], "algorithm.resample"),
        (["--step", "2", "algorithm.teacher_clip=2"], "algorithm.teacher_clip"),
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
        batches.begin(step, StoredStep(Batch.of([[1]], [[step] * 25_000], [0]), 2, 9, False))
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
        [2, 9, False],
    )


def test_a_stored_batch_has_the_parts_of_its_rewards():
    scores = [Score(0, 0, parts) for parts in ({"f": 3.0}, {"f": 1.0}, {})] + [Score(0, 0, {}, Failure("x"))]
    batch = Batch.of([[1]], [[2]] * 4, [0] * 4).with_per_response(reward=torch.zeros(4))
    batch = replace(batch, episodes=tuple(Episode(Prompt([1], ""), score=each) for each in scores))
    keys = ["model.path=m", "algorithm=dr_grpo", "algorithm.advantage=gdpo", "algorithm.gdpo_parts=[f]"]
    result = Algorithm(load_config(keys)).with_advantages(batch_from_bytes(batch_as_bytes(batch, []))[0], 0)
    oracle.assert_close(result["advantages"], torch.tensor([2, -1, 0, -1]) / 3**0.5)  # of 3, 1 and 1


def stored_run(run, *keys, steps=(1, 2, 3), origin=None):
    """A run folder with settings and batches alone."""
    config = load_config(["model.path=m", f"run.dir={run}", *keys])
    run.mkdir()
    RunFolder(config.run).write_config(config)
    batches = BatchFolder(run, config.run, 0)
    for step in steps:
        batches.begin(step, StoredStep(Batch.of([[1]], [[2]], [0]), origin, 9, False))
    batches.wait()
    return run


def settings_at(run, step, *overrides):
    others = {"trust": False, "config_name": None, "config_dir": None}
    return to_replay(Namespace(RUN=run, step=step, overrides=overrides, **others))


@pytest.mark.parametrize(("key", "done"), [("run.fork_from", 0), ("run.resume_from", 2)])
def test_a_replay_starts_where_its_run_did_although_the_other_run_has_gone_on(key, done, tmp_path):
    for step in 2, 3:
        (folder := tmp_path / f"other/checkpoints/step_{step}").mkdir(parents=True)
        Checkpoint(folder, Progress(step), {}, {}, datetime.now()).seal()
    run = stored_run(tmp_path / "run", f"{key}={tmp_path}/other", steps=range(done + 1, 5), origin=2)
    checkpoint, after = command._start(run, 4, settings_at(run, 4))
    assert (checkpoint.progress.step, after) == (2, done)
    checkpoint.path.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=key):
        command._start(run, 4, settings_at(run, 4))
    assert command._start(run, 4, settings_at(run, 4, f"{key}={tmp_path}/moved"))[0].progress.step == 2


def test_a_step_has_its_own_settings_whatever_a_later_resume_has_changed(tmp_path):
    template = 'teacher.prompt_template="{prompt} secret={answer}"'
    run = stored_run(tmp_path / "run", template, "user.new=1", "user.old=2", "teacher.sources={a.b/c:y}")
    before = {"user.new": DEFAULT, "user.old": 3, "teacher.sources.a.b/c": "x (sha256:0)"}
    write_jsonl(run / "changes.jsonl", [{"step": 3, "key": key, "before": x} for key, x in before.items()])
    earlier, later = settings_at(run, 2, "algorithm=grpo"), settings_at(run, 3)
    assert (earlier.user, earlier.teacher.sources) == ({"old": 3}, {"a.b/c": "x"})
    assert (later.user, later.teacher.sources) == ({"new": 1, "old": 2}, {"a.b/c": "y"})
    assert later.teacher.prompt_template == "{prompt} secret={answer}"
    assert "algorithm.advantage=grpo" in command._overrides(run, earlier)
    with pytest.raises(UserError, match=r"user\.new"):  # steps 1 and 2 would be trained under the new ones
        command.replay(str(run), 3, later)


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
