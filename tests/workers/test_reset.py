"""A frozen model that takes the actor's weights, and goes into checkpoints."""

from dataclasses import replace

import pytest

from models.files.storage import write_files
from tests import oracle, updates
from tests.ranks import on_ranks
from tests.tiny import MOE
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec

pytestmark = pytest.mark.slow


def rank_of(actor, layout):
    from workers.training.rank import TrainerRank

    roles = {"actor": actor, "reference": replace(actor, optimizer=None, reset_every=1)}
    return TrainerRank(WorkerSpec(roles, ParallelSettings(**layout), micro_tokens=64))


def reset_between_updates(actor, layout, folder):
    worker = rank_of(actor, layout)
    updates.forward(worker, "reference")  # so that the host has a copy of its first weights
    updates.update(worker, "actor")
    worker.reset("reference")
    worker.export("actor", folder)
    updates.update(worker, "actor")
    updates.save(worker, "reference", folder / "reference")
    return updates.forward(worker, "reference")


def resumed(actor, folder):
    worker = rank_of(actor, {"offload": "all"})
    worker.load("reference", folder / "reference")
    updates.forward(worker, "actor")
    return updates.forward(worker, "reference")


@pytest.mark.parametrize(
    ("layout", "config"),
    [({"pp": 2}, {"tie_word_embeddings": True}), ({"tp": 2, "offload": "all"}, MOE["glm4_moe"])],
)
def test_a_reset_reference_is_the_actor_as_it_was_in_any_layout(layout, config, tiny, tmp_path):
    actor = oracle.role_of(tiny(**config), optimizer=updates.ADAM)
    write_files(tmp_path, {"config.json": (actor.folder / "config.json").read_bytes()})
    ranks = on_ranks(2, layout, reset_between_updates, actor, layout, tmp_path)
    updates.check_outputs(oracle.load(tmp_path), ranks)
    updates.check_outputs(oracle.load(tmp_path), on_ranks(1, {}, resumed, actor, tmp_path))
    with pytest.raises(AssertionError):
        updates.check_outputs(oracle.load(actor.folder), ranks)
