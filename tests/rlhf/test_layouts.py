"""Through the command line, a layout changes no result, and a checkpoint resumes under any other."""

import pytest

from tests.runs import assert_same_steps, assert_same_weights, metrics

pytestmark = pytest.mark.slow

# Each layout of a relay makes two steps, from the checkpoint of the one before.
RELAYS = {
    "3d-then-dp": [
        "cluster.workers=8 parallel.tp=2 parallel.pp=2 rollout.tp=4",
        "cluster.workers=2 rollout.tp=2 parallel.offload=all",
    ],
    "uneven-then-interleaved-then-cp": [
        # Four heads, two KV heads, a width of 80 and 61 tokens: nothing divides by three.
        "cluster.workers=3 parallel.tp=3 parallel.bucket_mb=0.1",
        "cluster.workers=2 parallel.pp=2 parallel.vpp=2 parallel.recompute=true batch.micro_tokens=40",
        "cluster.workers=2 parallel.cp=2 batch.micro_tokens=60",
    ],
}


def test_the_weights_move_enough_for_a_stale_engine_to_show(unbroken):
    assert all(abs(row["actor/ref_kl"]) > 1e-4 for row in metrics(unbroken)[1:])


@pytest.mark.parametrize("relay", RELAYS)
def test_layouts_that_resume_one_another_give_one_workers_run(relay, cluster, task, unbroken, tmp_path):
    for leg, layout in enumerate(RELAYS[relay]):
        done, steps = 2 * leg, 2 * leg + 2
        output = cluster.run_as_nccl_would(
            "train", *task, *layout.split(), f"run.dir={tmp_path}", f"run.steps={steps}"
        )
        assert (f"Resuming after step {done}" in output) == (done > 0)
        assert_same_steps(tmp_path, unbroken, steps)
        assert_same_weights(tmp_path / "model", unbroken / f"exports/step_{steps}")
