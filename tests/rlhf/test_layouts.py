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
        "cluster.workers=2 parallel.pp=2 parallel.vpp=2 parallel.recompute=true batch.micro_tokens=40 "
        "critic.parallel.tp=2 critic.parallel.pp=1",
        "cluster.workers=2 parallel.cp=2 batch.micro_tokens=60 "
        "reference.parallel.tp=2 reference.parallel.cp=1",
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


@pytest.mark.sweep
def test_roles_in_layouts_of_their_own_give_one_workers_run(cluster, task, tiny, tmp_path):
    """The reference is reset after step 2, and the second leg has it from the checkpoint."""
    keys = [*task, f"teacher.path={tiny(seed=1, hidden_size=64)}", "reference.reset_every=2"]
    alone, relay = tmp_path / "alone", tmp_path / "relay"
    cluster.run("train", *keys, f"run.dir={alone}", "run.steps=4", "run.export_every=2")
    legs = {
        2: "parallel.pp=2 critic.parallel.tp=2 critic.parallel.pp=1 reference.parallel.pp=1",
        4: "teacher.parallel.tp=2 critic.parallel.pp=2 reference.parallel.tp=2 parallel.offload=all",
    }
    for steps, layout in legs.items():
        given = [*layout.split(), "cluster.workers=2", f"run.dir={relay}", f"run.steps={steps}"]
        output = cluster.run_as_nccl_would("train", *keys, *given)
        assert ("Resuming after step 2" in output) == (steps == 4)
        assert_same_steps(relay, alone, steps)
        assert_same_weights(relay / "model", alone / f"exports/step_{steps}")
    for name in "actor/teacher_kl", "actor/ref_kl":
        ours, theirs = ([row[name] for row in metrics(run)] for run in (relay, alone))
        assert ours == pytest.approx(theirs, abs=1e-5) and abs(ours[-1]) > 1e-4


@pytest.mark.sweep
def test_a_student_with_a_divided_teacher_resumes_under_other_layouts(cluster, task, tiny, tmp_path):
    keys = [each for each in task if not each.startswith(("critic", "algorithm", "reward"))]
    keys += ["algorithm=distill", f"teacher.path={tiny(seed=1, hidden_size=64)}"]
    alone, relay = tmp_path / "alone", tmp_path / "relay"
    cluster.run("train", *keys, f"run.dir={alone}", "run.steps=4", "run.export_every=2")
    legs = {2: "teacher.parallel.tp=2", 4: "parallel.tp=2 teacher.parallel.tp=1 teacher.parallel.pp=2"}
    for steps, layout in legs.items():
        given = [*layout.split(), "cluster.workers=2", f"run.dir={relay}", f"run.steps={steps}"]
        cluster.run_as_nccl_would("train", *keys, *given)
        assert_same_weights(relay / "model", alone / f"exports/step_{steps}")
    for name in "actor/teacher_kl", "actor/grad_norm":
        ours, theirs = ([row[name] for row in metrics(run)] for run in (relay, alone))
        assert ours == pytest.approx(theirs, rel=1e-4)
