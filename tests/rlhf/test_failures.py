"""Whatever ends a run, it finishes or resumes to the unbroken run's result, and leaves no process."""

import errno
import os
import re
import signal
import socket
from pathlib import Path

import pytest

from tests.cluster import finish, wait_until
from tests.runs import assert_same_steps, assert_same_weights, metrics
from tests.tiny import write_jsonl

pytestmark = pytest.mark.slow
HOST = f"{socket.gethostname()} (127.0.0.1)"


@pytest.fixture
def plan(cluster, task, tmp_path, monkeypatch):
    """`plan(*failures)` is the command of a run on two workers, whose rank 1 will fail so."""
    monkeypatch.setitem(cluster.environment, "SABOTAGE", str(tmp_path))

    def command(*failures):
        for failure in failures:
            (tmp_path / failure).touch()
        loss = f"algorithm.loss={Path(__file__).with_name('sabotage.py')}:loss"
        return ["train", *task, loss, f"run.dir={tmp_path}/run", "run.steps=6", "cluster.workers=2"]

    yield command
    wait_until(lambda: not cluster.workers(), 60)


def assert_ends_as(unbroken, run, steps=6):
    assert_same_steps(run, unbroken, steps)
    assert_same_weights(run / "model", unbroken / f"exports/step_{steps}")


