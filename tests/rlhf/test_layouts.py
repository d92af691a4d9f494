"""Through the command line, a layout changes no result, and a checkpoint resumes under any other."""

import shutil

import pytest

from tests.runs import assert_same_steps, assert_same_weights, metrics

pytestmark = pytest.mark.slow

LAYOUTS = {
    "dp2": "cluster.workers=2",
    "tp2-into-engine-tp1": "cluster.workers=2 parallel.tp=2",
    "dp2-into-engine-tp2": "cluster.workers=2 rollout.tp=2 parallel.offload=all",
    "pp2": "cluster.workers=2 parallel.pp=2",
    "pp2-interleaved": "cluster.workers=2 parallel.pp=2 parallel.vpp=2 parallel.recompute=true",
    "cp2": "cluster.workers=2 parallel.cp=2",
    # Four heads, two KV heads, a width of 80 and 61 tokens: nothing divides by three.
    "uneven-tp3-dp2": "cluster.workers=6 parallel.tp=3 parallel.bucket_mb=0.1",
    "tp2-pp2-dp2-into-engine-tp4": "cluster.workers=8 parallel.tp=2 parallel.pp=2 rollout.tp=4",
}


@pytest.fixture(scope="module")
def three_steps(cluster, task, tmp_path_factory):
    runs = {}

    def run(layout):
        if layout not in runs:
            folder = tmp_path_factory.mktemp(layout)
            cluster.run_as_nccl_would(
                "train", *task, *LAYOUTS[layout].split(), f"run.dir={folder}", "run.steps=3"
            )
            runs[layout] = folder
        return runs[layout]

    return run


def test_the_weights_move_enough_for_a_stale_engine_to_show(unbroken):
    assert all(abs(row["actor/ref_kl"]) > 1e-4 for row in metrics(unbroken)[1:])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_one_workers_run(layout, three_steps, unbroken):
    assert_same_steps(three_steps(layout), unbroken, 3)
    assert_same_weights(three_steps(layout) / "model", unbroken / "exports" / "step_3")


@pytest.mark.parametrize(
    ("first", "then"),
    [("tp2-into-engine-tp1", "pp2"), ("tp2-into-engine-tp1", "dp2"), ("uneven-tp3-dp2", "pp2-interleaved")],
)
def test_a_run_resumes_under_another_layout(first, then, three_steps, cluster, task, unbroken, tmp_path):
    run = shutil.copytree(three_steps(first), tmp_path / "moved")
    output = cluster.run_as_nccl_would(
        "train", *task, *LAYOUTS[then].split(), f"run.dir={run}", "run.steps=6"
    )
    assert "Resuming after step 3" in output
    assert_same_steps(run, unbroken, 6)
    assert_same_weights(run / "model", unbroken / "model")
