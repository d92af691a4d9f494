"""Roles in layouts of their own, on the same ranks."""

from dataclasses import replace

import pytest

from models.errors import UserError
from models.files.storage import write_files
from rlhf.config.loading import load_config
from rlhf.job import Job
from tests import oracle, updates
from tests.ranks import on_ranks
from tests.tiny import MOE
from workers.layout import check_layout, count_workers
from workers.settings import ClusterSettings, ParallelSettings, TrainedLayoutSettings
from workers.spec import WorkerSpec


def placed(role, name, **layout):
    return replace(role, layout_key=f"{name}.parallel", layout=TrainedLayoutSettings(**layout))


def take_turns(spec, folder):
    from workers.training.rank import TrainerRank

    worker = TrainerRank(spec)
    records = {"teacher": updates.forward(worker, "teacher"), "stale": updates.forward(worker, "reference")}
    records |= {name: updates.update(worker, name) for name in ("critic", "actor")}
    worker.reset("reference")
    worker.export("actor", folder / "actor")
    worker.export("critic", folder / "critic")
    updates.update(worker, "actor")
    return records | {f"later {name}": updates.forward(worker, name) for name in ("reference", "critic")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "config", "shared", "own"),
    [
        (
            2,
            {"tie_word_embeddings": True, "num_hidden_layers": 4},
            {"pp": 2, "vpp": 2, "offload": "all"},
            {"critic": {"tp": 2, "pp": 1}, "reference": {"tp": 2, "pp": 1}, "teacher": {"pp": 1, "ep": 2}},
        ),
        pytest.param(
            4,
            MOE["glm4_moe"],
            {"tp": 2, "ep": 4},
            {
                "critic": {"tp": 1, "cp": 2, "ep": 2, "recompute": True},
                "reference": {"tp": 1, "pp": 2, "ep": 2},
                "teacher": {"tp": 4, "ep": 1, "sequence": False},
            },
            marks=pytest.mark.sweep,
        ),
    ],
    ids=["interleaved", "experts"],
)
def test_each_role_equals_transformers_in_its_own_layout(workers, config, shared, own, tiny, tmp_path):
    language, teacher = tiny(**config), tiny(**MOE["qwen3_moe"])
    value = updates.with_value_head(language, tmp_path)
    roles = {
        "reference": replace(oracle.role_of(language), reset_every=1),
        "critic": oracle.role_of(value, "value", updates.ADAM),
        "teacher": oracle.role_of(teacher),
    }
    roles = {name: placed(role, name, **own[name]) for name, role in roles.items()}
    roles = {"actor": oracle.role_of(language, optimizer=updates.ADAM), **roles}
    spec = WorkerSpec(roles, ParallelSettings(**shared), micro_tokens=40)
    check_layout(spec, workers)
    for name in "actor", "critic":
        write_files(tmp_path / name, {"config.json": (language / "config.json").read_bytes()})

    ranks = on_ranks(workers, shared, take_turns, spec, tmp_path, check_devices=workers > 2)
    records = {name: [rank[name] for rank in ranks] for name in ranks[0]}
    updates.check_outputs(oracle.load(teacher), records["teacher"])
    updates.check_outputs(oracle.load(language), records["stale"])
    updates.check_update(oracle.load(language), records["actor"])
    updates.check_update(updates.load_critic(language, value), records["critic"])
    updates.check_outputs(oracle.load(tmp_path / "actor"), records["later reference"])
    updates.check_outputs(updates.load_critic(*[tmp_path / "critic"] * 2), records["later critic"])


@pytest.mark.parametrize(
    ("workers", "shared", "own", "named"),
    [
        (
            2,
            {"pp": 2},
            {"tp": 2},
            r"critic.parallel.tp x pp x cp is 4(?s:.*)critic.parallel.tp/pp/cp .* 2/1/1",
        ),
        (8, {}, {"tp": 8}, "critic.parallel.tp is 8"),
        (2, {}, {"vpp": 2}, "critic.parallel.vpp"),
        (2, {}, {"ep": 2}, "^critic.parallel.ep"),
        (4, {"pp": 4}, {"pp": 1}, "^parallel.pp"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_under_its_own_key(workers, shared, own, named, tiny):
    actor = oracle.role_of(tiny())
    spec = WorkerSpec({"actor": actor, "critic": placed(actor, "critic", **own)}, ParallelSettings(**shared))
    with pytest.raises(UserError, match=named):
        check_layout(spec, workers)


def test_a_run_gets_the_fewest_workers_that_suit_every_role(tiny):
    actor = oracle.role_of(tiny())
    spec = WorkerSpec({"actor": actor, "teacher": placed(actor, "teacher", tp=3)}, ParallelSettings(tp=2))
    assert count_workers(spec, ClusterSettings(device="cpu")) == 6


@pytest.mark.parametrize(
    ("command", "overrides"),
    [
        ("train", "algorithm=grpo critic.parallel.tp=2"),
        ("train", "teacher.parallel.tp=2"),
        ("train", "algorithm.kl_coef=0 reference.parallel.tp=2"),
        ("train", "model.lora.rank=4 reference.parallel.tp=2"),
        ("dpo", "model.lora.rank=4 reference.parallel.tp=2"),
        ("train", "reference.parallel.recompute=true"),
        ("train", "critic.parallel.offload=all"),
    ],
)
def test_a_layout_without_effect_is_refused(command, overrides):
    with pytest.raises(UserError, match=overrides.split()[-1].partition("=")[0]):
        load_config(["model.path=model", *overrides.split()], command=command)


def test_a_role_takes_from_parallel_what_it_does_not_set(task, tiny):
    given = "parallel.pp=2 parallel.vpp=2 parallel.cp=3 critic.parallel.pp=1 teacher.parallel.tp=4"
    config = load_config([*task, *given.split(), f"teacher.path={tiny()}"])
    shared, spec = (1, 2, 2, 3, 1), Job.of(config).spec
    expected = {"actor": shared, "reference": shared, "critic": (1, 1, 1, 3, 1), "teacher": (4, 2, 2, 3, 1)}
    assert {name: spec.layout_of(name).sizes for name in spec.roles} == expected
    # The workers are placed by these, before the roles are known.
    assert {each.sizes for each in config.layouts()} == set(expected.values())