def checkpoints(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def test_workers_die_in_generation_training_and_a_save(cluster, plan, unbroken, tmp_path):
    command = plan("die-in-generation-1", "die-in-training-4", "die-in-save-6")
    output = cluster.run(*command, "run.save_every=2", "run.max_restarts=1")
    assert output.count(f"rank 1 on {HOST} died. Restart 1 of 1.") == 3
    assert re.findall(r"Resuming after step (\d)", output) == ["2", "4"]
    assert_ends_as(unbroken, tmp_path / "run")
    assert checkpoints(tmp_path / "run") == ["step_4", "step_6"]


def test_restarts_without_progress_are_limited(cluster, plan):
    output = cluster.run(*plan("die-in-training-1", "die-in-training-2"), "run.max_restarts=1", status=1)
    assert "run.max_restarts=1" in output.split("The run failed: ")[1]


def test_a_full_disk_a_second_controller_and_a_killed_one_lose_no_checkpoint(
    cluster, plan, unbroken, tmp_path
):
    output = cluster.run(*plan("fill-disk-2"), "run.save_every=1", "run.keep=1", status=1)
    assert os.strerror(errno.ENOSPC) in output.split("The run failed: ")[1].splitlines()[0]
    assert checkpoints(tmp_path / "run") == ["step_1"]
    wait_until(lambda: not cluster.workers(), 60)

    controller = cluster.start(*plan("stall-5"), "run.save_every=3")
    wait_until((tmp_path / "stalled").exists)
    assert len(cluster.workers()) == 2
    assert str(tmp_path / "run") in cluster.run(*plan(), status=2).split("error: ")[1]
    wait_until((tmp_path / "run/checkpoints/step_3").exists)
    controller.kill()
    assert "Resuming after step 1" in finish(controller, -signal.SIGKILL)
    wait_until(lambda: not cluster.workers(), 60)
    assert len(metrics(tmp_path / "run")) == 4
    assert "Resuming after step 3" in cluster.run(*plan())
    assert_ends_as(unbroken, tmp_path / "run")


def test_a_node_dies(cluster, plan, unbroken, tmp_path):
    waiting = ["cluster.workers=5", "cluster.wait_s=60", "cluster.device=cpu", "run.steps=3"]
    controller = cluster.start(*plan("stall-3"), "run.save_every=1", *waiting)
    wait_until((tmp_path / "stalled").exists)
    cluster.replace_second_node()
    output = finish(controller)
    assert "Restart 1 of 3" in output
    assert "Resuming after step 2" in output
    assert_ends_as(unbroken, tmp_path / "run", steps=3)


def held_run(cluster, task, folder, condition, *overrides):
    """Start a run whose reward function waits while `condition` holds. Returns it once that happens."""
    (folder / "slow.py").write_text(
        "import os, pathlib, runpy, time\n"
        f"score = runpy.run_path({dict(each.split('=') for each in task)['reward.fn']!r})['compute_score']\n"
        "def compute_score(solution_str, data_source):\n"
        f"    while {condition} and not os.path.exists('free'):\n"
        "        pathlib.Path('held').touch(), time.sleep(0.05)\n"
        "    return score(None, solution_str, None, None)\n"
    )
    (folder / "held").unlink(missing_ok=True)
    command = ["train", *task, "reward.fn=slow.py", "run.dir=run", "run.steps=6", *overrides]
    controller = cluster.start(*command, cwd=folder)
    wait_until((folder / "held").exists)
    return controller, command


def test_a_signal_saves_without_waiting_for_rollouts_and_a_closed_output_ends_nothing(
    cluster, task, unbroken, tmp_path
):
    condition = "os.path.exists(f'run/samples/step_{pathlib.Path(\"last\").read_text()}.jsonl')"
    for step, ending in (2, signal.SIGTERM), (3, signal.SIGHUP):
        (tmp_path / "last").write_text(str(step))
        controller, command = held_run(cluster, task, tmp_path, condition)
        controller.send_signal(ending)
        assert ending.name in finish(controller, 128 + ending)
        assert checkpoints(tmp_path / "run")[-1] == f"step_{step}"
    (tmp_path / "free").touch()
    controller = cluster.start(*command, cwd=tmp_path)
    assert controller.stdout.readline()
    controller.stdout.close()
    assert controller.wait(200) == 0
    assert_ends_as(unbroken, tmp_path / "run")


def test_a_signal_saves_before_validation_and_the_resume_makes_up_for_it(cluster, task, unbroken, tmp_path):
    val = write_jsonl(tmp_path / "val.jsonl", [{"prompt": "w7", "data_source": "val"}])
    condition = "data_source == 'val' and os.path.exists('run/samples/step_1.jsonl')"
    settings = [f"data.val={val}", "run.eval_every=2", "run.export_every=2"]
    controller, command = held_run(cluster, task, tmp_path, condition, *settings)
    controller.send_signal(signal.SIGUSR1)
    finish(controller, 128 + signal.SIGUSR1)
    assert checkpoints(tmp_path / "run") == ["step_2"]
    (tmp_path / "free").touch()
    cluster.run(*command, cwd=tmp_path)
    assert [row["step"] for row in metrics(tmp_path / "run") if "val/reward" in row] == [0, 2, 4, 6]
    assert_same_weights(tmp_path / "run/exports/step_2", unbroken / "exports/step_2")
    assert_ends_as(unbroken, tmp_path / "run")


def test_one_ranks_error_leads_the_message_and_names_the_memory_keys(cluster, plan):
    output = cluster.run(*plan("out-of-memory-1"), "parallel.tp=2", status=1)
    first, advice = output.split("The run failed: ")[1].splitlines()[:2]
    assert first.startswith(f"rank 1 on {HOST}: RuntimeError")
    assert "batch.micro_tokens" in advice
    assert "in run_out_of_memory" in output
    assert "Restart" not in output


def test_hangs_are_named_and_survived_and_a_slow_phase_is_left_alone(cluster, plan, unbroken, tmp_path):
    output = cluster.run(
        *plan("compute-1", "stall-2", "freeze-3"), "cluster.stall_s=6", "run.save_every=1", "run.steps=3"
    )
    assert re.findall(r"warning: (.*) for cluster.stall_s=6", output) == [
        f"train actor: ranks 0, 1 on {HOST} did nothing",
        f"train actor: rank 1 on {HOST} gave no sign of life",
    ]
    assert re.findall(r"Resuming after step (\d)", output) == ["1", "2"]
    stacks = (tmp_path / "run/logs/stacks.log").read_text()
    assert "in stall" in stacks.split("Rank 1")[1] and "in forward_backward" in stacks.split("Rank 1")[0]
    assert_ends_as(unbroken, tmp_path / "run", steps=3)


def test_a_busy_rank_is_not_waited_for_without_end(cluster, plan):
    output = cluster.run(*plan("stall-1"), "cluster.timeout_s=10", "run.max_restarts=0", status=1)
    assert "cluster.timeout_s=10" in output.split("The run failed: ")[1]


def test_training_goes_on_during_a_save_and_does_not_change_it(cluster, plan, unbroken, tmp_path):
    controller = cluster.start(*plan("pause-in-save-2"), "run.save_every=2", "run.steps=4")
    wait_until(lambda: (tmp_path / "run/samples/step_4.jsonl").exists() and (tmp_path / "paused").exists())
    assert checkpoints(tmp_path / "run") == [".step_2.partial"]
    (tmp_path / "paused").unlink()
    finish(controller)
    cluster.run("export", tmp_path / "run/checkpoints/step_2", tmp_path / "second")
    assert_same_weights(tmp_path / "second", unbroken / "exports/step_2")


def test_gradients_that_are_not_finite_change_nothing_and_then_stop_the_run(
    cluster, plan, unbroken, tmp_path
):
    assert "not finite" in cluster.run(*plan("nan-2"), status=1).split("The run failed: ")[1]
    assert [row["actor/skipped"] for row in metrics(tmp_path / "run")] == [0, 1, 1, 1]
    cluster.run("export", tmp_path / "run", tmp_path / "model")
    assert_same_weights(tmp_path / "model", unbroken / "exports" / "step_1")


def test_a_step_whose_rewards_fail_saves_and_stops(cluster, task, tmp_path):
    (tmp_path / "late.py").write_text(
        "def reward_func(completions, trainer_state):\n"
        "    return [len(text) / (2 - trainer_state.global_step) for text in completions]\n"
    )
    output = cluster.run(
        "train", *task, "reward.fn=late.py", "run.dir=run", "run.steps=6", cwd=tmp_path, status=1
    )
    assert re.search(r"12 of 12 .* step 3", output)
    assert "ZeroDivisionError" in output
    assert checkpoints(tmp_path / "run") == ["step_2"]
