"""State in host memory: reading a block of it, and how often an optimizer's goes there."""

import random
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from tests import oracle, updates
from tests.ranks import on_ranks
from workers.offload import Offload
from workers.settings import ParallelSettings
from workers.spec import WorkerSpec
from workers.training.checkpoint_files import data_file


def test_a_copy_of_any_offloaded_view_equals_it_and_holds_nothing_else():
    draw, whole = random.Random(0), torch.arange(37 * 23.0).view(37, 23)  # seven parts in host memory
    spans = [[slice(*sorted(draw.sample(range(size + 1), 2))) for size in whole.shape] for _ in range(50)]
    views = [
        x for rows, columns in spans for x in (whole[rows], whole[rows, columns], whole[rows, columns].T)
    ]
    expected, offload = [view.clone() for view in views], Offload([whole])
    offload.to_host()
    for view, values in zip(views, expected, strict=True):
        copy = offload.host_copy(view)
        assert torch.equal(copy, values) and copy.is_contiguous()
        assert copy.untyped_storage().nbytes() == values.nbytes


def two_steps(actor, folder):
    """For each setting: where the state is after training and after the step, its trips, and a checkpoint."""
    from workers.training.rank import TrainerRank

    results, to_device = {}, Offload.to_device
    for name, layout in {
        "none": {"offload": "none"},
        "step": {"offload": "optimizer", "keep_optimizer": True},
        "update": {"offload": "optimizer", "keep_optimizer": False},
    }.items():
        roles = {"actor": actor, "critic": replace(actor, head="value")}
        worker, trips = TrainerRank(WorkerSpec(roles, ParallelSettings(**layout), micro_tokens=64)), []
        moment = (
            next(iter(worker.models["actor"].optimizer._runs.values())).state["exp_avg"].untyped_storage()
        )

        def counted(offload, moment=moment, trips=trips):
            before = moment.nbytes()
            to_device(offload)
            trips.append(moment.nbytes() > before)

        resident = []
        with patch.object(Offload, "to_device", counted):
            for end in (
                worker.colocation.make_room_for_engine,
                lambda w=worker, x=name: updates.save(w, "actor", folder / x),
            ):
                for role in ["critic", "actor"] * 3:
                    updates.train(
                        worker, role, updates.BATCH, oracle.weighted_sum, updates.LR, updates.TEMPERATURE
                    )
                resident.append(moment.nbytes() > 0)
                end()
                resident.append(moment.nbytes() > 0)
        results[name] = resident, sum(trips), (folder / name / data_file(0)).read_bytes()
    return results


@pytest.mark.slow
def test_an_offloaded_optimizer_comes_to_the_device_once_a_step_unless_it_must_leave(tiny, tmp_path):
    (results,) = on_ranks(1, {}, two_steps, oracle.role_of(tiny(), optimizer=updates.ADAM), tmp_path)
    assert results["step"][:2] == ([True, False] * 2, 2)
    assert results["update"][:2] == ([False] * 4, 6)
    assert results["step"][2] == results["update"][2] == results["none"][2]
