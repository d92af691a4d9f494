"""`rlhf check` goes by the length that the run would have."""

from rlhf.cli import main


def test_a_length_in_epochs_reaches_the_rewards_and_bounds_the_traced_step(task, tmp_path, capfd):
    (tmp_path / "length.py").write_text(
        "def reward_func(completions, trainer_state):\n"
        "    return [1 / trainer_state.max_steps for _ in completions]\n"
    )
    command = ["check", *task, f"reward.fn={tmp_path}/length.py", "run.epochs=2"]  # of 8 rows, 4 in a step
    assert main([*command, "run.profile=4"]) == 0
    assert "reward 0.25 " in capfd.readouterr().out
    assert main([*command, "run.profile=5"]) == 2
    assert "run.profile" in capfd.readouterr().err
